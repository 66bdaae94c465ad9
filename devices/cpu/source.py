"""`mg.CSource`: a user's C function as a kernel for the CPU."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from minigrad.compiler.printer import block
from minigrad.core.device import Device
from minigrad.core.op import Op
from minigrad.devices.common.routine import Job, Launch, Routine, Source
from minigrad.devices.common.source import ENTRY, Entry, UserSource
from minigrad.devices.cpu.routines import CpuRoutine

# C would only warn about these, and then pass the wrong bytes or write to an input.
_ERRORS = ("implicit-function-declaration", "incompatible-pointer-types", "int-conversion", "discarded-qualifiers")


class CSource(UserSource):
    """`arguments(*inputs, *outputs, **attrs)` gives the list of what to pass to `function`.

    Inputs are contiguous, unless `strided`. With `parallel`, the function is called for each thread's share, with the
    share's number and the number of shares as two more arguments.
    """

    device, routine, as_double = "cpu", CpuRoutine, "mg_as_double"

    def __init__(
        self, code: str, function: str, arguments: Callable[..., Any], *, strided: bool = False, parallel: bool = False
    ) -> None:
        super().__init__(code, function, arguments, strided)
        self._parallel = parallel

    def bind(self, op: Op, device: Device) -> tuple[Routine, Callable[..., Any]]:
        """Threads start even for a small call, so that a small test meets their bugs."""
        routine, accepts = super().bind(op, device)
        assert isinstance(routine, CpuRoutine)
        routine.threaded_bytes = 0 if self._parallel else sys.maxsize
        return routine, accepts

    def launch(self, entry: Entry, evaluate: Callable[[Any], Any], job: Job) -> Launch:
        call = f"{entry.call}, mg_thread, mg_threads);" if self._parallel else f"if (!mg_thread) {entry.call});"
        lines = [
            entry.text,
            *(f'#pragma GCC diagnostic error "-W{name}"' for name in _ERRORS),
            "static double mg_as_double(int64_t word) { double x; memcpy(&x, &word, 8); return x; }",
            *block(f"int {ENTRY}(const int64_t* w, int mg_thread, int mg_threads)", [*entry.lines, call, "return 0;"]),
        ]
        return Launch(Source(None, "\n".join(lines), entry.about), ENTRY, entry.words)

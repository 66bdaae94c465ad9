"""`mg.CSource`: a user's C function as a kernel for the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.compiler.printer import block
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job
from minigrad.devices.common.source import ENTRY, UserCall, UserSource
from minigrad.devices.cpu.launch import CpuKernel

# C would only warn about these, and then pass the wrong bytes or write to an input.
_ERRORS = ("implicit-function-declaration", "incompatible-pointer-types", "int-conversion", "discarded-qualifiers")


class CSource(UserSource):
    """`arguments(*inputs, *outputs, **attrs)` gives the list of what to pass to `function`.

    Inputs are contiguous, unless `strided`. With `parallel`, the function is called for each thread's share, with the
    share's number and the number of shares as two more arguments.
    """

    kind, as_double = CpuKernel, "mg_as_double"

    def __init__(
        self, code: str, function: str, arguments: Callable[..., Any], *, strided: bool = False, parallel: bool = False
    ) -> None:
        super().__init__(code, function, arguments, strided)
        self._parallel = parallel

    def _launch(self, entry: UserCall, evaluate: Callable[[Any], Any], job: Job) -> KernelLaunch:
        job.threaded = bool(self._parallel)  # even in a small call, so that a small test meets the threads' bugs
        call = f"{entry.call}, mg_thread, mg_threads);" if self._parallel else f"if (!mg_thread) {entry.call});"
        lines = [
            entry.text,
            *(f'#pragma GCC diagnostic error "-W{name}"' for name in _ERRORS),
            "static double mg_as_double(int64_t word) { double x; memcpy(&x, &word, 8); return x; }",
            *block(f"int {ENTRY}(const int64_t* w, int mg_thread, int mg_threads)", [*entry.lines, call, "return 0;"]),
        ]
        return KernelLaunch(KernelSource("\n".join(lines), entry.about), ENTRY, entry.words)

"""`mg.CudaSource`: a user's `__global__` function as a kernel for the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from minigrad.base.meta import Shape, integers
from minigrad.compiler.printer import block
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job
from minigrad.devices.common.source import ENTRY, UserCall, UserSource
from minigrad.devices.cuda.launch import CudaKernel

# The user's kernel becomes a device function, which the entry point calls. A launch cannot tell an int from a float,
# but a call can.
_AS_FUNCTION = """#undef __global__
#undef __launch_bounds__
#define __global__ __device__ __forceinline__
#define __launch_bounds__(...)
#define __grid_constant__"""


class CudaSource(UserSource):
    """`arguments(*inputs, *outputs, **attrs)` gives the list of what to pass to `function`.

    `grid`, `block` and `shared_bytes` are numbers, or functions that are called like `arguments`. The first two may be
    tuples. The default grid has a thread for each element of the first output. Inputs are contiguous, unless `strided`.
    """

    kind, as_double = CudaKernel, "__longlong_as_double"

    def __init__(
        self,
        code: str,
        function: str,
        arguments: Callable[..., Any],
        *,
        grid: Any = None,
        block: Any = 256,
        shared_bytes: Any = 0,
        strided: bool = False,
    ) -> None:
        super().__init__(code, function, arguments, strided)
        self._grid, self._block, self._shared_bytes = grid, block, shared_bytes

    def _launch(self, entry: UserCall, evaluate: Callable[[Any], Any], job: Job) -> KernelLaunch:
        def sizes(role: str, given: Any, limits: Shape, least: int = 1) -> Shape:
            found = integers(f"{self.name}: {role}", [evaluate(given) if callable(given) else given])
            if not 1 <= len(found) <= len(limits) or not all(map(lambda n, most: least <= n <= most, found, limits)):
                raise ValueError(f"{self.name}: {role} must be from {least} to {limits}, got {found}")
            return found

        threads = sizes("block", self._block, (1024, 1024, 64))
        if (count := math.prod(threads)) > 1024:
            raise ValueError(f"{self.name}: a block has at most 1,024 threads, got {threads}")
        grid = max(1, -(-job.outputs[0].numel // count)) if self._grid is None else self._grid
        blocks = sizes("grid", grid, (2**31 - 1, 65535, 65535))
        (shared_bytes,) = sizes("shared_bytes", self._shared_bytes, (48 << 10,), least=0)
        words = entry.words or [0]
        lines = [
            f"struct mg_words {{ int64_t at[{len(words)}]; }};",
            "MG_INLINE void mg_call(const int64_t* w);",
            f'extern "C" __global__ void {ENTRY}(const mg_words given) {{ mg_call(given.at); }}',
            _AS_FUNCTION,
            entry.text,
            *block("MG_INLINE void mg_call(const int64_t* w)", [*entry.lines, f"{entry.call});"]),
        ]
        return KernelLaunch(KernelSource("\n".join(lines), entry.about), ENTRY, words, blocks, threads, shared_bytes)

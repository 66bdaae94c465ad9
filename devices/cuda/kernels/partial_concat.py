"""The launches of partial_concat.cu."""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.base.meta import Shape
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.partial_concat import Concat
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda import driver, nvrtc
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, over

ROWS = 4  # that a thread copies


def _part_limits() -> Shape:
    """A part takes 32 bytes of parameters. A kernel may have 4,096, or 32,764 if NVRTC and the driver have 12.1."""
    compiles = tuple(map(int, nvrtc.version().split("."))) >= (12, 1)
    return (16, 120, 1000) if compiles and driver.version() >= 12010 else (16, 120)


def _plan(job: Job, start: int, length: int, wanted: Sequence[int] | None = None, **_: int) -> list[KernelLaunch]:
    concat, limits, launches = Concat(job, start, length, wanted, PIECE_BYTES), _part_limits(), []
    parts, columns = concat.parts, concat.length if wanted is None else concat.width
    for first in range(0, len(parts), limits[-1]):
        concat.parts = parts[first : first + limits[-1]]
        limit = next(limit for limit in limits if limit >= concat.count)
        source = KernelSource.of("cuda/kernels/partial_concat.cu", concat.type, max_parts=limit, rows=ROWS)
        launches.append(over(-(-concat.rows // ROWS) * concat.count * columns, source, concat.function, concat))
    return launches


CudaKernel.register("partial_concat", _plan, in_compiled="alone")
CudaKernel.register("partial_concat_grad", _plan, in_compiled="alone")

"""The launch of weight_only.cu."""

from __future__ import annotations

from minigrad.base.meta import Meta
from minigrad.compiler.native import is_contiguous
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.weight_only import WeightOnly, accepts
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda.dialect import THREADS, WARP
from minigrad.devices.cuda.launch import CudaKernel

MOST_ROWS = 64  # of x


def _has_few_rows(x: Meta, *others: Meta | None) -> bool | str:
    is_small = x.numel <= MOST_ROWS * x.shape[-1] and x.shape[-1] < 2**30
    return is_small or f"for more than {MOST_ROWS} rows, unpacking the weights for cuBLAS is faster"


def _plan(job: Job) -> list[KernelLaunch]:
    call = WeightOnly(job)
    run = 4 if call.comes_in_runs_of(4) and call.x.offset % 4 == call.q.offset % 4 == 0 else 1
    rows = 1 if call.m == 1 else 4
    source = KernelSource.of("cuda/kernels/weight_only.cu", **call.flags, run=run, rows=rows)
    return [source.launch("weight_only_linear", call, (-(-call.n * WARP // THREADS), -(-call.m // rows)), THREADS)]


CudaKernel.register("weight_only_linear", _plan, _has_few_rows, accepts, reads=is_contiguous)

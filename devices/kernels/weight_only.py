"""The launches of weight_only.c and weight_only.cu."""

import math

from minigrad.base import Meta, dtypes
from minigrad.compiler.native import is_contiguous
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda.dialect import THREADS, WARP
from minigrad.devices.cuda.launch import CudaKernel
from minigrad.devices.kernels.matmul import tile_types
from minigrad.ops.quantize import BITS

RUNS = 32, 16  # bytes of weights that the CPU can take in one go: whole vectors of any width
NR = 64  # at most, as in matmul.c
FEW_ROWS = 4  # of x, for each of which the CPU unpacks the weights again
MOST_ROWS = 64  # of x, on the GPU


def _accepts(x: Meta, *others: Meta | None) -> bool | str:
    return x.dtype is dtypes.float32 or f"it takes float32, not {x.dtype}"


class WeightOnly:
    def __init__(self, job: Job) -> None:
        (self.x, self.q, self.scale, self.bias), (self.out,) = job.inputs, job.outputs
        (self.n, self.bytes), self.k, self.bits = self.q.shape, self.x.shape[-1], BITS[self.q.dtype]
        self.m, self.groups = self.x.numel // self.k, math.prod(self.scale.shape[1:])
        self.group = self.k // self.groups
        self.flags = {"bits": self.bits, "grouped": self.groups > 1}

    def comes_in_runs_of(self, length: int) -> bool:
        """Do that many neighbouring bytes always hold whole columns with one scale for each part?"""
        return self.bytes * 8 == self.k * self.bits and self.bytes % length == 0 and self.group % length == 0


def _plan_cpu(job: Job) -> list[KernelLaunch]:
    call = WeightOnly(job)
    run = next(filter(call.comes_in_runs_of, RUNS), 0)
    flags = {"run": run or RUNS[-1], "group": call.group if run and call.groups > 1 else 1}
    source = KernelSource.of("weight_only.c", *tile_types(dtypes.float32, dtypes.float32), **call.flags, **flags)
    if run and call.m <= FEW_ROWS:
        return [source.launch("weight_only_dots", {"a": call, "panels": None, "workers": 0})]
    workers = min(runtime.thread_count(), -(-call.n // NR))
    panels = job.scratch(4 * workers * NR * call.k)
    return [source.launch("weight_only_panels", {"a": call, "panels": panels, "workers": workers})]


def _has_few_rows(x: Meta, *others: Meta | None) -> bool | str:
    is_small = x.numel <= MOST_ROWS * x.shape[-1] and x.shape[-1] < 2**30
    return is_small or f"for more than {MOST_ROWS} rows, unpacking the weights for cuBLAS is faster"


def _plan_cuda(job: Job) -> list[KernelLaunch]:
    call = WeightOnly(job)
    run = 4 if call.comes_in_runs_of(4) and call.x.offset % 4 == call.q.offset % 4 == 0 else 1
    rows = 1 if call.m == 1 else 4
    source = KernelSource.of("weight_only.cu", **call.flags, run=run, rows=rows)
    return [source.launch("weight_only_linear", call, (-(-call.n * WARP // THREADS), -(-call.m // rows)), THREADS)]


CpuKernel.register("weight_only_linear", _plan_cpu, _accepts, reads=is_contiguous)
CudaKernel.register("weight_only_linear", _plan_cuda, _has_few_rows, _accepts, reads=is_contiguous)

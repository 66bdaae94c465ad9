"""The launches of weight_only.c."""

from __future__ import annotations

from minigrad.compiler.native import is_contiguous
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.weight_only import WeightOnly, accepts
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel

RUNS = 32, 16  # bytes of weights that the kernel can take in one go: whole vectors of any width
NR = 64  # at most, as in matmul.c
FEW_ROWS = 4  # of x, for each of which the weights are unpacked again


def _plan(job: Job) -> list[KernelLaunch]:
    call = WeightOnly(job)
    run = next(filter(call.comes_in_runs_of, RUNS), 0)
    flags = {"run": run or RUNS[-1], "group": call.group if run and call.groups > 1 else 1}
    source = KernelSource.of("cpu/kernels/weight_only.c", "typedef float T;", **call.flags, **flags)
    if run and call.m <= FEW_ROWS:
        return [source.launch("weight_only_dots", {"a": call, "panels": None, "workers": 0})]
    workers = min(runtime.thread_count(), -(-call.n // NR))
    panels = job.scratch(4 * workers * NR * call.k)
    return [source.launch("weight_only_panels", {"a": call, "panels": panels, "workers": workers})]


CpuKernel.register("weight_only_linear", _plan, accepts, reads=is_contiguous)

"""The launches of topk.c and topk_grad.c."""

from __future__ import annotations

from typing import Any

from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.topk import Scatter, Topk, along
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel

SHORT_N, SHORT_K, STAGED_BYTES = 1024, 64, 1 << 15  # as in topk.c
SHORT_BYTES = 1 << 15  # topk_short's work for a row grows with n k
TILE_BYTES = 1 << 15


def _plan(job: Job, k: int, dim: int, largest: bool) -> list[KernelLaunch]:
    x = job.inputs[0]
    n, itemsize = along(x, dim)[0], x.dtype.itemsize
    is_short = n <= SHORT_N and k <= SHORT_K and n * k * max(itemsize, 4) <= SHORT_BYTES
    topk = Topk("cpu/kernels/topk.c", job, k, dim, largest, may_group=not is_short)
    if is_short:
        return [topk.source.launch("topk_short", topk)]
    launches, pick = [], dict[str, Any](a=topk, chosen=None, keys=None, room=0, threads=0)
    if topk.groups:
        topk.maxima, pick["chosen"] = job.scratch(topk.rows * topk.groups * itemsize), job.scratch(topk.rows * k * 8)
        launches.append(topk.source.launch("topk_maxima", topk))
    keys, threads = (k << topk.group_bits if topk.groups else n), runtime.thread_count()
    if keys * itemsize > STAGED_BYTES and keys * threads <= x.numel // 16:
        pick.update(keys=job.scratch(threads * keys * itemsize), room=keys, threads=threads)
    return [*launches, topk.source.launch("topk_pick", pick)]


def _plan_grad(job: Job, dim: int, **_: Any) -> list[KernelLaunch]:
    scatter = Scatter(job, dim, TILE_BYTES, workers=runtime.thread_count())
    return [KernelSource.of("cpu/kernels/topk_grad.c", *scatter.types).launch("topk_grad", scatter)]


CpuKernel.register("topk", _plan)
CpuKernel.register("topk_grad", _plan_grad, indices=1)

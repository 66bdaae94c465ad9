"""The launch of cached_attention.c."""

from __future__ import annotations

from typing import Any

from minigrad.base.meta import Meta
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.cached_attention import CachedAttention, accepts, can_read
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel

MAX_WIDTH = 1024  # of a head; two of them lie on a thread's stack


def _fits(q: Meta, *others: Meta, **attrs: Any) -> bool | str:
    return q.shape[3] <= MAX_WIDTH or f"it takes head sizes up to {MAX_WIDTH}"


def _plan(job: Job, scale: float) -> list[KernelLaunch]:
    call = CachedAttention(job, scale)
    source = KernelSource.of("cpu/kernels/cached_attention.c", call.type, width=call.width)
    return [source.launch("cached_attention", call)]


CpuKernel.register("cached_attention", _plan, _fits, accepts, reads=can_read)

"""The launches of attention.c. One library serves every shape."""

from __future__ import annotations

from typing import Any

from minigrad.base import dtypes
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels import attention
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel

MAX_WIDTH = 256  # as in attention.c
LINE = 16  # floats in a cache line, and in the widest vector


def _accepts(*inputs: Any, **attrs: Any) -> bool | str:
    q, _, v = inputs[-5:-2]
    if q.dtype is not dtypes.float32:
        return f"it takes float32, not {q.dtype}"
    return max(q.shape[-1], v.shape[-1]) <= MAX_WIDTH or f"it takes head sizes up to {MAX_WIDTH}"


def _plan(job: Job, **attrs: Any) -> list[KernelLaunch]:
    call, source = attention.Attention(job, **attrs), KernelSource.of("cpu/kernels/attention.c", "typedef float T;")
    if call.g is None:
        return [source.launch("attention", call)]
    workers = min(runtime.thread_count(), call.batches * call.key_heads)
    room = call.keys * sum(-(-width // LINE) * LINE for width in (call.width, call.value_width)) + LINE
    backward = {"attention": call, "scratch": job.scratch(4 * workers * room), "workers": workers, "room": room}
    return [source.launch("attention_grad", backward)]


for op, follows in attention.FOLLOWS.items():
    CpuKernel.register(op, _plan, _accepts, attention.accepts, reads=attention.can_read, follows=follows)

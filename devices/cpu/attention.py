"""The launches of attention.c. One library serves every shape."""

from __future__ import annotations

from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.devices.cache import read_source
from minigrad.devices.common import attention
from minigrad.devices.common.routine import Job, Launch, Source
from minigrad.devices.cpu import runtime

MAX_WIDTH = 256  # as in attention.c
LINE = 16  # floats in a cache line, and in the widest vector


def accepts(*inputs: Any, **attrs: Any) -> bool | str:
    q, _, v = (x for x in inputs[-5:-2] if isinstance(x, Meta))
    if q.dtype is not dtypes.float32:
        return f"it takes float32, not {q.dtype}"
    if max(q.shape[-1], v.shape[-1]) > MAX_WIDTH:
        return f"it takes head sizes up to {MAX_WIDTH}"
    return attention.accepts(*inputs, **attrs)


def _source() -> Source:
    files = ("common/attention.h", "cpu/tile.h", "cpu/attention.c")
    return Source(None, "\n".join(["typedef float T;", *map(read_source, files)]))


def forward(job: Job, **attrs: Any) -> list[Launch]:
    return [Launch(_source(), "attention", attention.Attention(job, **attrs).fields)]


def backward(job: Job, **attrs: Any) -> list[Launch]:
    call = attention.Attention(job, **attrs)
    workers = min(runtime.thread_count(), call.batches * call.key_heads)
    room = call.keys * sum(-(-width // LINE) * LINE for width in (call.width, call.value_width)) + LINE
    return [Launch(_source(), "attention_grad", [*call.fields, job.scratch(4 * workers * room), workers, room])]

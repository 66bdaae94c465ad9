"""What the attention kernels of the CPU and the GPU share: the calls they take, and attention.h filled in."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Meta
from minigrad.devices.common.arguments import Fields
from minigrad.devices.common.routine import Job, Window


def accepts(*inputs: Any, scale: float, mask_grad: bool = False, **_: Any) -> bool | str:
    """The inputs of both ops end with q, k, v, the mask and the random key."""
    if inputs[-2] is not None or mask_grad:
        return "it takes no mask"
    return 1e-30 < scale < 1e30 or "it takes a positive scale"


def can_read(x: Window, metas: Sequence[Meta], *, unit: int = 1) -> bool:
    """Rows must be contiguous and start on multiples of `unit` elements, and the batch axes must form one."""
    if x.meta.ndim < metas[0].ndim:  # a number for each row, or the key
        return x.is_contiguous
    try:
        _batch_stride(x)
    except NotStridedError:
        return False
    starts = (*x.strides[:-1], x.alignment // x.dtype.itemsize)
    return (x.strides[-1] == 1 or x.shape[-1] == 1) and all(n % unit == 0 for n in starts)


def _batch_stride(x: Window) -> int:
    return Layout.of(zip(x.shape[:-3], x.strides, strict=False)).strides((math.prod(x.shape[:-3]),))[0]


def _heads(*xs: Window | None) -> Fields:
    fields: Fields = []
    for x in xs:
        fields += [None] * 4 if x is None else [x, _batch_stride(x), *x.strides[-3:-1]]
    return fields


class Attention:
    """A job of `attention`, or of `attention_grad`."""

    def __init__(self, job: Job, *, causal: bool, scale: float, dropout: float, **_: Any) -> None:
        *saved, q, k, v, _mask, key = job.inputs
        g, g_log_total, out, log_total = saved or (None, None, *job.outputs)
        self.q, self.k, self.v, self.drops = q, k, v, bool(dropout)
        self.batches, (self.heads, self.queries, self.width) = math.prod(q.shape[:-3]), q.shape[-3:]
        self.key_heads, self.keys, self.value_width = v.shape[-3:]
        numbers = struct.pack("3d", scale, dropout, 1 / (1 - dropout) if dropout < 1 else 0)
        self.fields: Fields = [
            *(*_heads(q, k, v, out), log_total, key),
            *(*_heads(g, *(job.outputs if saved else [None] * 3)), g_log_total),
            *(self.batches, self.heads, self.key_heads, self.queries, self.keys, self.width, self.value_width),
            *(int(bool(causal)), *struct.unpack("3q", numbers)),
        ]

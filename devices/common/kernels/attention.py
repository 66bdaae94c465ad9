"""The struct of attention.h, and the calls that the attention kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minigrad.base.meta import Meta
from minigrad.base.window import Window
from minigrad.devices.common.planned import Job

FOLLOWS = {"attention": (0,), "attention_grad": (4, 5, 6)}  # the result lies as q does, and each gradient as its input


def accepts(*inputs: Any, scale: float, mask_grad: bool = False, **_: Any) -> bool | str:
    """The inputs of both ops end with q, k, v, the mask and the random key."""
    if inputs[-2] is not None or mask_grad:
        return "it takes no mask"
    return 1e-30 < scale < 1e30 or "it takes a positive scale"


def can_read(x: Window, metas: Sequence[Meta], *, unit: int = 1) -> bool:
    """Rows must be contiguous and start on multiples of `unit` elements, and the batch axes must form one."""
    if x.ndim < metas[0].ndim:  # a number for each row, or the key
        return x.is_contiguous
    try:
        _heads(x)
    except ValueError:
        return False
    return (x.strides[-1] == 1 or x.shape[-1] == 1) and all(n % unit == 0 for n in (*x.strides[:-1], x.offset))


def _heads(x: Window | None) -> dict[str, Any] | None:
    if x is None:
        return None
    batch, head, row, _ = x.reshape(-1, *x.shape[-3:]).strides
    return {"at": x, "batch": batch, "head": head, "row": row}


class Attention:
    """For `attention` and `attention_grad`."""

    def __init__(self, job: Job, *, causal: bool, scale: float, dropout: float, **_: Any) -> None:
        *saved, q, k, v, _mask, self.key = job.inputs
        g, g_log_total, out, log_total = saved or (None, None, *job.outputs)
        self.g_log_total, self.log_total = g_log_total, log_total
        self.q, self.k, self.v, self.out, self.g = map(_heads, (q, k, v, out, g))
        self.dq, self.dk, self.dv = map(_heads, job.outputs if saved else [None] * 3)
        self.batches, (self.heads, self.queries, self.width) = math.prod(q.shape[:-3]), q.shape[-3:]
        self.key_heads, self.keys, self.value_width = v.shape[-3:]
        self.causal, self.scale, self.dropout = bool(causal), scale, dropout
        self.boost = 1 / (1 - dropout) if dropout < 1 else 0

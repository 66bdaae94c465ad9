"""The struct of cached_attention.h, and the calls that its kernels take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.base.window import Window
from minigrad.devices.common.kernel_source import number_type
from minigrad.devices.common.planned import Job


def accepts(q: Meta, k: Meta, v: Meta, positions: Meta, *, scale: float) -> bool | str:
    """The dtypes that both devices take."""
    takes = q.dtype is not dtypes.float64 and positions.dtype is dtypes.int64
    return takes or "it takes float32 or halves, and int64 positions"


def can_read(x: Window, metas: Sequence[Meta], *, piece_bytes: int = 1) -> bool:
    """Each head must be contiguous, and start on a multiple of `piece_bytes`."""
    if x.ndim == 2:  # the positions
        return True
    is_aligned = all(n * x.dtype.itemsize % piece_bytes == 0 for n in (*x.strides[:3], x.offset))
    return is_aligned and (x.strides[3] == 1 or x.shape[3] == 1)


def _tokens(x: Window) -> dict[str, Any]:
    return {"at": x, "batch": x.strides[0], "token": x.strides[1], "head": x.strides[2]}


class CachedAttention:
    def __init__(self, job: Job, scale: float) -> None:
        (q, k, v, self.positions), (self.out,) = job.inputs, job.outputs
        self.q, self.k, self.v = map(_tokens, (q, k, v))
        self.position_batch, self.position_token = self.positions.strides
        (self.batches, self.queries, self.heads), (self.keys, self.key_heads, self.width) = q.shape[:3], k.shape[1:]
        self.scale, self.type = scale, number_type("T", q.dtype)

"""weight_only.h and cached_attention.h filled in: the two kernels that a model spends its time in as it writes."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.devices.common import arguments
from minigrad.devices.common.arguments import Fields
from minigrad.devices.common.routine import Job, Source, Window
from minigrad.ops.quantize import BITS


class WeightOnly:
    def __init__(self, job: Job) -> None:
        (x, q, scale, bias), (out,) = job.inputs, job.outputs
        (self.n, self.bytes), self.k, self.bits = q.shape, x.shape[-1], BITS[q.dtype]
        self.m, self.groups = x.numel // self.k, math.prod(scale.shape[1:])
        self.group = self.k // self.groups
        self.fields: Fields = [x, q, scale, bias, out, self.m, self.n, self.k, self.bytes, self.group, self.groups]

    def comes_in_runs_of(self, length: int) -> bool:
        """Do that many neighbouring bytes always hold whole columns with one scale for each part?"""
        return self.bytes * 8 == self.k * self.bits and self.bytes % length == 0 and self.group % length == 0

    def source(self, *types: str, **flags: int) -> Source:
        return arguments.source("weight_only", *types, bits=self.bits, grouped=self.groups > 1, **flags)

    @staticmethod
    def accepts(x: Meta, *others: Meta | None) -> bool | str:
        return x.dtype is dtypes.float32 or f"it takes float32, not {x.dtype}"


class CachedAttention:
    def __init__(self, job: Job, scale: float) -> None:
        (q, k, v, positions), (out,) = job.inputs, job.outputs
        self.dtype, self.width, self.queries = q.dtype, q.shape[3], math.prod(q.shape[:3])
        self.fields: Fields = [
            *(field for x in (q, k, v) for field in (x, *x.strides[:3])),
            *(out, positions, *positions.strides, *q.shape[:3], *k.shape[1:]),
            *struct.unpack("q", struct.pack("d", scale)),
        ]

    def source(self, **flags: int) -> Source:
        return arguments.source("cached_attention", arguments.number_type("T", self.dtype), **flags)

    @staticmethod
    def accepts(q: Meta, k: Meta, v: Meta, positions: Meta, *, scale: float) -> bool | str:
        return (q.dtype is not dtypes.float64 and positions.dtype is dtypes.int64) or (
            "it takes float32 or halves, and int64 positions"
        )

    @staticmethod
    def can_read(x: Window, metas: Sequence[Meta], *, piece_bytes: int = 1) -> bool:
        """Each head must be contiguous, and start on a multiple of `piece_bytes`."""
        starts = (*(stride * x.dtype.itemsize for stride in x.strides[:3]), x.alignment)
        return x.meta.ndim == 2 or (
            x.strides[3] in (0, 1)[x.shape[3] > 1 :] and not any(n % piece_bytes for n in starts)
        )

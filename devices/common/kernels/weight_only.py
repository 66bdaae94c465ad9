"""The struct of weight_only.h, and the calls that its kernels take."""

from __future__ import annotations

import math

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.devices.common.planned import Job
from minigrad.ops.quantize import BITS


def accepts(x: Meta, *others: Meta | None) -> bool | str:
    """The dtype that both devices take."""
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

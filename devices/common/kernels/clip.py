"""The struct of clip.h, for clip and clip_grad."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minigrad.base.window import Window
from minigrad.compiler.printer import memory_type
from minigrad.devices.common.kernel_source import bits_of, number_type
from minigrad.devices.common.kernels.axes import Axes
from minigrad.devices.common.planned import Job


class Clip:
    def __init__(self, job: Job) -> None:
        (*upstream, self.x, low, high), (self.out,) = job.inputs, job.outputs
        self.g, self.function = upstream[0] if upstream else None, "clip_grad" if upstream else "clip"
        self.operands, shape, dtype = (self.out, self.x, self.g, low, high), self.out.shape, self.out.dtype
        order = sorted(range(len(shape)), key=lambda d: -self.out.strides[d])
        strides = [x.expand(shape).strides if isinstance(x, Window) else (0,) * len(shape) for x in self.operands]
        self.axes = Axes(*(tuple(column[d] for d in order) for column in (shape, *strides)))
        self.types = number_type("T", dtype), f"typedef {memory_type(self.x.dtype)} X;"

        def bound(given: Any, absent: float) -> dict[str, Any]:
            if isinstance(given, Window):
                return {"at": given, "word": 0}
            return {"at": None, "word": bits_of(absent if given is None else given, dtype)}

        limits = None if dtype.is_floating_point else np.iinfo(dtype.numpy)
        self.low = bound(low, limits.min if limits else -math.inf)
        self.high = bound(high, limits.max if limits else math.inf)

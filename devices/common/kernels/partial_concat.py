"""The struct of partial_concat.h, for partial_concat and its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minigrad.base.window import Window
from minigrad.devices.common.kernel_source import bits_type
from minigrad.devices.common.planned import Job
from minigrad.ops.partial_concat import window


class Concat:
    """For the gradient, `wanted` says which inputs the results belong to. T has up to `widest_unit` bytes."""

    def __init__(self, job: Job, start: int, length: int, wanted: Sequence[int] | None, widest_unit: int) -> None:
        self.function = "partial_concat" if wanted is None else "partial_concat_grad"
        parts: list[Window] = job.inputs if wanted is None else job.outputs
        joined: Window = job.outputs[0] if wanted is None else job.inputs[0]
        (self.rows, width), itemsize, matrices = parts[0].shape, joined.dtype.itemsize, (joined, *parts)
        sizes, unit = (width, *window(width, start, length)), itemsize
        if all(x.strides[1] == 1 for x in matrices):
            lengths = (itemsize * n for n in (*sizes, *(x.strides[0] for x in matrices)))
            unit = max(itemsize, math.gcd(*lengths, *(x.alignment(widest_unit) for x in matrices)))
        self.type, items = bits_type("T", unit), unit // itemsize
        self.width, self.start, self.length = (size // items for size in sizes)

        def matrix(x: Window) -> dict[str, Any]:
            return {"at": x, "row_stride": x.strides[0] // items, "column_stride": x.strides[1]}

        numbered = zip(parts, wanted or range(len(parts)), strict=True)
        self.joined, self.parts = matrix(joined), [{"matrix": matrix(x), "place": n * self.length} for x, n in numbered]

    @property
    def count(self) -> int:
        return len(self.parts)

"""The structs of rope.h, for rope, rope_grad and rope_table_grad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Shape
from minigrad.base.window import Window
from minigrad.devices.common.kernel_source import number_type
from minigrad.devices.common.planned import Job
from minigrad.ops import rope


def _heads(xs: Sequence[Window]) -> list[dict[str, Any]]:
    return [{"at": x, "heads": x.shape[2], "strides": x.strides} for x in xs]


def table_strides(table: Window) -> Shape:
    """Those of the table as [B, P, W]. Of the two middle axes of four, one has size 1 and so stride 0."""
    strides = table.strides
    return (0, *strides) if len(strides) == 2 else (strides[0], strides[1] + strides[2], strides[3])


class Rope:
    def __init__(self, job: Job, options: rope.Options, backward: bool) -> None:
        sin, cos, ids, *xs = job.inputs
        self.x, self.y, self.width = _heads(xs), job.outputs, options.sizes(xs[0].meta)[2]
        self.outer, self.inner, _, self.features = xs[0].shape
        self.adjacent, self.time_major, self.backward = options.pairing == "adjacent", options.time_major, backward
        self.types = number_type("T", xs[0].dtype), number_type("Table", (sin or xs[0]).dtype)
        self.sin, self.cos = (table and {"at": table, "strides": table_strides(table)} for table in (sin, cos))
        self.table_width = sin.shape[-1] if sin else 0
        self.turns = job.constant(rope.frequencies(options.base, self.width)) if self.width and not sin else None
        self.ids = ids and {"at": ids, "bytes": -1 if ids.dtype is dtypes.uint8 else ids.dtype.itemsize}
        self.id_strides = ids and (0, 0, *ids.strides)[-2:]
        self.id_limit = rope.table_shape(sin.meta)[1] if sin else rope.POSITION_LIMIT
        if ids:
            allowed = f"be in [0, {self.id_limit - 1}]" if sin else "not be negative, nor reach 2^62"
            job.bad_index = f"rope: a position id is out of range: it must {allowed}"


class RopeTables:
    def __init__(self, job: Job, options: rope.Options) -> None:
        self.g, self.x, (self.d_sin, self.d_cos) = _heads(job.inputs[::2]), _heads(job.inputs[1::2]), job.outputs
        (self.outer, self.inner, self.width), self.adjacent = self.d_sin.shape, options.pairing == "adjacent"
        self.types = number_type("T", job.inputs[0].dtype), number_type("Table", job.inputs[0].dtype)

"""The struct of rows.h, and the calls that its kernels take."""

from __future__ import annotations

from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.devices.common.planned import Job

SUMMED = {dtypes.int64: "uint64_t", dtypes.float32: "float", dtypes.float64: "double"}  # unsigned sums wrap alike


def accepts(first: Meta, ids: Meta, *rows: Meta, **attrs: Any) -> bool | str:
    """The ids that both devices take."""
    return ids.dtype is dtypes.int64 or "it takes int64 ids"


class Rows:
    def __init__(self, op: str, job: Job) -> None:
        (first, self.ids, *rest), (self.out,) = job.inputs, job.outputs
        self.table = None if op == "add_rows" else first
        self.rows = first if op == "add_rows" else rest[0] if rest else None
        table, self.id_count = self.table or self.out, self.ids.numel
        self.count = table.shape[0] if table.shape else 1
        self.row_bytes = table.meta.nbytes // self.count
        self.type = f"typedef {SUMMED[first.dtype] if op == 'add_rows' else 'float'} T;"

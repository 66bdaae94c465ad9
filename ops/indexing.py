"""Picking and placing rows by number. Advanced indexing, gather and embedding are all made of these.

The row ops trust their ids: whoever calls them passes user input through `check_index` first.
"""

import functools
from typing import Any

import numpy as np

from minigrad.base import dtypes, replaced
from minigrad.ops.common import accumulator, checked_ids, positions, require_ids, require_tensors, where, wide, zeros
from minigrad.ops.define import IDS, Context, Meta, Sample, Shape, Tensor, apply, composite, inputs_at, primitive
from minigrad.ops.reduction import SUMMED

_FLAT_ELEMENTS = 1 << 22  # beyond this, a position for each element takes too much memory

take_rows, add_rows, put_rows = (functools.partial(apply, name) for name in ("take_rows", "add_rows", "put_rows"))


# In a fused kernel a bad id raises the step's `fault` flag and becomes 0, so nothing strays out of bounds.
@primitive("check_index", kind="elementwise", dtypes=dtypes.INTEGERS, checks_indices=True)
class CheckIndex:
    def infer_meta(ids: Meta, *, low: int, high: int) -> Meta:
        require_ids("check_index", ids=ids)
        if ids.numel and low >= high:
            raise IndexError("index: cannot pick from an axis of size 0")
        return ids

    def forward(xp: Any, ids: Any, *, low: int, high: int) -> Any:
        bad = (ids < low) | (ids >= high)
        if bad.any():
            raise IndexError(f"index {int(ids[bad].ravel()[0])} is out of range: it must be in [{low}, {high - 1}]")
        return ids

    expression = "mg_check_index({0}, {low}, {high}, fault)"


@primitive("take_rows", picks_from=0, only_moves=True, saves=inputs_at(1))
class TakeRows:
    def infer_meta(table: Meta, ids: Meta) -> Meta:
        require_ids("take_rows", ids=ids)
        return table.with_shape(ids.shape + table.shape[1:])

    def forward(xp: Any, table: Any, ids: Any) -> Any:
        if table.flags.c_contiguous and table.size and ids.size:  # `take` is quicker, but would copy any other table
            return table.take(ids, 0)
        return table[ids.ravel()].reshape(ids.shape + table.shape[1:])

    backward = lambda ctx, g: add_rows(wide(g), ctx.inputs[1], count=ctx.metas[0].shape[0])
    samples = [Sample((3, 2), IDS)]


# A table of `count` zero rows, with each of `rows` added at its id.
@primitive("add_rows", dtypes=SUMMED, saves=inputs_at(1))
class AddRows:
    def infer_meta(rows: Meta, ids: Meta, *, count: int) -> Meta:
        require_ids("add_rows", ids=ids)
        if rows.dtype not in SUMMED:
            raise TypeError(f"add_rows: rows must be int64, floating-point or complex, got {rows}")
        if rows.shape[: ids.ndim] != ids.shape:
            raise ValueError(f"add_rows: rows of shape {rows.shape} do not start with the ids' shape {ids.shape}")
        return rows.with_shape((count, *rows.shape[ids.ndim :]))

    def forward(xp: Any, rows: Any, ids: Any, *, count: int) -> Any:
        if rows.dtype.kind == "c":  # CuPy adds only real numbers at indices
            real, imag = (AddRows.forward(xp, part, ids, count=count) for part in (rows.real, rows.imag))
            return (real + 1j * imag).astype(rows.dtype)
        if rows.dtype == np.int64:  # nor signed ones of 64 bits; unsigned ones wrap to the same sum
            return AddRows.forward(xp, rows.astype(np.uint64), ids, count=count).view(np.int64)
        table = xp.zeros((count, *rows.shape[ids.ndim :]), rows.dtype)
        if xp is np and 0 < rows.size <= _FLAT_ELEMENTS:  # NumPy adds at flat positions several times as fast
            width = rows.size // ids.size
            flat = ids.reshape(-1, 1).astype(np.int64) * width + np.arange(width)
            np.add.at(table.ravel(), flat.ravel(), rows.ravel())
        elif rows.size:
            xp.add.at(table, ids.ravel(), rows.reshape(ids.size, *table.shape[1:]))
        return table

    backward = lambda ctx, g: take_rows(g, ctx.inputs[1])
    flops = lambda rows, ids, *, count: rows.numel


# `table` with each of `rows` added at its id.
@composite("index_add", dtypes=dtypes.ALL, saves=inputs_at(1), samples=[Sample((3, 2), IDS, (2, 2, 2))])
class IndexAdd:
    def infer_meta(table: Meta, ids: Meta, rows: Meta) -> Meta:
        if rows != TakeRows.infer_meta(table, ids):
            raise ValueError(f"index_add: expected rows {TakeRows.infer_meta(table, ids)}, got {rows}")
        return table

    forward = lambda table, ids, rows: added(table, ids, rows)
    backward = lambda ctx, g: (g, None, take_rows(g, ctx.inputs[1]) if ctx.needs[2] else None)
    flops = lambda table, ids, rows: rows.numel


def added(table: Tensor, ids: Tensor, rows: Tensor, alpha: float = 1) -> Tensor:
    return wide(table).add(add_rows(accumulator(rows), ids, count=len(table)), alpha=alpha).to(table.dtype)


# `table` with some rows replaced. Where an id repeats, its last row wins; on a GPU, each element of any of its rows.
@primitive("put_rows", saves=inputs_at(1), only_moves=True, samples=[Sample((3, 2), IDS[0], (2, 2))])
class PutRows:
    def infer_meta(table: Meta, ids: Meta, rows: Meta) -> Meta:
        if rows != TakeRows.infer_meta(table, ids):
            raise ValueError(f"put_rows: expected rows {TakeRows.infer_meta(table, ids)}, got {rows}")
        return table

    def forward(xp: Any, table: Any, ids: Any, rows: Any) -> Any:
        result = table.copy()
        if rows.size:
            result[ids.ravel()] = rows.reshape(ids.size, *table.shape[1:])
        return result

    def backward(ctx: Context, g: Tensor) -> tuple[Any, ...]:
        ids = ctx.inputs[1]
        rest = put_rows(g, ids, zeros(ctx.metas[2])) if ctx.needs[0] else None
        return rest, None, (take_rows(g, ids) if ctx.needs[2] else None)


# `x[i]` for a 0-d tensor i. It aliases as it does for an integer, though its data is a copy.
@composite("pick", dtypes=dtypes.ALL)
class Pick:
    infer_meta = lambda x, *, dim, index: x.with_shape(replaced(x.shape, dim))
    forward = lambda x, *, dim, index: take_rows(x.movedim(dim, 0), index)
    relayout = lambda layout, shape, dim, index: layout.slice(shape, dim, 0, 1)
    write_back = lambda base, new, *, dim, index: put_rows(base.movedim(dim, 0), index, new).movedim(0, dim)
    samples = [Sample((3, 2), np.array(1), call=lambda x, i: x[i])]


def flat_ids(index: Tensor, shape: Shape, dim: int) -> Tensor:
    """The row-major positions, in a tensor of `shape`, that gathering along `dim` reads."""
    flat = zeros(index.meta.with_dtype(dtypes.int64))
    for d, size in enumerate(shape):
        flat = flat * size + (checked_ids(index, size) if d == dim else positions(index.shape, d, index.device))
    return flat


@composite("gather", dtypes=dtypes.ALL, picks_from=0)
class Gather:
    def infer_meta(x: Meta, index: Meta, *, dim: int) -> Meta:
        require_ids("gather", index=index)
        if index.ndim != x.ndim or any(d != dim and index.shape[d] > x.shape[d] for d in range(x.ndim)):
            raise ValueError(f"gather: an index of shape {index.shape} does not fit {x.shape} along axis {dim}")
        return x.with_shape(index.shape)

    forward = lambda x, index, *, dim: take_rows(x.flatten(), flat_ids(index, x.shape, dim))
    samples = [Sample((2, 3), IDS, dim=1)]


@composite("embedding", dtypes=dtypes.ALL, picks_from=1, samples=[Sample(IDS, (3, 2), padding_idx=None)])
class Embedding:
    def infer_meta(ids: Meta, weight: Meta, *, padding_idx: int | None) -> Meta:
        require_ids("embedding", ids=ids)
        require_tensors("embedding", weight=weight)
        if weight.ndim != 2:
            raise ValueError(f"embedding: weight must be [count, width], got {weight}")
        if padding_idx is not None and not -weight.shape[0] <= padding_idx < weight.shape[0]:
            raise ValueError(f"embedding: padding_idx {padding_idx} is not one of the {weight.shape[0]} rows")
        return weight.with_shape((*ids.shape, weight.shape[1]))

    def forward(ids: Tensor, weight: Tensor, *, padding_idx: int | None) -> Tensor:
        rows = take_rows(weight, checked_ids(ids, len(weight)))
        if padding_idx is None:
            return rows
        return where((ids == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)

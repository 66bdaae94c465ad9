"""Lowering a reduction: the reduced axes are moved to the end, so that each result comes from one row.

Threads share out the rows, so a few long rows would leave most of them idle. Those are reduced in stages: first in
chunks, and then the chunks' results.

>>> from minigrad.compiler.builder import Builder
>>> from minigrad.compiler.lower import lower
>>> g = Builder()
>>> lower(g.graph(g.call("sum", g.input(65536), dims=(0,)))).work
[%1: float32[16] = row sum(%0), %1: float32[1] = row sum(%1)]

A sum over the leading axes, such as a bias's gradient, starts with a *column reduction*, which combines each run of
neighbouring rows into one. That walks the operand in its own order, so it can join the kernel that computes it.

>>> lower(g.graph(g.call("sum", g.input(256, 64), dims=(0,)))).work
[%3: float32[1024] = column sum(%2), %3: float32[1, 64] = row sum(%3)]
"""

from __future__ import annotations

import contextlib
import functools
import math

from minigrad.base import dtypes
from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Meta, Shape
from minigrad.compiler.expr import Expr, GraphBuffer, constant, load, nests, numbers_in
from minigrad.compiler.graph import Node
from minigrad.compiler.lazy import Lazy, Lowering
from minigrad.compiler.loops import Loop, repeated
from minigrad.compiler.lower_concat import joined


def lower_reduction(state: Lowering, node: Node) -> Lazy:
    """Add a loop for each stage, and return a load of the last one's result."""
    (var,), (out,), dims = node.operands, node.outputs, node.attrs["dims"]
    assert node.op.identity is not None
    shape, rows, columns = var.meta.shape, out.meta.numel, var.meta.numel // out.meta.numel
    identity = constant(node.op.identity(out.meta.dtype), out.meta.dtype)
    if columns <= 1:
        return state.get(var) if columns else Lazy(identity)
    order = (*(dim for dim in range(len(shape)) if dim not in dims), *dims)
    across = max(dim for dim, size in enumerate(shape) if size > 1) not in dims  # neighbouring rows are adjacent

    def reduce(body: Expr, result: Meta, length: int, why: str) -> Expr:
        numbers, buffer = numbers_in(node.attrs), GraphBuffer(result, why, var=out)
        expr = Expr("reduce", result.dtype, (body, identity), node.op.name, node.op, numbers, label=out.name)
        store = repeated(Layout.contiguous(result.numel), length)
        state.work.append(Loop(expr, result.numel * length, length, buffer, store, lazy.origins | {node.origin}))
        return load(buffer)

    if across and (combined := _reduce_columns(state, node, identity)):
        columns = combined.meta.numel // rows
        lazy = Lazy(load(combined).relaid(functools.partial(_swap_leading, (columns, rows, 1))))
    else:
        lazy = state.view(var, lambda layout: layout.permute(shape, order))
    while split := _chunked(lazy.expr, rows, columns, across, identity):
        body, parts, chunk = split
        if across:
            body = body.relaid(functools.partial(_swap_leading, (rows, parts, chunk)))
        partial = Meta((rows * parts,), dtypes.widened(out.meta.dtype), out.meta.device)
        body = reduce(body, partial, chunk, "{} is a long reduction, which runs in stages")
        lazy = Lazy(body.relaid(functools.partial(_swap_leading, (parts, rows, 1))) if across else body)
        columns = parts
    return Lazy(reduce(lazy.expr, out.meta, columns, "{} is a reduction, complete only at the end of its row"))


def _reduce_columns(state: Lowering, node: Node, identity: Expr) -> GraphBuffer | None:
    """Add a column reduction and return its buffer, if the node and the backend allow one."""
    (var,), (out,), dims = node.operands, node.outputs, node.attrs["dims"]
    lazy, width, rows = state.get(var), out.meta.numel, var.meta.numel // out.meta.numel
    if math.prod(var.meta.shape[: max(dims) + 1]) != rows or not out.meta.dtype.is_floating_point:
        return None
    ideal, cuts = state.backends(out.meta.device).rows_to_combine(rows, width), lazy.expr.cuts() | {width}
    choices = [n for n in range(max(2, ideal // 2), 2 * ideal) if rows % n == 0 and nests(cuts | {n * width})]
    if not choices or (run := _nearest(choices, ideal)) == rows:
        return None
    partial = Meta((rows // run * width,), dtypes.widened(out.meta.dtype), out.meta.device)
    buffer = GraphBuffer(partial, "{} combines many rows, which it does in stages", var=out)
    expr = Expr("column_reduce", partial.dtype, (lazy.expr, identity), node.op.name, node.op, numbers_in(node.attrs))
    store = Layout.of([(rows // run, width), (run, 0), (width, 1)])
    state.work.append(Loop(expr, var.meta.numel, width, buffer, store, lazy.origins | {node.origin}))
    return buffer


def _chunked(expr: Expr, rows: int, columns: int, across: bool, identity: Expr) -> tuple[Expr, int, int] | None:
    """The expression, the chunks a row and their length, if the rows should be cut into chunks."""
    if columns <= (256 if across and rows < 2**16 else 2**14 if rows < 128 else 2**17):
        return None
    ideal, cuts = (64 if across else 4096), expr.cuts() | {columns}
    if lengths := [n for n in range(ideal // 4, ideal * 2 + 1) if columns % n == 0 and nests(cuts | {n})]:
        chunk = _nearest(lengths, ideal)
        return expr, columns // chunk, chunk
    parts = -(-columns // ideal)  # no divisor: pad the rows with the identity
    with contextlib.suppress(NotStridedError):
        padding = identity, (rows, parts * ideal - columns), columns
        padded = joined([(expr, (rows, columns), 0), padding], 1, (rows, parts * ideal))
        if nests(padded.cuts() | {ideal}):
            return padded, parts, ideal
    return None


def _nearest(choices: list[int], ideal: int) -> int:
    return min(choices, key=lambda n: abs(math.log(n / ideal)))


def _swap_leading(shape: Shape, layout: Layout) -> Layout:
    return layout.permute(shape, (1, 0, 2))

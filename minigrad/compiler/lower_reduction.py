"""Lowering a reduction: the reduced axes are moved to the end, so that each result comes from one row.

Threads share out the rows, so a few long rows would leave most of them idle. Those are reduced in stages: first in
chunks, and then the chunks' results. The buffers of both stages are named after the result.

>>> from minigrad.compiler.graph import Builder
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
import math
from typing import TYPE_CHECKING, Any

from minigrad.base import Layout, Meta, NotStridedError, dtypes
from minigrad.compiler.expr import Expr, GraphBuffer, Loop, constant, joined, load, nests, numbers_in, repeated
from minigrad.compiler.graph import Node

if TYPE_CHECKING:
    from minigrad.compiler.lower import Lowering


def lower_reduction(state: Lowering, node: Node) -> Expr:
    """Add a loop for each stage, and return a load of the last one's result."""
    (var,), (out,), dims = node.operands, node.outputs, node.attrs["dims"]
    assert node.op.identity is not None
    shape, rows, columns = var.meta.shape, out.meta.numel, var.meta.numel // out.meta.numel
    identity = constant(node.op.identity(out.meta.dtype), out.meta.dtype)
    if columns <= 1:
        return state.get(var) if columns else identity
    order = (*(dim for dim in range(len(shape)) if dim not in dims), *dims)
    across = max(dim for dim, size in enumerate(shape) if size > 1) not in dims  # neighbouring rows are adjacent

    def stage(kind: Any, body: Expr, result: Meta, store: Layout, length: int, why: str) -> Expr:
        """Add a loop over rows of this length, and return a load of its result."""
        buffer, origins = (
            GraphBuffer(result, why, is_partial=across and result is not out.meta, var=out),
            body.origins | {node.origin},
        )
        expr = Expr(kind, result.dtype, (body, identity), node.op.name, node.op, numbers_in(node.attrs))
        state.work.append(Loop(buffer, expr._replace(label=out.name, origins=origins), store, length))
        return load(buffer)

    def reduce_rows(body: Expr, result: Meta, length: int, why: str) -> Expr:
        return stage("reduce", body, result, repeated(Layout.contiguous(result.numel), length), length, why)

    def partial(parts: int) -> Meta:
        return Meta((rows * parts,), dtypes.widened(out.meta.dtype), out.meta.device)

    if across and (run := _rows_to_combine(state, node)):
        columns //= run
        store, why = Layout.of([(columns, rows), (run, 0), (rows, 1)]), "{} combines many rows, which it does in stages"
        expr = _swapped(stage("column_reduce", state.get(var), partial(columns), store, rows, why), columns, rows)
    else:
        expr = state.view(var, lambda layout: layout.permute(shape, order))
    while split := _chunked(expr, rows, columns, across, identity):
        expr, columns, chunk = split
        expr = _swapped(expr, rows, columns, chunk) if across else expr
        expr = reduce_rows(expr, partial(columns), chunk, "{} is a long reduction, which runs in stages")
        expr = _swapped(expr, columns, rows) if across else expr
    return reduce_rows(expr, out.meta, columns, "{} is a reduction, complete only at the end of its row")


def _rows_to_combine(state: Lowering, node: Node) -> int | None:
    """How many of the operand's rows a column reduction should combine, if the node and the backend allow one."""
    (var,), (out,), dims = node.operands, node.outputs, node.attrs["dims"]
    expr, width, rows = state.get(var), out.meta.numel, var.meta.numel // out.meta.numel
    if math.prod(var.meta.shape[: max(dims) + 1]) != rows or not out.meta.dtype.is_floating_point:
        return None
    ideal, cuts = state.backends(out.meta.device).rows_to_combine(rows, width), expr.cuts() | {width}
    choices = [n for n in range(max(2, ideal // 2), 2 * ideal) if rows % n == 0 and nests(cuts | {n * width})]
    return run if choices and (run := _nearest(choices, ideal)) != rows else None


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


def _swapped(expr: Expr, outer: int, inner: int, chunk: int = 1) -> Expr:
    """Seen as an array of shape (outer, inner, chunk), with its first two axes swapped."""
    return expr.relaid(lambda layout: layout.permute((outer, inner, chunk), (1, 0, 2)))

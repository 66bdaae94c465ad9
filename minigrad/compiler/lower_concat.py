"""Lowering a concatenation: each element looks at its own position, and picks the piece that it lies in.

So a `cat` of a few pieces, as in rope, is an expression like any other and fuses with its neighbours. The loads of each
piece are masked, because outside the piece their positions may lie outside their buffers.

>>> from minigrad.compiler.builder import Builder
>>> from minigrad.compiler.lower import lower
>>> g = Builder()
>>> lower(g.graph(g.call("cat", g.input(3), g.call("exp", g.input(5)), dim=0))).work
[%3: float32[8] = cat(inside(index, 3, 8), exp(%1), %0)]
"""

from __future__ import annotations

import contextlib
import functools

from minigrad.base import dtypes
from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Shape
from minigrad.compiler.expr import Expr, GraphBuffer, constant, index, load, nests
from minigrad.compiler.graph import Node
from minigrad.compiler.lazy import Lazy, Lowering
from minigrad.compiler.loops import Loop

MASKED_PIECES = 4  # a cat of more pieces is stored piece by piece


def lower_concat(state: Lowering, node: Node) -> Lazy:
    """One expression if possible, and otherwise a loop for each piece."""
    meta, dim, pieces, start = node.outputs[0].meta, node.attrs["dim"], [], 0
    for var in node.operands:
        if var.meta.numel:
            pieces.append((state.view(var, functools.partial(_with_axes, var.meta.shape)), var.meta, start))
            start += var.meta.shape[dim]
    if len(pieces) <= MASKED_PIECES:
        with contextlib.suppress(NotStridedError):
            expr = joined([(lazy.expr, piece.shape, start) for lazy, piece, start in pieces], dim, meta.shape)
            return Lazy.made_by(node, expr, *(lazy for lazy, _, _ in pieces))
    buffer = GraphBuffer(meta, "the pieces of {} are stored one by one", var=node.outputs[0])
    for lazy, piece, start in pieces:
        window = Layout.contiguous(meta.numel).slice(meta.shape, dim, start, piece.shape[dim])
        state.work.append(Loop(lazy.expr, piece.numel, None, buffer, window, lazy.origins | {node.origin}))
    return Lazy(load(buffer))


def joined(pieces: list[tuple[Expr, Shape, int]], dim: int, shape: Shape) -> Expr:
    """One expression that picks among (expr, shape, start) pieces by the position along `dim`."""
    runs = [(size, int(d == dim)) for d, size in enumerate(shape)]
    position = index(Layout.of(runs), dtypes.int32 if shape[dim] < 2**31 else dtypes.int64)
    result = None
    for expr, piece, start in sorted(pieces, key=lambda piece: piece[0].kind != "constant"):
        bounds = (constant(bound, position.dtype) for bound in (start, start + piece[dim]))
        inside = Expr("in_range", dtypes.bool_, (position, *bounds), "inside", cost=1)
        shifted = expr.relaid(functools.partial(_stretch, piece, dim, -start, shape[dim])).masked(inside)
        if result is None or (expr.kind == "constant" and expr == result):
            result = shifted
        else:
            result = Expr("select", expr.dtype, (inside, shifted, result), "cat", cost=2 + shifted.cost + result.cost)
    if result is None or not nests(result.cuts()):
        raise NotStridedError
    return result


def _with_axes(shape: Shape, layout: Layout) -> Layout:
    """The layout itself. It raises NotStridedError if its loops do not split among these axes."""
    layout.split(shape)
    return layout


def _stretch(shape: Shape, dim: int, start: int, length: int, layout: Layout) -> Layout:
    """A slice that reaches beyond both ends of a piece, over the whole of the result."""
    return layout.slice(shape, dim, start, length)

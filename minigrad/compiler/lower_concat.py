"""Lowering `cat`, in one of three ways.

- A cat of a few pieces, as in rope, is one expression that picks among them, and fuses with its neighbours.
- That expression computes every piece for each element. So a cat that must be stored anyway gets a loop for each piece.
- A piece that is a call's result, as attention's dq, dk and dv can be, is stored in its place by that call.

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.lower import lower
>>> g = Builder()
>>> x = g.input(4, 4)
>>> both = g.call("cat", g.call("sin", x), g.call("cos", x), dim=1)
>>> lower(g.graph(g.call("matmul", x, both))).work
[%3: float32[4, 8] = sin(%0), %3: float32[4, 8] = cos(%0), %4: float32[4, 8] = call matmul(%0, %3)]
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Container
from typing import TYPE_CHECKING

from minigrad.base import Layout, NotStridedError, Shape, Window
from minigrad.base.layout import inverse
from minigrad.base.meta import contiguous_strides
from minigrad.compiler.expr import Expr, Loop, joined
from minigrad.compiler.graph import Graph, Node, Var
from minigrad.compiler.lower_call import load_window, new_window

if TYPE_CHECKING:
    from minigrad.compiler.lower import Lowering

MASKED_PIECES = 4  # a cat of more pieces is always stored piece by piece


def lower_concat(state: Lowering, node: Node) -> Expr:
    """The cat's expression, after any loops that store its pieces."""
    (out,), dim, pieces, start = node.outputs, node.attrs["dim"], [], 0
    for var in node.operands:
        if var.meta.numel:
            pieces.append((state.view(var, functools.partial(_with_axes, var.meta.shape)), var.meta.shape, start))
            start += var.meta.shape[dim]
    call, shape = state.only_called.get(out), out.meta.shape
    wants_loops = out in state.half_weights or (call and _share_a_launch([expr for expr, _, _ in pieces]))
    if len(pieces) <= MASKED_PIECES and not wants_loops and out not in state.begun_cats:
        with contextlib.suppress(NotStridedError):
            return joined(pieces, dim, shape).made_by(node.origin)
    kernel = call and state.backends(out.meta.device).kernel_for(call)
    strides = kernel.padded_strides(shape, call.metas) if call and kernel else contiguous_strides(shape)
    whole = new_window(out, strides, "the pieces of {} are stored one by one")
    if out in state.begun_cats:
        whole = Window(state.begun_cats[out], shape, out.meta.dtype)
    for expr, piece, start in pieces:
        place = whole.layout.slice(shape, dim, start, piece[dim])
        if (expr.buffer, expr.layout) != (whole.buffer, place):
            state.work.append(Loop(whole.buffer, expr.made_by(node.origin), place))
    return load_window(whole)


def _share_a_launch(pieces: list[Expr]) -> bool:
    """Loops do if they have one form, or if they read the same data and so become one kernel."""
    loads = [expr.loads() for expr in pieces]
    return len({expr.cost for expr in pieces}) == 1 or any(x.distinct > 1 for _, x in set.intersection(*loads))


def _with_axes(shape: Shape, layout: Layout) -> Layout:
    """The layout itself. It raises NotStridedError if its loops do not split among these axes."""
    layout.split(shape)
    return layout


def only_called(graph: Graph) -> dict[Var, Node]:
    """The values that no loop reads, each with the first call that does. Reshapes and transposes may come between."""
    calls: dict[Var, Node] = {}
    fused: set[Var] = set()
    for node in reversed(graph.nodes):
        out = node.outputs[0]
        if node.op.kind == "opaque":
            calls.update(dict.fromkeys(node.operands, node._replace(inputs=node.inputs[:2]) if node.body else node))
        elif (
            out in calls and out not in fused and node.op.kind == "view" and (out.meta.ndim == 2 or node.only_reshapes)
        ):
            calls[node.inputs[0]] = calls[out]
        else:
            fused.update(node.operands)
    return {var: call for var, call in calls.items() if var not in fused}


def pieces_from_calls(graph: Graph, stored: Container[Var]) -> dict[Var, tuple[Var, Layout]]:
    """For a call's result that should be stored straight into a cat: that cat, and the place in it.

    That holds for all pieces if one call makes the whole cat. In a cat that is `stored` anyway, it holds for each piece
    that has no other use.
    """
    makers, found = {var: node for node in graph.nodes for var in node.outputs}, dict[Var, tuple[Var, Layout]]()
    uses = Counter([*graph.outputs, *(var for node in graph.nodes for var in node.operands)])
    for cat in (node for node in graph.nodes if node.op.kind == "concat" and node.outputs[0].meta.numel):
        (whole,), dim, start, places, shared = cat.outputs, cat.attrs["dim"], 0, {}, set()
        with contextlib.suppress(NotStridedError):
            for var in cat.operands:
                place = Layout.row_major(whole.meta.shape).slice(whole.meta.shape, dim, start, var.meta.shape[dim])
                start, source, most_uses = start + var.meta.shape[dim], var, uses[var]
                while var.meta.numel and (node := makers.get(source)) and node.op.kind == "view":
                    if dims := node.op.name == "permute" and node.attrs["dims"]:
                        place = place.permute(source.meta.shape, inverse(dims))
                    elif not node.only_reshapes:
                        break
                    source, most_uses = node.inputs[0], max(most_uses, uses[node.inputs[0]])
                places[source] = whole, place
                if most_uses > 1:
                    shared.add(source)
            if (call := makers.get(source)) and len(cat.operands) == len(places) and places.keys() == {*call.outputs}:
                found |= places
            elif whole in stored:
                found |= {var: place for var, place in places.items() if var not in shared}
    return found

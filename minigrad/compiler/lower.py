"""Lowering: from a graph of ops to loops over buffers, and calls of the ops that cannot be fused.

The nodes are taken in order, and each is handled by its op's kind. Here the `exp` is cheap, so both of its readers
compute it again, and only the reduction and the result get loops:

>>> from minigrad.compiler.builder import Builder
>>> g = Builder()
>>> e = g.call("exp", g.input(4, 8))
>>> lower(g.graph(g.call("div", e, g.call("sum", e, dims=(1,))))).work
[%2: float32[4, 1] = row sum(exp(%0)), %3: float32[4, 8] = div(exp(%0), %2)]

Lowering stores generously, for instance after every reduction, because fusion then joins loops and drops the stores
that nobody needs.
"""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.layout import Layout
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.expr import Expr, GraphBuffer, apply, constant, index, load, nests
from minigrad.compiler.graph import Graph, Node, Origin, Var, without_dead_code
from minigrad.compiler.lazy import Lazy, Lowering
from minigrad.compiler.loops import ExternCall, Loop
from minigrad.compiler.lower_call import lower_call, lower_matmul_with_epilogue, window_of
from minigrad.compiler.lower_concat import lower_concat
from minigrad.compiler.lower_reduction import lower_reduction
from minigrad.core.modes import user_line
from minigrad.core.op import OPS

# The highest cost, in simple operations, at which an expression is...
RECOMPUTE_COST = 16  # computed again by each reader, provided that it loads at most one full-size tensor
TREE_COST = 64  # allowed to grow further
RESULT = "{} is wanted after the call"


def lower(graph: Graph, backends: Backends = own_backend) -> Lowering:
    """The work that computes a graph which has been through the passes, and a buffer for each input and output."""
    state, uses, results = Lowering(graph.inputs, backends), _count_uses(graph), set(graph.outputs)
    for node in graph.nodes:
        out, kind = node.outputs[0], node.op.kind
        if kind == "constant" or not any(var.meta.numel for var in node.outputs):
            for var in node.outputs:
                state.values[var] = Lazy(load(GraphBuffer(var.meta, constant=node.attrs.get("array"), var=var)))
        elif node.body:  # the passes have opened all the others
            lower_matmul_with_epilogue(state, node)
        elif kind in ("opaque", "transfer") or not _can_fuse(state, node):
            lower_call(state, node)
        elif kind == "view":
            state.views[out] = node
        else:
            lazy = _BY_KIND[kind](state, node)
            if (expr := lazy.expr).kind != "load":
                lazy = Lazy.made_by(node, expr._replace(label=out.name) if expr.args and out.name else expr, lazy)
            state.values[out] = lazy
            if why := RESULT if out in results else _reason_to_store(out, expr, uses[out]):
                state.store(out, why)
    state.outputs = [_own_buffer(state, var) for var in graph.outputs]
    # An empty result reads nothing, which can leave its operands unread.
    state.work = without_dead_code(state.work, state.outputs, reads_and_writes=operator.attrgetter("reads", "writes"))
    return state


def _can_fuse(state: Lowering, node: Node) -> bool:
    metas = [var.meta for var in (*node.outputs, *node.operands)]
    is_one_expression = len(node.outputs) == 1 and not any(x is None for x in node.inputs)
    return is_one_expression and state.can_compute(*metas) and state.backends(metas[0].device).fuses(node.op)


def _reason_to_store(var: Var, expr: Expr, uses: int) -> str | None:
    if expr.checks_indices:
        return "{} holds indices, which are checked before they are used"
    if expr.cost > TREE_COST:
        return "the expression for {} grew too long"
    if uses > 1:
        if var.meta.numel == 1 and expr.cost:  # so a chain of them, like the random counter, forms one kernel
            return "{} is a single number with several readers"
        large = sum(layout.distinct * 4 > var.meta.numel for _, layout in expr.loads())
        if large > 1 or expr.cost > RECOMPUTE_COST:
            return "{} is used more than once, and costs more to compute again than to read"
    return None


def _count_uses(graph: Graph) -> Counter[Var]:
    """How many ops read each value, looking through views. All calls count as one, since the first has it stored."""
    uses, called = Counter(graph.outputs), set()
    for node in reversed(graph.nodes):
        out, is_view, operands = node.outputs[0], node.op.kind == "view", node.operands
        if node.body:  # an addend counts as it would for the add
            uses[operands.pop()] += 1
        for var in set(operands):
            if node.op.kind == "opaque" or (is_view and out in called):
                called.add(var)
            if node.op.kind != "opaque":
                uses[var] += uses[out] if is_view else 1
    return uses + Counter(called)


def _own_buffer(state: Lowering, var: Var) -> GraphBuffer:
    """An output never stays in an input's memory, which the step may overwrite."""
    if not (buffer := state.buffer_of(var, RESULT)).is_input:
        return buffer
    own = GraphBuffer(var.meta, RESULT, var=var)
    state.work.append(copy(state, buffer, own))
    return own


def copy(state: Lowering, source: GraphBuffer, target: GraphBuffer) -> Loop | ExternCall:
    """The work that copies one buffer into another."""
    meta, origin = target.meta, Origin(-1, "copy", user_line())
    if meta.numel and state.can_compute(meta):
        return Loop(load(source), meta.numel, None, target, Layout.contiguous(meta.numel), frozenset([origin]))
    attrs = {"dtype": meta.dtype}
    node = Node(OPS["cast"], (), attrs, (), origin, meta.device.find_kernel("cast", [meta], attrs))
    return ExternCall(node, [window_of(load(source), meta)], [window_of(load(target), meta)], kernel=None)


def _lower_elementwise(state: Lowering, node: Node) -> Lazy:
    meta = node.outputs[0].meta

    def operand(x: Any) -> Lazy:
        if type(x) is not Var:
            dtype = dtypes.from_numpy(x.dtype) if isinstance(x, np.generic) else dtypes.result_type(meta, x)
            return Lazy(constant(x, dtypes.widened(dtype)))
        if x.meta.numel == meta.numel:
            return state.get(x)
        return state.view(x, lambda layout: layout.expand(x.meta.shape, meta.shape), broadcasts=True)

    parts = [operand(x) for x in node.inputs]
    if not nests(set().union(*(part.expr.cuts() for part in parts))):
        for var in node.operands:
            state.store(var, "{} is combined with a value whose views walk memory another way")
        parts = [operand(x) for x in node.inputs]
    return Lazy.made_by(node, apply(node.op, node.attrs, meta.dtype, tuple(part.expr for part in parts)), *parts)


def _lower_fill(state: Lowering, node: Node) -> Lazy:
    return Lazy(constant(node.attrs["value"], node.outputs[0].meta.dtype))


def _lower_index(state: Lowering, node: Node) -> Lazy:
    meta = node.outputs[0].meta
    return Lazy(index(Layout.contiguous(meta.numel), meta.dtype))


_BY_KIND = {
    "elementwise": _lower_elementwise,
    "fill": _lower_fill,
    "index": _lower_index,
    "concat": lower_concat,
    "reduction": lower_reduction,
}

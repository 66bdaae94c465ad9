"""Lowering: from a graph of ops to loops over buffers, and calls of the ops that cannot be fused.

Each value stays an expression for as long as it can. An elementwise op makes the expression larger, and a view changes
the layouts of its loads. Only `store` makes a loop, and it is always given a reason, which reports show. Here the `exp`
is cheap, so both of its readers compute it again, and only the reduction and the result get loops:

>>> from minigrad.compiler.graph import Builder
>>> g = Builder()
>>> e = g.call("exp", g.input(4, 8))
>>> lower(g.graph(g.call("div", e, g.call("sum", e, dims=(1,))))).work
[%2: float32[4, 1] = row sum(exp(%0)), %3: float32[4, 8] = div(exp(%0), %2)]

It stores generously, as after every reduction, because fusion then joins loops and drops the stores nobody needs.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from minigrad.base import Layout, Meta, NotStridedError, dtypes
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.expr import Expr, GraphBuffer, Loop, Relayout, apply, constant, index, load, nests
from minigrad.compiler.graph import Graph, Node, Origin, Var, without_dead_code
from minigrad.compiler.lower_call import lower_call, lower_matmul_with_epilogue, window_of
from minigrad.compiler.lower_concat import lower_concat, only_called, pieces_from_calls
from minigrad.compiler.lower_reduction import lower_reduction
from minigrad.compiler.native import ExternCall
from minigrad.core.op import OPS
from minigrad.core.switches import user_line

# The highest cost, in simple operations, at which an expression is...
BROADCAST_COST = 3  # computed again for each element that it is broadcast to
RECOMPUTE_COST = 16  # computed again by each reader, provided that it loads at most one full-size tensor
TREE_COST = 64  # allowed to grow further
RESULT = "{} is wanted after the call"


class Lowering:
    """The state of lowering a graph: the `work` so far, in program order, and what each Var now stands for."""

    def __init__(self, graph: Graph, backends: Backends) -> None:
        self.backends = backends
        self.work: list[Loop | ExternCall] = []
        self.inputs = {var: GraphBuffer(var.meta, is_input=True, var=var) for var in graph.inputs}
        self.outputs: list[GraphBuffer] = []
        self.values = {var: load(buffer) for var, buffer in self.inputs.items()}
        self.views: dict[Var, Node] = {}  # applied at each use, since what they look at may be stored meanwhile
        self.checks: set[Hashable] = {None}  # the index checks that calls have made; see NativeKernel.checks
        self.only_called = only_called(graph)
        self.pieces = pieces_from_calls(graph, self.only_called)
        self.begun_cats: dict[Var, GraphBuffer] = {}  # into which calls have stored such pieces
        self.half_weights = {graph.outputs[x.output] for x in graph.updates if x.rounds}  # the new values of those

    def can_compute(self, *metas: Meta) -> bool:
        """Can a compiled step work on all these without returning to Python?"""
        return all(self.backends(meta.device).computes_in(meta.dtype) for meta in metas)

    def chain(self, var: Var) -> list[Var]:
        """From the nearest value that is not a view, through the views, to `var`."""
        chain = [var]
        while chain[-1] not in self.values:
            chain.append(self.views[chain[-1]].operands[0])
        return chain[::-1]

    def get(self, var: Var) -> Expr:
        """The expression for `var`."""
        chain = self.chain(var)
        expr = self.values[chain[0]]
        for parent, view in itertools.pairwise(chain):
            expr = self.view(parent, self.views[view].relayout, view.meta.numel > parent.meta.numel, expr)
        return expr

    def view(self, var: Var, change: Relayout, broadcasts: bool = False, expr: Expr | None = None) -> Expr:
        """`var`, whose expression is `expr`, seen through a view. The view is pushed down to the loads if possible."""
        expr = expr or self.get(var)
        if broadcasts and expr.cost > BROADCAST_COST:
            return load(self.store(var, "{} is broadcast, and would be computed again for each copy")).relaid(change)
        try:
            return expr.relaid(change)
        except NotStridedError:
            return load(self.store(var, "no strides describe the view that is taken of {}")).relaid(change)

    def store(self, var: Var, why: str) -> GraphBuffer:
        """Give `var` a whole buffer, unless it has one. In `why`, {} stands for the value."""
        expr = self.get(var)
        buffer = expr.buffer
        if buffer is None or expr != load(buffer) or buffer.meta.numel != var.meta.numel:
            buffer = GraphBuffer(var.meta, why, var=var)
            self.work.append(Loop(buffer, expr, Layout.contiguous(var.meta.numel)))
        self.values[var] = load(buffer)
        return buffer


def lower(graph: Graph, backends: Backends = own_backend) -> Lowering:
    """The work that computes a graph which has been through the passes, and a buffer for each input and output."""
    state, uses, results = Lowering(graph, backends), _count_uses(graph), set(graph.outputs)
    for node in graph.nodes:
        out, kind = node.outputs[0], node.op.kind
        if kind == "constant" or not any(var.meta.numel for var in node.outputs):
            for var in node.outputs:
                state.values[var] = load(GraphBuffer(var.meta, constant=node.attrs.get("array"), var=var))
        elif node.body:  # the passes have opened all the others
            lower_matmul_with_epilogue(state, node)
        elif kind in ("opaque", "transfer") or not _can_fuse(state, node):
            lower_call(state, node)
        elif kind == "view":
            assert node.op.relayout is not None
            state.views[out] = node
        else:
            if (expr := _expression(state, node)).kind != "load":
                expr = expr.made_by(node.origin)
            state.values[out] = expr._replace(label=out.name) if out.name and expr.args and not expr.buffer else expr
            if why := RESULT if out in results else _reason_to_store(out, expr, uses[out]):
                state.store(out, why)
    for var in graph.outputs:
        if (buffer := state.store(var, RESULT)).is_input:  # whose memory the step may overwrite
            source, buffer = buffer, GraphBuffer(var.meta, RESULT, var=var)
            state.work.append(copy(state, source, buffer))
        state.outputs.append(buffer)
    # An empty result reads nothing, which can leave its operands unread.
    state.work = without_dead_code(state.work, state.outputs, sides=operator.attrgetter("reads", "writes"))
    return state


def _expression(state: Lowering, node: Node) -> Expr:
    meta = node.outputs[0].meta
    match node.op.kind:
        case "fill":
            return constant(node.attrs["value"], meta.dtype)
        case "index":
            return index(Layout.contiguous(meta.numel), meta.dtype)
        case "concat":
            return lower_concat(state, node)
        case "reduction":
            return lower_reduction(state, node)
    return _lower_elementwise(state, node)


def _can_fuse(state: Lowering, node: Node) -> bool:
    metas = [var.meta for var in (*node.outputs, *node.operands)]
    is_one_expression = len(node.outputs) == 1 and not any(x is None for x in node.inputs)
    return is_one_expression and state.can_compute(*metas) and state.backends(metas[0].device).fuses(node.op)


def _reason_to_store(var: Var, expr: Expr, uses: int) -> str | None:
    if expr.op and expr.op.checks_indices:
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


def copy(state: Lowering, source: GraphBuffer, target: GraphBuffer) -> Loop | ExternCall:
    """The work that copies one buffer into another."""
    meta, origin = target.meta, Origin(-1, "copy", user_line())
    if meta.numel and state.can_compute(meta):
        return Loop(target, load(source).made_by(origin), Layout.contiguous(meta.numel))
    attrs = {"dtype": meta.dtype}
    node = Node(OPS["cast"], (), attrs, (), origin, meta.device.find_kernel("cast", [meta], attrs))
    return ExternCall(node, [window_of(load(source), meta)], [window_of(load(target), meta)], kernel=None)


def _lower_elementwise(state: Lowering, node: Node) -> Expr:
    meta = node.outputs[0].meta

    def operand(x: Any) -> Expr:
        if type(x) is not Var:
            dtype = dtypes.from_numpy(x.dtype) if isinstance(x, np.generic) else dtypes.result_type(meta, x)
            return constant(x, dtypes.widened(dtype))
        if x.meta.numel == meta.numel:
            return state.get(x)
        return state.view(x, lambda layout: layout.expand(x.meta.shape, meta.shape), broadcasts=True)

    args = tuple(map(operand, node.inputs))
    if not nests(set().union(*(arg.cuts() for arg in args))):
        for var in node.operands:
            state.store(var, "{} is combined with a value whose views walk memory another way")
        args = tuple(map(operand, node.inputs))
    return apply(node.op, node.attrs, meta.dtype, args)

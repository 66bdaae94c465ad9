"""Lazy values: while a graph is lowered, each value stays an expression for as long as it can.

An elementwise op makes the expression larger, and a view changes the layouts of its loads. Neither moves any data. Only
`store` makes a loop, and it is always given a reason, which reports show. Afterwards the value is a plain load.

>>> from minigrad.compiler.builder import Builder
>>> g = Builder()
>>> x = g.input(2, 3)
>>> transposed = g.call("permute", x, dims=(1, 0))
>>> state = Lowering([x])
>>> state.views[transposed] = g.nodes[0]
>>> state.get(transposed).expr.layout.runs, state.work  # (size, stride) for each axis, and no loop yet
(((3, 1), (2, 3)), [])
>>> state.store(transposed, "a call reads {} from memory").expr.layout.runs, state.work
(((6, 1),), [%1: float32[3, 2] = %0])
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Meta
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.expr import Expr, GraphBuffer, load
from minigrad.compiler.graph import Node, Origin, Var
from minigrad.compiler.loops import ExternCall, Loop

BROADCAST_COST = 3  # up to this cost, an expression is computed again for each element that it is broadcast to
Relayout = Callable[[Layout], Layout]


class Lazy(NamedTuple):
    """An expression, and the user's ops that have gone into it."""

    expr: Expr
    origins: frozenset[Origin] = frozenset()

    @staticmethod
    def made_by(node: Node, expr: Expr, *parts: Lazy) -> Lazy:
        """The result of `node`, whose expression is built on these parts."""
        return Lazy(expr, frozenset([node.origin]).union(*(part.origins for part in parts)))

    def relaid(self, change: Relayout) -> Lazy:
        """A view of it."""
        return Lazy(self.expr.relaid(change), self.origins)


class Lowering:
    """The state of lowering a graph: the `work` so far, in program order, and what each Var now stands for."""

    def __init__(self, inputs: list[Var], backends: Backends = own_backend) -> None:
        self.backends = backends
        self.work: list[Loop | ExternCall] = []
        self.inputs = {var: GraphBuffer(var.meta, is_input=True, var=var) for var in inputs}
        self.outputs: list[GraphBuffer] = []
        self.values = {var: Lazy(load(buffer)) for var, buffer in self.inputs.items()}
        self.views: dict[Var, Node] = {}  # applied at each use, since what they look at may be stored meanwhile
        self.checks: set[Hashable] = {None}  # the index checks that calls have made; see NativeKernel.checks

    def can_compute(self, *metas: Meta) -> bool:
        """Can a compiled step work on all these without returning to Python?"""
        return all(self.backends(meta.device).computes_in(meta.dtype) for meta in metas)

    def chain(self, var: Var) -> list[Var]:
        """From the nearest value that is not a view, through the views, to `var`."""
        chain = [var]
        while chain[-1] not in self.values:
            chain.append(self.views[chain[-1]].operands[0])
        return chain[::-1]

    def relayout(self, view: Var) -> Relayout:
        """What a view does to a layout."""
        node = self.views[view]
        relayout = node.op.relayout
        assert relayout is not None
        return lambda layout: relayout(layout, node.inputs[0].meta.shape, **node.attrs)

    def get(self, var: Var) -> Lazy:
        """The expression for `var`."""
        chain = self.chain(var)
        lazy = self.values[chain[0]]
        for parent, view in itertools.pairwise(chain):
            lazy = self.view(parent, self.relayout(view), view.meta.numel > parent.meta.numel, lazy)
        return lazy

    def view(self, var: Var, change: Relayout, broadcasts: bool = False, lazy: Lazy | None = None) -> Lazy:
        """`var`, whose expression is `lazy`, seen through a view. The view is pushed down to the loads if possible."""
        lazy = lazy or self.get(var)
        if broadcasts and lazy.expr.cost > BROADCAST_COST:
            return self.store(var, "{} is broadcast, and would be computed again for each copy").relaid(change)
        try:
            return lazy.relaid(change)
        except NotStridedError:
            return self.store(var, "no strides describe the view that is taken of {}").relaid(change)

    def store(self, var: Var, why: str) -> Lazy:
        """Make `var` a plain load of a whole buffer, unless it is one. In `why`, {} stands for the value."""
        lazy, numel = self.get(var), var.meta.numel
        buffer = lazy.expr.buffer
        if buffer is None or lazy.expr != load(buffer) or buffer.meta.numel != numel:
            buffer = GraphBuffer(var.meta, why, var=var)
            self.work.append(Loop(lazy.expr, numel, None, buffer, Layout.contiguous(numel), lazy.origins))
        self.values[var] = Lazy(load(buffer))
        return self.values[var]

    def buffer_of(self, var: Var, why: str) -> GraphBuffer:
        """Store `var`, and return its buffer."""
        buffer = self.store(var, why).expr.buffer
        assert buffer is not None
        return buffer

"""Checking indices when an op is noted, so that a bad one raises at its line, before the Python goes on.

Ids and targets mostly come from outside, or from a few ops on integers. Those ops are cheap, so they run on the side.
An index that is computed from floats is left to the plan. So is one on a GPU, where a look would wait for the queue.
"""

from __future__ import annotations

import functools
from typing import Any

from minigrad.compiler.graph import Graph, Node, Var
from minigrad.core import dispatch, dtypes
from minigrad.core.device import Device
from minigrad.core.modes import Dispatched
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value
from minigrad.jit.dry_run import graph_of
from minigrad.jit.pending import Block, Pending, as_tensors, between_ops, evaluate
from minigrad.jit.recent import remember
from minigrad.jit.tapes import attrs_key

MAX_CHECKS = 256
_checks: dict[Any, Graph] = {}


@functools.cache
def has_queue(device: Device) -> bool:
    return type(device).synchronize is not Device.synchronize


class Indices:
    """Those of one piece."""

    def __init__(self, pending: Pending) -> None:
        self._pending, self._nodes, self._looked_at = pending, list[Node](), 0

    def check(self, call: Dispatched, inputs: list[Any]) -> None:
        pending, device = self._pending, call.metas[0].device
        if has_queue(device) or not device.holds_data or not (checks := _checks_in(call, inputs)).outputs:
            return
        self._nodes += filter(_is_on_integers, pending.nodes[self._looked_at :])
        self._looked_at = len(pending.nodes)
        values = (x for x in inputs if type(x) is Value)
        given = {own: pending.var(x) for own, x in zip(checks.inputs, values, strict=True) if _is_integer(own)}
        with between_ops(profiles=()):
            pending.known.update([*evaluate(self._nodes, pending.known, given.values())])
            known = {own: pending.known[var] for own, var in given.items() if var in pending.known}
            [*evaluate(checks.nodes, known, checks.outputs)]


def _checks_in(call: Dispatched, inputs: list[Any]) -> Graph:
    """The call's primitives on integers. The outputs are those of its checks."""
    op, _, attrs, metas = call
    key = op, attrs_key(attrs), *[x.meta if type(x) is Value else x for x in inputs]
    if (found := _checks.get(key)) is None:
        blank = as_tensors([Value(None, x.meta) if type(x) is Value else x for x in inputs])

        def parts() -> list[Tensor]:
            if op.composite:
                return dispatch.decompose(op, blank, attrs, metas, False)
            return [dispatch.apply(op.name, *blank, **attrs)]

        with between_ops():
            graph = graph_of(parts, [x for x in blank if isinstance(x, Tensor)]).graph
        nodes = [*filter(_is_on_integers, graph.nodes)]
        found = Graph(graph.inputs, nodes, [node.outputs[0] for node in nodes if node.origin.checks])
        remember(_checks, key, found, MAX_CHECKS)
    return found


def _is_integer(var: Var) -> bool:
    return var.meta.dtype.category <= dtypes.INTEGER


def _is_on_integers(node: Node) -> bool:
    if type(node) is Block or not (node.op.built_in and _is_integer(node.outputs[0])):
        return False
    return node.op.name != "all_reduce" and all(map(_is_integer, (*node.outputs, *node.operands)))

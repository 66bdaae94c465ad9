"""Looking at indices when an op is noted, so that a bad one can raise at its line, before the Python goes on.

Ids and targets mostly come from outside, or from cheap ops, which then run on the side. An index that comes out
of a layer is left to the plan. So is one on a GPU, where a look would wait for the queue.
"""

from __future__ import annotations

import bisect
import functools
from typing import Any

from minigrad.compiler.graph import Graph, Node, Var
from minigrad.core import dispatch, dtypes
from minigrad.core.device import Device
from minigrad.core.modes import Dispatched, modes
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value
from minigrad.jit import plan
from minigrad.jit.dry_run import graph_of
from minigrad.jit.methods import replaced_methods
from minigrad.jit.pending import Block, Pending, as_tensors, between_ops, evaluate
from minigrad.jit.recent import remember
from minigrad.jit.tapes import attrs_key

MAX_CHECKS = 256
MAX_FLOATS = 1 << 20  # that an op may compute on the side
_checks: dict[Any, Graph] = {}


@functools.cache
def has_queue(device: Device) -> bool:
    return type(device).synchronize is not Device.synchronize


def looks_bad(pending: Pending, call: Dispatched, inputs: list[Any]) -> bool:
    """Is an index out of range for the op's primitives? A user's kernel may still take it."""
    device = call.metas[0].device
    if call.op.composite and replaced_methods():  # it is opened, and its own check is looked at
        return False
    if has_queue(device) or not device.holds_data or not (checks := _checks_in(call, inputs)).outputs:
        return False
    pairs = zip(checks.inputs, (x for x in inputs if type(x) is Value), strict=True)
    given = {own: pending.var(x) for own, x in pairs if own.meta.dtype.category <= dtypes.INTEGER}
    try:
        with between_ops(profiles=()):
            for var in given.values():
                pending.known.update([*evaluate(_cheap_way_to(var, pending), pending.known, [var])])
            known = {own: pending.known[var] for own, var in given.items() if var in pending.known}
            [*evaluate(checks.nodes, known, checks.outputs)]
    except IndexError:
        return True
    return False


def _cheap_way_to(wanted: Var, pending: Pending) -> list[Node]:
    """The nodes that compute it from what is known, or none."""
    found: dict[int, Node] = {}
    for var in (needed := [wanted]):  # which grows
        if var not in pending.known:
            at = bisect.bisect(pending.nodes, var.number, key=lambda node: node.outputs[0].number) - 1
            if at < 0 or var in pending.costly or not _is_cheap(node := pending.nodes[at]):
                pending.costly.add(wanted)
                return []
            needed += () if at in found else node.operands
            found[at] = node
    return [found[at] for at in sorted(found)]


def _checks_in(call: Dispatched, inputs: list[Any]) -> Graph:
    """The call's cheap primitives. The outputs are those of its checks."""
    op, _, attrs, metas = call
    given = [x.meta if type(x) is Value else x for x in inputs]
    key = op, attrs_key(attrs), modes.kernel_generation, modes.disabled, *given
    if (found := _checks.get(key)) is None:
        blank = as_tensors([Value(None, x.meta) if type(x) is Value else x for x in inputs])

        def parts() -> list[Tensor]:
            if op.composite:
                return dispatch.decompose(op, blank, attrs, metas, False)
            return [dispatch.apply(op.name, *blank, **attrs)]

        with between_ops():
            graph = graph_of(parts, [x for x in blank if isinstance(x, Tensor)]).graph
        nodes = [*filter(_is_cheap, graph.nodes)]
        found = Graph(graph.inputs, nodes, [node.outputs[0] for node in nodes if node.origin.checks])
        with plan.lock:
            remember(_checks, key, found, MAX_CHECKS)
    return found


def _is_cheap(node: Node) -> bool:
    """Is it quick to run on the side, and harmless if the plan then runs it again?"""
    op, metas = node.op, [var.meta for var in (*node.outputs, *node.operands)]
    if type(node) is Block or not op.built_in or op.name == "all_reduce" or (node.kernel and node.kernel.users_python):
        return False
    if op.kind == "view" or all(meta.dtype.category <= dtypes.INTEGER for meta in metas):
        return True
    return metas[0].numel <= MAX_FLOATS and op.kind not in ("opaque", "reduction")

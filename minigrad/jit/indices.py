"""Looking at indices when an op is noted, so that a bad one raises at its line, before the Python goes on.

Most indices come from outside or from cheap ops, which then run on the side. Those from `topk` or `argmax` have a known
bound. The rest are *costly*. A GPU is not asked, because a look would wait for its queue.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minigrad.compiler.graph import Graph, Node, Var
from minigrad.core import dtypes
from minigrad.core.device import Device
from minigrad.core.meta import Meta
from minigrad.core.modes import Dispatched, modes
from minigrad.core.registry import Op
from minigrad.core.value import Value
from minigrad.jit import plan
from minigrad.jit.methods import replaced_methods
from minigrad.jit.pending import Block, Pending, between_ops, evaluate
from minigrad.jit.recent import remember
from minigrad.jit.tapes import attrs_key
from minigrad.jit.trace import Trace

MAX_CHECKS = 256
MAX_FLOATS = 1 << 20  # that a cheap op may compute
FINDS_POSITIONS = ("topk", "argmax", "argmin")
_checks: dict[Any, Graph] = {}


@functools.cache
def has_queue(device: Device) -> bool:
    return type(device).synchronize is not Device.synchronize


class Indices:
    """What can be told about the indices in one piece of a trace, without running the piece."""

    def __init__(self, pending: Pending) -> None:
        self._pending, self._first = pending, pending.count
        self._costly: set[Var] = set()
        self._highest: dict[Var, int] = {}

    def note(self, call: Dispatched, inputs: list[Any], results: list[Value]) -> None:
        """Learn from a composite or `topk`, whether or not the trace has opened it."""
        if call.op.name in FINDS_POSITIONS and type(results[-1].data) is Var:
            dims = call.attrs["dims"] if call.op.composite else [call.attrs["dim"]]
            sizes = (size for dim, size in enumerate(inputs[0].meta.shape) if dim in dims)
            self._highest[results[-1].data] = math.prod(sizes) - 1
        if not _is_cheap(call.op, [*call.metas, *(x.meta for x in inputs if type(x) is Value)]):
            self._costly.update(x.data for x in results if type(x.data) is Var)

    def costly(self, call: Dispatched, inputs: list[Any]) -> list[Var]:
        """The call's indices that are costly."""
        unbounded = [var for var in self._checked(call, inputs)[1].values() if self._bound(var) is None]
        return [var for var in unbounded if self._way_to(var) is None]

    def look_bad(self, call: Dispatched, inputs: list[Any]) -> bool:
        """Is one out of range for the op's primitives? A user's kernel may still take it."""
        (checks, given), pending, known = self._checked(call, inputs), self._pending, {}
        try:
            with between_ops(profiles=()):
                for own, var in given.items():
                    if (way := self._way_to(var)) is not None:
                        pending.known.update([*evaluate(way, pending.known, [var])])
                    elif (highest := self._bound(var)) is not None:
                        worst = np.full(var.meta.shape, highest, var.meta.dtype.numpy)
                        known[own] = Value(var.meta.device.from_numpy(worst), var.meta)
                    elif not _has_collective(pending.nodes):  # which must run exactly once
                        pending.compute([var])
                known |= {own: pending.known[var] for own, var in given.items() if var in pending.known}
                [*evaluate(checks.nodes, known, checks.outputs)]
        except IndexError:
            return True
        return False

    def _checked(self, call: Dispatched, inputs: list[Any]) -> tuple[Graph, dict[Var, Var]]:
        """The call's checks, and the trace's Var for each input that they read."""
        device = call.metas[0].device
        if has_queue(device) or not device.holds_data or (call.op.composite and replaced_methods()):
            return Graph([], [], []), {}  # such a composite is opened, and its own checks are looked at
        checks, values = _checks_in(call, inputs), [x for x in inputs if type(x) is Value]
        return checks, {own: self._pending.var(values[own.number]) for own in checks.inputs}

    def _maker(self, var: Var) -> Node | None:
        """None for an input of the piece, or what has been computed on the side."""
        if var in self._pending.known or var.number < self._first:
            return None
        at = bisect.bisect(self._pending.nodes, var.number, key=lambda node: node.outputs[0].number) - 1
        return node if at >= 0 and var in (node := self._pending.nodes[at]).outputs else None

    def _bound(self, var: Var) -> int | None:
        """The highest that it can be, if it is a position that an op has found."""
        while var not in self._highest:
            if (node := self._maker(var)) is None or not (node.op.kind == "view" or node.op.name == "check_index"):
                return None
            var = node.operands[0]
        return self._highest[var]

    def _way_to(self, wanted: Var) -> list[Node] | None:
        """The nodes that compute it from what is known, if they are all cheap."""
        found: dict[int, Node] = {}
        for var in (needed := [wanted]):  # which grows
            if (node := self._maker(var)) is None or (at := node.outputs[0].number) in found:
                continue
            if var in self._costly or not _is_cheap_and_harmless(node):
                self._costly.add(wanted)
                return None
            needed += node.operands
            found[at] = node
        return [found[at] for at in sorted(found)]


def _checks_in(call: Dispatched, inputs: list[Any]) -> Graph:
    """The checks among the call's primitives, with what leads to them. An input's number is its place in the call."""
    given = [x.meta if type(x) is Value else x for x in inputs]
    key = call.op, attrs_key(call.attrs), modes.kernel_generation, modes.disabled, *given
    if (found := _checks.get(key)) is None:
        trace = Trace()
        trace.opens = True
        blank = [trace.pending.value_of(trace.pending.new_var(x)) if type(x) is Meta else x for x in given]
        with between_ops(trace=trace):
            trace.record(call._replace(kernel=None) if call.op.composite else call, blank)
        nodes = [*filter(_is_cheap_and_harmless, trace.pending.nodes)]
        needed = {*(outputs := [node.outputs[0] for node in nodes if node.origin.checks])}
        for node in reversed(nodes):
            needed.update(() if needed.isdisjoint(node.outputs) else node.operands)
        found = Graph([x.data for x in blank if type(x) is Value and x.data in needed], nodes, outputs)
        with plan.lock:
            remember(_checks, key, found, MAX_CHECKS)
    return found


def _is_cheap(op: Op, metas: list[Meta]) -> bool:
    """Is it quick to run on the side? The `metas` are those of its results, and then of its inputs."""
    if not op.built_in or op.name == "all_reduce":
        return False
    if op.kind == "view" or all(meta.dtype.category <= dtypes.INTEGER for meta in metas):
        return True
    return metas[0].numel <= MAX_FLOATS and op.kind not in ("opaque", "reduction")


def _is_cheap_and_harmless(node: Node) -> bool:
    is_harmless = type(node) is not Block and not (node.kernel and node.kernel.users_python)  # if it runs twice
    return is_harmless and _is_cheap(node.op, [var.meta for var in (*node.outputs, *node.operands)])


def _has_collective(nodes: Iterable[Node]) -> bool:
    return any(_has_collective(x.attrs["body"].nodes) if type(x) is Block else x.op.name == "all_reduce" for x in nodes)

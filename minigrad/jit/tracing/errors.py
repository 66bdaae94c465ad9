"""Looking at indices when an op is noted, so that a bad one raises at its line, before the Python goes on.

Most indices come from outside or from cheap ops, which then run on the side. Those from `topk` or `argmax` have a known
bound. The rest are *costly*. On a GPU a look waits for the queue, as it does in eager mode.
"""

from __future__ import annotations

import bisect
import math
from typing import Any, NamedTuple

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.compiler.graph import Node, Var, opened, walk, without_dead_code
from minigrad.core.execute import Call
from minigrad.core.modes import modes
from minigrad.core.op import Op
from minigrad.core.value import Value
from minigrad.jit import threads
from minigrad.jit.recent import remember
from minigrad.jit.tracing.at_once import users_code
from minigrad.jit.tracing.capture import graph_of_call
from minigrad.jit.tracing.methods import replaced_methods
from minigrad.jit.tracing.pending import Pending, Subgraph, between_ops, call_of, evaluate
from minigrad.jit.tracing.tapes import attrs_key
from minigrad.plugins.profile import Profiler

MAX_CHECKS = 256
MAX_FLOATS = 1 << 20  # that a cheap op may compute
TELLING = ("topk", "argmax", "argmin", "all_reduce")


class Checks(NamedTuple):
    """The checks among a call's primitives, with what leads to them. An input's number is its place in the call."""

    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Var]
    limit: int  # any index from 0 and below this passes
    has_users_code: bool = False  # in any of the primitives


_checks: dict[Any, Checks] = {}


class Indices:
    """What can be told about the indices in one piece of a trace, without running the piece."""

    def __init__(self, pending: Pending) -> None:
        self._pending, self._first = pending, pending.count
        self._costly: set[Var] = set()
        self._bounds: dict[Var, int] = {}
        self.has_collective = False  # which must run once, and so not on the side

    def note(self, call: Call, inputs: list[Any], results: list[Value]) -> None:
        """Learn from a composite or one of the `TELLING` ops, whether or not the trace has opened it."""
        op = call.op
        if op.name == "all_reduce":
            self.has_collective = True
        elif op.name in TELLING and op.built_in and type(results[-1].data) is Var:
            dims = call.attrs["dims"] if op.composite else [call.attrs["dim"]]
            sizes = (size for dim, size in enumerate(inputs[0].meta.shape) if dim in dims)
            self._bounds[results[-1].data] = math.prod(sizes)
        if not _is_cheap(op, [*call.metas, *(x.meta for x in inputs if type(x) is Value)]):
            self._costly.update(x.data for x in results if type(x.data) is Var)

    def are_costly(self, call: Call, inputs: list[Any]) -> bool:
        return any(self._way_to(var, cheaply=True) is None for var in self._doubtful(call, inputs)[1].values())

    def look_bad(self, call: Call, inputs: list[Any]) -> bool:
        """Is one out of range for the op's primitives? A user's kernel may still take it."""
        (checks, given), known = self._doubtful(call, inputs), self._pending.known
        if not given:
            return False
        with between_ops({Profiler: None}):
            for var in given.values():
                if (way := self._way_to(var, cheaply=True)) is not None:
                    known.update([*evaluate(way, known, [var])])
                else:
                    self._pending.compute([var], self._way_to(var, cheaply=False))
            call.metas[0].device.synchronize()  # a GPU may have an error of an earlier call to report
            try:
                [*evaluate(checks.nodes, {own: known[x] for own, x in given.items() if x in known}, checks.outputs)]
            except IndexError:
                return True
        return False

    def _doubtful(self, call: Call, inputs: list[Any]) -> tuple[Checks, dict[Var, Var]]:
        """The call's checks, and the trace's Var for each of their inputs that could fail them."""
        if not call.metas[0].device.holds_data or (call.op.composite and replaced_methods()):
            return Checks([], [], [], 0), {}  # such a composite is opened, and its own checks are looked at
        checks, values = checks_in(call, inputs), [x for x in inputs if type(x) is Value]
        given = {own: self._pending.var(values[own.number]) for own in checks.inputs}
        return checks, {own: var for own, var in given.items() if self._bound(var) > checks.limit}

    def _maker(self, var: Var) -> Node | None:
        """None for an input of the piece, or what has been computed on the side."""
        if var in self._pending.known or var.number < self._first:
            return None
        at = bisect.bisect(self._pending.nodes, var.number, key=_first_number) - 1
        return node if at >= 0 and var in (node := self._pending.nodes[at]).outputs else None

    def _bound(self, var: Var) -> float:
        """It is below this and not negative, if it is a position that an op has found."""
        while var not in self._bounds:
            if (node := self._maker(var)) is None or not _keeps_values(node):
                return math.inf
            var = node.operands[0]
        return self._bounds[var]

    def _way_to(self, wanted: Var, cheaply: bool) -> list[Node] | None:
        """The nodes that compute it from what is known, if there is such a way."""
        found: dict[int, Node] = {}
        for var in (needed := [wanted]):  # which grows
            if (node := self._maker(var)) is None or (at := node.outputs[0].number) in found:
                continue
            if cheaply and (var in self._costly or not _is_cheap_and_harmless(node)):
                self._costly.add(wanted)
                return None
            needed += node.operands
            found[at] = node
        return [found[at] for at in sorted(found)]


def checks_in(call: Call, inputs: list[Any]) -> Checks:
    given = [x.meta if type(x) in (Value, Var) else x for x in inputs]
    key = call.op, attrs_key(call.attrs), modes.kernel_generation, modes.disabled, *given
    if (found := _checks.get(key)) is None:
        graph = graph_of_call(call, given)
        nodes = [*filter(_is_cheap_and_harmless, opened(graph.nodes))]
        outputs = [node.outputs[0] for node in nodes if node.origin.checks]
        way = without_dead_code(nodes, outputs)
        highs = [node.attrs["high"] for node in way if node.op.name == "check_index"]
        limit = min(highs, default=0) if all(map(_keeps_values, way)) else 0
        own = [var for var in graph.inputs if any(var in node.operands for node in way)]
        found = Checks(own, way, outputs, limit, any(users_code(call_of(node)) for node in walk(graph.nodes)))
        with threads.plan_lock:
            remember(_checks, key, found, MAX_CHECKS)
    return found


def _first_number(node: Node) -> int:
    return min(var.number for var in node.outputs)


def _keeps_values(node: Node) -> bool:
    return node.op.built_in and (node.op.kind == "view" or node.op.name == "check_index")


def _is_cheap(op: Op, metas: list[Meta]) -> bool:
    """Is it quick to run on the side? The `metas` are those of its results, and then of its inputs."""
    if not op.built_in or op.name == "all_reduce":
        return False
    if op.kind == "view" or all(meta.dtype.category <= dtypes.INTEGER for meta in metas):
        return True
    return metas[0].numel <= MAX_FLOATS and op.kind not in ("opaque", "reduction")


def _is_cheap_and_harmless(node: Node) -> bool:
    is_harmless = type(node) is not Subgraph and not (node.kernel and node.kernel.users_python)  # if it runs twice
    return is_harmless and _is_cheap(node.op, [var.meta for var in (*node.outputs, *node.operands)])

"""An op that is put off must still raise its error at its own line, before the Python goes on.

If `table[ids]` raised only when the plan runs, the `log.append(...)` after it would have happened, and an `except`
around it would never be entered. So inside such a `try` the op runs at once. Elsewhere its indices are checked when it
is noted. Most come from outside or from cheap ops, which then run *on the side*, op by op and apart from the plan.
Those from `topk` or `argmax` have a known bound. The rest are *costly*. On a GPU a check waits, as in eager mode.
"""

import bisect
import builtins
import math
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from minigrad.base import Meta, dtypes
from minigrad.compiler import Node, Var
from minigrad.compiler.graph import opened, walk, without_dead_code
from minigrad.core import OPS, Call, Op, Value, modes
from minigrad.jit.originals import replaced_methods
from minigrad.jit.proof.allowed import trust_at
from minigrad.jit.proof.bytecode import caught_at
from minigrad.jit.proof.plug_ins import state_of, users_code
from minigrad.jit.recent import remember
from minigrad.jit.tracing.capture import graph_of_call
from minigrad.jit.tracing.pending import Pending, Subgraph, call_of, evaluate, on_the_side
from minigrad.jit.tracing.tapes import attrs_key
from minigrad.memory import readers

MAX_CHECKS = 256
MAX_FLOATS = 1 << 20  # that a cheap op may compute
TELLING = ("topk", "argmax", "argmin", "all_reduce")  # the ops that `Indices` must be told of


def why_at_once(call: Call, has_indices: bool, outermost: CodeType) -> str:
    """Why the call may not be put off, or "" if it may. `outermost` is the code that called the user's function."""
    op = call.op
    if (code := users_code(call)) is not None:
        if state := state_of(call, code):
            return f"its code for {op.name} uses `{state}`, and so must run at once"
        is_caught = not _is_in_built_in_rule() and catches(Exception, outermost)
    else:
        # `require_all` checks values, such as probabilities, as an index into one element.
        errors = (IndexError, ValueError) if op.checks_indices and call.attrs["high"] == 1 else (IndexError,)
        is_caught = has_indices and any(catches(error, outermost) for error in errors)
    return f"it could catch an error of {op.name}, which must run at once" if is_caught else ""


def takes_indices(call: Call, inputs: list[Any]) -> bool:
    """Could the call get an index that is out of range? Not in a built-in backward: its forward has checked."""
    op = call.op
    is_closed = op.composite and op.built_in and "index" not in call.attrs  # the trace opens the others, and asks again
    has_integers = is_closed and any(type(x) is Value and x.meta.dtype.category == dtypes.INTEGER for x in inputs)
    return (has_integers or op.checks_indices) and not _is_in_built_in_rule()


def _is_in_built_in_rule() -> bool:
    rule = OPS.get((modes.within or "").rpartition("_backward")[0])
    return rule is not None and rule.built_in


def catches(error: type[Exception], outermost: CodeType) -> bool:
    """Could the user's code on the stack catch some error of this class?"""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        if trust_at(frame) == "user":
            for name in caught_at(frame.f_code, frame.f_lasti):
                caught = frame.f_globals.get(name, getattr(builtins, name, None))
                if not isinstance(caught, type) or issubclass(error, caught) or issubclass(caught, error):
                    return True
        frame = frame.f_back
    return False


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
        """Would it take more than cheap ops to get at the indices of this call?"""
        return any(self._cheap_way_to(var) is None for var in self._doubtful(call, inputs)[1].values())

    def look_bad(self, call: Call, inputs: list[Any]) -> bool:
        """Is an index out of range for the op's primitives? A user's kernel may still take it."""
        (checks, given), known = self._doubtful(call, inputs), self._pending.known
        if not given:
            return False
        with on_the_side():
            for var in given.values():
                if (way := self._cheap_way_to(var)) is not None:
                    known.update([*evaluate(way, known, [var])])
                else:
                    self._pending.compute([var])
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
        """The node that computes `var`. None for an input of the piece, or what has been computed on the side."""
        if var in self._pending.known or var.number < self._first:
            return None
        at = bisect.bisect(self._pending.nodes, var.number, key=lambda node: min(x.number for x in node.outputs)) - 1
        return node if at >= 0 and var in (node := self._pending.nodes[at]).outputs else None

    def _bound(self, var: Var) -> float:
        """If `var` is a position that an op has found, it lies between 0 and this."""
        while var not in self._bounds:
            if (node := self._maker(var)) is None or not _keeps_values(node):
                return math.inf
            var = node.operands[0]
        return self._bounds[var]

    def _cheap_way_to(self, wanted: Var) -> list[Node] | None:
        """The nodes that compute `wanted` from what is known, if all of them are cheap."""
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


def checks_in(call: Call, inputs: list[Any]) -> Checks:
    given = [x.meta if type(x) in (Value, Var) else x for x in inputs]
    key = call.op, attrs_key(call.attrs), modes.kernel_generation, modes.disabled, *given
    if (found := _checks.get(key)) is None:
        graph = graph_of_call(call, given)
        nodes = [*filter(_is_cheap_and_harmless, opened(graph.nodes))]
        outputs = [node.outputs[0] for node in nodes if node.origin.checks]
        way = without_dead_code(nodes, outputs)
        highs = [node.attrs["high"] for node in way if node.op.checks_indices]
        limit = min(highs, default=0) if all(map(_keeps_values, way)) else 0
        own = [var for var in graph.inputs if any(var in node.operands for node in way)]
        found = Checks(own, way, outputs, limit, any(users_code(call_of(node)) for node in walk(graph.nodes)))
        with readers.plan_lock:
            remember(_checks, key, found, MAX_CHECKS)
    return found


def _keeps_values(node: Node) -> bool:
    return node.op.built_in and (node.op.kind == "view" or node.op.checks_indices)


def _is_cheap(op: Op, metas: list[Meta]) -> bool:
    """Is the op quick to run on the side? The `metas` are those of its results, and then of its inputs."""
    if not op.built_in or op.name == "all_reduce":
        return False
    if op.kind == "view" or all(meta.dtype.category <= dtypes.INTEGER for meta in metas):
        return True
    return metas[0].numel <= MAX_FLOATS and op.kind not in ("opaque", "reduction")


def _is_cheap_and_harmless(node: Node) -> bool:
    is_harmless = type(node) is not Subgraph and not (node.kernel and node.kernel.users_python)  # if it runs twice
    return is_harmless and _is_cheap(node.op, [var.meta for var in (*node.outputs, *node.operands)])

"""A compiled call on the caller's tape is one Node.

Mostly its backward is traced together with its forward, and is a second plan. A steady loop copies nothing between
the two: the forward writes what it saves into static buffers, and the backward reads it there, as it does the
weights. If another forward comes first, or a weight is written, the buffer moves the old Value to a copy, as it always
does. So every call is differentiated at its own values.

That will not do if the backward runs Python of the user's, such as a hook, which must run when `backward()` is called
and not before. Then the Node keeps the call's own tape, and walks it under a trace when its turn comes.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.autograd.nodes import CustomNode, label
from minigrad.core import Cell, Edge, Tensor, Value, modes
from minigrad.core import backward as autograd
from minigrad.jit.originals import replaced_methods
from minigrad.jit.plans.backward import Backward
from minigrad.jit.plans.plan import Plan
from minigrad.jit.recent import remember
from minigrad.jit.tracing.call_trace import Piece
from minigrad.jit.tracing.capture import Capture
from minigrad.jit.tracing.ending import Ending
from minigrad.jit.tracing.pending import between_ops
from minigrad.memory import readers
from minigrad.plugins import is_tracing
from minigrad.plugins.tracing import CompileError

MAX_BACKWARD_PLANS = 16


class TapedPlan(Plan):
    """A forward plan, and a backward plan for each choice of results that get a gradient and inputs that want one."""

    def __init__(self, capture: Capture, piece: Piece, backward: Backward, built: Callable[[str], None]) -> None:
        assert piece.tape is not None
        super().__init__(capture, [*piece.cells.values()], piece.values)
        self.backward, self.downstream, self._built = backward, piece.tape.downstream(), built
        self._plans: dict[Hashable, tuple[Plan, list[int]]] = {}  # the most recently used comes last
        states = {state.before: i for i, state in enumerate(capture.states)}
        written = {state.before for state in capture.states if state.after is not None}
        self._overwritten = [states[var] for var in backward.saved if var in written]
        self._saved_statics = [None if var in written else self.statics.get(var) for var in backward.saved]
        everything = [*capture.feeds, *states, *capture.results]
        places = {var: i for i, var in reversed([*enumerate(everything)])}
        self._saved_places = [places[var] for var in backward.saved]

    def run_saving(self, cells: Sequence[Cell], feeds: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The results, and what the backward needs."""
        # Keep the old weights alive, so that the run copies them before it overwrites their buffers.
        old = {i: cells[i].value for i in self._overwritten}
        results = self.run(cells, feeds)
        everything = [*feeds, *(old.get(i) or cell.value for i, cell in enumerate(cells)), *results]
        return results, [everything[i] for i in self._saved_places]

    def node(self, saved: list[Value], sources: list[Tensor]) -> CustomNode:
        node = _PlannedNode(plan=self, downstream=self.downstream, saved_outputs=saved)
        node.stand_for(label("compiled", bool(saved)), sources, tuple(var.meta for var in self.backward.seeds))
        return node

    def gradients(self, saved: Sequence[Value], sums: dict[int, Tensor], needs: tuple[bool, ...]) -> list[Any]:
        """Run the backward plan for these results and inputs, which is built at its first use."""
        given = tuple(sorted(sums))
        key, cells = (given, needs, threading.get_ident(), modes.kernel_generation), [*map(Cell, saved)]
        with readers.plan_lock:
            if (found := self._plans.get(key)) is None:
                for cell, static in zip(cells, self._saved_statics, strict=True):
                    cell.static = static
                capture, reached = self.backward.capture(given, needs)
                found = Plan(capture, cells, saved), reached
                why = "a backward pass in which other tensors get a gradient" if self._plans else "a backward pass"
                self._built(why)
            remember(self._plans, key, found, MAX_BACKWARD_PLANS)
            values = found[0].run(cells, [sums[result]._now()._cell.value for result in given])
        gradients = {i: Tensor._of(value, None) for i, value in zip(found[1], values, strict=True)}
        return [*map(gradients.get, range(len(needs)))]


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class _CompiledNode(CustomNode):
    downstream: list[frozenset[int]]  # for each output, those that were computed from it

    def check_first_order(self) -> None:
        if modes.grad:
            why = "a compiled function differentiates once, so create_graph=True cannot pass through it"
            cure = "Call it uncompiled, or compile a function that has the create_graph pass inside."
            raise CompileError(f"{self.source}: {why}. {cure}")

    def check_watched(self, output: int, sums: dict[int, Tensor]) -> None:
        if not self.downstream[output].isdisjoint(sums):
            raise CompileError(
                f"{self.source}: one result of this compiled function is computed from another, and that part of "
                "the other's gradient stays inside the fused backward, where no hook, retain_grad() or "
                "autograd.grad can see it. Register the hook, or call retain_grad(), inside the function."
            )


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class _PlannedNode(_CompiledNode):
    plan: TapedPlan

    def gradients(self, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> list[Any]:
        self.check_first_order()
        if replaced := replaced_methods():
            why = f"Tensor.{min(replaced)} was replaced after this compiled call, whose backward is already fused"
            raise CompileError(f"{self.source}: {why}. Replace it before the call.")
        if not is_tracing():
            return self.plan.gradients(self.saved_outputs, sums, needs)
        for x in sums.values():
            x._array("the backward of an earlier compiled call")
        with between_ops():
            return self.plan.gradients(self.saved_outputs, sums, needs)


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class WalkedNode(_CompiledNode):
    """Keeps the call's tape. `traced(function)` re-runs a function, with the plans of the compiled one."""

    roots: Sequence[Edge]
    ends: list[Edge]
    traced: Callable[[Callable[[], Any]], Any]

    def gradients(self, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> list[Any]:
        self.check_first_order()
        seeds = [(self.roots[output], gradient) for output, gradient in sorted(sums.items())]
        targets = None if all(needs) else {end for end, needed in zip(self.ends, needs, strict=True) if needed}
        found = self.traced(lambda: autograd.walk(seeds, targets, retain_graph=True, create_graph=False))
        return [*map(found.get, self.ends)]

    def release(self) -> None:
        self.roots, self.released = (), True


def put_on_tape(node: CustomNode, ending: Ending) -> None:
    """Put `node` in the place of the call's own tape."""
    edges = {old: Edge(node, i) for i, old in enumerate(ending.tape.roots)}
    for x in ending.differentiable:
        if x._view is not None and x._view.edge in edges:
            x._view = x._view._replace(edge=edges[x._view.edge])
        x._edge = x._edge and edges[x._edge]

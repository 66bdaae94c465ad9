"""A compiled function on the caller's tape: each call is one Node, whose rule runs a second plan.

A steady loop copies nothing between the two. The forward writes what it saves into Homes, and the backward reads it
there, as it does the weights. If another forward comes first, or a weight is written, the Home moves the old Value
to a copy, as it always does. So every call is differentiated at its own values.

Results and gradients are handed out in their Homes, where another thread could be reading them as the next run
begins. So each thread has its own plans.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.compiler import plan
from minigrad.compiler.backward import Backward
from minigrad.compiler.capture import Capture
from minigrad.compiler.graph import Var
from minigrad.compiler.plan import Plan
from minigrad.core.modes import CompileError, modes
from minigrad.core.tape import CustomNode, label
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value

MAX_BACKWARD_PLANS = 16


class TapedPlan:
    """A forward plan, and a backward plan for each choice of results that get a gradient and inputs that want one."""

    def __init__(self, capture: Capture, backward: Backward, built: Counter[str]) -> None:
        self.capture, self.backward, self._built = capture, backward, built
        self._forward, self.thread = Plan(capture), threading.get_ident()
        self._plans: dict[Hashable, Plan] = {}  # the most recently used comes last
        self._states = {state.before: state for state in capture.states}
        written = {state.before for state in capture.states if state.after is not None}
        self._written = [self._states[each.before] for each in backward.saved if each.before in written]
        for each in backward.saved:
            each.cell.home = None if each.before in written else self._forward.homes.get(each.before)

    def run(self, arguments: Sequence[Tensor]) -> Any:
        values = {state.before: state.cell.value for state in self._written}  # to hold them is to have them moved
        values |= self._forward.compute(arguments)

        def find(var: Var) -> Value:
            if var in self.capture.feeds:
                return self.capture.feeds[var].find(arguments)._now()._cell.value
            return values[var] if var in values else self._states[var].cell.value

        saved = [find(each.before) for each in self.backward.saved]
        return self.capture.finish(arguments, values, functools.partial(self._node, saved))

    def _node(self, saved: list[Value], sources: list[Tensor]) -> CustomNode:
        node = _CompiledNode(plan=self, saved_outputs=saved)
        node.stand_for(label("compiled", bool(saved)), sources, tuple(var.meta for var in self.backward.seeds))
        return node

    def gradients(self, saved: Sequence[Value], sums: dict[int, Tensor], needs: tuple[bool, ...]) -> list[Any]:
        given = tuple(sorted(sums))
        key = given, needs, threading.get_ident()
        with plan.lock:
            try:
                for state, value in zip(self.backward.saved, saved, strict=True):
                    state.cell.value = value
                if (found := self._plans.pop(key, None)) is None:
                    found = Plan(self.backward.capture(given, needs))
                    self._built["backward"] += 1
                self._plans[key] = found
                if len(self._plans) > MAX_BACKWARD_PLANS:
                    del self._plans[next(iter(self._plans))]
                return found.run([sums[result] for result in given])
            finally:
                for state in self.backward.saved:
                    del state.cell.value


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class _CompiledNode(CustomNode):
    plan: TapedPlan

    def gradients(self, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> list[Any]:
        if modes.grad:
            raise CompileError(
                f"{self.source}: a compiled function differentiates once, so create_graph=True cannot pass through "
                "it. Call it uncompiled, or compile a function that has the create_graph pass inside."
            )
        for result, why in self.plan.backward.failures.items():
            if result in sums:
                raise CompileError(f"the backward of the compiled function called at {self.source} fails: {why}")
        return self.plan.gradients(self.saved_outputs, sums, needs)

    def check_watched(self, output: int, sums: dict[int, Tensor]) -> None:
        if not self.plan.backward.downstream[output].isdisjoint(sums):
            raise CompileError(
                f"{self.source}: one result of this compiled function is computed from another, and that part of "
                "the other's gradient stays inside the fused backward, where no hook, retain_grad() or "
                "autograd.grad can see it. Compute the later result outside the compiled function."
            )

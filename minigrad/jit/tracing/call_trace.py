"""The trace of a user's call. It pauses wherever the Python could tell that an op was put off."""

from __future__ import annotations

from typing import Any

from minigrad.compiler.graph import Node, Var
from minigrad.core.execute import Call
from minigrad.core.modes import user_line
from minigrad.core.value import Value
from minigrad.jit.tracing.at_once import takes_indices, users_code, why_at_once
from minigrad.jit.tracing.errors import TELLING, Indices, checks_in
from minigrad.jit.tracing.pending import Pending, call_of
from minigrad.jit.tracing.trace import Trace
from minigrad.plugins.tracing import CompileError


class CallTrace(Trace):
    fullgraph = False
    will_rerun = False  # is it known beforehand that this call leads to no replay?

    def begin(self, pending: Pending) -> None:
        super().begin(pending)
        self.indices = Indices(pending)

    def record(self, call: Call, inputs: list[Any]) -> list[Value]:
        if self.outermost is None:
            return super().record(call, inputs)
        has_indices, is_users = takes_indices(call, inputs), self.runs_users_code(call, inputs)
        why = why_at_once(call, has_indices, self.outermost)
        if is_users and not why and self._pauses_to_check():
            why = f"its code for {call.op.name} could raise, which {self._who_waits()} must wait for"
        if why:
            self.must_rerun(why)
            self.flush(why)
            return self.at_once(call, inputs)
        if has_indices and self._pauses_to_check() and self.indices.are_costly(call, inputs):
            self.flush(f"{call.op.name} checks a computed value, which {self._who_waits()} must wait for")
        values = self.checked(call, inputs) if has_indices or is_users else super().record(call, inputs)
        if is_users and type(var := values[0].data) is Var:
            self.must_run.append(var)
        if call.op.name in TELLING or (self.opens and call.op.composite):
            self.indices.note(call, inputs, values)
        return values

    def _pauses_to_check(self) -> bool:
        """A pause rules a replay out. So a call that may yet earn one makes its checks on the side."""
        return self.cannot_replay() or self.indices.has_collective

    def cannot_replay(self) -> bool:
        return self.will_rerun or bool(self.watch and self.watch.refusal)

    def catch_up(self, why: str) -> bool:
        self.must_rerun(why)
        if self.pending.nodes:
            self.flush(why)
        return self.is_real

    def _who_waits(self) -> str:
        return "a call that has met the other ranks" if self.indices.has_collective else "a call that is not replayed"

    def runs_users_code(self, call: Call, inputs: Any) -> bool:
        """Does the call run array code of the user's? That may also be a kernel for a part of a built-in composite."""
        if not (self._plug_ins and call.op.composite and call.op.built_in and call.kernel is None) or self.stateful:
            return users_code(call) is not None
        return checks_in(call, inputs).has_users_code

    def calls_plug_in(self, nodes: list[Node]) -> bool:
        return bool(self._plug_ins) and any(self.runs_users_code(call_of(node), node.inputs) for node in nodes)

    def checked(self, call: Call, inputs: list[Any]) -> list[Value]:
        """Note a call that could raise: it takes indices, or runs the user's code."""
        return super().record(call, inputs)

    def at_once(self, call: Call, inputs: list[Any]) -> list[Value]:
        """The call is a piece of its own."""
        values = super().record(call, inputs)
        self.flush("")  # one reason stands for both pauses
        return values

    def needs_data(self, wanted_for: str) -> str:
        """Why the call pauses, if it may."""
        if self.fullgraph:
            raise CompileError(
                f"{user_line()}: {wanted_for} needs a tensor's data, so the function would have to pause, which "
                "fullgraph=True forbids. Return the tensor and look at it outside, or select with mg.where."
            )
        self.must_rerun(why := f"{wanted_for} needs a tensor's data")
        return why

    def flush(self, why: str) -> None:
        """End the piece here, and compute it."""
        raise NotImplementedError

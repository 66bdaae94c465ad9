"""A traced call that does not happen: reports and pictures describe its ops, and afterwards every tensor is as it was.

Where the Python asks for data, what it needs is computed op by op on the side.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minigrad.base import place
from minigrad.compiler import Var
from minigrad.core import Call, Cell, Edge, Observer, Tensor, Value, intercepting, modes, user_line
from minigrad.core import backward as autograd
from minigrad.jit.arguments import Arguments
from minigrad.jit.plans.opening import capture_of, differentiate
from minigrad.jit.proof.plug_ins import state_of, users_code
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recipe import recipe_for
from minigrad.jit.tracing.call_trace import CallTrace, Found
from minigrad.jit.tracing.capture import Capture, collector_paused
from minigrad.jit.tracing.ending import Ending, wind_up
from minigrad.jit.tracing.numbers import Site
from minigrad.jit.tracing.pending import Pending, on_the_side
from minigrad.jit.tracing.tapes import Subtape
from minigrad.plugins import Checkpoint, Tracer
from minigrad.plugins.tracing import CompileError

_SWITCHES = ("grad", "inference", "autocast", "default_devices")  # the modes that a function can leave switched


@dataclass(eq=False)
class Outline:
    """What a call does, as a trace found it. Each pause ends one capture and begins the next."""

    captures: list[Capture] = field(default_factory=list)
    pauses: list[str] = field(default_factory=list)  # where each is
    backward: Capture | None = None
    saved: list[Var] = field(default_factory=list)  # for that backward
    mode: str = ""
    why: list[str] = field(default_factory=list)
    history: list[str] = field(default_factory=list)
    plans: list[str] = field(default_factory=list)


class DryRun(CallTrace):
    observer: Observer | None = None
    walks_later = True  # does it also describe a backward that is traced only when it comes?
    has_seen_all = False  # has the watch followed the call to its end, and refused nothing on the way?

    def __init__(self, arguments: Arguments | None, varying: frozenset[Site], watch: Watch | None) -> None:
        super().__init__(arguments, varying, watch)
        self.outline, self.pauses = Outline(), list[str]()  # with the reason for each
        self._as_found: dict[Tensor, Found] = {}
        self._values: dict[Cell, Value] = {}

    def call(self, function: Callable[[], Any], ends: bool = True) -> None:
        """Make the call and undo it. If it `ends` as a compiled call would, that fills in `outline`."""
        self.outermost = DryRun.call.__code__ if ends else None
        own: dict[Any, Any] = {Tracer: self, Observer: self.observer, Checkpoint: None}
        switches = {name: getattr(modes, name) for name in _SWITCHES}
        with collector_paused(), intercepting(own, **switches):
            try:
                with self.watch or contextlib.nullcontext():
                    result = function()
                if ends:
                    self.finish(result)
                    self._end(wind_up(self, result))
            finally:
                self._undo()

    def finish(self, result: Any) -> None:
        """The function has returned."""

    def _end(self, ending: Ending) -> None:
        piece = self.cut(ending.fused_tape, uncopied=bool(ending.obstacle))
        self.has_seen_all = not (self.paused or self.watch is None or self.watch.refusal)
        recipe_for(self, ending, piece)
        self.outline.captures.append(forward := capture_of(piece, piece.nodes))
        backward = differentiate(self, piece, forward)
        if piece.tape is not None:  # a tensor that the function has kept gets its data and its gradient when asked
            piece.tape.replace_saved(Var, self.pending.stand_in)
        if backward is not None and any(backward.gradients):
            self.outline.backward = backward.capture(range(len(backward.seeds)), [True] * len(backward.gradients))[0]
            self.outline.saved = forward.results[len(piece.results) :]
        elif ending.obstacle and self.walks_later and ending.can_hide():
            self._walk_later(ending.tape, forward)

    def _walk_later(self, tape: Subtape, forward: Capture) -> None:
        """The backward that a `WalkedNode` would trace. If it pauses or fails, it is left out."""
        self._keep_for_undo()
        self.begin(self.pending)
        captures = len(self.outline.captures)
        seeds = [Tensor._of(Value(None, meta), None) for meta in tape.root_metas]
        ends = tape.cut_off()
        with contextlib.suppress(Exception), self.watch or contextlib.nullcontext():
            found = autograd.walk([*zip(tape.roots, seeds, strict=True)], None, True, False)
            self.before_cut()
            if len(self.outline.captures) == captures and found:
                self.outline.backward = capture_of(piece := self.cut(), piece.nodes)
                self.outline.saved = [var for var in forward.results if var in piece.cells]
        tape.rejoin(ends)
        del self.outline.captures[captures:], self.outline.pauses[captures - 1 :], self.pauses[captures - 1 :]

    def with_data(self, value: Value, wanted_for: str) -> Value:
        why = self.needs_data(wanted_for)
        if type(var := value.data) is not Var or var.owner is not self.pending:
            return self.pending.known.get(self.pending.var(value), value)
        self._pause(var, why)
        with on_the_side():
            self.pending.compute([var])
        if var not in self.pending.known:
            raise self.no_data(wanted_for)
        return self.pending.known[var]

    def no_data(self, wanted_for: str) -> CompileError:
        return CompileError(f"{user_line()}: {wanted_for} needs data, but there are only shapes here")

    def text_of(self, x: Tensor) -> None:
        self.must_rerun("it prints a tensor")
        if type(var := x._cell.value.data) is Var:
            self._pause(var, "it prints a tensor")

    def _pause(self, var: Var, why: str) -> None:
        if var.number >= self._first_var:  # or else an earlier pause would have computed it
            self.flush(why)

    def flush(self, why: str) -> None:
        super().flush(why)
        self.before_cut()
        piece = self.cut(uncopied=True)
        self.outline.captures.append(capture_of(piece, piece.nodes))
        self.outline.pauses.append(place(user_line()))
        self.pauses.append(why and f"{place(user_line())}: {why}")
        self._keep_for_undo()
        self.begin(self.pending)

    def at_once(self, call: Call, inputs: list[Any]) -> list[Value]:
        """A call without state runs on the side, so that the function catches the error that it would catch."""
        values = super().at_once(call, inputs)
        if (code := users_code(call)) is None or not state_of(call, code):
            with on_the_side():
                self.pending.compute([self.pending.var(value) for value in values])
                call.metas[0].device.synchronize()
        return values

    def before_cut(self) -> None:
        """A listener must let go of the tensors that the function no longer holds."""

    def pause(self, why: str) -> None:
        raise CompileError(f"{user_line()}: a report or a picture changes nothing, so it cannot call {why}")

    def stop(self, why: str) -> None:
        self.must_rerun(why := f"it calls {why}, and goes on op by op from there")
        self.flush(why)

    def walk(self, seeds: list[tuple[Edge, Tensor]], targets: Any, retain: Any, create: bool) -> dict[Edge, Tensor]:
        """A dry run frees its own tape as a real call would, but never one from outside."""
        part = Subtape([edge for edge, _ in seeds], self.is_own)
        if not any(edge.node.op is not None for edge in part.sources):
            return autograd.walk(seeds, targets, retain, create)
        found = super().walk(seeds, targets, True, create)
        for node in () if (create if retain is None else retain) else part.nodes:
            node.release()
        return found

    def let_go(self) -> None:
        """Drop the real Values. One that stayed alive would have to be copied when the next real step updates it."""
        if not self.pending.alive():
            self.pending.forget()
        self.begin(Pending())

    def _keep_for_undo(self) -> None:
        self._as_found, self._values = self.found | self._as_found, self.cells | self._values

    def _undo(self) -> None:
        self._keep_for_undo()
        for cell, value in self._values.items():
            cell.value = value
        for x, found in self._as_found.items():
            found.restore(x)
            if found.edge is not None and found.edge.node.hooks is not None:
                found.edge.node.hooks.clear()
                found.edge.node.hooks.update(found.hooks)
                x._hooks = found.edge.node.hooks if found.edge.node.op is None else None
        self._as_found, self._values = {}, {}

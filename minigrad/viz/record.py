"""Recording a function: trace it as `mg.compile` does, and note its ops and its backward pass in the user's terms.

A trace changes no tensor, so neither does drawing. Where the function asks for data, as `.item()` does, the graph so
far is run to provide it.
"""

import bisect
from collections.abc import Callable
from typing import Any

from minigrad.autograd import gradients
from minigrad.autograd.nodes import is_in_rule
from minigrad.base import Scope, pytree
from minigrad.compiler import Var
from minigrad.core import Observer, Switch, Tensor, Value, dispatch, execute, intercepting, modes, tape, user_line
from minigrad.core import backward as autograd
from minigrad.explain.compiled_call import undo
from minigrad.explain.naming import GIVEN, MEMBERS, USERS, Named, NamingTrace
from minigrad.jit.arguments import Arguments
from minigrad.jit.proof.watch import Watch
from minigrad.jit.tracing.tapes import Subtape
from minigrad.nn import Module, Parameter
from minigrad.plugins import Tracer, untraced
from minigrad.plugins.tracing import CompileError
from minigrad.viz.model import OpCall, Recording, Sent, Step, Wire
from minigrad.viz.values import fill_in, summarize

RUN_BYTES = 2e9  # by default, a function that moves more than this is not run for its picture
_PASSES = (gradients.backward.__name__, gradients.grad.__name__)


class Recorder(NamingTrace):
    walks_later = False  # `finish` has

    def __init__(self, title: str, values: bool | None, arguments: Arguments | None, watch: Watch | None) -> None:
        super().__init__(arguments, frozenset(), watch)
        self.recording, self.wants_values = Recording(title, self.pending.nodes, self.outline), values
        self.seen: Named = []  # the caller's variables
        self.given: Named = []  # names that replace any other
        self.leaves: dict[Wire, Tensor] = {}  # the real ones
        self._outside: dict[Var, Tensor] = {}
        self._wires: dict[Var | tape.Edge, Wire] = {}
        self._calls: dict[tape.Node | Scope, OpCall] = {}
        self._gradient_makers: dict[Var, OpCall] = {}
        self._pass: OpCall | None = None  # the `backward()` that is running, or ran last
        self._sender: tape.Node | None = None
        self._reached: set[Wire] = set()  # by that pass
        self._is_finished = False

    def touch(self, x: Tensor) -> None:
        is_new = x not in self.outside_vars
        super().touch(x)
        if is_new and (var := self.outside_vars.get(x)) and (var not in self._outside or x._edge is not None):
            self._outside[var] = x

    def _new_wire(self, var: Var, role: Any, maker: OpCall | None = None) -> Wire:
        self.recording.wires.append(wire := Wire(len(self.recording.wires), var, role, maker))
        self._wires.setdefault(var, wire)
        if maker is not None:
            maker.outputs.append(wire)
        return wire

    def _wire(self, var: Var, edge: tape.Edge | None = None) -> Wire:
        wire = self._wires.get(edge) if edge else None
        if (wire := wire or self._wires.get(var)) is None:
            if (real := self._outside.get(var)) is not None:
                wire = self._new_wire(var, "parameter" if isinstance(real, Parameter) else "input")
                self.leaves[wire] = real
            else:
                maker = self._gradient_makers.get(var)
                wire = self._new_wire(var, "computed" if maker else "hidden", maker)
        if edge is not None and edge not in self._wires:
            real = self._outside.get(var)
            is_taken = wire.maker.taped if wire.maker else real is not None and real._edge is not None
            if is_taken and edge not in self.outside:  # as in x.detach().requires_grad_(): its gradient is its own
                wire = self._new_wire(var, "input")
            self._wires[edge] = wire
        return wire

    def _new_call(self, *fields: Any) -> OpCall:
        self.recording.calls.append(call := OpCall(len(self.recording.calls), *fields))
        self.recording.events.append(call)
        return call

    def _claim(self, call: OpCall | None, backward: bool) -> None:
        """The nodes that were traced since the last event are this call's."""
        owners = self.recording.owners
        nodes = self.pending.nodes
        fresh = nodes[bisect.bisect_left(nodes, len(owners), key=lambda node: node.origin.position) :]
        owners += [(call, backward)] * (self.pending.position - len(owners))
        if backward and self._pass is not None:
            self._gradient_makers.update((var, self._pass) for node in fresh for var in node.outputs)

    def _within_pass(self) -> bool:
        """Is this `backward()` itself at work, making its first gradient or adding to `.grad`?"""
        at = next((i for i, each in enumerate(modes.scope) if each.name in _PASSES and each.module is None), None)
        if at is not None and modes.scope[at] not in self._calls:
            self._pass = self._calls[modes.scope[at]] = self._new_call(None, {}, [], user_line(), modes.scope[:at])
        return at is not None

    def called(self, call: execute.Call, inputs: list[Any], outputs: list[Value], node: tape.Node | None) -> None:
        if Tracer.current() is not self or self._is_finished:  # as when state is made, which outlives the trace
            return None
        super().called(call, inputs, outputs, node)
        if node is None and self._within_pass():
            return self._claim(self._pass, backward=True)
        edges = node.edges if node else [None] * len(inputs)
        var = self.pending.var
        wires = [self._wire(var(x), edge) if type(x) is Value else x for x, edge in zip(inputs, edges, strict=True)]
        made = self._new_call(call.op, call.attrs, wires, user_line(), modes.scope)
        made.in_rule = is_in_rule()
        self._claim(made, backward=False)
        for wire in made.wires:
            wire.readers.append(made)
        for value in outputs:
            self._new_wire(var(value), "computed", made)
        if node is not None:
            self._calls[node], made.taped = made, True
            self._wires.update((tape.Edge(node, i), wire) for i, wire in enumerate(made.outputs))
            made.saved = [wire for wire, x in zip(wires, node.saved_inputs, strict=True) if type(x) is Value]
            seen = {wire.var: wire for wire in (*made.wires, *made.outputs)}  # a Function may save others too
            made.saved += [seen.get(var(x)) or Wire(-1, var(x), "computed", name="a value") for x in node.saved_outputs]

    def sent(self, node: tape.Node | None, edge: tape.Edge, gradient: Value, total: Value) -> None:
        super().sent(node, edge, gradient, total)
        if self._is_finished:
            return
        events, call = self.recording.events, self._calls.get(node) if node else None
        if node is None and self._within_pass() and self._pass is not None and edge in self._wires:
            self._pass.inputs.append(self._wires[edge])
            self._wires[edge].readers.append(self._pass)
        self._claim(call or self._pass, backward=True)
        if edge not in self._wires:
            return
        if not (events and isinstance(step := events[-1], Step) and node is self._sender):
            if node is None:
                self._reached = set()
            outputs = [wire for wire in call.outputs if wire in self._reached] if call else []
            events.append(step := Step(call, [(wire, wire.received[-1].total) for wire in outputs]))
            self._sender = node
            if call is not None:
                call.step = step
        if (wire := self._wires[edge]) not in self._reached:
            self._reached.add(wire)
            wire.received = []
        var = self.pending.var
        sent = Sent(wire, var(gradient), var(total), wire.received[-1].total if wire.received else None)
        step.sent.append(sent)
        wire.received.append(sent)

    def with_data(self, value: Value, wanted_for: str) -> Value:
        if not self.runs or not value.meta.device.holds_data:
            raise self.no_data(wanted_for)
        return super().with_data(value, wanted_for)

    def no_data(self, wanted_for: str) -> CompileError:
        return CompileError(
            f"{user_line()}: {wanted_for} needs data, but this picture is made from shapes alone. "
            "Return the tensor instead, or draw real tensors with values=True."
        )

    def finish(self, result: Any) -> None:
        self._mark_results(result)
        super().finish(result)
        self.learn(self.seen)
        self._claim(None, backward=False)
        self._is_finished, self._wires, self._calls, self._sender = True, {}, {}, None  # which hold the tape

    def _mark_results(self, result: Any) -> None:
        """Differentiate them too, if the function has not."""
        tensors = [x._now() for x in pytree.flatten(result, Tensor)[1]]
        for x in tensors:
            self._wire(self.pending.var(x._cell.value), x._edge).is_result = True
        roots = [x for x in tensors if x._edge is not None and not x._edge.node.released]
        first, notes = self.pending.position, self.recording.notes["backward"]
        passes = [key.name for key in self._calls if isinstance(key, Scope)]
        if gradients.backward.__name__ in passes or not roots:
            if len(passes) > 1:
                notes.append(f"There are {len(passes)} passes. A value shows the last gradient that it got, alone.")
            return
        # Any passes of `autograd.grad` were only a way to the result, and are forgotten.
        self.recording.events = [*self.recording.calls]
        for call in self.recording.calls:
            call.step = None
        for wire in self.recording.wires:
            wire.received = []
        if len(roots) > 1 or roots[0].numel() != 1:
            notes.append("The gradients are those of the sum of all elements of the result.")
        with intercepting({Observer: None}):
            seeds: list[Any] = [(x._edge, dispatch.apply("full", value=1, meta=x.meta)) for x in roots]
        # The walk ends where the function's own tape does. The hooks of tensors from outside stay out of it.
        part = Subtape([edge for edge, _ in seeds], self.is_own)
        own = dict(zip(part.sources, part.cut_off(), strict=True))
        self._wires.update((new, self._wires[old]) for old, new in own.items() if old in self._wires)
        seeds = [(own.get(edge, edge), seed) for edge, seed in seeds]
        try:
            ends = {edge for edge in self._wires if isinstance(edge, tape.Edge) and not edge.node.edges}
            autograd.walk(seeds, ends | {*own.values()}, retain_graph=True, create_graph=False)
        except Exception as error:  # a rule may be the user's, and the rest is still worth drawing
            notes.append(f"The backward pass stops early: {error}")
        part.rejoin([*own.values()])
        self.not_launched(first)

    def give_names(self) -> None:
        for name, x in self.given:
            if isinstance(x, Module):
                self.modules[id(x)], self.module_names[id(x)] = x, name
            elif (var := self.outside_vars.get(x) or self.var_of(x)) is not None:
                self.offer(var, name, GIVEN)
        super().give_names()
        updated = {state.after: state.before.name for x in self.outline.captures for state in x.states}
        for wire in self.recording.wires:
            self._describe(wire, updated.get(wire.var, ""))
        with untraced():
            self._name_scopes({id(x) for _, x in self.given})

    def _describe(self, wire: Wire, state: str) -> None:
        """`state` names what the wire is the new value of."""
        is_gradient = wire.maker is not None and wire.maker.op is None and wire.var.name.endswith(".grad")
        wire.name = wire.var.name if is_gradient or self.ranks.get(wire.var, 0) >= USERS else ""
        wire.is_member = wire.role == "input" and self.ranks.get(wire.var) == MEMBERS
        wire.name = f"new {state}" if state else wire.name
        if wire.role == "input" and not (wire.name or wire.meta.ndim or wire.received) and wire.readers:
            # All that a tape knows of a random key, or of a loss's count of its targets.
            is_internal = all(any(scope.module is None for scope in call.scope) for call in wire.readers)
            wire.role = "hidden" if is_internal or not wire.meta.dtype.is_floating_point else "input"

    def _name_scopes(self, given: set[int]) -> None:
        """A module is called by its attribute's name in the module that called it, or else in any other."""
        paths: dict[int, dict[int, str]] = {}

        def path_in(holder: Any, module: Any) -> str:
            if id(holder) not in paths:
                paths[id(holder)] = {id(m): path for path, m in holder.named_modules()}
            return paths[id(holder)].get(id(module), "")

        for scopes in {call.scope for call in self.recording.calls}:
            callers: list[Any] = []
            for scope in scopes:
                if (module := scope.module and scope.module()) is None:
                    self.recording.scope_names[scope] = scope.attribute or scope.name
                    continue
                if scope not in self.recording.scope_names:
                    own = self.module_names.get(id(module), "")
                    found = (path_in(holder, module) for holder in (*callers, *self.modules.values()))
                    name = own if id(module) in given else next(filter(None, found), own)
                    self.recording.scope_names[scope] = name or scope.name
                callers.insert(0, module)

    @property
    def runs(self) -> bool:
        pieces = [*(capture.eager_launches for capture in self.outline.captures), self.eager_launches]
        moved = sum({at: size for launches in pieces for at, size in launches.items()}.values())
        return moved <= RUN_BYTES if self.wants_values is None else self.wants_values


def record(
    title: str, subject: Callable[..., Any], call: Arguments | None, seen: Named, given: Named, values: bool | None
) -> Recording:
    """Without a `call`, the subject is a tape's Replay, which is given the recorder."""
    watch = Watch(subject, call.objects + call.containers, thorough=True) if call else None
    recorder = Recorder(title, values, call, watch)
    recorder.seen, recorder.given = seen, given
    try:
        with Switch(scope=(), within=None, source=None):
            recorder.call(lambda: subject(*call.args, **call.kwargs) if call else subject(recorder))
    finally:
        if watch is not None:
            undo(watch.guards, "library")
    if not recorder.recording.wires:
        raise ValueError(f"graph: {title} calls no op and returns no tensor")
    recorder.recording.notes["fusion"] += [f"The call pauses at {x}." for x in dict.fromkeys(recorder.pauses) if x]
    _add_numbers(recorder)
    recorder.let_go()
    return recorder.recording


def _add_numbers(recorder: Recorder) -> None:
    recording, notes = recorder.recording, []
    if not any(wire.meta.device.holds_data for wire in recording.wires):
        if recorder.wants_values:
            raise ValueError("graph: values=True needs tensors with data, but these are on the meta device")
        notes = ["Made from shapes alone, so there are no values or gradient norms."]
    elif not recorder.runs:
        notes = ["Made from shapes alone; values=True runs it, for values and gradient norms."]
    elif not fill_in(recording, recorder.pending.known) and not recording.is_cut:
        if not recording.has_closed_box:
            notes = ["Some values have been freed or overwritten. Draw before backward(), or draw the function."]
        for wire, real in recorder.leaves.items():
            if wire.received and wire.received[-1].total not in recording.summaries and real.grad is not None:
                recording.stored_gradients[wire] = summarize(real.grad._now()._cell.value)
    recording.notes["backward"] += notes
    recording.notes["forward"] += notes

"""Recording a function: trace it as `mg.compile` does, and note its ops and its backward pass in the user's terms.

A trace changes no tensor, so neither does drawing. Where the function asks for data, as `.item()` does, the graph so
far is run to provide it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from minigrad.compiler import pytree
from minigrad.compiler.graph import Var
from minigrad.compiler.naming import GIVEN, MEMBERS, USERS, NamingTrace
from minigrad.compiler.trace import capture
from minigrad.core import autograd, dispatch, tape
from minigrad.core.modes import CompileError, Dispatched, Scope, Source, Switch, modes, user_line
from minigrad.core.registry import Op
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value
from minigrad.nn import Module, Parameter
from minigrad.viz.model import Call, Recording, Sent, Step, Wire
from minigrad.viz.values import evaluate, fill_in, summarize

RUN_BYTES = 2e9  # by default, a function that moves more than this is not run for its picture
_PASSES = (autograd.backward.__name__, autograd.grad.__name__)


def _refuse(*args: Any) -> None:
    raise RuntimeError("backward: this tensor was made while a picture was drawn; call the function again")


_DRAWN = Op("drawn", _refuse, _refuse, _refuse, saves="nothing")


class Recorder(NamingTrace):
    differentiates = False  # `finish` does

    def __init__(self, bound: set[Hashable], title: str, values: bool | None) -> None:
        super().__init__(bound)
        self.recording, self.wants_values = Recording(title, self.capture), values
        self.known: dict[Var, Value] = {}
        self.given: list[tuple[str, Any]] = []  # names that replace any other
        self.leaves: dict[Wire, Tensor] = {}  # the real ones
        self._outside: dict[Var, Tensor] = {}
        self._leaf_edges: set[tape.Edge] = set()  # of those tensors
        self._passes: list[str] = []
        self._wires: dict[Var | tape.Edge, Wire] = {}
        self._calls: dict[tape.Node | Scope, Call] = {}
        self._gradient_makers: dict[Var, Call] = {}
        self._pass: Call | None = None  # the `backward()` that is running, or ran last
        self._sender: tape.Node | None = None
        self._reached: set[Wire] = set()  # by that pass

    def _link(self, place: Any, real: Tensor, cell: Any, var: Var) -> Tensor:
        self._outside[var] = real
        if real._cell.value.data is not None:
            self.known[var] = real._cell.value
        twin = super()._link(place, real, cell, var)
        if twin._edge is not None:
            self._leaf_edges.add(twin._edge)
        return twin

    def _new_wire(self, var: Var, role: Any, maker: Call | None = None) -> Wire:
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
            if is_taken and edge not in self._leaf_edges:  # as in x.detach().requires_grad_(): its gradient is its own
                wire = self._new_wire(var, "input")
            self._wires[edge] = wire
        return wire

    def _new_call(self, *fields: Any) -> Call:
        self.recording.calls.append(call := Call(len(self.recording.calls), *fields))
        self.recording.events.append(call)
        return call

    def _claim(self, call: Call | None, backward: bool) -> None:
        """The nodes that were traced since the last event are this call's."""
        owners = self.recording.owners
        fresh = self.capture.graph.nodes[len(owners) :]
        owners += [(call, backward)] * len(fresh)
        if backward and self._pass is not None:
            self._gradient_makers.update((var, self._pass) for node in fresh for var in node.outputs)

    def _within_pass(self) -> bool:
        """Is this `backward()` itself at work, making its first gradient or adding to `.grad`?"""
        at = next((i for i, each in enumerate(modes.scope) if each.name in _PASSES and each.module is None), None)
        if at is not None and modes.scope[at] not in self._calls:
            self._pass = self._calls[modes.scope[at]] = self._new_call(None, {}, [], user_line(), modes.scope[:at])
            self._passes.append(modes.scope[at].name)
        return at is not None

    def called(self, call: Dispatched, inputs: list[Any], outputs: list[Value], node: tape.Node | None) -> None:
        if modes.trace is not self:  # state is being made, to outlive the trace
            return None
        super().called(call, inputs, outputs, node)
        if node is None and self._within_pass():
            return self._claim(self._pass, backward=True)
        edges = node.edges if node else [None] * len(inputs)
        wires = [self._wire(x.data, edge) if type(x) is Value else x for x, edge in zip(inputs, edges, strict=True)]
        made = self._new_call(call.op, call.attrs, wires, user_line(), modes.scope)
        made.in_rule = autograd.is_in_rule()
        self._claim(made, backward=False)
        for wire in made.wires:
            wire.readers.append(made)
        for value in outputs:
            self._new_wire(value.data, "computed", made)
        if node is not None:
            self._calls[node], made.taped = made, True
            self._wires.update((tape.Edge(node, i), wire) for i, wire in enumerate(made.outputs))
            made.saved = [wire for wire, x in zip(wires, node.saved_inputs, strict=True) if type(x) is Value]
            seen = {wire.var: wire for wire in (*made.wires, *made.outputs)}  # a Function may save others too
            made.saved += [seen.get(x.data) or Wire(-1, x.data, "computed", name="a value") for x in node.saved_outputs]

    def sent(self, node: tape.Node | None, edge: tape.Edge, gradient: Value, total: Value) -> None:
        super().sent(node, edge, gradient, total)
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
        sent = Sent(call, wire, gradient.data, total.data, wire.received[-1].total if wire.received else None)
        step.sent.append(sent)
        wire.received.append(sent)

    def data_of(self, value: Value, wanted_for: str) -> Any:
        if not self.runs or value.data not in self._compute_alive([value.data]):
            raise CompileError(
                f"{user_line()}: {wanted_for} needs data, but this picture is made from shapes alone. "
                "Return the tensor instead, or draw real tensors with values=True."
            )
        self.recording.refusal = self.recording.refusal or (
            f"mg.compile refuses this function, because {wanted_for} needs a tensor's data at {user_line()}"
        )
        return self.known[value.data].data

    def run_hook(self, call: Callable[[], Any], source: Source) -> Any:
        return call()

    def _compute_alive(self, wanted: list[Var]) -> dict[Var, Value]:
        """What the function still holds is kept too, so that a loop of `.item()` does not start over each time."""
        alive = {value.data for reference, _ in self.made if (value := reference()) is not None}
        self.known.update([pair for pair in evaluate(self.capture.graph.nodes, self.known, wanted) if pair[0] in alive])
        return self.known

    def finish(self, result: Any) -> None:
        """Mark the results, and differentiate them if the function has not."""
        tensors = [x._now() for x in pytree.flatten(result)[1]]
        for x in tensors:
            self._wire(x._cell.value.data, x._edge).is_result = True
        roots = [x for x in tensors if x._edge is not None and not x._edge.node.released]
        first, notes = len(self.capture.graph.nodes), self.recording.notes["backward"]
        if autograd.backward.__name__ in self._passes or not roots:
            if len(self._passes) > 1:
                notes.append(
                    f"There are {len(self._passes)} passes. A value shows the last gradient that it got, alone."
                )
            return
        self._forget_passes()
        if len(roots) > 1 or roots[0].numel() != 1:
            notes.append("The gradients are those of the sum of all elements of the result.")
        with Switch(observer=None):
            seeds: list[Any] = [(x._edge, dispatch.apply("full", value=1, meta=x.meta)) for x in roots]
        try:
            ends = {edge for edge in self._wires if isinstance(edge, tape.Edge) and not edge.node.edges}
            autograd.walk(seeds, ends, retain_graph=True, create_graph=False)
        except Exception as error:  # a rule may be the user's, and the rest is still worth drawing
            notes.append(f"The backward pass stops early: {error}")
        self.not_launched(first)

    def _forget_passes(self) -> None:
        """Those of `autograd.grad` were only a way to the result."""
        self.recording.events = [event for event in self.recording.events if isinstance(event, Call)]
        for call in self.recording.calls:
            call.step = None
        for wire in self.recording.wires:
            wire.received = []

    def note_changes(self) -> None:
        inputs = {real: var for var, real in self._outside.items()}
        for name, x in self.given:
            if isinstance(x, Module):
                self.modules[id(x)], self.module_names[id(x)] = x, name
            elif (var := inputs.get(x) or self.var_of(x)) is not None:
                self.offer(var, name, GIVEN)
        super().note_changes()
        self._claim(None, backward=False)
        updated = {state.after: state.before.name for state in self.capture.states}
        for wire in self.recording.wires:
            self._describe(wire, updated.get(wire.var, ""))
        with Switch(trace=None):
            self._name_scopes({id(x) for _, x in self.given})
        for node in self._calls:  # in case the function keeps a tensor
            if isinstance(node, tape.Node):
                node.op, node.edges = _DRAWN, ()
                node.release()
        self.given, self._wires, self._calls, self._sender = [], {}, {}, None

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
            if id(holder) not in paths:  # a compiled module is called as the one it wraps
                paths[id(holder)] = {id(vars(m).get("_module", m)): path for path, m in holder.named_modules()}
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

    def check_escapes(self) -> None:
        try:
            super().check_escapes()
        except CompileError as error:
            self.recording.refusal = self.recording.refusal or f"mg.compile refuses this function: {error}"
            self.fill_escaped()

    def fill_escaped(self) -> None:
        """A tensor that the function keeps, in a list or a cache, gets its data unless that is expensive."""
        escaped = [value for reference, _ in self.made if (value := reference()) is not None]
        cost: dict[Var, float] = {}  # at most; shared ops count each time
        for node in self.capture.graph.nodes if not self.runs else ():
            own = sum(cost.get(var, 0.0) for var in node.operands) + sum(var.meta.nbytes for var in node.outputs)
            cost.update(dict.fromkeys(node.outputs, min(own, 2 * RUN_BYTES)))
        known = self._compute_alive([value.data for value in escaped if cost.get(value.data, 0) <= RUN_BYTES])
        for value in escaped:
            if (real := known.get(value.data)) is not None:
                value.data = real.meta.device.copy(real.data)

    @property
    def runs(self) -> bool:
        moved = sum(self.capture.eager_launches.values())
        return moved <= RUN_BYTES if self.wants_values is None else self.wants_values


def record(
    title: str,
    function: Callable[[Recorder, tuple[Any, ...], dict[str, Any]], Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    seen: list[tuple[str, Any]],
    names: Mapping[str, Any],
    values: bool | None,
) -> Recording:
    """`seen` are the caller's variables, and `names` the names that were asked for."""
    recorders: list[Recorder] = []

    def start(bound: set[Hashable]) -> Recorder:
        recorders[:] = [Recorder(bound, title, values)]
        recorders[0].given += names.items()
        return recorders[0]

    def run(*twins: Tensor) -> Any:
        recorders[0].finish(result := function(recorders[0], *pytree.rebuild(tree, twins)))
        recorders[0].learn(seen)
        return result

    tree, tensors = pytree.flatten(arguments)
    with Switch(scope=(), within=None, source=None):
        try:
            capture(run, *pytree.flatten((tuple(tensors), {})), start)
        except Exception:
            with contextlib.suppress(Exception):  # the function's own error is the one to tell
                recorders[0].fill_escaped()
            raise
    if not recorders[0].recording.wires:
        raise ValueError(f"graph: {title} calls no op and returns no tensor")
    _add_numbers(*recorders)
    return recorders[0].recording


def _add_numbers(recorder: Recorder) -> None:
    recording, notes = recorder.recording, []
    if not any(wire.meta.device.holds_data for wire in recording.wires):
        if recorder.wants_values:
            raise ValueError("graph: values=True needs tensors with data, but these are on the meta device")
        notes = ["Made from shapes alone, so there are no values or gradient norms."]
    elif not recorder.runs:
        notes = ["Made from shapes alone; values=True runs it, for values and gradient norms."]
    elif not fill_in(recording, recorder.known) and not recording.is_cut:
        if not recording.has_closed_box:
            notes = ["Some values have been freed or overwritten. Draw before backward(), or draw the function."]
        for wire, real in recorder.leaves.items():
            if wire.received and wire.received[-1].total not in recording.summaries and real.grad is not None:
                recording.stored_gradients[wire] = summarize(real.grad._now()._cell.value)
    recording.notes["backward"] += notes
    recording.notes["forward"] += notes

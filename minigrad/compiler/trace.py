"""Tracing: run a function on Metas alone, and note every primitive it calls.

No real tensor changes during a trace. The first time the function touches one, it gets a twin that stands
in for it from then on. Afterwards each twin is compared with how it began: twins that were read are the
graph's inputs, and twins that were written are its outputs. So the user lists no state, and an exception
in the middle leaves everything as it was.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrad.compiler import pytree
from minigrad.compiler.capture import Capture, Effect, Place, State, barrier, standing
from minigrad.compiler.expr import checks_index
from minigrad.compiler.graph import Graph, Node, Origin, Var
from minigrad.core import aliasing
from minigrad.core.meta import Meta
from minigrad.core.modes import CompileError, Source, Switch, modes, user_line
from minigrad.core.registry import Op
from minigrad.core.tape import Edge
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Value


@dataclass(eq=False)
class _Link:
    """A real tensor, its twin, and how the twin began."""

    place: Place
    real: Tensor
    twin: Tensor
    var: Var
    edge: Edge | None
    grad_touched: bool = False
    first_grad: list[Tensor | None] = field(default_factory=list)  # filled if it was read before being set


class Trace:
    def __init__(self) -> None:
        self.token = object()
        self.capture = Capture(Graph([], [], []))
        self.links: dict[Tensor, _Link] = {}  # by twin
        self.twins: dict[Tensor, Tensor] = {}  # by real tensor
        self.cells: dict[Cell, tuple[Cell, State]] = {}  # by real cell
        self.made: list[tuple[weakref.ref[Value], Source]] = []
        self.overwritten: dict[tuple[int, str], tuple[object, Any]] = {}

    def _value(self, meta: Meta, source: Source) -> Value:
        value = Value(Var(len(self.made), meta, self.token), meta)
        self.made.append((weakref.ref(value), source))
        return value

    def _input(self, meta: Meta) -> Cell:
        value = self._value(meta, user_line())
        self.capture.graph.inputs.append(value.data)
        return Cell(value)

    def _link(self, place: Place, real: Tensor, cell: Cell, var: Var) -> Tensor:
        twin = Tensor._of(cell.value, barrier(real.meta) if standing(real) == "computed" else None)
        twin._cell = cell
        if standing(real) == "leaf":
            twin.requires_grad = True
        self.links[twin] = _Link(place, real, twin, var, twin._edge)
        return twin

    def feed(self, place: Place, real: Tensor) -> Tensor:
        """The twin of a tensor that is a different one at each call: an argument or a `.grad`."""
        with Switch(trace=None):
            cell = self._input(aliasing.current(real).meta)
        self.capture.feeds[cell.value.data] = place
        return self._link(place, real, cell, cell.value.data)

    # What core calls

    def twin(self, tensor: Tensor) -> Tensor:
        data = tensor._cell.value.data
        if isinstance(data, Var):
            if data.owner is not self.token:
                raise CompileError(f"{user_line()}: this tensor escaped from an earlier trace and has no data")
            return tensor
        if tensor not in self.twins:
            with Switch(trace=None):
                view = aliasing.current(tensor)._view
            self.twins[tensor] = aliasing.replay(self.twin(view.base), view.steps) if view else self._state(tensor)
        return self.twins[tensor]

    def _state(self, tensor: Tensor) -> Tensor:
        if tensor._cell not in self.cells:
            cell = self._input(tensor.meta)
            self.cells[tensor._cell] = cell, State(tensor._cell, cell.value.data)
            self.capture.states.append(self.cells[tensor._cell][1])
        cell, state = self.cells[tensor._cell]
        state.handles.append((tensor, standing(tensor)))
        return self._link(Place(outside=tensor), tensor, cell, state.before)

    def record(self, op: Op, inputs: list[Any], attrs: dict[str, Any], metas: tuple[Meta, ...]) -> list[Value]:
        nodes, source = self.capture.graph.nodes, user_line()
        values = [self._value(meta, source) for meta in metas]
        operands = tuple(x.data if type(x) is Value else x for x in inputs)
        origin = Origin(len(nodes), modes.within or op.name, source, checks_index(op.expression or ""))
        nodes.append(Node(op, operands, attrs, tuple(value.data for value in values), origin))
        return values

    def touch_grad(self, twin: Tensor, *, reading: bool) -> None:
        link = self.links.get(twin)
        if link is None or link.grad_touched:
            return
        link.grad_touched = True
        if reading:
            real, place = link.real._grad, Place(grad_of=link.place)
            self.capture.grad_guards.append((place, real is None))
            twin._grad = None if real is None else self.feed(place, real)
            link.first_grad.append(twin._grad)

    def guard(self, owner: object, attribute: str) -> None:
        if (id(owner), attribute) not in self.overwritten:
            self.capture.guards.setdefault((id(owner), attribute), (owner, attribute, getattr(owner, attribute)))

    def will_set(self, owner: object, attribute: str) -> None:
        self.overwritten.setdefault((id(owner), attribute), (owner, getattr(owner, attribute)))

    # Afterwards

    def _output(self, tensor: Tensor) -> Var:
        var = aliasing.current(tensor)._cell.value.data
        self.capture.graph.outputs.append(var)
        return var

    def note_result(self, result: Any) -> None:
        self.capture.result_tree, tensors = pytree.flatten(result)
        for tensor in tensors:
            link = self.links.get(aliasing.current(tensor))
            self.capture.results.append(link.place if link else (self._output(tensor), _still_taped(tensor)))

    def note_changes(self) -> None:
        effects = self.capture.effects
        for link in list(self.links.values()):
            twin = link.twin
            if twin._cell.value.data is not link.var:
                self._note_write(link)
            if twin._edge is not link.edge:
                now = standing(twin) if standing(twin) == "leaf" or _still_taped(twin) else "constant"
                effects.append(Effect("standing", link.place, now))
            if link.grad_touched and not (link.first_grad and link.first_grad[0] is twin._grad):
                effects.append(Effect("grad", link.place, None if twin._grad is None else self._output(twin._grad)))

    def _note_write(self, link: _Link) -> None:
        var = self._output(link.twin)
        if var.meta != link.var.meta:
            raise CompileError(f"{user_line()}: a compiled function cannot turn a {link.var.meta} into a {var.meta}")
        if link.place.outside is None:
            self.capture.effects.append(Effect("write", link.place, var))
            return
        state = self.cells[link.real._cell][1]
        if state.after not in (None, var):
            raise CompileError(f"{user_line()}: two tensors that share memory were given different `.data`")
        state.after = var

    def undo_attributes(self) -> None:
        for (_, attribute), (owner, old) in self.overwritten.items():
            self.capture.assignments.append((owner, attribute, getattr(owner, attribute)))
            setattr(owner, attribute, old)

    def check_escapes(self) -> None:
        """With the twins gone, any traced value still alive is held by the user's code."""
        for table in (self.links, self.twins, self.cells):
            table.clear()
        if any(value() is not None for value, _ in self.made):
            gc.collect()
        if escaped := [source for value, source in self.made if value() is not None]:
            raise CompileError(
                f"{escaped[-1]}: a tensor made here is kept outside the compiled function, where it would have no "
                "data. Return it, or write it into an existing tensor with copy_()."
            )


def _still_taped(tensor: Tensor) -> bool:
    edge = aliasing.current(tensor)._edge
    return edge is not None and not edge.node.released


def capture(function: Callable[..., Any], tree: pytree.Tree, arguments: Sequence[Tensor]) -> Capture:
    """Trace one call. An argument that the function also reaches another way is traced as that tensor itself."""
    bound: set[int] = set()
    while True:
        trace = Trace()
        trace.capture.bound = {i: arguments[i] for i in bound}
        try:
            with Switch(trace=trace):
                _call(trace, function, tree, arguments)
        except Exception:
            if not trace.capture.entangled(arguments):
                raise
        finally:
            trace.undo_attributes()
        if not (entangled := trace.capture.entangled(arguments)):
            trace.check_escapes()
            return trace.capture
        bound |= entangled


def _call(trace: Trace, function: Callable[..., Any], tree: pytree.Tree, arguments: Sequence[Tensor]) -> None:
    twins = [x if i in trace.capture.bound else trace.feed(Place(argument=i), x) for i, x in enumerate(arguments)]
    args, kwargs = pytree.rebuild(tree, twins)
    trace.note_result(function(*args, **kwargs))
    trace.note_changes()
    if pytree.flatten((args, kwargs))[0] != tree:
        raise CompileError(f"{user_line()}: a compiled function changed a list or dict argument; return it instead")

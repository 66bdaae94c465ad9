"""Tracing: run a function on Metas alone, and note every primitive it calls.

No real tensor changes during a trace. The first time the function touches one, it gets a twin that stands
in for it from then on. Afterwards each twin is compared with how it began: twins that were read are the
graph's inputs, and twins that were written are its outputs. So the user lists no state, and an exception
in the middle leaves everything as it was.
"""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrad.compiler import pytree
from minigrad.compiler.capture import Capture, Effect, Output, Place, State, barrier, standing
from minigrad.compiler.expr import checks_index
from minigrad.compiler.graph import Graph, Node, Origin, Var
from minigrad.core import aliasing, hooks
from minigrad.core.meta import Meta
from minigrad.core.modes import CompileError, Decompose, Dispatched, Observer, Source, Switch, modes, user_line
from minigrad.core.tape import Edge
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Value


@dataclass(eq=False)
class _Link:
    """A real tensor, its twin, and how the twin began."""

    place: Place
    real: Tensor
    twin: Tensor
    cell: Cell
    var: Var
    edge: Edge | None
    grad_touched: bool = False
    first_grad: list[Tensor | None] = field(default_factory=list)  # filled if it was read before being set


class Trace:
    observer: Observer | None = None

    def __init__(self, bound: set[Hashable]) -> None:
        self.token, self.bound = object(), bound
        self.capture = Capture(Graph([], [], []))
        self.links: dict[Tensor, _Link] = {}  # by twin
        self.twins: dict[Tensor, Tensor] = {}  # by real tensor
        self.cells: dict[Cell, tuple[Cell, State]] = {}  # by real cell
        self.made: list[tuple[weakref.ref[Value], Source]] = []
        self.outputs: dict[Tensor, Output] = {}
        self.ends: dict[Edge, _Link] = {}  # by the edge that the twin began with
        self.adopted: dict[int, object] = {}

    def _value(self, meta: Meta, source: Source) -> Value:
        value = Value(Var(len(self.made), meta, self.token), meta)
        self.made.append((weakref.ref(value), source))
        return value

    def _input(self, meta: Meta) -> Cell:
        value = self._value(meta, user_line())
        self.capture.graph.inputs.append(value.data)
        return Cell(value)

    def _link(self, place: Place, real: Tensor, cell: Cell, var: Var) -> Tensor:
        twin = type(real)._of(cell.value, barrier(real.meta) if standing(real) == "computed" else None)
        twin._cell = cell
        with Switch(trace=None):
            twin._layout = aliasing.layout(real)
        if standing(real) == "leaf":
            twin.requires_grad = True
        self.links[twin] = _Link(place, real, twin, cell, var, twin._edge)
        if twin._edge is not None:
            self.ends[twin._edge] = self.links[twin]
        return twin

    def feed(self, place: Place, real: Tensor) -> Tensor:
        """The twin of a tensor that is a different one at each call: an argument or a `.grad`."""
        if place.key() in self.bound:
            self.capture.bound.append((place, real))
            return real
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
            if view is not None:
                self.capture.views.append((tensor, view.base))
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

    def record(self, call: Dispatched, inputs: list[Any]) -> list[Value]:
        op, nodes, source = call.op, self.capture.graph.nodes, user_line()
        values = [self._value(meta, source) for meta in call.metas]
        operands = tuple(x.data if type(x) is Value else x for x in inputs)
        origin = Origin(len(nodes), modes.within or op.name, source, checks_index(op.expression or ""))
        nodes.append(Node(op, operands, call.attrs, tuple(value.data for value in values), origin, call.kernel))
        if op.kind != "view":
            read, written = [var.meta.nbytes for var in nodes[-1].operands], sum(meta.nbytes for meta in call.metas)
            self.capture.eager_launches[origin.position] = op.count_bytes(read, written)
        return values

    def record_both(self, call: Dispatched, inputs: list[Any], decompose: Decompose) -> tuple[list[Value], list[Value]]:
        """The results of an op's kernel, and those of its decomposition. Eager mode would launch only the first."""
        nodes = self.capture.graph.nodes
        before, parts = len(nodes), decompose()
        self.not_launched(before)
        values = self.record(call, inputs)
        nodes[-1] = nodes[-1]._replace(decomposed=tuple(part.data for part in parts))
        return values, parts

    def not_launched(self, first: int) -> None:
        """Eager mode would not run the nodes from this position on."""
        for position in range(first, len(self.capture.graph.nodes)):
            self.capture.eager_launches.pop(position, None)

    def data_of(self, value: Value, wanted_for: str) -> Any:
        raise CompileError(
            f"{user_line()}: {wanted_for} needs a tensor's data, which does not exist while mg.compile traces. "
            "Return the tensor and look at it outside, or select with mg.where."
        )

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

    def outside_hooks(self, edge: Edge) -> list[hooks.Hook]:
        if (link := self.ends.get(edge)) is None:
            return []
        self.capture.hook_guards.append((link.place, found := hooks.on(link.real._edge)))
        return found

    def call_hook(self, hook: hooks.Hook, x: Tensor) -> Any:
        """A hook is traced like any other code. One that computes nothing is there for what a plan cannot replay."""
        link, before = self.links.get(x), len(self.capture.graph.nodes)
        result = hook.function(link.real if link and link.place.outside is not None else x)
        if result is None and len(self.capture.graph.nodes) == before:
            raise CompileError(
                f"{hook.source}: this hook changes no tensor, and its Python code would not run in a compiled "
                "backward pass. Let it write into a tensor with copy_(), or put it on a tensor outside the compiled "
                "function and call backward() there."
            )
        return result

    def adopt(self, owner: object) -> None:
        self.adopted[id(owner)] = owner

    def owns(self, owner: object) -> bool:
        return id(owner) in self.adopted

    def reads(self, owner: object, table: dict[str, Any], key: str) -> None:
        if not self.owns(owner):
            self.capture.guards.note_read(table, key)

    def writes(self, owner: object, table: dict[str, Any], key: str) -> None:
        if not self.owns(owner):
            self.capture.guards.note_write(table, key)

    # Afterwards

    def _output(self, cell: Cell, taped: bool = False) -> Output:
        self.capture.graph.outputs.append(cell.value.data)
        return Output(cell.value.data, taped)

    def _reference(self, tensor: Tensor) -> Place | Output:
        """How to get, after a run, the real tensor that this one stands for."""
        twin = aliasing.current(tensor)
        if twin not in self.links and twin not in self.outputs:
            self.outputs[twin] = self._output(twin._cell, _still_taped(twin))
        return self.links[twin].place if twin in self.links else self.outputs[twin]

    def note_result(self, result: Any) -> None:
        self.capture.result_tree, tensors = pytree.flatten(result)
        self.capture.results = [*map(self._reference, tensors)]

    def note_changes(self) -> None:
        if any(self.twins[view]._view is None for view, _ in self.capture.views):
            raise CompileError(f"{user_line()}: a compiled function cannot set `.data` or `requires_grad` of a view")
        for cell, state in self.cells.values():
            if cell.value.data is not state.before:
                state.after = self._output(cell).var
        effects, links = self.capture.effects, list(self.links.values())
        by_cell = {link.cell: link.place for link in links if link.real._view is None}
        for link in links:
            twin, place = link.twin, link.place
            for hook in hooks.on(link.edge):
                raise CompileError(
                    f"{hook.source}: a compiled function cannot leave a hook, or retain_grad(), on a tensor from "
                    "outside it. Register it outside."
                )
            if place.outside is None and link.cell.value.data is not link.var:
                effects.append(Effect("write", place, self._output(link.cell)))
            if twin._cell is not link.cell:
                effects.append(Effect("data", place, by_cell.get(twin._cell) or self._output(twin._cell)))
            if twin._edge is not link.edge:
                now = standing(twin) if standing(twin) == "leaf" or _still_taped(twin) else "constant"
                effects.append(Effect("standing", place, now))
            if link.grad_touched and not (link.first_grad and link.first_grad[0] is twin._grad):
                effects.append(Effect("grad", place, None if twin._grad is None else self._reference(twin._grad)))

    def check_escapes(self) -> None:
        """With the twins gone, any traced value still alive is held by the user's code."""
        for table in (self.links, self.twins, self.cells, self.outputs, self.ends, self.adopted):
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


def capture(
    function: Callable[..., Any],
    tree: pytree.Tree,
    arguments: Sequence[Tensor],
    new_trace: Callable[[set[Hashable]], Trace] = Trace,
) -> Capture:
    """Trace one call. An argument or `.grad` that is also reached another way is traced as that tensor itself."""
    bound: set[Hashable] = set()
    while True:
        trace = new_trace(bound)
        try:
            with Switch(trace=trace, observer=trace.observer):
                _call(trace, function, tree, arguments)
        except Exception:
            if not trace.capture.entangled(arguments):
                raise
        finally:
            trace.capture.guards.undo_writes()
        if not (entangled := trace.capture.entangled(arguments)):
            trace.check_escapes()
            return trace.capture
        bound |= entangled


def _call(trace: Trace, function: Callable[..., Any], tree: pytree.Tree, arguments: Sequence[Tensor]) -> None:
    twins = [trace.feed(Place(argument=i), x) for i, x in enumerate(arguments)]
    args, kwargs = pytree.rebuild(tree, twins)
    trace.note_result(function(*args, **kwargs))
    trace.note_changes()
    tree_after, after = pytree.flatten((args, kwargs))
    if tree_after != tree or not all(map(operator.is_, after, twins)):
        raise CompileError(
            f"{user_line()}: a compiled function changed a list, dict or dataclass that it was given. "
            "Return the new tensors, or write into the old ones with copy_()."
        )

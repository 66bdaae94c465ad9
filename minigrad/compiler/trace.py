"""Tracing: run a function on Metas alone, and note every primitive it calls.

No real tensor changes during a trace. The first time the function touches one, it gets a twin that stands
in for it from then on. Afterwards each twin is compared with how it began: twins that were read are the
graph's inputs, and twins that were written are its outputs. So the user lists no state, and an exception
in the middle leaves everything as it was.
"""

from __future__ import annotations

import gc
import operator
import pickle
import random
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrad.compiler import pytree
from minigrad.compiler.backward import Backward, Flow
from minigrad.compiler.capture import Capture, Effect, Output, Place, State, barrier, standing
from minigrad.compiler.expr import checks_index
from minigrad.compiler.graph import Graph, Node, Origin, Var
from minigrad.core import aliasing, autograd, hooks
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
    differentiates = True  # does it go on with the backward of results that are still on the tape?

    def __init__(self, bound: set[Hashable]) -> None:
        self.token, self.bound = object(), bound
        self.capture = Capture(Graph([], [], []))
        self.links: dict[Tensor, _Link] = {}  # by twin
        self.twins: dict[Tensor, Tensor] = {}  # by real tensor
        self.cells: dict[Cell, tuple[Cell, State]] = {}  # by real cell
        self.made: list[tuple[weakref.ref[Value], Source]] = []
        self.outputs: dict[Tensor, Output] = {}
        self.ends: dict[Edge, tuple[Place, Tensor]] = {}  # by the edge that its twin began with: a real tensor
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
            self.ends[twin._edge] = place, real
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
            self.twins[tensor] = self._view(tensor, view) if view else self._state(tensor)
        return self.twins[tensor]

    def _view(self, tensor: Tensor, view: aliasing.View) -> Tensor:
        """It is taken again from the twin of its base, so that it follows the function's writes."""
        self.capture.views.append((tensor, view.base))
        base = self.twin(view.base)
        twin = aliasing.replay(base, view.steps)
        if twin._edge is not None and base._edge in self.ends:
            places = (place for place, real in self.capture.bound if real is tensor)
            self.ends.setdefault(twin._edge, (next(places, Place(outside=tensor)), tensor))
        return twin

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
        advice = (
            "Keep every shape fixed: select with mg.where or masked_fill, or let each expert see all tokens and "
            "multiply by its gate."
            if "shape" in wanted_for or "size" in wanted_for
            else "Return the tensor and look at it outside, or select with mg.where."
        )
        raise CompileError(
            f"{user_line()}: {wanted_for} needs a tensor's data, which does not exist while mg.compile traces. "
            f"{advice} Or leave this line eager, and compile the modules around it: gradients pass through them."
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
        if edge not in self.ends:
            return []
        place, real = self.ends[edge]
        self.capture.hook_guards.append((place, found := hooks.on(real._edge)))
        if any(hook.kind == "retain" for hook in found):
            raise CompileError(
                f"{user_line()}: a backward() inside a compiled function cannot fill the .grad of a tensor that "
                "was computed outside. Call backward() outside."
            )
        for hook in hooks.behind(real):
            raise CompileError(
                f"{hook.source}: a backward() inside a compiled function cannot run this hook, since it gets only "
                "a further view of the tensor. Call backward() outside, or take that view inside."
            )
        return found

    def call_hook(self, hook: hooks.Hook, x: Tensor) -> Any:
        link = self.links.get(x)  # a hook may look its parameter up in a dict, so it gets the real one
        given = link.real if link and link.place.outside is not None else x
        return self.run_hook(lambda: hook.function(given), hook.source)

    def run_hook(self, call: Callable[[], Any], source: Source) -> Any:
        """A hook is traced like any other code. One that computes nothing is there for what a plan cannot replay."""
        before = len(self.capture.graph.nodes), self._contents()
        result = call()
        if result is None and (len(self.capture.graph.nodes), self._contents()) == before:
            raise CompileError(
                f"{source}: this hook changes no tensor, and its Python code would not run in a compiled function. "
                "Remove it, or put it on a module or tensor that is used outside the compiled part."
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

    def _output(self, cell: Cell, is_leaf: bool = False) -> Output:
        self.capture.graph.outputs.append(cell.value.data)
        return Output(cell.value.data, is_leaf)

    def _reference(self, tensor: Tensor) -> Place | Output:
        """How to get, after a run, the real tensor that this one stands for."""
        twin = aliasing.current(tensor)
        if twin not in self.links and twin not in self.outputs:
            self.outputs[twin] = self._output(twin._cell, _is_leaf(twin))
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
        assigned = self.capture.guards.take_writes(lambda x: type(x) is Tensor and type(x._cell.value.data) is Var)
        self.capture.attributes = [(table, key, self._reference(x)) for table, key, x in assigned]
        effects, links = self.capture.effects, list(self.links.values())
        by_cell = {link.cell: link.place for link in links if link.real._view is None}
        for link in links:
            twin, place = link.twin, link.place
            if place.outside is None and link.cell.value.data is not link.var:
                effects.append(Effect("write", place, self._output(link.cell)))
            if twin._cell is not link.cell:
                effects.append(Effect("data", place, by_cell.get(twin._cell) or self._output(twin._cell)))
            if twin._edge is not link.edge and (_is_leaf(twin) or not _still_taped(twin)):
                effects.append(Effect("standing", place, "leaf" if _is_leaf(twin) else "constant"))
            if link.grad_touched and not (link.first_grad and link.first_grad[0] is twin._grad):
                effects.append(Effect("grad", place, None if twin._grad is None else self._reference(twin._grad)))
        for twin, output in list(self.outputs.items()):
            if twin._grad is not None:
                effects.append(Effect("grad", output, self._reference(twin._grad)))
        if self.differentiates:
            self._note_tape()

    def _note_tape(self) -> None:
        """Find the tensors whose gradient is still wanted after the call, and trace their backward."""
        capture = self.capture
        outliving: dict[Tensor, Place | Output] = {**self.outputs}
        outliving.update((twin, link.place) for twin, link in self.links.items() if twin._edge is not link.edge)
        leaves = {twin._edge: x for twin, x in outliving.items() if twin._edge and _is_leaf(twin)}
        carriers = [(twin._edge, x) for twin, x in outliving.items() if twin._edge and not _is_leaf(twin)]
        carriers = [(edge, x) for edge, x in carriers if not edge.node.released]
        for edge in self.ends:  # a view's gradient goes on to its base on the caller's tape, past the view's hooks
            edge.node.edges = ()
        for edge in (*self.ends, *leaves, *(edge for edge, _ in carriers)):
            for hook in hooks.on(edge):
                if not edge.node.edges or hook.kind == "retain":
                    raise CompileError(
                        f"{hook.source}: a compiled function cannot leave a hook, or retain_grad(), on a tensor that "
                        "outlives the call. Register it outside."
                    )
        if carriers:
            capture.carriers, capture.new_leaves = [x for _, x in carriers], list(leaves.values())
            capture.sources = [place for place, _ in self.ends.values()]
            capture.backward = self._backward([edge for edge, _ in carriers], [*self.ends, *leaves])
            capture.backward.split_from(capture)

    def _backward(self, results: list[Edge], sources: list[Edge]) -> Backward:
        """A failure is an error only once that backward is called for."""
        nodes, launches = self.capture.graph.nodes, self.capture.eager_launches
        first, failures = len(nodes), {}
        seeds = [self._value(edge.node.output_metas[edge.output], user_line()) for edge in results]

        def attempt(chosen: list[int]) -> Flow | str:
            self.not_launched(first)
            del nodes[first:]
            flow, before = Flow(self.observer, chosen), self._contents()
            try:
                with Switch(observer=flow):
                    start = [(results[i], Tensor._of(seeds[i], None)) for i in chosen]
                    autograd.walk(start, set(sources), retain_graph=True, create_graph=False)
            except Exception as error:
                return str(error) if isinstance(error, RuntimeError) else repr(error)
            if self._contents() != before:
                return "it writes a tensor, or a .grad, from outside. Put backward() inside the compiled function."
            return flow

        everything = list(range(len(results)))
        if isinstance(flow := attempt(everything), str):
            alone = [flow] if len(results) == 1 else [attempt([i]) for i in everything]
            failures = {i: why for i, why in enumerate(alone) if isinstance(why, str)}
            failures = failures or dict.fromkeys(everything, flow)
            flow = attempt([i for i in everything if i not in failures])
        assert isinstance(flow, Flow)
        own = {at: launches.pop(at) for at in range(first, len(nodes)) if at in launches}
        backward = flow.backward([seed.data for seed in seeds], nodes[first:], results, sources)
        backward.failures, backward.eager_launches = failures, own
        del nodes[first:]
        return backward

    def _contents(self) -> list[tuple[Any, ...]]:
        """Of the twins that no longer are as they began."""
        now = [(link, link.twin._cell.value, link.twin._grad) for link in self.links.values()]
        return [(id(x), value, id(grad)) for x, value, grad in now if value.data is not x.var or grad is not None]

    def check_escapes(self) -> None:
        """With the twins gone, any traced value still alive is held by the user's code."""
        for table in (self.links, self.twins, self.cells, self.outputs, self.ends, self.adopted):
            table.clear()
        if any(value() is not None for value, _ in self.made):
            gc.collect()
        if escaped := [source for value, source in self.made if value() is not None]:
            raise CompileError(
                f"{escaped[-1]}: a tensor made here is kept outside the compiled function, where it would have no "
                "data. Return it, or write it into an existing tensor with copy_(). A module's attribute can take it "
                "if that already exists, for instance as None, and is not read first."
            )


def _is_leaf(tensor: Tensor) -> bool:
    leaf = tensor._edge and tensor._edge.node.leaf
    return bool(leaf and leaf() is tensor)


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
            with Switch(trace=trace, observer=trace.observer, region=None):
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


def _host_draws() -> dict[str, Any]:
    """The states of the global generators. Two traces may well take the same branch on two different draws."""
    states: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy_random.get_state(legacy=False))  # bytes can be compared
    return states


def _call(trace: Trace, function: Callable[..., Any], tree: pytree.Tree, arguments: Sequence[Tensor]) -> None:
    twins = [trace.feed(Place(argument=i), x) for i, x in enumerate(arguments)]
    args, kwargs = pytree.rebuild(tree, twins)
    drawn = _host_draws()
    trace.note_result(function(*args, **kwargs))
    if not drawn.items() <= _host_draws().items():
        warnings.warn(
            f"{user_line()}: a compiled function drew from `random` or `numpy.random`, and its plan will repeat that "
            "draw. Use mg.rand and mg.where, or draw outside and pass the result in.",
            stacklevel=1,
        )
    trace.note_changes()
    tree_after, after = pytree.flatten((args, kwargs))
    if tree_after != tree or not all(map(operator.is_, after, twins)):
        raise CompileError(
            f"{user_line()}: a compiled function changed a list, dict or dataclass that it was given. "
            "Return the new tensors, or write into the old ones with copy_()."
        )

"""Tracing: the user's Python runs as always, on the real tensors and the real tape, but its ops are only noted.

So the Python has all its effects, once. A write points the tensor at a Value that has no data yet. When data is
needed, or the call ends, the trace is `cut`: what the ops read are the inputs of that piece, and each Value that is
still alive is an output, wherever it was put. `run.Run` then computes the piece, and `dry_run.DryRun` describes it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from minigrad.autograd.nodes import label
from minigrad.base.meta import Meta
from minigrad.compiler.builder import defines_all
from minigrad.compiler.graph import Graph, Node, Origin, Var, walk
from minigrad.core import aliasing, dispatch, tape
from minigrad.core import backward as autograd
from minigrad.core.execute import Call
from minigrad.core.intercept import Observer, intercepting
from minigrad.core.modes import modes, user_line
from minigrad.core.op import OPS
from minigrad.core.prepare import prepare
from minigrad.core.tape import Edge
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Placeholder, Value
from minigrad.jit.proof.plug_ins import hidden_plug_ins
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recent import remember
from minigrad.jit.tracing.methods import replaced_methods
from minigrad.jit.tracing.numbers import Lifter, Site, numbers_in
from minigrad.jit.tracing.pending import Closed, Pending, Subgraph
from minigrad.jit.tracing.tapes import Subtape
from minigrad.memory import layouts
from minigrad.memory.in_place import PrivateBuffer
from minigrad.plugins.checkpointing import Checkpoint
from minigrad.plugins.tracing import Tracer

MAX_SUBGRAPHS = 16
_BACKWARD = label("backward", False)


class Found(NamedTuple):
    """A tensor from outside, as it was when the trace first touched it."""

    cell: Cell
    edge: Edge | None
    view: aliasing.View | None
    grad: Tensor | None
    layout: Any
    hooks: dict[int, Any]

    def restore(self, x: Tensor) -> None:
        x._cell, x._edge, x._view, x._grad, x._layout = self[:5]


def hooks_of(edge: Edge | None) -> dict[int, Any]:
    return {**edge.node.hooks} if edge and edge.node.hooks else {}


@dataclass(eq=False)
class Piece:
    """The ops between two pauses, and what they read and leave behind."""

    nodes: list[Node]
    feeds: dict[Var, Value]  # arguments and gradients
    cells: dict[Var, Cell]  # the other inputs
    values: list[Value]  # what those held at the start
    written: dict[Var, Var]  # those among them that get a new value, and that value
    results: list[Var]
    housed: bool  # see Capture
    tape: Subtape | None  # if the piece is to become one node on the caller's tape
    eager_launches: dict[int, int]
    must_run: list[Var]  # results of the user's code, which could raise even if nothing reads them
    after: str = ""  # the pause that it follows


class Trace(Tracer):
    #: Do composites get their bodies at once? Mostly a plan is found without that, which is quicker.
    opens = False
    outermost: CodeType | None = None  # the code that calls the user's function, wherever an op may have to run at once

    def __init__(self, varying: frozenset[Site] = frozenset(), watch: Watch | None = None) -> None:
        self.varying, self.watch, self.lifter = varying, watch, Lifter()
        self.subgraphs: dict[
            Hashable, tuple[Graph, list[int] | None]
        ] = {}  # backward passes, which a function remembers
        self.arguments: list[Tensor] = []
        self._plug_ins = hidden_plug_ins()
        self._stateful = frozenset(x for x, has_state in self._plug_ins.items() if has_state)
        self.token, self._began, self._disabled = object(), next(tape.clock), modes.disabled
        self.made: list[weakref.ref[Tensor]] = []
        self.outside: dict[Edge, Tensor] = {}  # the edges that tensors brought along
        self.touched: dict[Tensor, None] = {}  # all tensors from outside
        self._inside = 0  # how many calls are being opened
        self.lifts: Container[str] = {name for _, name in varying}  # inside a lifted composite, all of OPS
        self.begin(Pending())

    def begin(self, pending: Pending) -> None:
        """Start a piece."""
        self.pending, self._first_var, self._first_node = pending, pending.count, len(pending.nodes)
        self.inputs: dict[Value, Var] = {}
        self.found: dict[Tensor, Found] = {}
        self.cells: dict[Cell, Value] = {}  # those of the tensors that were found, and what they held
        self._held: set[Value] = set()
        self.grads: dict[Tensor, bool] = {}  # whose `.grad` was touched, and was it read before it was set?
        self.eager_launches: dict[int, int] = {}
        self.must_run: list[Var] = []

    @property
    def stateful(self) -> list[str]:
        """What the user has put under the built-in ops. Composites and backward rules then run as they are called."""
        return [f"Tensor.{name}" for name in replaced_methods()] or sorted(x.name for x in self._stateful)

    def calls_plug_in(self, nodes: list[Node]) -> bool:
        """Would one of these run Python of the user's, whose errors the Python around it must see?"""
        return False

    @contextlib.contextmanager
    def without_pauses(self) -> Iterator[None]:
        """For noting a backward pass that must stay in one piece."""
        outermost, self.outermost = self.outermost, None
        try:
            yield
        finally:
            self.outermost = outermost

    def must_rerun(self, why: str) -> None:
        if self.watch is not None:
            self.watch.refuse(why, user_line())

    # What core calls

    def has_left_alone(self, *cells: Cell) -> bool:
        is_used = any(cell in self.cells or isinstance(cell.value.data, Placeholder) for cell in cells)
        return not is_used and all(cell.backing is None or cell.backing.is_foreign for cell in cells)

    def renewed(self, cell: Cell) -> None:
        if cell in self.cells:
            self.cells[cell] = cell.value

    def born(self, x: Any) -> None:
        x._maker = self.token
        self.made.append(weakref.ref(x))

    def touch(self, x: Tensor) -> None:
        if x._maker is self.token or x in self.found:
            return
        if (view := x._view) is not None:
            self.touch(view.base)
        data = (view.cell if view else x._cell).value.data
        is_own = type(data) is Var and data.owner is self.pending  # from before a pause of a dry run
        is_unsettled = (view is not None or isinstance(data, Placeholder)) and not is_own
        if is_unsettled and x._cell not in self.cells and not (view and self.is_written(view.cell)):
            with intercepting({Tracer: None, Observer: None}):  # a view catches up, which is no work of this call
                x._now(reads=False)
        self.found[x] = Found(x._cell, x._edge, x._view, x._grad, x._layout, hooks_of(x._edge))
        if x._edge is not None and x not in self.touched:
            self.outside[x._edge] = x
        self.touched[x] = None
        if (cell := x._cell) not in self.cells:
            if (value := cell.value) in self._held:  # after `a.copy_(b)`. At the next call, a and b may differ.
                cell.value = Value(None, value.meta)
                cell.value.become(value)
            self.cells[cell] = cell.value
            self._held.add(cell.value)

    def is_written(self, cell: Cell) -> bool:
        first = self.cells.get(cell, cell.value)
        return cell.value is not first and not cell.value.has_same_contents(first)

    def touch_grad(self, x: Tensor, *, reading: bool) -> None:
        if x._maker is not self.token:
            self.grads.setdefault(x, reading)

    def reads(self, table: dict[str, Any], key: str) -> None:
        if self.watch is not None:
            self.watch.reported_read(table, key)

    def before(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> Any:
        """If a number in the call varies from call to call, make the call with a tensor in its place."""
        op, attrs = call.op, call.attrs
        if op.name not in self.lifts or not numbers_in(op, inputs, attrs):
            return None
        site = user_line(), op.name
        is_inside = self._inside or (modes.source and autograd.is_in_rule())
        if self.lifts is not OPS and (is_inside or site not in self.varying):
            return None
        if not op.composite or op.name == "clip":
            told = functools.partial(self.watch.floats.lifted, op.name, given) if self.watch else None
            inputs, result = self.lifter.lifted(site, op, inputs, attrs, told)
            return dispatch.finish(prepare(op, inputs, attrs), inputs) if result is None else result
        if Checkpoint.current():  # whose second run must make the same tape, traced or not
            return None
        # Its attribute, such as dropout's p, turns into the numbers of the ops inside it.
        before, self.lifts = self.lifts, OPS
        try:
            results = tuple(aliasing.snapshot(x, modes.grad) for x in dispatch.decompose(call, inputs, modes.grad))
        finally:
            self.lifts = before
        if type(op.infer_meta(*[x.meta if isinstance(x, Tensor) else x for x in inputs], **attrs)) is not Meta:
            return results
        return layouts.laid_out_like(results[0], given if op.pointwise else ())

    def run(self, call: Call, inputs: list[Any]) -> list[Value]:
        return self.record(call, inputs)

    def recorded(self, node: tape.Node) -> None:
        node.outside.clear()  # or the trace would have to compute what the Node keeps alive for pictures

    def record(self, call: Call, inputs: list[Any]) -> list[Value]:
        """Note a call. `inputs` are Values, numbers and Nones."""
        op, kernel, attrs = call.op, call.kernel, call.attrs
        may_hide_something = not op.built_in or "index" in attrs or (op.composite and self.stateful)
        if not (may_hide_something or self.opens or self._inside or modes.disabled is not self._disabled):
            return self._note(Closed, call, inputs)
        outermost, self._inside = self.outermost, self._inside + 1
        if kernel is not None or not may_hide_something:  # no part of it needs a pause of its own
            self.outermost = None
        try:
            return self._open(call, inputs, is_pure=not may_hide_something)
        finally:
            self.outermost, self._inside = outermost, self._inside - 1

    def _open(self, call: Call, inputs: list[Any], is_pure: bool) -> list[Value]:
        """Note a call with all that the compiler may use for it: its kernel, a body that can be fused, or both.

        A composite that `is_pure` is the library's own code, and does nothing but call ops on its inputs.
        """
        op, kernel = call.op, call.kernel
        if not op.composite and (kernel is None or op.kind == "opaque" or kernel.in_compiled == "never"):
            return self._primitive(call, inputs)
        if kernel is not None and (kernel.in_compiled == "always" or (op.composite and replaced_methods())):
            return self._primitive(replace(call, op=op.as_opaque), inputs)
        pending = self.pending
        first, position, first_value = len(pending.nodes), pending.position, pending.value_count
        if op.composite:
            parts = [x._cell.value for x in dispatch.decompose(call, dispatch.as_tensors(inputs), False)]
        else:
            parts = self._primitive(call, inputs)
        body = tuple(self.pending.nodes[first:])
        if kernel is not None:  # which eager mode would launch instead
            self.not_launched(position)
            results = self._primitive(replace(call, op=op.as_opaque), inputs)
            if self._stateful and any(self._stateful & {x.kernel, x.op} for x in walk(body)):
                return results  # as in eager mode, which does not call the code with state
            del results
            has_paused = self.pending is not pending or self._first_node > first
            if is_pure or not (has_paused or {*pending.alive(first_value)} - {*parts}):  # has it kept a tensor?
                self._enclose(body, parts)
        elif is_pure:
            self._note(Node, call, inputs)
            if not self._enclose(body, parts):
                pending.nodes.pop()
            pending.count -= len(call.metas)  # the node has the body's outputs, not these
        return parts

    def _enclose(self, body: tuple[Node, ...], results: list[Value]) -> bool:
        """Move the nodes that come just before the last one into it, if they are fit to be its body.

        They are not if they read a tensor that it does not, or if it returns an input. Then they stay in the trace.
        """
        nodes, outputs = self.pending.nodes, tuple([value.data for value in results])
        own = {*nodes[-1].operands, *(var for part in body for var in part.outputs)}
        if not all(type(x) is Var for x in outputs) or not defines_all(body, outputs):
            return False
        if not all(own.issuperset(part.operands) for part in body):
            return False
        nodes[-len(body) - 1 :] = [nodes[-1]._replace(outputs=outputs, body=body)]
        return True

    def _primitive(self, call: Call, inputs: list[Any]) -> list[Value]:
        if not call.op.built_in:  # the user may change a list later
            call = replace(call, attrs={name: _frozen(x) for name, x in call.attrs.items()})
        values = self._note(Node, call, inputs, call.op.checks_indices)
        if call.op.kind != "view":
            node = self.pending.nodes[-1]
            read, written = [var.meta.nbytes for var in node.operands], sum(meta.nbytes for meta in call.metas)
            self.eager_launches[node.origin.position] = call.op.count_bytes(read, written)
        return values

    def _note(self, kind: type[Node], call: Call, inputs: list[Any], checks: bool = False) -> list[Value]:
        pending, var, new = self.pending, self.var, tuple.__new__  # a named tuple's own constructor is slower
        operands = tuple([var(x) if type(x) is Value else x for x in inputs])
        outputs = tuple(map(pending.new_var, call.metas))
        origin = new(Origin, (pending.position, modes.within or call.op.name, user_line(), checks))
        pending.nodes.append(new(kind, (call.op, operands, call.attrs, outputs, origin, call.kernel, ())))
        return [*map(pending.value_of, outputs)]

    def var(self, value: Value) -> Var:
        data = value.data
        if type(data) is Var and data.owner is self.pending and data.number >= self._first_var:
            return data
        if (var := self.inputs.get(value)) is None:
            var = self.inputs[value] = self.pending.var(value)
        return var

    def not_launched(self, first: int) -> None:
        """Eager mode would not run the nodes from this position on."""
        for position in range(first, self.pending.position):
            self.eager_launches.pop(position, None)

    # The backward pass

    def is_own(self, node: tape.Node) -> bool:
        return node.op is not None and node.time > self._began and Edge(node) not in self.outside

    def walk(self, seeds: list[tuple[Edge, Tensor]], targets: Any, retain: Any, create: bool) -> dict[Edge, Tensor]:
        """`autograd.walk`. Most of a training step's ops are here, and they follow from the tape. So the ops for each
        kind of tape are remembered, and noted as one Subgraph.
        """
        part = Subtape([edge for edge, _ in seeds], self.is_own)
        found = None
        if any(edge.node.op is not None for edge in part.sources):
            self.must_rerun("its backward pass goes on into a tape from outside")
        elif not (self.opens or self._inside or targets or create or part.is_freed or self.stateful) and part.is_plain:
            found = self._walk_as_subgraph(part, seeds, bool(retain))
        return autograd.walk(seeds, targets, retain, create) if found is None else found

    def _walk_as_subgraph(
        self, part: Subtape, seeds: list[tuple[Edge, Tensor]], retain: bool
    ) -> dict[Edge, Tensor] | None:
        """None if a kernel of the user's would run in the Subgraph, where the trace could not wait for its errors."""
        read: dict[Var, int] = {}

        def number(value: Value) -> int:
            return read.setdefault(self.var(value), len(read))

        starts = tuple((number(x._now()._cell.value), x.meta) for _, x in seeds)
        key, pending = (starts, part.key(number), modes.kernel_generation, modes.disabled), self.pending
        if (known := self.subgraphs.get(key)) is None:
            first, count = len(pending.nodes), pending.count
            with self.without_pauses():
                found = autograd.walk(seeds, None, True, False)
            body = Graph([*read], pending.nodes[first:], [self.var(x._now()._cell.value) for x in found.values()])
            places = {edge: i for i, edge in enumerate(part.sources)}
            known = body, None if self.calls_plug_in(body.nodes) else [places[edge] for edge in found]
            remember(self.subgraphs, key, known, MAX_SUBGRAPHS)
            del pending.nodes[first:], found
            pending.count = count
        body, reached = known
        if reached is None:
            return None
        outputs = tuple([pending.new_var(var.meta) for var in body.outputs])
        if outputs:
            origin = Origin(pending.position, "backward", user_line())
            pending.nodes.append(Subgraph(_BACKWARD, (*read,), {"body": body}, outputs, origin))
        for node in () if retain else part.nodes:
            node.release()
        pairs = zip(reached, outputs, strict=True)
        return {part.sources[i]: Tensor._of(pending.value_of(var), None) for i, var in pairs}

    # Ending a piece

    def survivors(self) -> list[Tensor]:
        """The tensors made in the call that something still holds."""
        self.made = [each for each in self.made if each() is not None]
        return [x for each in self.made if (x := each()) is not None]

    def passing(self) -> set[Cell]:
        """The cells that will be others at the next call: those of the arguments, and of the gradients it found."""
        grads = (self.found[x].grad for x in self.grads)
        return {self.found[x].cell for x in (*self.arguments, *grads) if x is not None and x in self.found}

    def cut(self, part: Subtape | None = None, housed: bool = False) -> Piece:
        passing = self.passing()
        owners = {value: cell for cell, value in self.cells.items()}
        changed = [(first, cell) for first, cell in owners.items() if cell not in passing and self.is_written(cell)]
        written = {self.var(first): self.var(cell.value) for first, cell in changed}
        feeds, cells = {}, {}
        for value, var in self.inputs.items():
            if (cell := owners.get(value)) in passing:
                feeds[var] = value
            else:
                cells[var] = cell or cell_for(value)
        in_place, alive = set(written.values()), dict.fromkeys(self.pending.alive().values())
        results = [var for var in alive if var.number >= self._first_var and var not in in_place]
        nodes = self.pending.nodes[self._first_node :]
        values = [value for value, var in self.inputs.items() if var in cells]
        return Piece(nodes, feeds, cells, values, written, results, housed, part, self.eager_launches, self.must_run)


def cell_for(value: Value) -> Cell:
    """A plan that is built for this cell reads the value where it lies, if that is a StaticBuffer."""
    cell = Cell(value)
    cell.static = None if isinstance(value.static, PrivateBuffer) else value.static
    return cell


def _frozen(attr: Any) -> Any:
    if type(attr) is tuple:
        return tuple(map(_frozen, attr))
    return copy.deepcopy(attr) if isinstance(attr, (list, dict, set, np.ndarray)) else attr

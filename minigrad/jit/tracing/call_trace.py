"""The trace of a user's call. The Python runs as always, on the real tensors and the real tape, but ops are put off.

So the Python has all its effects, once. A write points the tensor at a Value that has no data yet. When the Python
needs data, or could tell in another way that an op was put off, the call *pauses*. Then, and at its end, the trace is
`cut` into a Piece: what the ops read are its inputs, and each Value that is still alive is an output, wherever the
Python has put it. A `RealRun` computes each piece, and a report's `DryRun` only describes it.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minigrad.autograd.nodes import label
from minigrad.base import place
from minigrad.compiler import Graph, Node, Origin, Var
from minigrad.core import Call, Edge, Observer, Tensor, aliasing, intercepting, modes, tape, user_line
from minigrad.core import backward as autograd
from minigrad.core.value import Cell, Placeholder, Value
from minigrad.jit.arguments import Arguments
from minigrad.jit.proof.plug_ins import users_code
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recent import remember
from minigrad.jit.tracing.errors import TELLING, Indices, checks_in, takes_indices, why_at_once
from minigrad.jit.tracing.numbers import Lifter, Site
from minigrad.jit.tracing.pending import Pending, Subgraph, call_of, temporarily
from minigrad.jit.tracing.tapes import Subtape
from minigrad.jit.tracing.trace import Trace
from minigrad.memory.in_place import PrivateBuffer
from minigrad.plugins import Tracer
from minigrad.plugins.tracing import CompileError

MAX_SUBGRAPHS = 16
#: The backward passes that a function remembers: the ops, and which sources of the tape their results go to.
Subgraphs = dict[Hashable, tuple[Graph, list[int] | None]]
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
    uncopied: bool  # are the results handed out where they lie? See Capture
    tape: Subtape | None  # if the piece is to become one node on the caller's tape
    eager_launches: dict[int, int]
    must_run: list[Var]  # results of the user's code, which could raise even if nothing reads them
    after: str = ""  # the pause that it follows
    is_sized_by_data: bool = False  # does it use the results of `nonzero`?


class CallTrace(Trace):
    fullgraph = False
    will_rerun = False  # is it known beforehand that this call leads to no replay?

    def __init__(self, arguments: Arguments | None, varying: frozenset[Site], watch: Watch | None) -> None:
        self.arguments, self.watch = arguments or Arguments((), {}), watch
        self.lifter = Lifter(varying, watch.floats if watch else None)
        self.subgraphs: Subgraphs = {}
        self.token, self._began = object(), next(tape.clock)  # which tell the call's own tensors and tape nodes
        self.made: list[weakref.ref[Tensor]] = []
        self.touched: dict[Tensor, None] = {}  # the tensors from outside, in all pieces
        self.outside: dict[Edge, Tensor] = {}  # the edges that those brought along
        self.paused = ""  # where it first did, and why
        super().__init__()

    def begin(self, pending: Pending) -> None:
        super().begin(pending)
        self.found: dict[Tensor, Found] = {}
        self.cells: dict[Cell, Value] = {}  # those of the tensors that were found, and what they held
        self._held: set[Value] = set()
        self.grads: dict[Tensor, bool] = {}  # whose `.grad` was touched, and was it read before it was set?
        self.must_run: list[Var] = []
        self.indices = Indices(pending)

    # What the engine tells a trace; see core/intercept.py and plugins/tracing.py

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
        """Remember how a tensor from outside was, to tell later what the call has done to it."""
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
            if (value := cell.value) in self._held:  # as after `a.copy_(b)`. They may differ next time: two inputs.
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

    def must_rerun(self, why: str) -> None:
        if self.watch is not None:
            self.watch.refuse(why, user_line())

    def cannot_replay(self) -> bool:
        return self.will_rerun or bool(self.watch and self.watch.refusal)

    def before(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> Any:
        return self.lifter.lift(call, given, inputs, self._inside) if call.op.name in self.lifter.ops else None

    def recorded(self, node: tape.Node) -> None:
        node.outside.clear()  # or the trace would have to compute what the Node keeps alive for pictures

    # Pauses

    def run(self, call: Call, inputs: list[Any]) -> list[Value]:
        if self.outermost is None:
            return super().run(call, inputs)
        has_indices, is_users = takes_indices(call, inputs), self.runs_users_code(call, inputs)
        if has_indices or is_users:
            why = why_at_once(call, has_indices, self.outermost)
            # A pause rules a replay out. So a call that may yet earn one makes its checks on the side.
            if not why and (self.cannot_replay() or self.indices.has_collective):
                who = "has met the other ranks" if self.indices.has_collective else "is not replayed"
                waits = f"which a call that {who} must wait for"
                if is_users:
                    why = f"its code for {call.op.name} could raise, {waits}"
                elif self.indices.are_costly(call, inputs):
                    self.flush(f"{call.op.name} checks a computed value, {waits}")
            if why:
                self.must_rerun(why)
                self.flush(why)
                return self.at_once(call, inputs)
        values = self.checked(call, inputs) if has_indices or is_users else super().run(call, inputs)
        if is_users and type(var := values[0].data) is Var:
            self.must_run.append(var)
        if call.op.name in TELLING or (self.opens and call.op.composite):
            self.indices.note(call, inputs, values)
        return values

    def catch_up(self, why: str) -> bool:
        self.must_rerun(why)
        if self.pending.nodes:
            self.flush(why)
        return self.is_real

    def runs_users_code(self, call: Call, inputs: Any) -> bool:
        """Does the call run array code of the user's? That may also be a kernel for a part of a built-in composite."""
        if not (self._plug_ins and call.op.composite and call.op.built_in and call.kernel is None) or self.stateful:
            return users_code(call) is not None
        return checks_in(call, inputs).has_users_code

    def checked(self, call: Call, inputs: list[Any]) -> list[Value]:
        """Note a call that could raise: it takes indices, or runs the user's code."""
        return super().run(call, inputs)

    def at_once(self, call: Call, inputs: list[Any]) -> list[Value]:
        """Run a call right after a pause, as a piece of its own."""
        values = super().run(call, inputs)
        self.flush("")  # one reason stands for both pauses
        return values

    def needs_data(self, wanted_for: str) -> str:
        """The Python wants data. Returns the reason for the pause, unless pauses are forbidden."""
        if self.fullgraph:
            raise CompileError(
                f"{user_line()}: {wanted_for} needs a tensor's data, so the function would have to pause, which "
                "fullgraph=True forbids. Return the tensor and look at it outside, or select with mg.where."
            )
        self.must_rerun(why := f"{wanted_for} needs a tensor's data")
        return why

    def flush(self, why: str) -> None:
        """Pause: end the piece here, and compute it. A subclass adds how."""
        self.paused = self.paused or f"{place(user_line())}: {why}"

    # The backward pass

    def is_own(self, node: tape.Node) -> bool:
        """Did this call put the node on the tape?"""
        return node.op is not None and node.time > self._began and Edge(node) not in self.outside

    def walk(self, seeds: list[tuple[Edge, Tensor]], targets: Any, retain: Any, create: bool) -> dict[Edge, Tensor]:
        """Most of a step's ops are here, and follow from the tape. So they are remembered, and noted as one node."""
        part = Subtape([edge for edge, _ in seeds], self.is_own)
        found = None
        if any(edge.node.op is not None for edge in part.sources):
            self.must_rerun("its backward pass goes on into a tape from outside")
        elif not (self.opens or self._inside or targets or create or part.is_freed or self.stateful) and part.is_plain:
            found = self._walk_as_subgraph(part, seeds, bool(retain))
        return autograd.walk(seeds, targets, retain, create) if found is None else found

    def _walk_as_subgraph(self, part: Subtape, seeds: list[Any], retain: bool) -> dict[Edge, Tensor] | None:
        """None if a kernel of the user's would run in the Subgraph, where the trace could not wait for its errors."""
        read: dict[Var, int] = {}

        def number(value: Value) -> int:
            return read.setdefault(self.var(value), len(read))

        starts = tuple((number(x._now()._cell.value), x.meta) for _, x in seeds)
        key, pending = (starts, part.key(number), modes.kernel_generation, modes.disabled), self.pending
        if (known := self.subgraphs.get(key)) is None:
            first, count = len(pending.nodes), pending.count
            with temporarily(self, "outermost", None):  # it must stay in one piece
                found = autograd.walk(seeds, None, True, False)
            body = Graph([*read], pending.nodes[first:], [self.var(x._now()._cell.value) for x in found.values()])
            places = {edge: i for i, edge in enumerate(part.sources)}
            calls_users = self._plug_ins and any(self.runs_users_code(call_of(x), x.inputs) for x in body.nodes)
            known = body, None if calls_users else [places[edge] for edge in found]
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
        """The cells of the arguments and of the old gradients. The next call will have others in their place."""
        grads = (self.found[x].grad for x in self.grads)
        return {self.found[x].cell for x in (*self.arguments.tensors, *grads) if x is not None and x in self.found}

    def cut(self, part: Subtape | None = None, uncopied: bool = False) -> Piece:
        """The piece that ends here."""
        passing = self.passing()
        owners = {value: cell for cell, value in self.cells.items()}
        changed = [(first, cell) for first, cell in owners.items() if cell not in passing and self.is_written(cell)]
        written = {self.var(first): self.var(cell.value) for first, cell in changed}
        feeds = {var: value for value, var in self.inputs.items() if owners.get(value) in passing}
        states = {var: value for value, var in self.inputs.items() if var not in feeds}
        cells = {var: owners.get(value) or _cell_for(value) for var, value in states.items()}
        in_place, alive = set(written.values()), dict.fromkeys(self.pending.alive().values())
        results = [var for var in alive if var.number >= self._first_var and var not in in_place]
        nodes, values = self.pending.nodes[self._first_node :], [*states.values()]
        return Piece(nodes, feeds, cells, values, written, results, uncopied, part, self.eager_launches, self.must_run)


def _cell_for(value: Value) -> Cell:
    """A plan that is built for this cell reads the value where it lies, if that is a StaticBuffer."""
    cell = Cell(value)
    cell.static = None if isinstance(value.static, PrivateBuffer) else value.static
    return cell

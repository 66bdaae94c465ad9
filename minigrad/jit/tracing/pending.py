"""Ops that have been called but not run yet.

Each gives a Value whose data is a Var. Such a Value goes wherever a real one would: into tensors, lists and the tape.
Usually a plan fills in all that are still alive at once. One that is needed sooner, by another thread for instance,
is computed op by op.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from minigrad.base import Meta
from minigrad.compiler import Graph, Node, Var
from minigrad.compiler.graph import without_dead_code
from minigrad.core import Call, Observer, Value, dispatch, intercepting, modes, user_line
from minigrad.memory import readers
from minigrad.plugins import Checkpoint, Profiler, Tracer, Watcher
from minigrad.plugins.tracing import CompileError


class Closed(Node):
    """A call as eager mode would make it. Only if a plan is built does a composite get its body."""

    __slots__ = ()


class Subgraph(Node):
    """Stands for a whole graph, `attrs["body"]`, which was recorded in an earlier call."""

    __slots__ = ()


def between_ops(interceptors: dict[Any, Any] | None = None, **others: Any) -> intercepting:
    """The modes for running noted ops. Their casts and tape nodes were made when they were called."""
    chosen = dict.fromkeys((Tracer, Observer, Checkpoint, Watcher)) | (interceptors or {})
    return intercepting(chosen, within=None, source=None, grad=False, autocast=(), **others)


def on_the_side() -> intercepting:
    """For running ops early, which a plan will run again. A profile must not count them twice."""
    return between_ops({Profiler: None})


@contextlib.contextmanager
def temporarily(owner: Any, attribute: str, value: Any) -> Iterator[None]:
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


class Pending:
    """The nodes that are noted, and weak references to their Values. A Value that has died need not be computed."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[Value, Var] = {}
        self.known: dict[Var, Value] = {}  # the inputs, and whatever has been computed early
        self.count = 0  # of the Vars
        self.values: list[weakref.ref[Value]] = []

    @property
    def position(self) -> int:
        """The position of the next node. The nodes inside bodies count too."""
        return self.nodes[-1].origin.position + 1 if self.nodes else 0

    def new_var(self, meta: Meta) -> Var:
        self.count += 1
        return Var(self.count - 1, meta, self)

    def value_of(self, var: Var) -> Value:
        value = Value(var, var.meta)
        self.values.append(weakref.ref(value))
        return value

    def stand_in(self, var: Var) -> Value:
        return self.known.get(var) or self.value_of(var)

    def var(self, value: Value) -> Var:
        """The Var for a Value. One from elsewhere becomes an input."""
        if type(data := value.data) is Var:
            if data.owner is self:
                return data
            data.fill(value)
        if (var := self.inputs.get(value)) is None:
            var = self.inputs[value] = self.new_var(value.meta)
            if value.data is not None or not value.meta.device.holds_data:
                self.known[var] = value
        return var

    def alive(self, first: int = 0) -> dict[Value, Var]:
        """The Values that something still holds, and that have no data yet. Another thread may fill them."""
        values = (each() for each in self.values[first:])
        return {value: var for value in values if value is not None and type(var := value.data) is Var}

    def compute(self, wanted: Collection[Var]) -> None:
        """Add these to `known`, op by op. Living Values on the way are added too, so they are not computed twice."""
        kept = {*wanted, *self.alive().values()}
        self.known.update([pair for pair in evaluate([*self.nodes], self.known, wanted) if pair[0] in kept])

    def fill_all(self) -> None:
        """Give each living Value its data, as far as the inputs have any."""
        self.compute(self.alive().values())
        for value in self.alive():
            if value.data in self.known:
                value.become(self.known[value.data])

    def fill(self, value: Value) -> None:
        """Give `value` its data now. The others get theirs too, since they share most of the work."""
        with readers.plan_lock:
            with contextlib.suppress(Exception):  # an op that fails spoils only the Values that need it
                self.fill_all()
            if type(var := value.data) is Var:
                self.compute([var])
                if var not in self.known:
                    raise CompileError(f"{user_line()}: this tensor was made from shapes alone, and has no data")
                value.become(self.known[var])

    def forget(self) -> None:
        """Call this once every Value has its data, so that the Vars in a plan do not keep them alive."""
        self.nodes, self.inputs, self.known, self.values = [], {}, {}, []


def evaluate(nodes: Sequence[Node], known: dict[Var, Value], wanted: Collection[Var]) -> Iterator[tuple[Var, Value]]:
    """Each wanted value that is known or can be computed, and those on the way. None outlives its last use."""
    steps = [(node, node.operands) for node in without_dead_code(nodes, wanted, known)]
    uses = Counter(var for _, operands in steps for var in operands)
    live = {var: value for var in (*wanted, *uses) if (value := known.get(var)) is not None}
    yield from list(live.items())
    for node, operands in steps:
        results = {}
        if all(var in live for var in operands):
            values = _run(node, [live[x] if type(x) is Var else x for x in node.inputs])
            results = {var: value for var, value in zip(node.outputs, values, strict=True) if var not in known}
        for var in operands:
            uses[var] -= 1
            if not uses[var]:
                live.pop(var, None)
        live.update((var, value) for var, value in results.items() if uses[var])
        yield from results.items()


def _run(node: Node, inputs: list[Any]) -> list[Value]:
    if type(node) is Subgraph or node.must_open():
        graph = Graph(node.operands, [*node.body], [*node.outputs]) if node.body else node.attrs["body"]
        given = dict(zip(graph.inputs, [x for x in inputs if type(x) is Value], strict=True))
        wanted = set(graph.outputs)
        found = {var: value for var, value in evaluate(graph.nodes, given, wanted) if var in wanted}
        return [found[var] for var in graph.outputs]
    before = modes.interceptors, modes.source
    try:  # a Switch would do the same more slowly
        others = tuple([x for x in modes.interceptors if not isinstance(x, (Tracer, Observer, Checkpoint))])
        modes.interceptors, modes.source = others, node.origin.source
        return dispatch.run(call_of(node), inputs)
    finally:
        modes.interceptors, modes.source = before


def call_of(node: Node) -> Call:
    return Call(node.op, node.kernel, node.attrs, tuple([var.meta for var in node.outputs]))

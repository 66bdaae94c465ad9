"""What a trace hands to the compiler: a graph, and what becomes of its inputs and outputs."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from minigrad.base import Meta
from minigrad.compiler import Graph, Node, Var
from minigrad.compiler.backend import Backends
from minigrad.compiler.schedule import Schedule, schedule
from minigrad.core import Call, Tensor, Value, intercepting
from minigrad.jit.tracing.pending import between_ops, call_of
from minigrad.jit.tracing.trace import Trace
from minigrad.plugins import Checkpoint, Tracer
from minigrad.rewrites import rewritten


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that stay alive. Python's cycle collector would walk them all again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class State(NamedTuple):
    """An input that stays in the plan's memory, such as a weight. With `after`, it is updated there."""

    before: Var
    after: Var | None = None


@dataclass(eq=False)
class Capture:
    """A graph whose composites have their bodies, and the roles of its inputs and outputs."""

    graph: Graph
    feeds: list[Var]  # the inputs that are other tensors at each run
    states: list[State]  # the rest of them
    results: list[Var]  # the outputs that a run hands out
    #: Results that are handed out where they lie, without a copy. That pays if they are gone before the next run.
    uncopied: list[Var] = field(default_factory=list)
    eager_launches: dict[int, int] = field(default_factory=dict)  # by position: the bytes moved without compiling
    #: If the REWRITES have seen it already, together with its backward pass: the graphs on the way, for reports.
    rewrites: dict[str, Graph] | None = None

    @collector_paused()
    def schedule(self, backends: Backends) -> Schedule:
        """Rewrite the graph, and compile it."""
        graph, graphs = self.graph, self.rewrites
        if graphs is None:
            graph, graphs = rewritten(graph, backends, decompose)
        renamed = dict(zip(self.graph.outputs, graph.outputs, strict=True))
        scheduled = schedule(graph, backends, decompose)
        results = {var: scheduled.results[renamed[var]] for var in self.results}
        return replace(scheduled, results=results, graphs=graphs | scheduled.graphs)


def decompose(node: Node) -> Graph:
    """The body of a composite that a pass has made."""
    return graph_of_call(call_of(node), node.metas)


def graph_of_call(call: Call, inputs: Iterable[Any]) -> Graph:
    """One call on these Metas, numbers and Nones. A composite is taken as if it had no kernel."""
    trace = Trace()
    given = [trace.pending.value_of(trace.pending.new_var(x)) if type(x) is Meta else x for x in inputs]
    with between_ops({Tracer: trace}):
        results = trace.run(replace(call, kernel=None) if call.op.composite else call, given)
    return Graph([x.data for x in given if type(x) is Value], trace.pending.nodes, [*map(trace.var, results)])


def graph_of(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Graph:
    """The ops of a function of the library's, which reads nothing but these tensors and writes none."""
    trace = Trace()
    with intercepting({Tracer: trace, Checkpoint: None}):
        feeds = [trace.var(x._now()._cell.value) for x in inputs]
        results = [trace.var(x._now()._cell.value) for x in function()]
    return Graph(feeds, trace.pending.nodes, results)

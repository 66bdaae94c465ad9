"""From a piece of a trace to what the compiler is given.

A real call notes each op as eager mode would run it, which is quick and enough to find a plan. Only when a plan has to
be built are the calls made again, in a trace that gives each composite its body. If the piece leaves tensors on the
tape, that trace goes on with their backward pass.
"""

from collections.abc import Callable, Sequence

from minigrad.compiler import Graph, Node, Var
from minigrad.compiler.graph import Update, opened, without_dead_code
from minigrad.core import Observer, Tensor, Value, intercepting, modes
from minigrad.core import backward as autograd
from minigrad.jit.plans.backward import Backward, Flow
from minigrad.jit.tracing.call_trace import Piece
from minigrad.jit.tracing.capture import Capture, State
from minigrad.jit.tracing.pending import Closed, Subgraph, between_ops, call_of, temporarily
from minigrad.jit.tracing.trace import Trace
from minigrad.plugins import Tracer

Renaming = Callable[[Var], Var]


def captured(piece: Piece) -> tuple[Capture, Backward | None]:
    """The graph of a piece that a real call has noted, and its backward pass. The piece stays as it is."""
    trace = Trace()
    new = {var: trace.pending.new_var(var.meta) for var in (*piece.feeds, *piece.cells)}
    with between_ops({Tracer: trace}, scope=()):
        _call_again(trace, piece.nodes, new)
        forward = capture_of(piece, trace.pending.nodes[:], new.__getitem__)
        forward.eager_launches = trace.eager_launches
        backward = differentiate(trace, piece, forward, new.__getitem__)
    trace.pending.forget()
    return forward, backward


def _call_again(trace: Trace, nodes: Sequence[Node], new: dict[Var, Var]) -> None:
    """`new` has the trace's own Var for each one that the nodes read, and gets those that they make."""
    pending = trace.pending
    for node in nodes:
        inputs = [new[x] if type(x) is Var else x for x in node.inputs]
        if type(node) is Subgraph:
            body: Graph = node.attrs["body"]
            _call_again(trace, body.nodes, inner := dict(zip(body.inputs, inputs, strict=True)))
            outputs = [inner[var] for var in body.outputs]
        elif type(node) is Closed:
            modes.source, modes.within = node.origin.source, node.origin.name
            given = [Value(x, x.meta) if type(x) is Var else x for x in inputs]
            outputs = [x.data for x in trace.run(call_of(node), given)]
        else:
            first = len(pending.nodes)
            _call_again(trace, node.body, new)
            outputs = [new[var] if node.body else pending.new_var(var.meta) for var in node.outputs]
            origin, parts = node.origin._replace(position=pending.position), tuple(pending.nodes[first:])
            pending.nodes[first:] = [Node(node.op, (*inputs,), node.attrs, (*outputs,), origin, node.kernel, parts)]
        new.update(zip(node.outputs, outputs, strict=True))


def capture_of(piece: Piece, nodes: list[Node], new: Renaming = lambda var: var) -> Capture:
    """`nodes` compute the piece, and `new` gives their Var for each of the piece's."""
    feeds, results = [*map(new, piece.feeds)], [*map(new, piece.results)]
    states = [State(new(var), new(piece.written[var]) if var in piece.written else None) for var in piece.cells]
    inputs = sorted([*feeds, *(state.before for state in states)], key=lambda var: var.number)
    outputs = [*results, *(state.after for state in states if state.after)]
    if piece.must_run:  # an op with empty results reads nothing
        reading = [node for node in opened(nodes, Node.must_open) if any(var.meta.numel for var in node.outputs)]
        made = {var for node in without_dead_code(reading, outputs) for var in node.outputs}
        outputs += [var for var in map(new, piece.must_run) if var not in made]
    places = {var: i for i, var in enumerate(outputs)}
    graph = Graph(inputs, nodes, outputs, tuple(Update(old, places[after]) for old, after in states if after))
    return Capture(graph, feeds, states, results, results[:] if piece.uncopied else [], piece.eager_launches)


def differentiate(trace: Trace, piece: Piece, forward: Capture, new: Renaming = lambda var: var) -> Backward | None:
    """Walk the piece's tape with a made-up gradient for each root. What that reads is added to `forward`'s results."""
    if (tape := piece.tape) is None:
        return None
    nodes, first, position = trace.pending.nodes, len(trace.pending.nodes), trace.pending.position
    seeds = [trace.pending.new_var(meta) for meta in tape.root_metas]
    flow, saved = Flow(Observer.current()), [(x.saved_inputs, x.saved_outputs) for x in tape.nodes]
    tape.replace_saved(Var, lambda var: Value(new(var), var.meta))
    ends = tape.cut_off()
    try:
        with intercepting({Observer: flow}), temporarily(trace, "outermost", None):  # it must stay in one piece
            start = [(edge, Tensor._of(Value(x, x.meta), None)) for edge, x in zip(tape.roots, seeds, strict=True)]
            autograd.walk(start, set(ends), retain_graph=True, create_graph=False)
    finally:
        tape.rejoin(ends)
        for node, (inputs, outputs) in zip(tape.nodes, saved, strict=True):
            node.saved_inputs, node.saved_outputs = inputs, outputs
    launches, added = trace.eager_launches, range(position, trace.pending.position)
    launches = {at: launches.pop(at) for at in added if at in launches}
    backward = Backward(seeds, nodes[first:], [*map(flow.totals.get, ends)], flow.parts, flow.sums, launches)
    del nodes[first:]
    backward.rewrite_with(forward)
    backward.split_from(forward)
    return backward

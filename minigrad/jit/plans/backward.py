"""The backward pass of a compiled function whose caller calls `backward()`.

When a call ends with tensors that are still on the tape, the trace goes on: it walks that tape with a made-up
gradient for each of them. The nodes that this adds are cut off as a second graph. What they read of the first is
*saved*, unless it is a view or cheap to compute again. That is decided among the primitives, so a composite is opened
here if a value inside it is saved, or if it reads one that is not.

Which results do get a gradient is known only later. So each gradient is marked with the results that it comes from,
and `Backward.capture` leaves out those that come from none that got one.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from minigrad.base.layout import inverse
from minigrad.compiler import Backend, Graph, Node, Origin, Var
from minigrad.compiler.graph import opened, walk, without_dead_code
from minigrad.compiler.native import NativeKernel
from minigrad.compiler.passes import drop_identities, open_composites, share_subexpressions
from minigrad.compiler.rewrite import Rewriter
from minigrad.core import OPS, Device, Observer, Value, tape, user_line
from minigrad.jit.tracing.capture import Capture, State, decompose
from minigrad.plugins import known_device
from minigrad.rewrites import rewritten

_CHEAP = ("elementwise", "view", "fill", "index", "constant")


class Gradient(NamedTuple):
    """A gradient that the walk has made."""

    var: Var
    results: frozenset[int]  # it exists if any of these gets a gradient


class Flow(Observer):
    """Watches one walk of the tape, and notes where each gradient comes from."""

    def __init__(self, observer: Observer | None) -> None:
        self.observer = observer
        self.totals: dict[tape.Edge, Gradient] = {}
        self.parts: list[Gradient] = []
        self.sums: list[tuple[Var, Gradient, Gradient]] = []
        self._seeds = itertools.count()  # the walk first sends the gradients of the results, in order
        self._reached: dict[tape.Node, frozenset[int]] = defaultdict(frozenset)

    def sent(self, node: tape.Node | None, edge: tape.Edge, gradient: Value, total: Value) -> None:
        """A gradient comes from the results that have reached the node which sends it."""
        part = Gradient(gradient.data, frozenset([next(self._seeds)]) if node is None else self._reached[node])
        self.parts.append(part)
        self._reached[edge.node] |= part.results
        if (before := self.totals.get(edge)) is not None:
            self.sums.append((total.data, before, part))
        self.totals[edge] = Gradient(total.data, part.results | before.results if before else part.results)
        if self.observer is not None:
            self.observer.sent(node, edge, gradient, total)


@dataclass(eq=False)
class Backward:
    """The nodes that one walk of the tape has added, from which each backward plan takes those that it needs."""

    seeds: list[Var]  # the gradient of each result
    nodes: list[Node]
    gradients: list[Gradient | None]  # for each place where the tape leaves the call
    parts: list[Gradient]
    sums: list[tuple[Var, Gradient, Gradient]]
    eager_launches: dict[int, int]
    saved: list[Var] = field(default_factory=list)  # inputs and outputs of the forward
    _again: list[Node] = field(default_factory=list)  # of the forward
    _renamed: dict[Var, Var] = field(default_factory=dict)  # equal values of the forward are saved once

    def rewrite_with(self, forward: Capture) -> None:
        """Apply the REWRITES to the forward and the backward pass as one graph, and then part the two again."""
        old, gradients = forward.graph, [each.var for each in self.gradients if each]
        joint = Graph([*old.inputs, *self.seeds], [*old.nodes, *self.nodes], [*old.outputs, *gradients], old.updates)
        joint, graphs = rewritten(joint._replace(seeds=(*self.seeds,)), backend_to_plan_for, decompose)
        forward.rewrites = {"trace": old, **graphs}
        outputs = iter(joint.outputs)
        nodes = [*joint.nodes, *(_alias(x, new) for x, new in dict(zip(old.outputs, outputs)).items() if x is not new)]  # noqa: B905
        self.gradients = [each and each._replace(var=next(outputs)) for each in self.gradients]

        first = min((node.origin.position for node in self.nodes), default=math.inf)
        later, early = set(self.seeds), [*old.outputs]
        for node in nodes:
            if not later.isdisjoint(node.operands):
                later.update(node.outputs)
            elif node.origin.position < first:
                early += node.outputs
        before = without_dead_code(nodes, early)
        made = {node.outputs[0] for node in before}
        self.nodes = [node for node in nodes if node.outputs[0] not in made]
        forward.graph = old._replace(nodes=before, notes=joint.notes)
        adds = {node.outputs[0]: node.inputs for node in self.nodes if node.op.name == "add"}
        self.sums = [(x, a._replace(var=adds[x][0]), b._replace(var=adds[x][1])) for x, a, b in self.sums if x in adds]

    def split_from(self, forward: Capture) -> None:
        """Choose what to save, and make it the forward's output."""
        gradients, own = [each.var for each in self.gradients if each], self._own()
        nodes = without_dead_code([*opened(self.nodes, Node.must_open)], gradients)
        read = dict.fromkeys([*(var for node in nodes for var in node.operands), *gradients])
        wanted = [var for var in read if var not in own]
        graph = forward.graph._replace(outputs=[*wanted, *forward.graph.outputs])
        graph = share_subexpressions(drop_identities(open_composites(graph)))
        self._renamed = dict(zip(wanted, graph.outputs, strict=False))

        views = {node.outputs[0]: node for node in (*graph.nodes, *walk(nodes)) if node.op.kind == "view"}

        def base(var: Var) -> Var:
            while (var := self._renamed.get(var, var)) in views:
                var = views[var].operands[0]
            return var

        # A call reads its operands from memory, so computing one again would save no pass over it.
        calls = [node for node in opened(nodes) if node.op.kind == "opaque"]
        stored = {base(var) for node in calls for var in node.operands}
        bases = {*map(base, wanted)}
        at_hand = set(graph.inputs) - {state.before for state in forward.states if state.after is not None}
        kept, again, permutes = [], [], _permutes_to_save(graph, bases)
        for var, permute in permutes.items():
            kept.append(permute.outputs[0])
            again += _undone(permute, var)
        at_hand.update(kept)
        for node in (node for node in graph.nodes if node.outputs[0] not in at_hand):
            out = node.outputs[0]
            is_cheap = node.op.kind in _CHEAP and all(var in at_hand or var in bases for var in node.operands)
            if is_cheap and not (node.op.kind == "elementwise" and out in stored):
                again.append(node)
                at_hand.add(out)
            else:
                kept += [var for var in node.outputs if var in bases and var not in permutes]

        self._again = without_dead_code(again, self._renamed.values())
        used = {*self._renamed.values(), *(var for node in self._again for var in node.operands)}
        self.saved = [var for var in (*graph.inputs, *kept) if var in used]
        for listed in (forward.results, forward.uncopied, forward.graph.outputs):
            listed.extend(kept)

        saved = set(self.saved)
        there = {var for var in read if var in own or self._renamed[var] in saved}

        def hides_saved(node: Node) -> bool:
            return any(var in saved and var not in node.outputs for part in walk(node.body) for var in part.outputs)

        forward.graph = forward.graph._replace(nodes=[*opened(forward.graph.nodes, hides_saved)])
        self.nodes = [*opened(self.nodes, lambda node: node.must_open() and not there.issuperset(node.operands))]

    def _own(self) -> set[Var]:
        return {*self.seeds, *(var for node in walk(self.nodes) for var in node.outputs)}

    def capture(self, given: Sequence[int], needs: Sequence[bool]) -> tuple[Capture, list[int]]:
        """A function from the gradients of the `given` results to those of some sources, and which these are."""
        present, own, renamed, zeros = frozenset(given), self._own(), dict(self._renamed), []
        for var, origins in self.parts:  # only an op with several outputs can still read these
            if var in own and var not in renamed and not origins & present:
                zeros.append(_zeros(var))
                renamed[var] = zeros[-1].outputs[0]
        for total, a, b in self.sums:
            if not (a.results & present and b.results & present):
                left = a.var if a.results & present else b.var
                renamed[total] = renamed.get(left, left)

        found = {i: each.var for i, each in enumerate(self.gradients) if needs[i] and each and each.results & present}
        outputs = [renamed.get(var, var) for var in found.values()]
        own_nodes = [node.reading(renamed) for node in self.nodes]
        nodes = _when_needed(self._again, without_dead_code([*zeros, *own_nodes], outputs), outputs)
        feeds, states = [self.seeds[result] for result in given], [*map(State, self.saved)]
        graph = Graph([*feeds, *self.saved], nodes, outputs)
        return Capture(graph, feeds, states, outputs, outputs, self.eager_launches, {}), [*found]


def _permutes_to_save(graph: Graph, saved: set[Var]) -> dict[Var, Node]:
    """For some of the values, the permute whose result is better saved in their place.

    A saved value lies in row-major order. But attention writes its result in the order of its queries, which is usually
    the order that the model's next transpose asks for. Saving the result before that transpose would take two copies.
    """
    g, permutes = Rewriter(graph._replace(outputs=[]), backend_to_plan_for, None), {}
    for node in graph.nodes:
        if isinstance(node.kernel, NativeKernel) and node.kernel.follows and not node.body and node.outputs[0] in saved:
            reader = g.only_reader(g.reshaped(node.outputs[0]))
            if reader and reader.op.name == "permute":
                permutes[node.outputs[0]] = reader
    return permutes


def _undone(permute: Node, var: Var) -> list[Node]:
    """The views that get `var` back from the result of a permute of it."""
    attrs, back = {"dims": inverse(permute.attrs["dims"])}, replace(permute.inputs[0])
    return [permute._replace(inputs=permute.outputs, attrs=attrs, outputs=(back,)), _alias(var, back)]


def _when_needed(again: list[Node], nodes: list[Node], outputs: list[Var]) -> list[Node]:
    """Put each node of `again` just before its first reader, so that its result is not held for long."""
    waiting, ordered = {node.outputs[0]: node for node in again}, []
    places = {var: i for i, var in enumerate(waiting)}

    def bring(wanted: list[Var]) -> None:
        found = []
        for var in wanted:  # which grows
            if node := waiting.pop(var, None):
                found.append(node)
                wanted += node.operands
        ordered.extend(sorted(found, key=lambda node: places[node.outputs[0]]))

    for node in nodes:
        bring(node.operands)
        ordered.append(node)
    bring([*outputs])
    return ordered


def backend_to_plan_for(device: Device) -> Backend:
    """The device's backend. The meta device has none, so its reports show what the CPU's would do."""
    return device.backend() or known_device("cpu").backend()


def _alias(old: Var, new: Var) -> Node:
    """The node that keeps a Var which others know, when its value is now computed another way."""
    return Node(OPS["reshape"], (new,), {"shape": old.meta.shape}, (old,), Origin(-1, "copy", user_line()))


def _zeros(like: Var) -> Node:
    attrs = {"value": 0, "meta": like.meta}
    var, kernel = replace(like, number=-1 - like.number), like.meta.device.find_kernel("full", [], attrs)
    return Node(OPS["full"], (), attrs, (var,), Origin(-1, "zeros", user_line()), kernel)

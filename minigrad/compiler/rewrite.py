"""The one way to change a graph: a rule looks at a node, and may return Vars to use in place of its outputs.

`@rewrite` turns a rule into a *pass*, a function from a graph to a graph. The pass shows the rule each node in turn,
lets the later nodes read the replacements, and then drops whatever nothing reads any more.

>>> @rewrite
... def use_log1p(node, g):
...     add = g.producer(node.inputs[0]) if node.op.name == "log" else None
...     if add is not None and add.op.is_add and add.inputs[1] == 1:
...         return g.call("log1p", add.inputs[0])
>>> g = Builder()
>>> print(use_log1p(g.graph(g.call("neg", g.call("log", g.call("add", g.input(8), 1))))))
%0: float32[8] = input
%4: float32[8] = log1p(%0)
%3: float32[8] = neg(%4)
return %3

A rule always sees the graph as it was before the pass, whatever it has replaced so far. It does not see into bodies.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad.base.meta import Meta
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.builder import Builder, Decompose
from minigrad.compiler.graph import Graph, Node, Var, walk, without_dead_code


class PassContext(NamedTuple):
    """What a pass may need besides the graph."""

    backends: Backends = own_backend
    decompose: Decompose | None = None


class Rewriter(Builder):
    """What a rule is given. It answers questions about the old graph, and builds the new one."""

    def __init__(self, old: Graph, context: PassContext) -> None:
        super().__init__(context.decompose)
        self.old, self.backends, self.inputs, self.outputs = old, context.backends, [*old.inputs], [*old.outputs]
        self.updates = {update.input: update for update in old.updates}
        self.replaced: dict[Var, Var] = {}
        self.last: list[Node] = []  # to be added after all the others
        self.memo: dict[Any, Any] = {}  # for a rule that has to remember something from node to node

    def producer(self, x: Any) -> Node | None:
        """The node that makes `x`. An input or a number has none."""
        return self._producers.get(x)

    def readers(self, var: Var) -> list[Node | None]:
        """The node for each use of `var`. None stands for the graph's outputs."""
        return self._readers[var]

    def only_reader(self, var: Var) -> Node | None:
        """The node that uses `var`, if there is no other use."""
        return self._readers[var][0] if len(self._readers[var]) == 1 else None

    def add(self, node: Node) -> None:
        """Add a node, which then reads the replacements of its operands."""
        self.nodes.append(node.reading(self.replaced) if self.replaced else node)

    def new_var(self, meta: Meta, name: str = "") -> Var:
        """A Var with a number that the old graph does not use."""
        if not self._count:
            variables = [*self.old.inputs, *(var for node in walk(self.old.nodes) for var in node.outputs)]
            self._count = 1 + max(var.number for var in variables)
        return super().new_var(meta, name)

    @functools.cached_property
    def _producers(self) -> dict[Var, Node]:
        return {var: node for node in self.old.nodes for var in node.outputs}

    @functools.cached_property
    def _readers(self) -> dict[Var, list[Node | None]]:
        readers: dict[Var, list[Node | None]] = defaultdict(list, {var: [None] for var in self.old.outputs})
        for node in self.old.nodes:
            for var in node.operands:
                readers[var].append(node)
        return readers


#: None keeps the node. A rule that has itself added nodes that make the old outputs returns those.
Rule = Callable[[Node, Rewriter], Var | Sequence[Var] | None]
Pass = Callable[..., Graph]  # (graph, context=None)


def rewrite(rule: Rule) -> Pass:
    """The pass that applies a rule to each node. Its result keeps the inputs and outputs in their places."""

    @functools.wraps(rule)
    def run(graph: Graph, context: PassContext | None = None) -> Graph:
        g = Rewriter(graph, context or PassContext())
        for node in graph.nodes:
            g.origin = node.origin
            if (found := rule(node, g)) is None:
                g.add(node)
            elif found is not node.outputs:
                found = (found,) if isinstance(found, Var) else found
                if (got := [var.meta for var in found]) != (wanted := [var.meta for var in node.outputs]):
                    given, expected = (", ".join(map(str, metas)) for metas in (got, wanted))
                    raise ValueError(f"{rule.__name__}: {node.op.name} gives {expected}, but its replacement {given}")
                g.replaced.update((old, g.replaced.get(new, new)) for old, new in zip(node.outputs, found, strict=True))
        for node in g.last:
            g.add(node)
        outputs = [g.replaced.get(var, var) for var in g.outputs]
        return Graph(g.inputs, without_dead_code(g.nodes, outputs), outputs, tuple(g.updates.values()))

    return run

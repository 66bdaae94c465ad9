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

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.base import Meta
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.graph import Builder, Decompose, Graph, Node, Var, walk, without_dead_code


class Rewriter(Builder):
    """What a rule is given. It answers questions about the old graph, and builds the new one."""

    def __init__(self, old: Graph, backends: Backends, decompose: Decompose | None) -> None:
        super().__init__(decompose)
        self.old, self.backends, self.inputs, self.outputs = old, backends, [*old.inputs], [*old.outputs]
        self.updates = {update.input: update for update in old.updates}
        self.replaced: dict[Var, Var] = {}
        self.last: list[Node] = []  # to be added after all the others
        self.memo: dict[Any, Any] = {}  # for a rule that has to remember something from node to node
        self.notes = [*old.notes]
        self._producers = {var: node for node in old.nodes for var in node.outputs}

    def producer(self, x: Any) -> Node | None:
        """The node that makes `x`. An input or a number has none."""
        return self._producers.get(x)

    def base(self, var: Var) -> Var:
        """The value of which `var` is a view, or else `var`."""
        while (node := self.producer(var)) and node.op.kind == "view":
            var = node.operands[0]
        return var

    @functools.cached_property
    def readers(self) -> dict[Var, list[Node | None]]:
        """The node for each use of a Var. None stands for the graph's outputs."""
        readers: dict[Var, list[Node | None]] = defaultdict(list, {var: [None] for var in self.old.outputs})
        for node in self.old.nodes:
            for var in node.operands:
                readers[var].append(node)
        return readers

    def only_reader(self, var: Var) -> Node | None:
        """The node that uses `var`, if there is no other use."""
        return self.readers[var][0] if len(self.readers[var]) == 1 else None

    def reshaped(self, var: Var) -> Var:
        """`var` after the reshapes that follow it, as far as each is the only reader of the one before."""
        while (node := self.only_reader(var)) and node.only_reshapes:
            var = node.outputs[0]
        return var

    def readers_past(self, var: Var, is_passed: Callable[[Node], bool]) -> list[Node]:
        """The nodes that use `var`. In place of one that `is_passed` come those that use its results."""
        nodes = [*filter(None, self.readers[var])]
        for node in nodes:  # which grows
            if is_passed(node):
                nodes += [reader for result in node.outputs for reader in self.readers[result] if reader]
        return [node for node in nodes if not is_passed(node)]

    def slice(self, var: Var, dim: int, start: int, length: int) -> Var:
        """Add the node that takes a part of `var`."""
        return self.call("slice", var, dim=dim, start=start, length=length, step=1)

    def note(self, text: str) -> None:
        """Tell the user, in the step's report, what the rule has done or why it has not."""
        self.notes.append(text)

    def add(self, *nodes: Node) -> None:
        """Add nodes, which then read the replacements of their operands."""
        self.nodes += [node.reading(self.replaced) for node in nodes] if self.replaced else nodes

    def new_var(self, meta: Meta, name: str = "") -> Var:
        """A Var with a number that the old graph does not use."""
        if not self._count:
            variables = [*self.old.inputs, *(var for node in walk(self.old.nodes) for var in node.outputs)]
            self._count = 1 + max(var.number for var in variables)
        return super().new_var(meta, name)


#: None keeps the node. A rule that has itself added nodes that make the old outputs returns those.
Rule = Callable[[Node, Rewriter], Var | Sequence[Var] | None]


def rewrite(rule: Rule) -> Callable[..., Graph]:
    """The pass that applies a rule to each node. Its result keeps the inputs and outputs in their places."""

    @functools.wraps(rule)
    def run(graph: Graph, backends: Backends = own_backend, decompose: Decompose | None = None) -> Graph:
        g = Rewriter(graph, backends, decompose)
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
        g.add(*g.last)
        outputs = [g.replaced.get(var, var) for var in g.outputs]
        nodes = without_dead_code(g.nodes, outputs)
        return Graph(g.inputs, nodes, outputs, (*g.updates.values(),), (*g.notes,), graph.seeds)

    return run

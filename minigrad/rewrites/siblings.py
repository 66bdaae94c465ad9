"""Replacing several nodes by one, wherever in the graph they lie.

*Siblings* are nodes that can run as one. None of them may depend on another, as two steps of a recurrent net do. To
know that without a search, each candidate gets a *level*: how many candidates lie on the longest path before it, and
how many on the longest path after it. The first number grows along every path, so nodes of one level are independent,
and merging any of them leaves no circle. The second keeps apart nodes whose results are wanted at different times, such
as the keys that each layer of a decoder makes from the encoder's output.

>>> from minigrad.compiler.graph import Builder
>>> g = Builder()
>>> x = g.input(8)
>>> a, b = g.call("exp", x), g.call("exp", g.call("neg", x))
>>> c = g.call("exp", g.call("add", a, b))
>>> [(level.before, level.after) for level in Editor(g.graph(c)).levels({a, b, c}).values()]
[(0, 1), (0, 1), (1, 0)]
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, TypeVar

from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.graph import Decompose, Graph, Node, Origin, Var, opened, walk, without_dead_code
from minigrad.compiler.passes import share_subexpressions
from minigrad.compiler.rewrite import Rewriter

Item = TypeVar("Item")
Key = TypeVar("Key")


class Level(NamedTuple):
    """Only nodes of one level are merged."""

    before: int
    after: int
    seeds: int  # a bit for each of `Graph.seeds` that it depends on, so that no node waits for one that it did not need


class Editor(Rewriter):
    """Gives old Vars new definitions, in any order. It looks into `linear` and `split`, unless they have a kernel."""

    def __init__(self, graph: Graph, backends: Backends = own_backend, decompose: Decompose | None = None) -> None:
        super().__init__(graph._replace(nodes=[*opened(graph.nodes, _is_looked_into)]), backends, decompose)
        self._given, self._redefined = graph, set[Var]()

    @functools.cached_property
    def _firsts(self) -> dict[Var, Var]:
        made = [var for node in self.old.nodes for var in node.outputs]
        return dict(zip(made, share_subexpressions(self.old._replace(outputs=made)).outputs, strict=True))

    def first(self, var: Var) -> Var:
        """The earliest Var that is computed in the same way as this one."""
        return self._firsts.get(var, var)

    def levels(self, candidates: Container[Var]) -> dict[Var, Level]:
        """The level of each of these Vars. Each must be the first output of its node."""
        before: dict[Var, int] = defaultdict(int)
        after: dict[Var, int] = defaultdict(int)
        seeds = defaultdict(int, {seed: 1 << i for i, seed in enumerate(self.old.seeds)})
        levels = {}
        for node in reversed(self.old.nodes):
            count = max(after[var] for var in node.outputs) + (node.outputs[0] in candidates)
            for var in node.operands:
                after[var] = max(after[var], count)
        for node in self.old.nodes:
            count = reached = 0
            for var in node.operands:
                count, reached = max(count, before[var]), reached | seeds[var]
            if node.outputs[0] in candidates:
                levels[node.outputs[0]] = Level(count, max(after[var] for var in node.outputs), reached)
                count += 1
            for var in node.outputs:
                before[var], seeds[var] = count, reached
        return levels

    def add(self, *nodes: Node) -> None:
        """Add nodes, which `producer` then knows too."""
        self.nodes += nodes
        self._producers.update((var, node) for node in nodes for var in node.outputs)

    def define(self, old: Var, new: Var) -> None:
        """From now on `old` is `new`, reshaped. It keeps its name and its readers."""
        self.call("reshape", new, shape=old.meta.shape)
        self.add(self.nodes.pop()._replace(outputs=(old,)))
        self._redefined.add(old)

    def define_parts(self, olds: Sequence[Var], whole: Var, dim: int, lengths: Iterable[int]) -> None:
        """From now on the `olds` are slices of `whole`, one after the other."""
        start = 0
        for old, length in zip(olds, lengths, strict=True):
            self.define(old, self.slice(whole, dim, start, length))
            start += length

    def finish(self) -> Graph:
        """The new graph. A new node comes where the first old one that needs it was, after all that it reads."""
        given = self._given._replace(notes=(*self.notes,))
        if not self._redefined:
            return given
        makers = dict(self._producers)
        for node in self._given.nodes:  # a composite that was only looked into stays whole
            if self._redefined.isdisjoint(var for part in walk([node]) for var in part.outputs):
                makers.update(dict.fromkeys(node.outputs, node))
        live = self._in_order(self.outputs, makers)
        needed = {var for node in live for var in node.outputs}
        wanted = [var for node in self.old.nodes for var in node.outputs if var in needed]
        return given._replace(nodes=without_dead_code(self._in_order(wanted, makers), self.outputs))

    @staticmethod
    def _in_order(wanted: Sequence[Var], makers: dict[Var, Node]) -> list[Node]:
        """The nodes that make these Vars, by a depth-first search."""
        nodes: list[Node] = []
        seen, stack = set[Var](), [(var, False) for var in reversed(wanted)]
        while stack:
            var, is_ready = stack.pop()
            if is_ready:
                nodes.append(makers[var])
            elif var in makers and var not in seen:
                seen.update(makers[var].outputs)
                stack += [(var, True), *((x, False) for x in reversed(makers[var].operands))]
        return nodes


def _is_looked_into(node: Node) -> bool:
    return node.op.name in ("linear", "split") and node.must_open()


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by their keys, all in order. A key that is not there gives an empty list."""
    groups: dict[Key, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def origin_of_all(nodes: Iterable[Node]) -> Origin:
    """The origin of a node that does the work of all these."""
    first, *others = sorted({x for node in nodes for x in (node.origin._replace(merged=()), *node.origin.merged)})
    return first._replace(merged=tuple(others))

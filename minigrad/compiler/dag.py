"""Which kernels must run before which: a directed acyclic graph (DAG) that stays acyclic as it changes.

Before two kernels are joined, or one is made to wait for another, we ask whether a path already leads from one to the
other. Searching the whole graph each time would take quadratic time. So each node has a rank that never falls along
an edge, and a path between two nodes can only pass through the ranks between theirs. The known name for keeping such
ranks is incremental topological ordering.

>>> dag = Dag()
>>> for node, earlier in [("exp", []), ("matmul", ["exp"]), ("add", ["exp", "matmul"])]:
...     dag.add(node, earlier)
>>> dag.has_detour("exp", "add")  # joined, they would have to run both before and after the matmul
True
"""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Dag(Generic[Item]):
    """`before` and `after` have the direct neighbours of each node."""

    def __init__(self) -> None:
        self.before: dict[Item, set[Item]] = {}
        self.after: dict[Item, set[Item]] = {}
        self._rank: dict[Item, int] = {}

    def add(self, node: Item, earlier: Iterable[Item], rank: int = 0) -> None:
        """Add a node that follows the `earlier` ones. Ranks in program order keep the searches short."""
        self.before[node], self.after[node] = set(earlier), set()
        self._rank[node] = max([rank, *(self._rank[other] for other in self.before[node])])
        for other in self.before[node]:
            self.after[other].add(node)

    def has_detour(self, first: Item, last: Item) -> bool:
        """Does a path lead from `first` to `last` through some third node?"""
        return self._search(first, last) is None

    def has_path(self, first: Item, last: Item) -> bool:
        """Does any path lead from `first` to `last`?"""
        return last in self.after[first] or self.has_detour(first, last)

    def require(self, earlier: Item, later: Item) -> None:
        """Add an edge. No path may lead the other way."""
        self._level(later, earlier)
        self.after[earlier].add(later)
        self.before[later].add(earlier)

    def merge(self, kept: Item, gone: Item) -> None:
        """Let `kept` take over the edges of `gone`. No detour may lead from either to the other."""
        self._level(*sorted((kept, gone), key=self._rank.__getitem__))
        for edges, reverse in ((self.before, self.after), (self.after, self.before)):
            for other in edges.pop(gone):
                reverse[other].remove(gone)
                if other is not kept:
                    reverse[other].add(kept)
                    edges[kept].add(other)
        del self._rank[gone]

    def _level(self, first: Item, last: Item) -> None:
        """If `first` ranks below `last`, give both the same rank."""
        ranks = self._search(first, last)
        assert ranks is not None, "the kernels would depend on each other in a circle"
        self._rank.update(ranks)

    def _search(self, first: Item, last: Item) -> dict[Item, int] | None:
        """None if there is a detour from `first` to `last`. Otherwise, new ranks that bring the two level.

        One walk goes forward from `first` and one backward from `last`, an edge at a time in turn. If they meet,
        there is a detour. If one runs out of edges, there is none, and all that it saw can move to the other's rank.
        So a node with a thousand edges, such as the norm of all gradients, costs little if the other side is small.
        """
        low, high = self._rank[first], self._rank[last]
        if low > high:
            return {}

        def walk(start: Item, edges: dict[Item, set[Item]], seen: set[Item], others: set[Item]) -> Iterator[bool]:
            """For each edge, breadth first: does it lead to a node that the other walk has seen?"""
            pending = [start]
            for node in pending:  # which grows
                for reached in edges[node]:
                    if {node, reached} != {first, last}:  # the direct edge is no detour
                        if reached not in seen and low <= self._rank[reached] <= high:
                            seen.add(reached)
                            pending.append(reached)
                        yield reached in others

        ahead, behind = {first}, {last}
        forward, backward = walk(first, self.after, ahead, behind), walk(last, self.before, behind, ahead)
        while True:
            for steps, seen, rank in ((forward, ahead, high), (backward, behind, low)):
                met = next(steps, None)
                if met is None:
                    return dict.fromkeys(seen, rank)
                if met:
                    return None

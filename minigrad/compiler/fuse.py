"""Fusion: join loops into kernels of one shape, rows by columns.

Two loops can share a kernel if they walk the same elements (or one walks the other's rows), and whatever one
stores, the other loads from just that position. The value then passes in a register. This one rule makes
softmax, the norms, cross-entropy and their gradients single kernels, together with their neighbours.

One join can rule out another, by making a kernel wait. So the largest kernels, where a join saves most, choose first.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from minigrad.compiler.dag import Dag
from minigrad.compiler.expr import Buffer, Call, Loop, nests, repeated
from minigrad.core.layout import Layout

NEARBY_CALLS = 6  # joining loops further apart than this would hold their results in memory for long
KERNEL_COST = 1500  # keeps the C compiler quick


@dataclass(eq=False)
class Group:
    """One call, or loops that run as one kernel."""

    work: list[Loop | Call]
    position: int  # of its last member in program order
    numel: int = 0
    columns: int | None = None
    cuts: set[int] = field(default_factory=set)
    cost: int = 0

    @property
    def loops(self) -> list[Loop]:
        return [item for item in self.work if isinstance(item, Loop)]


class Fusion:
    def __init__(self, work: list[Loop | Call]) -> None:
        self.group_of: dict[Loop | Call, Group] = {}
        self.groups: dict[Group, None] = {}  # an ordered set
        self.dag: Dag[Group] = Dag()
        self._position = {item: position for position, item in enumerate(work)}
        self._writers: dict[Buffer, list[Loop | Call]] = defaultdict(list)
        self._last_reader: dict[tuple[Buffer, Layout], Loop] = {}
        self._calls_before: list[int] = []
        self._pairs: list[tuple[Loop, Loop]] = []  # a loop, and an earlier one that it shares data with
        calls = 0
        for position, item in enumerate(work):
            calls += isinstance(item, Call)
            self._calls_before.append(calls)
            self._add(item, position)
        for size in sorted({loop.numel for pair in self._pairs for loop in pair}, reverse=True):
            pairs, self._pairs = self._pairs, []
            for newest, earlier in pairs:
                if max(self.group_of[newest].numel, self.group_of[earlier].numel) < size:
                    self._pairs.append((newest, earlier))
                elif self.group_of[newest] is not self.group_of[earlier]:
                    self._try_joining(newest, earlier)

    def _add(self, item: Loop | Call, position: int) -> None:
        group = self.group_of[item] = single(item, position)
        self.groups[group] = None
        producers = {writer for buffer in item.reads for writer in self._writers[buffer]}
        self.dag.add(group, (self.group_of[producer] for producer in producers), rank=position)
        for buffer in item.writes:
            self._writers[buffer].append(item)
        if isinstance(item, Loop):
            large = [(buffer, layout) for buffer, layout in item.loads if layout.distinct == item.numel > 1]
            siblings = {self._last_reader[load] for load in large if load in self._last_reader}
            self._last_reader.update(dict.fromkeys(large, item))
            others = sorted(producers | siblings, key=self._position.__getitem__, reverse=True)
            self._pairs += [(item, other) for other in others if isinstance(other, Loop)]

    def _try_joining(self, newest: Loop, loop: Loop) -> None:
        other, group = sorted((self.group_of[loop], self.group_of[newest]), key=lambda each: each.position)
        if obstacle := self._obstacle(group, other):
            if loop.target in newest.reads:
                loop.target.apart = loop.target.apart or (newest, obstacle)
            return
        group.numel, group.columns, group.cuts = _joint_shape(group, other)
        group.work = sorted(other.work + group.work, key=self._position.__getitem__)
        group.cost += other.cost
        self.dag.merge(group, other)
        del self.groups[other]
        self.group_of.update(dict.fromkeys(other.work, group))

    def _obstacle(self, a: Group, b: Group) -> str | None:
        """What keeps two groups apart, as the end of a sentence about the reader."""
        small, large = sorted((a, b), key=lambda group: group.numel)
        if large.numel > 1 and self._calls_before[a.position] - self._calls_before[b.position] > NEARBY_CALLS:
            return "reads it much later"
        if small.numel == large.numel:
            same_shape = None in (a.columns, b.columns) or a.columns == b.columns
        else:
            same_shape = (
                small.columns is None and large.columns is not None and small.numel * large.columns == large.numel
            )
        if not same_shape or not nests(_joint_shape(a, b)[2]):
            return "works on other rows and columns"
        for first, second in ((a, b), (b, a)):
            if second in self.dag.after[first] and not self._loads_match_stores(first, second, large.numel):
                return "reads it at other positions than it was written"
            if self.dag.has_detour(first, second):
                return "has to wait for another kernel"
        if a.cost + b.cost > KERNEL_COST:
            return "does not fit in the kernel any more"
        return None

    def _loads_match_stores(self, writer: Group, reader: Group, numel: int) -> bool:
        sources = {loop.target: loop for loop in writer.loops}
        return all(
            len(self._writers[buffer]) == 1
            and repeated(layout, numel // loop.numel) == repeated(source.store, numel // source.numel)
            for loop in reader.loops
            for buffer, layout in loop.loads
            if (source := sources.get(buffer))
        )


def single(item: Loop | Call, position: int) -> Group:
    group = Group([item], position)
    if isinstance(item, Loop):
        group.numel, group.columns, group.cost = item.numel, item.columns, item.expr.cost + 1
        group.cuts = item.expr.cuts() | item.store.cuts() | {item.numel, item.columns or 1}
    return group


def _joint_shape(a: Group, b: Group) -> tuple[int, int | None, set[int]]:
    numel = max(a.numel, b.numel)
    return numel, a.columns or b.columns, {cut * (numel // group.numel) for group in (a, b) for cut in group.cuts}

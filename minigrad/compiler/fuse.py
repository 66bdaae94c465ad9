"""Fusion: join loops into kernels of one shape, rows by columns.

Two loops can share a kernel if they walk the same elements (or one walks the other's rows), and whatever one stores,
the other loads from just that position. The value then passes in a register. This one rule makes single kernels of
softmax, the norms, cross-entropy and their gradients, together with their neighbours.

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.lower import lower
>>> def fusion(dim):
...     g = Builder()
...     x = g.input(8, 8)
...     return Fusion(lower(g.graph(g.call("div", x, g.call("sum", x, dims=(dim,))))).work)
>>> [group.work for group in fusion(1).groups]
[[%1: float32[8, 1] = row sum(%0), %2: float32[8, 8] = div(%0, %1)]]
>>> len(fusion(0).groups), *fusion(0).apart.values()
(2, (%2: float32[8, 8] = div(%0, %1), 'reads it at other positions than it was written'))

One join can rule out another, by forming a cycle. So the largest kernels, where a join saves most, choose first.

Last, a kernel that reads a matmul's product joins that call as its epilogue, if tiles.py finds tiles that suit it. Any
call whose kernel `carries` epilogues will do, as attention's gradient does on a GPU.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable

from minigrad.base import Layout, Window
from minigrad.compiler.dag import Dag
from minigrad.compiler.expr import GraphBuffer, Loop, nests, repeated
from minigrad.compiler.native import ExternCall
from minigrad.compiler.tiles import Tiling, as_matrix, tiling_for

NEARBY_CALLS = 6  # joining loops further apart than this would hold their results in memory for long
KERNEL_COST = 1500  # keeps the C compiler quick
EPILOGUE_POINTERS = 64  # the most that a call's epilogues take


class Group:
    """One call, or loops that run as one kernel. It starts with one of them, or with neither if it is a barrier.

    A call's group may take in other groups as `epilogues` of its results. Its work then has their loops after the call.
    """

    def __init__(self, work: list[Loop | ExternCall], position: int) -> None:
        self.work, self.position = work, position  # that of its last member in program order
        self.numel, self.cost = 0, 0
        self.columns: int | None = None
        self.cuts: set[int] = set()  # where the loops of its layouts start over
        self.epilogues: dict[GraphBuffer, tuple[Window, list[Group], Tiling]] = {}
        for loop in self.loops:
            self.numel, self.columns, self.cost = loop.numel, loop.columns, loop.expr.cost + 1
            self.cuts = loop.expr.cuts() | loop.store.cuts() | {loop.numel, loop.columns or 1}

    @property
    def loops(self) -> list[Loop]:
        """The work, unless that is a call."""
        return [] if self.epilogues else [item for item in self.work if isinstance(item, Loop)]


class Fusion:
    """Joins the loops of `work` as it is made. `groups` is the result, and `dag` the order that they must keep."""

    def __init__(self, work: list[Loop | ExternCall], updates: Container[GraphBuffer] = ()) -> None:
        """`updates` are the new values of state. No epilogue makes one, so a device may run it just to time it."""
        self.group_of: dict[Loop | ExternCall, Group] = {}
        self.groups: dict[Group, None] = {}  # an ordered set
        self.dag: Dag[Group] = Dag()
        #: For reports: a reader that could not join the kernel that writes a buffer, and the obstacle.
        self.apart: dict[GraphBuffer, tuple[Loop, str]] = {}
        self._position = {item: position for position, item in enumerate(work)}
        self._writers: dict[GraphBuffer, list[Loop | ExternCall]] = defaultdict(list)
        self._last_reader: dict[tuple[GraphBuffer, Layout], Loop] = {}
        self._all_pieces: dict[GraphBuffer, Group] = {}  # a barrier after the loops that each store a piece of it
        self._barrier_positions = itertools.count(-1, -1)
        self._calls_before = [*itertools.accumulate(int(isinstance(item, ExternCall)) for item in work)]
        self._pairs: list[tuple[Loop, Loop]] = []  # a loop, and an earlier one that it shares data with
        for position, item in enumerate(work):
            self._add(item, position)
        self._join_pairs()
        for group in [*self.groups]:
            if group.loops:
                self._join_a_call(group, updates)

    def barrier(self, earlier: Iterable[Group]) -> Group:
        """A group that launches nothing and follows all the `earlier` ones. One edge from it replaces one from each.

        Its position is negative, so it is passed as soon as it is ready.
        """
        group = Group([], next(self._barrier_positions))
        self.dag.add(group, earlier)
        return group

    def _add(self, item: Loop | ExternCall, position: int) -> None:
        group = self.group_of[item] = Group([item], position)
        self.groups[group] = None
        producers: set[Loop | ExternCall] = set()
        for buffer in item.reads:
            writers = self._writers[buffer]
            producers.update(writers[-1:] if buffer in self._all_pieces else writers)  # the barrier covers the rest
            if len(writers) > 1 and buffer not in self._all_pieces:
                self._all_pieces[buffer] = self.barrier(self.group_of[writer] for writer in writers)
        barriers = [self._all_pieces[buffer] for buffer in item.reads if buffer in self._all_pieces]
        self.dag.add(group, barriers + [self.group_of[producer] for producer in producers], rank=position)
        for buffer in item.writes:
            self._writers[buffer].append(item)
        if isinstance(item, Loop):
            large = [(buffer, layout) for buffer, layout in item.loads if layout.distinct == item.numel > 1]
            siblings = {self._last_reader[load] for load in large if load in self._last_reader}
            self._last_reader.update(dict.fromkeys(large, item))
            others = sorted(producers | siblings, key=self._position.__getitem__, reverse=True)
            self._pairs += [(item, other) for other in others if isinstance(other, Loop)]

    def _join_pairs(self) -> None:
        """Try each pair once. There is a round for each size, from the largest down, which goes in program order."""
        sizes = sorted({loop.numel for pair in self._pairs for loop in pair}, reverse=True)
        round_of = {size: number for number, size in enumerate(sizes)}
        pairs_of: dict[Loop, list[int]] = defaultdict(list)
        for i, pair in enumerate(self._pairs):
            for loop in pair:
                pairs_of[loop].append(i)
        untried = dict(enumerate(self._pairs))
        queue = sorted((round_of[max(a.numel, b.numel)], i) for i, (a, b) in untried.items())
        while queue:
            now, i = heapq.heappop(queue)
            if i not in untried:
                continue
            newest, earlier = untried.pop(i)
            small, large = sorted((self.group_of[newest], self.group_of[earlier]), key=lambda group: group.numel)
            growing = small.loops if small.numel < large.numel else []
            if small is not large and self._try_joining(newest, earlier):
                # These loops are now part of a large kernel, so their other pairs need not wait for a later round.
                for j in (j for loop in growing for j in pairs_of[loop]):
                    heapq.heappush(queue, (now if j > i else now + 1, j))

    def _try_joining(self, newest: Loop, loop: Loop) -> bool:
        other, group = sorted((self.group_of[loop], self.group_of[newest]), key=lambda each: each.position)
        if obstacle := self._obstacle(group, other):
            if loop.target in newest.reads:
                self.apart.setdefault(loop.target, (newest, obstacle))
            return False
        group.numel, group.columns, group.cuts = _joint_shape(group, other)
        group.work = sorted(other.work + group.work, key=self._position.__getitem__)
        group.cost += other.cost
        self._merge(group, other)
        return True

    def _merge(self, kept: Group, gone: Group) -> None:
        self.dag.merge(kept, gone)
        del self.groups[gone]
        self.group_of.update(dict.fromkeys(gone.work, kept))

    def _join_a_call(self, group: Group, updates: Container[GraphBuffer]) -> None:
        """Make the group an epilogue of the latest call that it reads and that can take it."""
        reads = {buffer: loop for loop in group.loops for buffer in loop.reads}
        writers = {self._writers[buffer][0] for buffer in reads if len(self._writers[buffer]) == 1}
        for call in sorted(writers, key=self._position.__getitem__, reverse=True):
            if not (isinstance(call, ExternCall) and call.kernel and call.kernel.carries):
                continue
            host, (result, *others) = self.group_of[call], [x for x in call.results if x.buffer in reads]
            if others or len(self._writers[result.buffer]) > 1 or not (product := as_matrix(result)):
                continue
            groups = [*host.epilogues.get(result.buffer, (None, [], None))[1], group]
            reader = next((loop for loop in group.loops if loop.can_fault), reads[result.buffer])
            if reader.can_fault:
                obstacle = "checks indices"
            elif any(loop.target in updates for loop in group.loops):
                obstacle = "updates state"
            elif self._calls_before[group.position] - self._calls_before[self._position[call]] > NEARBY_CALLS:
                obstacle = "reads it much later"
            elif self.dag.has_detour(host, group) or any(x.writes[0] in reads for x in host.work[1:]):
                obstacle = "has to wait for another kernel"
            elif isinstance(tiling := tiling_for(product, [each.loops for each in groups]), str):
                obstacle = tiling
            elif not _has_room(host, group):
                obstacle = "does not fit in the kernel any more"
            elif isinstance(verdict := call.kernel.carries(call, tiling), str) or not verdict:
                obstacle = verdict or "would not gain by running inside it"
            else:
                group.cuts.add(group.numel // product.shape[0])
                host.work, host.epilogues[result.buffer] = host.work + group.work, (product, groups, tiling)
                host.position, host.cost = max(host.position, group.position), host.cost + group.cost
                self._merge(host, group)
                return
            self.apart.setdefault(result.buffer, (reader, obstacle))

    def _obstacle(self, a: Group, b: Group) -> str | None:
        """What keeps two groups apart, as the end of a sentence about the reader."""
        small, large = sorted((a, b), key=lambda group: group.numel)
        if large.numel > 1 and self._calls_before[a.position] - self._calls_before[b.position] > NEARBY_CALLS:
            return "reads it much later"
        if small.numel == large.numel:
            same_shape = None in (a.columns, b.columns) or a.columns == b.columns
        else:
            same_shape = small.columns is None and small.numel * (large.columns or 0) == large.numel
        if not same_shape or not nests(_joint_shape(a, b)[2]):
            return "works on other rows and columns"
        for first, second in ((a, b), (b, a)):
            if not self._loads_match_stores(first, second, large.numel):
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


def _has_room(host: Group, group: Group) -> bool:
    loops = [item for item in (*host.work, *group.work) if isinstance(item, Loop)]
    return host.cost + group.cost <= KERNEL_COST and sum(len(loop.loads) + 1 for loop in loops) <= EPILOGUE_POINTERS


def _joint_shape(a: Group, b: Group) -> tuple[int, int | None, set[int]]:
    numel = max(a.numel, b.numel)
    return numel, a.columns or b.columns, {cut * (numel // group.numel) for group in (a, b) for cut in group.cuts}

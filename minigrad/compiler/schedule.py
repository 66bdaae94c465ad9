"""Scheduling: the whole way from a graph to a list of launches.

After the passes, lowering and fusion, two things are left to do. An updated input is overwritten in place where that is
safe, and by a copy afterwards where it is not. Then the kernels are put in order, and those of one form that are ready
together share a launch. That makes one launch of an optimizer's updates, however many parameters there are. Kernels
that compute the same small values in every run are set apart as *tables*.

>>> from minigrad.compiler.graph import Builder
>>> g = Builder()
>>> for weight in (g.input(8), g.input(30), g.input(5)):
...     g.update(weight, g.call("mul", weight, 0.9))
>>> (launch,) = schedule(g.graph()).launches
>>> len(launch.kernels), [buffer.replaces.var for buffer in launch.writes]
(3, [%0, %1, %2])
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

from minigrad.base import Layout, Window
from minigrad.compiler.backend import Backends, Batch, Launch, own_backend
from minigrad.compiler.expr import GraphBuffer, Loop
from minigrad.compiler.fuse import Fusion, Group
from minigrad.compiler.graph import Decompose, Graph, Var
from minigrad.compiler.lower import copy, lower
from minigrad.compiler.memory import overwrite_dead_values
from minigrad.compiler.native import Epilogue, ExternCall
from minigrad.compiler.passes import PASSES
from minigrad.compiler.program import FusedKernel, build_kernel
from minigrad.compiler.tiles import columns_read
from minigrad.compiler.together import put_off_sums, share_launches

TABLE_BYTES = 1 << 20  # a larger value is computed in each run, so that it need not hold its memory for good


@dataclass
class Schedule:
    """A compiled graph, before it has any memory or machine code."""

    launches: list[Launch]
    tables: list[Launch]  # they compute small values that are the same in every run, so they need to run only once
    inputs: dict[Var, GraphBuffer]
    results: dict[Var, GraphBuffer]  # the outputs that are handed out after a run
    backends: Backends
    # The stages on the way:
    graphs: dict[str, Graph]  # after each pass, by its name
    graph: Graph  # after the last
    work: list[Loop | ExternCall]  # after lowering
    fusion: Fusion

    @property
    def half_weights(self) -> list[tuple[tuple[Var, ...], GraphBuffer]]:
        """Each input that `keep_half_weights` has added: the weights that it is a copy of, and its buffer."""
        return [(x.rounds, self.inputs[x.input]) for x in self.graph.updates if x.rounds]

    @property
    def kernels(self) -> list[FusedKernel]:
        """The fused kernels of all launches."""
        return [kernel for launch in (*self.tables, *self.launches) for kernel in launch.kernels]

    def source(self) -> str:
        """The code of each distinct kernel, in its device's language."""
        devices = {kernel.program: kernel.writes[0].meta.device for kernel in self.kernels}
        return "\n\n".join(self.backends(devices[x]).source(x, f"kernel{i}") for i, x in enumerate(devices))


def schedule(
    graph: Graph, backends: Backends = own_backend, decompose: Decompose | None = None, passes: list[Any] = PASSES
) -> Schedule:
    """Compile a graph."""
    given, graphs = graph, {}
    for run in passes:
        graph = graphs[run.__name__] = run(graph, backends, decompose)
    lowered = lower(graph, backends)
    order = _Order(fusion := Fusion(lowered.work, {lowered.outputs[x.output] for x in graph.updates}))
    for update in graph.updates:
        old, new = lowered.inputs[update.input], lowered.outputs[update.output]
        if not order.write_in_place(old, new):
            order.write_afterwards(old, new, copy(lowered, new, old))
    launches = order.launches(kept := {*lowered.outputs, *lowered.inputs.values()})
    tables = [x for x in launches if order.tables.issuperset(x.writes)]
    launches, kept = [x for x in launches if x not in tables], kept | order.tables
    overwrite_dead_values(launches, kept, backends)
    launches = share_launches(launches, kept)
    buffers = dict(zip(given.outputs, lowered.outputs, strict=False))  # a pass may add outputs after these
    return Schedule(launches, tables, lowered.inputs, buffers, backends, graphs, graph, lowered.work, fusion)


def _can_overwrite(group: Group, old: GraphBuffer, new: GraphBuffer) -> bool:
    """Does it read `old` only where it is about to write?"""
    if isinstance(call := group.work[0], ExternCall):
        table, *changes = (x.buffer for x in call.inputs) if call.updates else [None]
        return table is old and old not in changes and call.inputs[0].meta.numel == old.meta.numel
    stores = [loop.store for loop in group.loops if loop.target is new]
    loads = {layout for loop in group.loops for buffer, layout in loop.loads if buffer is old}
    return not loads or (len(stores) == 1 and not group.columns and loads == set(stores))


def _makes_tables(kernel: FusedKernel, tables: Container[GraphBuffer]) -> bool:
    """Does it store only small values, from nothing but constants and other tables?"""
    is_fixed = all(x in kernel.writes or x in tables or x.constant is not None for x in kernel.buffers)
    return is_fixed and not kernel.program.can_fault and sum(x.meta.nbytes for x in kernel.writes) <= TABLE_BYTES


def _form(kernel: FusedKernel) -> object:
    """Where it runs and what it computes, whatever the sizes and constants."""
    steps = ((each.kind, each.name) for each in kernel.program.instructions if each.kind != "constant")
    return kernel.buffers[0].meta.device, *steps


class _Order:
    """The groups, and which must come before which."""

    def __init__(self, fusion: Fusion) -> None:
        self.dag = fusion.dag
        self.readers: dict[GraphBuffer, set[Group]] = defaultdict(set)
        self.writers: dict[GraphBuffer, set[Group]] = defaultdict(set)
        for group in fusion.groups:
            self._register(group)
        self.may_fail = {group for group in fusion.groups if any(item.can_fault for item in group.work)}
        self.checked = fusion.barrier(self.may_fail)
        self._positions = itertools.count(len(fusion.group_of))
        self.tables: set[GraphBuffer] = set()

    def _register(self, group: Group) -> None:
        for item in group.work:
            for buffer in item.reads:
                self.readers[buffer].add(group)
            for buffer in item.writes:
                self.writers[buffer].add(group)

    def _must_precede(self, state: GraphBuffer) -> set[Group]:
        """State is overwritten after its last reader, and after every check, so a bad index changes nothing."""
        return self.readers[state] | {self.checked}

    def write_in_place(self, old: GraphBuffer, new: GraphBuffer) -> bool:
        """Let the kernels that compute `new` store it over `old`, if nothing can see the difference."""
        groups = self.writers[new]
        if new.replaces is not None or not groups or (len(groups) > 1 and groups & self.readers[old]):
            return False
        if any(group in self.may_fail or not _can_overwrite(group, old, new) for group in groups):
            return False
        pairs = [*itertools.product(self._must_precede(old) - groups, groups)]
        if any(self.dag.has_path(group, blocker) for blocker, group in pairs):
            return False
        for blocker, group in pairs:
            self.dag.require(blocker, group)
        new.replaces = old
        return True

    def write_afterwards(self, old: GraphBuffer, new: GraphBuffer, copying: Loop | ExternCall) -> None:
        """Add the work that copies `new` over `old`."""
        group = Group([copying], next(self._positions))
        self.dag.add(group, self._must_precede(old) | self.writers[new], rank=group.position)
        self._register(group)

    def launches(self, kept: set[GraphBuffer]) -> list[Launch]:
        """Program order, except that a kernel takes along all ready kernels of its form."""
        needed = kept | {buffer for buffer, groups in self.readers.items() if groups != self.writers[buffer]}
        needed |= {buffer for buffer, groups in self.writers.items() if len(groups) > 1}
        kernels = {group: build_kernel(group, needed) for group in self.dag.before if group.loops}
        for group in sorted(kernels, key=lambda group: group.position):
            writes = kernels[group].writes
            is_private = all(x not in kept and x.replaces is None and len(self.writers[x]) == 1 for x in writes)
            if is_private and _makes_tables(kernels[group], self.tables):
                self.tables.update(writes)
        forms = {group: (_form(x), x.writes[0] in self.tables) for group, x in kernels.items()}
        waiting = {group: len(earlier) for group, earlier in self.dag.before.items()}
        queue: list[tuple[tuple[float, int], Group]] = []
        ready: dict[object, list[Group]] = defaultdict(list)
        due = put_off_sums(self.dag, needed, kept)

        def release(groups: Iterable[Group]) -> None:
            for group in groups:
                if not waiting[group]:
                    heapq.heappush(queue, ((due.get(group, group.position), group.position), group))
                    ready[forms.get(group, group)].append(group)

        launches: list[Launch] = []
        release(waiting)
        while queue:
            _, first = heapq.heappop(queue)
            if first not in waiting:
                continue
            taken = sorted(ready.pop(forms.get(first, first)), key=lambda group: group.position)
            if first in kernels:
                launches.append(Batch([kernels[group] for group in taken]))
            elif first.work:  # a barrier has no work, and launches nothing
                launches.append(self._call(first, needed, kept))
            for group in taken:
                del waiting[group]
                for later in self.dag.after[group]:
                    waiting[later] -= 1
                release(self.dag.after[group])
        assert not waiting, "the kernels depend on each other in a circle"
        return launches

    def _call(self, group: Group, needed: Container[GraphBuffer], kept: Container[GraphBuffer]) -> ExternCall:
        """The group's call, with any epilogues."""
        call = group.work[0]
        assert isinstance(call, ExternCall)
        epilogues = []
        for buffer in filter(group.epilogues.__contains__, call.writes):  # in the order of the results
            product, groups, tiling = group.epilogues[buffer]
            others = (item for reader in self.readers[buffer] - {group} for item in reader.work)
            layouts = [layout for item in others for read, layout in _loads(item) if read is buffer]
            columns = range(product.shape[1]) if buffer in kept else columns_read(product, layouts)
            epilogues.append(Epilogue(product, [build_kernel(each, needed) for each in groups], tiling, columns))
        return replace(call, epilogues=tuple(epilogues)) if epilogues else call


def _loads(item: Loop | ExternCall) -> Iterable[tuple[GraphBuffer, Layout]]:
    return item.loads if isinstance(item, Loop) else [(x.buffer, x.layout) for x in item.inputs if type(x) is Window]

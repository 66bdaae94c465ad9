"""Scheduling: update state in place where that is safe, put the kernels in order, and batch alike ones."""

from __future__ import annotations

import contextlib
import gc
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from minigrad.compiler.backend import Backends, Batch, Launch
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.fuse import Fusion, Group, single
from minigrad.compiler.graph import Capture, Graph, Var
from minigrad.compiler.half_weights import Copy, keep_copies
from minigrad.compiler.loops import ExternCall, Loop
from minigrad.compiler.lower import Lowering
from minigrad.compiler.overwrite import overwrite_dead_values
from minigrad.compiler.program import build_kernel
from minigrad.compiler.simplify import simplify


@dataclass
class Schedule:
    graph: Graph  # simplified
    launches: list[Launch]
    inputs: dict[Var, GraphBuffer]
    results: dict[Var, GraphBuffer]  # the outputs that are copied out after a run
    copies: list[Copy]
    overlap: int  # see Backend
    # For reports:
    work: list[Loop | ExternCall]  # after lowering
    fusion: Fusion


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


@collector_paused()
def schedule(capture: Capture, backends: Backends) -> Schedule:
    graph, copies = keep_copies(simplify(capture.graph), capture)
    lowering = Lowering(graph, backends)
    outputs = dict(zip([*capture.graph.outputs, *(copy.after for copy in copies)], lowering.outputs, strict=True))
    order = _Order(fusion := Fusion(lowering.work))
    for before, after in [(x.before, x.after) for x in capture.states] + [(x.before, x.after) for x in copies]:
        if after is not None:
            old, new = lowering.inputs[before], outputs[after]
            if not order.write_in_place(old, new):
                order.append(lowering.copy(new, old), after=order.must_precede(old))
    launches = order.launches(kept := {*lowering.outputs, *lowering.inputs.values()})
    overwrite_dead_values(launches, kept, backends)
    results = {var: outputs[var] for var in capture.results}
    overlap = max((backends(launch.writes[0].meta.device).overlap for launch in launches), default=0)
    return Schedule(graph, launches, lowering.inputs, results, copies, overlap, lowering.work, fusion)


def _can_overwrite(group: Group, old: GraphBuffer, new: GraphBuffer) -> bool:
    """Does it read `old` only where it is about to write?"""
    if isinstance(call := group.work[0], ExternCall):
        table, *changes = (x.buffer for x in call.inputs) if call.updates else [None]
        return table is old and old not in changes and call.inputs[0].meta.numel == old.meta.numel
    stores = [loop.store for loop in group.loops if loop.target is new]
    loads = {layout for loop in group.loops for buffer, layout in loop.loads if buffer is old}
    return len(stores) == 1 and not (loads and (group.columns or loads != set(stores)))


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
        self.end = len(fusion.group_of)

    def _register(self, group: Group) -> None:
        for item in group.work:
            for buffer in item.reads:
                self.readers[buffer].add(group)
            for buffer in item.writes:
                self.writers[buffer].add(group)

    def must_precede(self, state: GraphBuffer) -> set[Group]:
        """State is overwritten after its last reader, and after every check, so a bad index changes nothing."""
        return self.readers[state] | {self.checked}

    def write_in_place(self, old: GraphBuffer, new: GraphBuffer) -> bool:
        """Let the kernel that computes `new` store it over `old`, if nothing can see the difference."""
        if new.replaces is not None or len(self.writers[new]) != 1:
            return False
        (group,) = self.writers[new]
        if group in self.may_fail or not _can_overwrite(group, old, new):
            return False
        blockers = self.must_precede(old) - {group}
        if any(self.dag.has_path(group, blocker) for blocker in blockers):
            return False
        for blocker in blockers:
            self.dag.require(blocker, group)
        new.replaces = old
        return True

    def append(self, item: Loop | ExternCall, after: set[Group]) -> None:
        group, self.end = single(item, self.end), self.end + 1
        self.dag.add(group, after.union(*(self.writers[buffer] for buffer in item.reads)), rank=group.position)
        self._register(group)

    def launches(self, kept: set[GraphBuffer]) -> list[Launch]:
        """Program order, except that a kernel takes along all ready kernels of its form.

        That is what makes one launch of an optimizer's updates, however many parameters there are.
        """
        needed = kept | {buffer for buffer, groups in self.readers.items() if groups != self.writers[buffer]}
        needed |= {buffer for buffer, groups in self.writers.items() if len(groups) > 1}
        kernels = {group: build_kernel(group, needed) for group in self.dag.before if group.loops}
        waiting = {group: len(earlier) for group, earlier in self.dag.before.items()}
        queue: list[tuple[int, Group]] = []
        ready: dict[object, list[Group]] = defaultdict(list)

        def kind(group: Group) -> object:
            return (kernels[group].buffers[0].meta.device, kernels[group].form) if group in kernels else group

        def release(groups: Iterable[Group]) -> None:
            for group in groups:
                if not waiting[group]:
                    heapq.heappush(queue, (group.position, group))
                    ready[kind(group)].append(group)

        launches: list[Launch] = []
        release(waiting)
        while queue:
            _, first = heapq.heappop(queue)
            if first not in waiting:
                continue
            taken = sorted(ready.pop(kind(first)), key=lambda group: group.position)
            if first in kernels:
                launches.append(Batch([kernels[group] for group in taken]))
            else:  # a call, or a barrier with no work
                launches += [call for call in first.work if isinstance(call, ExternCall)]
            for group in taken:
                del waiting[group]
                for later in self.dag.after[group]:
                    waiting[later] -= 1
                release(self.dag.after[group])
        assert not waiting, "the kernels depend on each other in a circle"
        return launches

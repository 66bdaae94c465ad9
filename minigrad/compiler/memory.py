"""Where the buffers go: all of a step's temporaries lie in one *arena*, and share bytes if their lives do not overlap.

In a chain of matmuls, each result is dead once the next has been computed, so two places are enough:

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.schedule import schedule
>>> g = Builder()
>>> y = x = g.input(8, 8)  # 256 bytes
>>> for _ in range(5):
...     y = g.call("matmul", y, x)
>>> step = schedule(g.graph(y))
>>> offsets, sizes = plan_arenas(step, elsewhere=[step.inputs[x]])
>>> [*offsets.values()], sizes
([0, 256, 0, 256, 0], {cpu: 512})
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Container
from typing import TYPE_CHECKING

from minigrad.base import Window
from minigrad.compiler.backend import Backends, Batch, Launch
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.program import FusedKernel
from minigrad.core.device import Device

if TYPE_CHECKING:
    from minigrad.compiler.schedule import Schedule

ALIGNMENT = 256
LARGE_BYTES = 1 << 22  # a launch on that much fills the device, so at most the next one runs beside it


def overwrite_dead_values(launches: list[Launch], kept: Container[GraphBuffer], backends: Backends) -> None:
    """Let kernels store a value over one that they are the last to read, as the logits' gradient goes over the logits.

    That lowers the peak of memory, and writes to lines that the load has just brought into the cache. Buffers that are
    `kept` are looked at before or after the step, and stay as they are.
    """
    last_use = {buffer: launch for launch in launches for buffer in launch.reads}
    writers = Counter(buffer for launch in launches for buffer in set(launch.writes))
    for launch in launches:
        if not (launch.kernels and backends(launch.writes[0].meta.device).overwrites):
            continue
        users = Counter(buffer for kernel in launch.kernels for buffer in kernel.buffers)
        if not isinstance(launch, Batch):  # the call is still reading while its epilogue runs
            users.update(x.buffer for x in launch.inputs if isinstance(x, Window))
        for kernel in launch.kernels:
            own = {x for x in kernel.buffers if x not in kept and x.constant is None and users[x] == 1}
            dying = [x for x in kernel.buffers if x in own and last_use[x] is launch and x not in kernel.writes]
            dying.sort(key=launch.writes.__contains__)  # a call's result comes last, as it is not in the cache
            _pair_up(kernel, dying, {x for x in own.intersection(kernel.writes) if writers[x] == 1})


def _pair_up(kernel: FusedKernel, dying: list[GraphBuffer], new: set[GraphBuffer]) -> None:
    """An element may go where the same thread has just read one, if nothing else in the kernel reads there."""
    program, pairs = kernel.program, []
    places: dict[int, set[object]] = {}
    for each in program.instructions:
        if each.slot >= 0:
            visits_once = math.prod(n for n, stride in zip(program.axes, each.strides, strict=True) if not stride) == 1
            place = each.dtype, each.strides, each.offset, kernel.buffers[each.slot].meta.nbytes
            places.setdefault(each.slot, set()).add(place if visits_once and not kernel.starts[each.slot] else each)
    loaded = {source: slot for slot, source in enumerate(kernel.buffers)}
    for stored, target in enumerate(kernel.buffers):
        if target in new and (source := next((x for x in dying if places[loaded[x]] == places[stored]), None)):
            target.reuses = source
            dying.remove(source)
            pairs.append((stored, loaded[source]))
    kernel.program = program._replace(overwrites=tuple(pairs))


def plan_arenas(step: Schedule, elsewhere: Container[GraphBuffer]) -> tuple[dict[GraphBuffer, int], dict[Device, int]]:
    """Each buffer's offset, and each device's arena size. State and constants live `elsewhere`."""
    launched = [[*launch.writes, *launch.reads] for launch in step.launches]
    touched = {buffer for buffers in launched for buffer in buffers}
    tables = [buffer for launch in step.tables for buffer in launch.writes]  # they outlive a run
    uses = [[*tables, *(x for x in step.inputs.values() if x in touched)], *launched, [*tables, *step.results.values()]]
    last_use = _last_uses(uses, step)
    offsets: dict[GraphBuffer, int] = {}
    arenas: dict[Device, _Arena] = defaultdict(_Arena)
    dying: dict[int, list[tuple[_Arena, int, int]]] = defaultdict(list)  # (arena, start, end), by last use
    for time, buffers in enumerate(uses):
        # Those that live longest come first, and lie lowest. The others then leave no gap below them.
        for buffer in sorted((buffer.memory for buffer in buffers), key=last_use.__getitem__, reverse=True):
            if buffer in offsets or buffer in elsewhere or buffer.constant is not None:
                continue
            if buffer.reuses is not None:
                offsets[buffer] = offsets[buffer.reuses]
                continue
            arena, size = arenas[buffer.meta.device], -(-buffer.meta.nbytes // ALIGNMENT) * ALIGNMENT
            offsets[buffer] = start = arena.allocate(size) if size else 0
            if size:
                dying[last_use[buffer]].append((arena, start, start + size))
        for arena, start, end in dying.pop(time, ()):
            arena.free(start, end)
    return offsets, {device: arena.size for device, arena in arenas.items()}


def _last_uses(uses: list[list[GraphBuffer]], schedule: Schedule) -> dict[GraphBuffer, int]:
    """A launch that may overlap later ones holds its buffers that long; reusing them would make those wait."""
    last_use: dict[GraphBuffer, int] = defaultdict(int)
    next_use: dict[GraphBuffer, int] = {}
    overlap = max((schedule.backends(x.writes[0].meta.device).overlap for x in schedule.launches), default=0)
    for time in reversed(range(len(uses))):
        written = schedule.launches[time - 1].writes if 0 < time <= len(schedule.launches) else ()
        until = min([time + overlap, *(next_use.get(buffer.memory, time + 1) - 1 for buffer in written)])
        for buffer in (buffer.memory for buffer in uses[time]):
            held = until if buffer.meta.nbytes < LARGE_BYTES else min(until, time + 1)
            next_use[buffer], last_use[buffer] = time, max(last_use[buffer], held if written else time)
            if buffer.reuses is not None:
                last_use[buffer.reuses] = max(last_use[buffer.reuses], last_use[buffer])
    return last_use


class _Arena:
    """A best-fit allocator: a block goes into the tightest gap that holds it. The topmost gap is as good as endless."""

    def __init__(self) -> None:
        self.size = 0  # the highest that a block has reached
        self._gaps: list[tuple[int, int]] = []  # (length, start), sorted
        self._end_of: dict[int, int] = {}  # each gap's end, by its start
        self._start_of: dict[int, int] = {}  # and its start, by its end
        self.free(0, 2**128)

    def allocate(self, size: int) -> int:
        """The start of a new block."""
        length, start = self._gaps[bisect.bisect_left(self._gaps, (size, 0))]
        self._remove_gap(start, start + length)
        if size < length:
            self.free(start + size, start + length)
        self.size = max(self.size, start + size)
        return start

    def free(self, start: int, end: int) -> None:
        """The freed bytes merge with the gaps on either side."""
        if start in self._start_of:
            self._remove_gap(below := self._start_of[start], start)
            start = below
        if end in self._end_of:
            self._remove_gap(end, above := self._end_of[end])
            end = above
        bisect.insort(self._gaps, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove_gap(self, start: int, end: int) -> None:
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        del self._end_of[start], self._start_of[end]

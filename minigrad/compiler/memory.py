"""The arena: one allocation for all of a step's temporaries. Buffers whose lives do not overlap share bytes.

In a chain of matmuls, each result is dead once the next has been computed, so two places are enough:

>>> from minigrad.compiler.builder import Builder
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
from collections import defaultdict
from collections.abc import Container

from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.schedule import Schedule
from minigrad.core.device import Device

ALIGNMENT = 256


def plan_arenas(
    schedule: Schedule, elsewhere: Container[GraphBuffer]
) -> tuple[dict[GraphBuffer, int], dict[Device, int]]:
    """Each buffer's offset, and each device's arena size. State and constants live `elsewhere`."""
    uses = [list(schedule.inputs.values())]
    uses += [[*launch.writes, *launch.reads] for launch in schedule.launches]
    touched = {buffer for step in uses[1:] for buffer in step}
    uses[0] = [buffer for buffer in uses[0] if buffer in touched]
    uses.append(list(schedule.results.values()))
    last_use = _last_uses(uses, schedule)

    offsets: dict[GraphBuffer, int] = {}
    arenas: dict[Device, _Arena] = defaultdict(_Arena)
    dying: dict[int, list[tuple[_Arena, int, int]]] = defaultdict(list)  # (arena, start, end), by last use
    for time, step in enumerate(uses):
        for buffer in (buffer.memory for buffer in step):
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
            next_use[buffer], last_use[buffer] = time, max(last_use[buffer], until if written else time)
            if buffer.reuses is not None:
                last_use[buffer.reuses] = max(last_use[buffer.reuses], last_use[buffer])
    return last_use


class _Arena:
    """A best-fit allocator: a block goes into the tightest gap that holds it, or else on top of all the others."""

    def __init__(self) -> None:
        self.size = 0  # the highest that the top has been
        self._top = 0
        self._gaps: list[tuple[int, int]] = []  # (length, start), sorted
        self._end_of: dict[int, int] = {}  # each gap's end, by its start
        self._start_of: dict[int, int] = {}  # and its start, by its end

    def allocate(self, size: int) -> int:
        """The start of a new block."""
        tightest = bisect.bisect_left(self._gaps, (size, 0))
        if tightest == len(self._gaps):
            start = self._top
            self._top += size
            self.size = max(self.size, self._top)
            return start
        length, start = self._gaps[tightest]
        self._remove_gap(start, start + length)
        if size < length:
            self.free(start + size, start + length)
        return start

    def free(self, start: int, end: int) -> None:
        """The freed bytes merge with the gaps on either side."""
        if start in self._start_of:
            self._remove_gap(below := self._start_of[start], start)
            start = below
        if end in self._end_of:
            self._remove_gap(end, above := self._end_of[end])
            end = above
        if end == self._top:
            self._top = start
        else:
            bisect.insort(self._gaps, (end - start, start))
            self._end_of[start], self._start_of[end] = end, start

    def _remove_gap(self, start: int, end: int) -> None:
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        del self._end_of[start], self._start_of[end]

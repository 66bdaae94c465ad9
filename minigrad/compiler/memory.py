"""The arena: one allocation for all of a step's temporaries. Buffers whose lives do not overlap share bytes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container

from minigrad.compiler.expr import Buffer
from minigrad.compiler.schedule import Schedule
from minigrad.core.device import Device

ALIGNMENT = 256


def plan_arenas(schedule: Schedule, elsewhere: Container[Buffer]) -> tuple[dict[Buffer, int], dict[Device, int]]:
    """Each buffer's offset, and each device's arena size. State and constants live `elsewhere`."""
    uses = [list(schedule.inputs.values())]
    uses += [[*launch.writes, *launch.reads] for launch in schedule.launches]
    touched = {buffer for step in uses[1:] for buffer in step}
    uses[0] = [buffer for buffer in uses[0] if buffer in touched]
    uses.append(list(schedule.results.values()))
    last_use = _last_uses(uses, schedule)

    offsets: dict[Buffer, int] = {}
    sizes: dict[Device, int] = defaultdict(int)
    live: dict[Device, list[tuple[int, int, int]]] = defaultdict(list)  # (start, end, last use), by start
    for time, step in enumerate(uses):
        for device, blocks in live.items():
            live[device] = [block for block in blocks if block[2] >= time]
        for buffer in (buffer.memory for buffer in step):
            if buffer in offsets or buffer in elsewhere or buffer.constant is not None:
                continue
            device, size = buffer.meta.device, -(-buffer.meta.nbytes // ALIGNMENT) * ALIGNMENT
            if buffer.reuses is not None:
                offsets[buffer] = offsets[buffer.reuses]
                continue
            offsets[buffer] = start = _tightest_gap(live[device], size)
            bisect.insort(live[device], (start, start + size, last_use[buffer]))
            sizes[device] = max(sizes[device], start + size)
    return offsets, dict(sizes)


def _last_uses(uses: list[list[Buffer]], schedule: Schedule) -> dict[Buffer, int]:
    """A launch that may overlap later ones holds its buffers that long; reusing them would make those wait."""
    last_use: dict[Buffer, int] = defaultdict(int)
    next_use: dict[Buffer, int] = {}
    for time in reversed(range(len(uses))):
        written = schedule.launches[time - 1].writes if 0 < time <= len(schedule.launches) else ()
        until = min([time + schedule.overlap, *(next_use.get(buffer.memory, time + 1) - 1 for buffer in written)])
        for buffer in (buffer.memory for buffer in uses[time]):
            next_use[buffer], last_use[buffer] = time, max(last_use[buffer], until if written else time)
            if buffer.reuses is not None:
                last_use[buffer.reuses] = max(last_use[buffer.reuses], last_use[buffer])
    return last_use


def _tightest_gap(blocks: list[tuple[int, int, int]], size: int) -> int:
    gaps, end = [], 0
    for start, block_end, _ in blocks:
        if start - end >= size:
            gaps.append((start - end, end))
        end = max(end, block_end)
    return min(gaps)[1] if gaps else end

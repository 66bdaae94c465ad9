"""Running independent launches side by side, such as a layer's two gradients.

A step is captured on a few streams. A launch follows every earlier one that writes memory that it uses, or uses
memory that it writes. That goes by address, so it also covers the buffers that share bytes of the arena.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

STREAMS = 4
Span = tuple[int, int]  # addresses, from the first to just past the last


class Footprint(NamedTuple):
    reads: list[Span]
    writes: list[Span]


class Turn(NamedTuple):
    stream: int
    waits_for: list[int]  # launches on other streams


def dependencies(footprints: Sequence[Footprint]) -> list[set[int]]:
    edges = sorted({address for each in footprints for span in (*each.reads, *each.writes) for address in span})
    writer: dict[int, int] = {}  # by stretch between two edges
    readers: dict[int, set[int]] = defaultdict(set)  # since that write

    def stretches(spans: list[Span]) -> set[int]:
        return {
            i for first, end in spans for i in range(bisect.bisect_left(edges, first), bisect.bisect_left(edges, end))
        }

    found = []
    for launch, footprint in enumerate(footprints):
        read, written = stretches(footprint.reads), stretches(footprint.writes)
        earlier = {writer[i] for i in read | written if i in writer}
        found.append(earlier.union(*(readers.pop(i, ()) for i in written)))
        writer.update(dict.fromkeys(written, launch))
        for i in read - written:
            readers[i].add(launch)
    return found


def assign_streams(footprints: Sequence[Footprint]) -> list[Turn]:
    """A launch continues a stream that it must wait for anyway. If there is none, it takes the one longest idle."""
    latest = [-1] * STREAMS  # each stream's last launch
    past: dict[int, int] = {-1: 0}  # for each launch, a bit for itself and for all that end before it starts
    turns = []
    for launch, earlier in enumerate(dependencies(footprints)):
        needed = 0
        for each in earlier:
            needed |= past[each]
        finished = [last for last in latest if last >= 0 and needed >> last & 1]
        stream = latest.index(max(finished) if finished else min(latest))
        known, waits = past[latest[stream]], []
        for each in sorted(earlier, reverse=True):
            if not known >> each & 1:
                known |= past[each]
                waits.append(each)
        past[launch], latest[stream] = known | 1 << launch, launch
        turns.append(Turn(stream, waits))
    return turns

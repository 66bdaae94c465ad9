"""Running independent launches side by side, such as a layer's two gradients.

A step is captured on a few streams. A launch follows every earlier one that writes memory that it uses, or uses
memory that it writes. That goes by address, so it also covers the buffers that share bytes of the arena.
"""

import bisect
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
    """For each launch, the earlier ones that it must follow. Memory is cut into stretches that share a history."""
    starts = [0]  # of the stretches, sorted
    writers: list[set[int]] = [set()]  # for each stretch, the last launch that wrote it, if any did
    readers: list[set[int]] = [set()]  # and those that read it since

    def cut(address: int) -> int:
        """Make a stretch start at this address, and give its index."""
        i = bisect.bisect_left(starts, address)
        if i == len(starts) or starts[i] != address:
            starts.insert(i, address)
            writers.insert(i, writers[i - 1])
            readers.insert(i, readers[i - 1].copy())
        return i

    found = []
    for launch, footprint in enumerate(footprints):
        earlier: set[int] = set()
        for first, end in footprint.reads:
            for i in range(cut(first), cut(end)):
                earlier |= writers[i]
                readers[i].add(launch)
        for first, end in footprint.writes:
            if first < end:  # the stretches that it covers become one, so that they do not pile up
                covered = slice(cut(first), cut(end))
                earlier.update(*writers[covered], *readers[covered])
                starts[covered], writers[covered], readers[covered] = [first], [{launch}], [set()]
        found.append(earlier - {launch})
    return found


def assign_streams(footprints: Sequence[Footprint]) -> list[Turn]:
    """A launch continues a stream that it must wait for anyway. If there is none, it takes the one longest idle."""
    latest = [-1] * STREAMS  # each stream's last launch
    # For each launch, the last one on each stream that is sure to have ended when it has. This is a vector clock.
    past = {-1: [-1] * STREAMS}
    turns: list[Turn] = []
    for launch, earlier in enumerate(dependencies(footprints)):
        finished = [last for i, last in enumerate(latest) if last >= 0 and any(past[x][i] == last for x in earlier)]
        stream = latest.index(max(finished) if finished else min(latest))
        known, waits = past[latest[stream]].copy(), []
        for each in sorted(earlier, reverse=True):
            if known[turns[each].stream] < each:
                known = [*map(max, known, past[each])]
                waits.append(each)
        known[stream] = latest[stream] = launch
        past[launch] = known
        turns.append(Turn(stream, waits))
    return turns

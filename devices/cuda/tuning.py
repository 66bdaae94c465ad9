"""Choosing among ways to compute one thing, by timing them.

The winner goes into the kernel cache. So a later process starts sooner, and rounds as this one did.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minigrad.devices.cache import cached_file
from minigrad.devices.cuda import driver
from minigrad.devices.determinism import are_deterministic_algorithms_enabled

REPEATS, ROUNDS = 3, 3
CLEAR_WIN = 0.97  # the first way stays unless another takes less than this share of its time


class Work(NamedTuple):
    """A launch with its addresses filled in."""

    start: Callable[[int], None]  # queues it on the current stream, given the address of a workspace
    workspace: int = 0  # in bytes


def fastest(problem: str, ways: Sequence[Callable[[], Work | None]]) -> Work:
    """Each of `ways` prepares one, or gives None if it cannot; the first always can. They may run many times."""
    ways = [*map(functools.cache, ways)]
    winner = 0
    if len(ways) > 1 and not are_deterministic_algorithms_enabled():
        recipe = problem, str(len(ways)), _machine()
        winner = cached_file(recipe, ".choice", lambda: bytes([_race([way() for way in ways])])).read_bytes()[0]
    work = ways[winner]() or ways[0]()
    assert work is not None
    return work


@functools.cache
def _machine() -> str:
    cuda = driver.cupy().cuda
    return repr(cuda.runtime.getDeviceProperties(cuda.Device().id)["name"])


def _race(works: list[Work | None]) -> int:
    cuda, entered = driver.cupy().cuda, {i: work for i, work in enumerate(works) if work}
    workspace, graphs = cuda.Memory(max(1, *(work.workspace for work in entered.values()))), {}  # not from the pool
    cuda.get_current_stream().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        for i, work in entered.items():  # as a graph, so that the host's speed does not count
            stream.begin_capture()
            try:
                for _ in range(REPEATS):
                    work.start(workspace.ptr)
            finally:
                graphs[i] = stream.end_capture()
        turns = [(i, cuda.Event(), cuda.Event()) for i in [*entered] * ROUNDS]
        for i, before, after in turns:
            before.record()
            graphs[i].launch()
            after.record()
        stream.synchronize()
    return min((cuda.get_elapsed_time(before, after) * (1 if i else CLEAR_WIN), i) for i, before, after in turns)[1]

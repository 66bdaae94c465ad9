"""Timing several functions against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any


def take_turns(
    functions: dict[str, Callable[[], Any]],
    synchronize: Callable[[], None],
    rounds: int,
    round_seconds: float,
    pause: float = 0,
) -> dict[str, float]:
    """Median seconds a call. Calls follow each other without waiting, so the slower of host and device counts.

    A `pause` before each turn lets the threads of the one before stop spinning.
    """

    def seconds_a_call(function: Callable[[], Any], count: int) -> float:
        time.sleep(pause)
        function()
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            function()
        synchronize()
        return (time.perf_counter() - start) / count

    counts = {name: max(2, round(round_seconds / seconds_a_call(f, 2))) for name, f in functions.items()}
    times: dict[str, list[float]] = {name: [] for name in functions}
    for name in [*functions] * rounds:
        times[name].append(seconds_a_call(functions[name], counts[name]))
    return {name: statistics.median(found) for name, found in times.items()}

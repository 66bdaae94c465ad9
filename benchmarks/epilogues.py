"""On a Hopper GPU: each matmul of a step on cuBLASLt and on minigrad's own kernel, alone and with its epilogue.

    python benchmarks/epilogues.py [--presets baby small gpt2-gpu]

It takes both sides of each race that a step of three layers holds. They are timed on the step's own weights, with
random numbers in its temporaries. The loss kernel comes last, and is timed inside the step.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
from workloads import WORKLOADS, step_and_batch

import minigrad as mg
from minigrad.devices.cuda import backend, cublas, driver, tensor_cores
from minigrad.devices.cuda.tuning import Work
from minigrad.jit.plans import plan

REPEATS, ROUNDS = 10, 7


def microseconds(works: Sequence[Work]) -> list[float]:
    """Each runs as a CUDA graph of several repeats, and they take turns."""
    cuda, graphs = driver.cupy().cuda, []
    workspace = cuda.alloc(cublas.WORKSPACE_BYTES)
    with cuda.Stream(non_blocking=True) as stream:
        for work in works:
            stream.begin_capture()
            for _ in range(REPEATS):
                work.start(workspace.ptr)
            graphs.append(stream.end_capture())
        turns = [(graph, cuda.Event(), cuda.Event()) for graph in graphs * ROUNDS]
        for graph, before, after in turns:
            before.record()
            graph.launch()
            after.record()
        stream.synchronize()
    times = [cuda.get_elapsed_time(before, after) * 1000 / REPEATS for _, before, after in turns]
    return [statistics.median(times[i :: len(works)]) for i in range(len(works))]


def time_a_step(preset: str, copy_rate: float) -> None:
    races: dict[str, list[Work]] = {}

    arenas, allocate = list[Any](), plan._aligned_bytes

    def keep(*args: Any) -> Any:
        arenas.append(allocate(*args))
        return arenas[-1]

    def note(problem: str, ways: Sequence[Callable[[], Any]]) -> Work:
        name, *sizes = (re.findall(rf"#define {x} (\w+)", problem)[0] for x in ("NAME", "M", "N", "K"))
        races[f"{' x '.join(sizes):22}{name[:62]:64}"] = works = [way() for way in ways]
        return works[0]

    step, batch = step_and_batch(preset, "cuda", layers=3)
    step = mg.compile(step)
    with (
        mock.patch.object(backend, "fastest", note),
        mock.patch.object(tensor_cores, "LARGEST_PLAIN", math.inf),
        mock.patch.object(plan, "_aligned_bytes", keep),
    ):
        for _ in range(3):
            step(*batch)
    with mg.profile() as profile:
        for _ in range(ROUNDS):
            step(*batch)
    print(f"\n{preset + ': rows, columns, depth':76}cuBLASLt and any pass     ours, µs")
    noise = np.random.default_rng(0).standard_normal(32_771).astype(mg.bfloat16.numpy).view(np.uint8)
    for title, works in races.items():
        for arena in arenas:
            arena[: arena.size - arena.size % noise.size].reshape(-1, noise.size)[:] = driver.cupy().asarray(noise)
        print(title, *(f"{time:11.1f}" for time in microseconds(works)))
    loss = max((row for name, row in profile.kernels.items() if "cross_entropy" in name), key=lambda x: x.bytes_moved)
    share = loss.bytes_moved / loss.seconds / copy_rate
    print(
        f"the loss and its gradient, in the step: {loss.seconds / ROUNDS * 1e6:,.0f} µs, {share:.0%} of a copy's rate"
    )


def bytes_copied_a_second() -> float:
    """It is not timed as a graph, because a copy is slower there."""
    cuda, (source, target) = driver.cupy().cuda, driver.cupy().ones((2, 1 << 27), "float32")
    events = [cuda.Event() for _ in range(REPEATS)]
    for event in events:
        target.data.copy_from_device_async(source.data, source.nbytes)
        event.record()
    events[-1].synchronize()
    return 2 * source.nbytes * 1000 / statistics.median(map(cuda.get_elapsed_time, events, events[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time minigrad's matmul beside cuBLASLt.")
    parser.add_argument("--presets", nargs="+", choices=WORKLOADS, default=["baby", "small", "gpt2-gpu"])
    args = parser.parse_args()
    copy_rate = bytes_copied_a_second()
    print(f"{mg.device('cuda').describe()}; a copy moves {copy_rate / 1e12:.2f} TB/s")
    for preset in args.presets:
        time_a_step(preset, copy_rate)


if __name__ == "__main__":
    main()

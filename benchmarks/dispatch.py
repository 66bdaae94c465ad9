"""What the host pays for eager mode, beside PyTorch: small ops, filling a tensor row by row, and `import minigrad`.

    python benchmarks/dispatch.py [--device cpu|cuda] [--only ops rows calls import] [--rows 1600 16000]
    python benchmarks/dispatch.py --only replay [--device cpu|cuda] [--workload nano]

The tensors are so small that the arithmetic is free, and the time is that of dispatch and the tape.
`replay` is what the host pays for one replayed call of a compiled training step.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from timing import take_turns
from workloads import WORKLOADS, step_and_batch

import minigrad as mg
from minigrad.devices.cpu.backend import CpuSegment

LIBRARIES: dict[str, Any] = {"minigrad": mg, "PyTorch": torch}
PARTS = ("ops", "rows", "calls", "import", "replay")
ROW_LENGTH = 256
TIME_AN_IMPORT = """
import time
start = time.perf_counter()
import numpy, ml_dtypes
middle = time.perf_counter()
import minigrad
print(middle - start, time.perf_counter() - middle)
"""


def small_ops(library: Any, device: str) -> dict[str, Callable[[], Any]]:
    x, y, total = (library.ones(4, 4, device=device) for _ in range(3))
    a, b = (library.ones(4, 4, device=device, requires_grad=True) for _ in range(2))
    return {
        "a * b, untaped": lambda: x * y,
        "a * b, taped": lambda: a * b,
        "(a * b).sum().backward()": lambda: (a * b).sum().backward(),
        "a.view(16), taped": lambda: a.view(16),
        "x.add_(y)": lambda: total.add_(y),
    }


def print_row(name: str, unit: str, ours: float, theirs: float) -> None:
    print(f"{name:32}{ours:10.2f} {unit}{theirs:10.2f} {unit}{ours / theirs:9.1f}x", flush=True)


def time_ops(device: str, synchronize: Callable[[], None]) -> None:
    ops = {library: small_ops(module, device) for library, module in LIBRARIES.items()}
    for name in ops["minigrad"]:
        seconds = take_turns({library: ops[library][name] for library in ops}, synchronize, 9, 0.05)
        print_row(name, "µs", seconds["minigrad"] * 1e6, seconds["PyTorch"] * 1e6)


def seconds_to_fill(library: Any, rows: int, device: str, synchronize: Callable[[], None]) -> float:
    x, row = library.zeros(rows, ROW_LENGTH, device=device), library.ones(ROW_LENGTH, device=device)
    synchronize()
    start = time.perf_counter()
    for i in range(rows):
        x[i] = row
    synchronize()
    seconds = time.perf_counter() - start
    assert x.min().item() == 1
    return seconds


def time_rows(counts: list[int], device: str, synchronize: Callable[[], None]) -> None:
    """Ten times the rows should take ten times as long. A write that copied all of x would take a hundred times."""
    for rows in counts:
        turns = [[seconds_to_fill(each, rows, device, synchronize) for each in LIBRARIES.values()] for _ in range(3)]
        ours, theirs = (statistics.median(seconds) for seconds in zip(*turns, strict=True))
        print_row(f"x[i] = row, {rows:,} rows of {ROW_LENGTH}", "ms", ours * 1e3, theirs * 1e3)


def count_calls(device: str) -> None:
    for name, function in small_ops(mg, device).items():
        function(), function()  # the first calls fill dispatch's tables
        called = []
        sys.setprofile(lambda frame, event, _, called=called: event == "call" and called.append(frame.f_code))
        function()
        sys.setprofile(None)
        del called[0]  # the lambda itself
        files = {code.co_filename for code in called}
        print(f"{name:32}{len(called):4} Python calls, of {len(set(called))} functions in {len(files)} files")


def time_import() -> None:
    """Each import is in a new process. The first one writes the bytecode, as installing does, and is not counted."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command, root = [sys.executable, "-c", TIME_AN_IMPORT], Path(mg.__file__).parents[1]
        runs = [subprocess.check_output(command, env=environment, cwd=root).split() for _ in range(10)][1:]
    theirs, ours = (statistics.median(map(float, seconds)) for seconds in zip(*runs, strict=True))
    print(f"import minigrad adds {ours:.3f} s to the {theirs:.3f} s of NumPy and ml_dtypes")


def time_replay(workload: str, device: str) -> None:
    """A GPU is waited for between short bursts, so that its queue is never full. The CPU's kernels are left out."""
    step, batch = step_and_batch(workload, device)
    step, times = mg.compile(step), []
    for _ in range(5):
        step(*batch)
    with mock.patch.object(CpuSegment, "run", lambda self: None):
        for _ in range(100):
            mg.device(device).synchronize()
            start = time.perf_counter()
            for _ in range(10):
                step(*batch)
            times.append((time.perf_counter() - start) / 10 * 1e6)
    mode, median = step.explain(*batch).mode, statistics.median(times)
    print(f"a {mode} of {workload} costs the host {median:.0f} µs, and {min(times):.0f} at best")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time eager mode's work on the host, beside PyTorch.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", type=int, nargs="+", default=[1600, 16_000])
    parser.add_argument("--workload", choices=WORKLOADS, default="nano")
    args = parser.parse_args()
    synchronize = torch.cuda.synchronize if args.device == "cuda" else lambda: None  # it waits for both libraries
    print(mg.device(args.device).describe())
    if {"ops", "rows"} & set(args.only):
        print(f"{'':32}{'minigrad':>13}{'PyTorch':>13}{'ratio':>10}")
    if "ops" in args.only:
        time_ops(args.device, synchronize)
    if "rows" in args.only:
        time_rows(args.rows, args.device, synchronize)
    if "calls" in args.only:
        count_calls(args.device)
    if "import" in args.only:
        time_import()
    if "replay" in args.only:
        time_replay(args.workload, args.device)


if __name__ == "__main__":
    main()

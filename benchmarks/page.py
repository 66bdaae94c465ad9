"""How long `minigrad graph` takes to make each preset's page, and how large the page and the process get.

    python benchmarks/page.py

Each run is a new process, so the time includes Python's start and the imports.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 5
CHAIN = """
import sys, minigrad as mg
y = mg.tensor(0.0, requires_grad=True)
for _ in range(20_000):
    y = y + 1
mg.viz.graph(y).save(sys.argv[1])
"""


def measure(name: str, arguments: list[str], file: Path, environment: dict[str, str]) -> None:
    seconds, peak = [], 0
    for _ in range(RUNS):
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments, file], stdout=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - start)
        if status:
            sys.exit(f"{name} failed")
        peak = max(peak, usage.ru_maxrss * 1024)
    times = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f})"
    print(f"{name:34}{times:20}file {file.stat().st_size / 1e6:5.2f} MB, process {peak / 1e6:4.0f} MB", flush=True)


def main() -> None:
    usual, without_dot = dict(os.environ), os.environ | {"PATH": ""}
    with tempfile.TemporaryDirectory() as folder:
        measure("import minigrad alone", ["-c", "import minigrad"], Path(os.devnull), usual)
        for preset, device, engine, environment in (
            ("nano", "cpu", "dot", usual),
            ("small", "cuda", "dot", usual),
            ("small", "cuda", "pygraphviz", without_dot),
        ):
            arguments = ["-m", "minigrad", "graph", "--preset", preset, "--device", device, "-o"]
            measure(f"{preset}'s page, {engine}", arguments, Path(folder, "page.html"), environment)
        measure("20,000 ops, run and drawn", ["-c", CHAIN], Path(folder, "chain.svg"), usual)


if __name__ == "__main__":
    main()

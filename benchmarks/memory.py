"""Shows whether memory stays flat over a long run of compiled steps.

python benchmarks/memory.py [--device cpu|cuda] [--preset nano] [--steps 2000]
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from workloads import WORKLOADS

import minigrad as mg


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the memory in use at points of a long run (Linux).")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--preset", choices=WORKLOADS, default="nano")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    workload = WORKLOADS[args.preset]
    compiled, batches = mg.compile(workload.step(args.device)), workload.batches()
    for step in range(1, args.steps + 1):
        loss = compiled(*(mg.tensor(part, device=args.device) for part in batches[step % len(batches)])).item()
        if step == 10 or step % max(args.steps // 4, 1) == 0:
            line = f"step {step:6}  loss {loss:.3f}  resident {resident_megabytes():8.1f} MB"
            if args.device == "cuda":
                line += f"  GPU pool {mg.device('cuda').xp.get_default_memory_pool().total_bytes() / 1e6:8.1f} MB"
            print(line, flush=True)


if __name__ == "__main__":
    main()

"""Shows whether memory stays flat over a long run of compiled steps.

python benchmarks/memory.py [--device cpu|cuda] [--preset nano] [--steps 2000]
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from step import make_batches, set_up_minigrad

import minigrad as mg
from minigrad.training.recipe import PRESETS


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the memory in use at points of a long run (Linux).")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--preset", choices=PRESETS, default="nano")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    contender, batches = set_up_minigrad("minigrad", args.preset, args.device), make_batches(args.preset)
    for step in range(1, args.steps + 1):
        loss = contender.step(*map(contender.to_device, batches[step % len(batches)])).item()
        if step == 10 or step % max(args.steps // 4, 1) == 0:
            line = f"step {step:6}  loss {loss:.3f}  resident {resident_megabytes():8.1f} MB"
            if args.device == "cuda":
                line += f"  GPU pool {mg.device('cuda').xp.get_default_memory_pool().total_bytes() / 1e6:8.1f} MB"
            print(line, flush=True)


if __name__ == "__main__":
    main()

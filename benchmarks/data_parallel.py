"""`minigrad train` on the CPU as one process, and as two ranks with half of its batch each.

    python benchmarks/data_parallel.py [--preset nano] [--steps 120]

The clock runs from the first validation to the last but one, so that compiling is left out. The three take turns.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import minigrad as mg
from minigrad.devices.building import usable_cores
from minigrad.training.recipe import PRESETS


def seconds_a_step(args: argparse.Namespace, ranks: int, environment: dict[str, str]) -> float:
    options = f"--preset {args.preset} --steps {args.steps} --validate-every {args.steps // 4} --device cpu".split()
    command = ["mpiexec", "-n", str(ranks)] * (ranks > 1) + [sys.executable, "-m", "minigrad", "train", *options]
    with tempfile.TemporaryDirectory() as folder:
        command += ["--batch", str(PRESETS[args.preset].batch // ranks), "--out", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | environment)
        first, *_, last, _ = mg.load(Path(folder, "model.safetensors"))["history"]["validations"]
    return (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--preset", choices=PRESETS, default="nano")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    greedy = {"OMP_NUM_THREADS": str(usable_cores())}
    cases = {"one process": (1, {}), "two ranks": (2, {}), "two ranks, each using all cores": (2, greedy)}
    rounds = [[seconds_a_step(args, *case) * 1e3 for case in cases.values()] for _ in range(args.rounds)]
    for name, times in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"{name:32}{statistics.median(times):8.1f} ms a step ({min(times):.1f}-{max(times):.1f})")


if __name__ == "__main__":
    main()

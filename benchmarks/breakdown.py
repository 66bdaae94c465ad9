"""Where a compiled step's time goes: matrix products, attention and generated kernels, with the rate of each.

    python benchmarks/breakdown.py [--device cpu|cuda] [--presets nano ...]

`mg.profile()` runs the launches one at a time, each from Python. So their sum is more than the step, by up to a
fifth on a GPU, and the rates are that much too low. A call with an epilogue is a kind of its own, because its time
includes the ops that are fused into it.
"""

from __future__ import annotations

import argparse
from collections import defaultdict

import numpy as np
from workloads import WORKLOADS, step_and_batch

import minigrad as mg

KINDS = {"matmul": "matrix products", "attention": "attention", "fused": "generated kernels"}
STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description="Split a compiled step's time by kind of launch.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--presets", nargs="+", choices=WORKLOADS, default=["nano"])
    args = parser.parse_args()
    print(mg.device(args.device).describe())
    for preset in args.presets:
        step, batch = step_and_batch(preset, args.device)
        step = mg.compile(step)
        for _ in range(3):
            step(*batch)
        with mg.profile() as profile:
            for _ in range(STEPS):
                step(*batch)
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
        for name, row in profile.kernels.items():
            kind = next((kind for start, kind in KINDS.items() if name.startswith(start)), "row lookups")
            kind += " + epilogue" if " + " in name else ""
            totals[kind] += np.array([row.launches, row.seconds, row.flops, row.bytes_moved]) / STEPS
        whole = sum(seconds for _, seconds, _, _ in totals.values())
        print(f"\n{preset:27} launches      ms  share   GFLOP/s    GB/s")
        for kind, (launches, seconds, flops, moved) in sorted(totals.items()):
            rates = f"{flops / seconds / 1e9:10,.0f}{moved / seconds / 1e9:8,.0f}"
            print(f"{kind:28}{launches:9.0f}{seconds * 1e3:8.2f}{seconds / whole:7.0%}{rates}")


if __name__ == "__main__":
    main()

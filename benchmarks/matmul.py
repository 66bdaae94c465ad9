"""The CPU's matrix product in a compiled step, beside NumPy's BLAS and PyTorch's, in float32.

    python benchmarks/matmul.py

A call makes four products. The compiled one returns only a corner of each, so that it copies no more than the others.
"""

from __future__ import annotations

import numpy as np
import torch
from timing import take_turns

import minigrad as mg

SIZES = [(768, 384, 128), (600, 1003, 120), (4096, 1536, 384), (2048, 2048, 2048)]
PAIRS = 4


def rates(rows: int, columns: int, depth: int) -> dict[str, float]:
    """GFLOP/s for x Wᵀ."""
    random = np.random.default_rng(0)
    x, *weights = (random.standard_normal((n, depth), np.float32) for n in (rows, *[columns] * PAIRS))
    ours, theirs = ([convert(each) for each in (x, *weights)] for convert in (mg.tensor, torch.from_numpy))
    compiled = mg.compile(lambda: [(ours[0] @ weight.T)[:4, :4] for weight in ours[1:]])
    np.testing.assert_allclose(compiled()[0].numpy(), x[:4] @ weights[0][:4].T, atol=1e-3)
    out = np.empty((rows, columns), np.float32)
    functions = {
        "minigrad": compiled,
        "NumPy": lambda: [np.matmul(x, weight.T, out=out) for weight in weights],
        "PyTorch": lambda: [torch.mm(theirs[0], weight.T, out=torch.from_numpy(out)) for weight in theirs[1:]],
    }
    seconds = take_turns(functions, lambda: None, rounds=7, round_seconds=0.5, pause=0.3)
    return {name: 2e-9 * PAIRS * rows * columns * depth / each for name, each in seconds.items()}


def main() -> None:
    print(mg.device("cpu").describe())
    for sizes in SIZES:
        print(f"{sizes!s:20}", *(f"{name} {rate:4.0f}" for name, rate in rates(*sizes).items()), "GFLOP/s", flush=True)


if __name__ == "__main__":
    main()

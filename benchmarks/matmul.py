"""The CPU's matrix product in a compiled step, beside NumPy's BLAS and PyTorch's.

    python benchmarks/matmul.py [--dtype float32|bfloat16|float16]

A call makes four products. The compiled one returns only a corner of each, so that it copies no more than the others.
"""

from __future__ import annotations

import argparse

import numpy as np
import torch
from timing import take_turns

import minigrad as mg

SIZES = [(768, 384, 128), (600, 1003, 120), (4096, 1536, 384), (2048, 2048, 2048)]
PAIRS = 4


def rates(rows: int, columns: int, depth: int, dtype: str) -> dict[str, float]:
    """GFLOP/s for x Wᵀ."""
    random = np.random.default_rng(0)
    x, *weights = (random.standard_normal((n, depth), np.float32) for n in (rows, *[columns] * PAIRS))
    ours, theirs = ([lib.tensor(each).to(getattr(lib, dtype)) for each in (x, *weights)] for lib in (mg, torch))
    compiled = mg.compile(lambda: [(ours[0] @ weight.T)[:4, :4] for weight in ours[1:]])
    expected = theirs[0][:4].double() @ theirs[1][:4].double().T
    rounding = torch.finfo(theirs[0].dtype).eps
    np.testing.assert_allclose(compiled()[0].double().numpy(), expected, rtol=rounding, atol=1e-3)
    out = torch.empty(rows, columns, dtype=theirs[0].dtype)
    functions = {
        "minigrad": compiled,
        "PyTorch": lambda: [torch.mm(theirs[0], weight.T, out=out) for weight in theirs[1:]],
    }
    if dtype == "float32":
        functions["NumPy"] = lambda: [np.matmul(x, weight.T, out=out.numpy()) for weight in weights]
    seconds = take_turns(functions, lambda: None, rounds=7, round_seconds=0.5, pause=0.3)
    return {name: 2e-9 * PAIRS * rows * columns * depth / each for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    dtype = parser.parse_args().dtype
    print(mg.device("cpu").describe())
    for sizes in SIZES:
        cells = (f"{name} {rate:4.0f}" for name, rate in rates(*sizes, dtype).items())
        print(f"{sizes!s:20}", *cells, "GFLOP/s", flush=True)


if __name__ == "__main__":
    main()

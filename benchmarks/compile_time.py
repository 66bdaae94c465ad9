"""Shows whether the first call of a compiled step grows in step with the program.

python benchmarks/compile_time.py [--device cpu|cuda] [--layers 12 48 120] [--parameters 100 1000]
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable

import minigrad as mg
from minigrad.models import Transformer, TransformerConfig
from minigrad.training import recipe

Step = Callable[[], mg.Tensor]


def training_step(layers: int) -> Step:
    model = Transformer(TransformerConfig(vocabulary=65, layers=layers, width=64, heads=4, hidden=192, context=32))
    step = recipe.make_step(model, recipe.make_optimizer(model, 1e-3), half=False)
    ids = mg.zeros(8, 32, dtype=mg.int64)
    return lambda: step(ids, ids)


def optimizer_step(count: int, clip: bool = False) -> Step:
    parameters = [mg.ones(16, requires_grad=True) for _ in range(count)]
    optimizer = mg.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = mg.ones(16)

    def step() -> mg.Tensor:
        if clip:
            mg.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return parameters[0].detach().sum()

    return step


def clipped_step(count: int) -> Step:
    return optimizer_step(count, clip=True)


def first_call(make_step: Callable[[int], Step], size: int, device: str) -> float:
    with mg.device(device):
        step = mg.compile(make_step(size))
        start = time.perf_counter()
        step().item()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the seconds of a first call, each in a new process.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--layers", type=int, nargs="*", default=[12, 48, 120])
    parser.add_argument("--parameters", type=int, nargs="*", default=[100, 1000])
    args = parser.parse_args()
    cases = [
        ("layers", training_step, args.layers),
        ("parameters", optimizer_step, args.parameters),
        ("parameters, clipped", clipped_step, args.parameters),
    ]
    print(f"{'':26} {'cold cache':>10} {'warm cache':>10}")
    for unit, make_step, sizes in cases:
        for size in sizes:
            seconds = []
            with tempfile.TemporaryDirectory() as os.environ["MINIGRAD_CACHE"]:
                for _ in ("cold", "warm"):
                    with multiprocessing.get_context("spawn").Pool(1) as process:
                        seconds.append(process.apply(first_call, (make_step, size, args.device)))
            print(f"{size:6} {unit:19} {seconds[0]:10.2f} {seconds[1]:10.2f}", flush=True)


if __name__ == "__main__":
    main()

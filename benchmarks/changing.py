"""Times compiled steps whose Python, or whose shapes, change from call to call.

    python benchmarks/changing.py [--device cpu|cuda] [--preset nano]

The steps take turns, and the times are medians. docs/performance.md has the figures.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import take_turns

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import recipe

BATCHES, SHORTEST, LONGEST = 120, 64, 128
weight = 1.0  # of the loss, as a script's global


def make_step(preset: str, device: str, kind: str = "steady") -> Callable[..., Any]:
    mg.manual_seed(0)
    with mg.device(device):
        model = Transformer(recipe.PRESETS[preset].config(recipe.VOCABULARIES[preset]))
    optimizer, losses = recipe.make_optimizer(model, 1e-3), []

    def step(ids: mg.Tensor, targets: mg.Tensor) -> mg.Tensor:
        loss = recipe.loss_of(model, ids, targets, half=device == "cuda")
        if kind == "item":
            losses.append(loss.item())
        elif kind == "append":
            losses.append(loss.detach())
        elif kind == "weight":
            loss = weight * loss
        loss.backward()
        mg.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def batch(preset: str, device: str, length: int) -> list[mg.Tensor]:
    shape = recipe.PRESETS[preset].batch, length
    return [mg.randint(recipe.VOCABULARIES[preset], shape, device=device) for _ in range(2)]


def changing_python(preset: str, device: str) -> None:
    data = batch(preset, device, recipe.PRESETS[preset].context)
    steps = {kind: mg.compile(make_step(preset, device, kind)) for kind in ("steady", "weight", "append", "item")}

    def caller(step: Callable[..., Any]) -> Callable[[], Any]:
        def call() -> Any:
            global weight
            weight *= 0.9999
            return step(*data)

        return call

    calls = {kind: caller(step) for kind, step in (steps | {"eager": make_step(preset, device)}).items()}
    for call in [*calls.values()] * 10:
        call()
    seconds = take_turns(calls, mg.device(device).synchronize, rounds=15, round_seconds=0.4)
    print(f"{preset:8} ms a step  against steady  plans")
    for kind, each in seconds.items():
        plans = steps[kind].compilations if kind in steps else ""
        print(f"{kind:8}{each * 1e3:10.2f}{each / seconds['steady']:15.2f}x{plans:7}")


def timed(step: Callable[..., Any], data: list[mg.Tensor]) -> float:
    start = time.perf_counter()
    step(*data)
    data[0].device.synchronize()
    return time.perf_counter() - start


def new_lengths(preset: str, device: str) -> None:
    """Eager mode meets each length twice in a row."""
    step, seconds = make_step(preset, device), []
    for length in (SHORTEST, LONGEST, *range(SHORTEST + 1, LONGEST)):  # the first two compile the kernels
        data = batch(preset, device, length)
        seconds.append((timed(step, data), timed(step, data)))
    first, again = np.array(seconds[2:]).T * 1e3
    print(f"\neager: {np.median(again):.1f} ms a step, and {np.median(first - again):.1f} more for a new length")


def changing_shapes(preset: str, device: str) -> None:
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, BATCHES)

    def run(steps: dict[str, Callable[..., Any]], batches: list[list[mg.Tensor]]) -> dict[str, np.ndarray]:
        """The steps take turns, batch by batch."""
        seconds = np.array([[timed(step, data) for step in steps.values()] for data in batches])
        return dict(zip(steps, seconds.T, strict=True))

    batches, eager = [batch(preset, device, int(length)) for length in lengths], make_step(preset, device)
    run({"eager": eager}, batches)  # eager mode has kernels to compile too
    seconds = run({"eager": eager, "compiled": (step := mg.compile(make_step(preset, device)))}, batches)
    plain, first, rest = seconds["eager"].sum(), seconds["compiled"][0], seconds["compiled"][1:].sum()
    print(f"\n{BATCHES} batches of {SHORTEST} to {LONGEST} tokens: eager {plain:.2f} s")
    print(f"compiled: {first:.2f} s for the first and {rest:.2f} s for the rest ({rest / plain:.2f}x)")
    print(f"plans: {step.compilations}")

    batches = [batch(preset, device, -(-int(length) // 16) * 16) for length in lengths]
    steps = {"eager": eager, "compiled": mg.compile(make_step(preset, device))}
    steps["a plan for each"] = mg.compile(make_step(preset, device), dynamic=False)
    run(steps, batches)
    print(f"\npadded to multiples of 16, from the {BATCHES + 1}st batch on ({steps['compiled'].compilations} plans):")
    for name, each in run(steps, batches).items():
        print(f"{name:16}{each.sum():6.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time compiled steps whose Python or shapes keep changing.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--preset", choices=recipe.PRESETS, default="nano")
    parser.add_argument("--only", choices=("python", "lengths", "shapes"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["MINIGRAD_CACHE"] = cache
        print(mg.device(args.device).describe())
        for name, part in (("python", changing_python), ("lengths", new_lengths), ("shapes", changing_shapes)):
            if args.only in (None, name):
                part(args.preset, args.device)


if __name__ == "__main__":
    main()

"""Times the reference training step beside PyTorch.

    python benchmarks/step.py [--device cpu|cuda] [--presets micro nano] [--contenders ...] [--json FILE]

Each contender runs in a process of its own, with empty compiler caches, from the same weights and on the same
batches. Their first losses must agree before anything is timed. Then they take turns, one round each, so that
a machine whose speed drifts treats them alike. docs/performance.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import recipe

CONTENDERS = ("minigrad", "minigrad-eager", "torch-eager", "torch-compile", "torch-cuda-graph")
CHECKED_STEPS, BATCHES, ROUND_SECONDS = 10, 32, 0.5


class Contender(NamedTuple):
    step: Callable[..., Any]
    to_device: Callable[[np.ndarray], Any]
    synchronize: Callable[[], None]
    peak_bytes: Callable[[], int]


def initial_weights(preset: str) -> dict[str, np.ndarray]:
    with mg.device("meta"):
        shapes = Transformer(recipe.PRESETS[preset].config(recipe.VOCABULARIES[preset])).state_dict()
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(x.shape, np.float32) * np.float32(0.02)
        if x.ndim == 2
        else np.ones(x.shape, np.float32)
        for name, x in shapes.items()
    }


def make_batches(preset: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each token is close to the one before, so the loss falls, and a wrong gradient shows in it."""
    sizes, random = recipe.PRESETS[preset], np.random.default_rng(1)
    jumps = random.integers(1, 4, (BATCHES, sizes.batch, sizes.context + 1))
    tokens = (
        jumps.cumsum(2) + random.integers(recipe.VOCABULARIES[preset], size=(BATCHES, sizes.batch, 1))
    ) % recipe.VOCABULARIES[preset]
    return [(np.ascontiguousarray(rows[:, :-1]), np.ascontiguousarray(rows[:, 1:])) for rows in tokens]


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def set_up_minigrad(name: str, preset: str, device: str) -> Contender:
    sizes, weights = recipe.PRESETS[preset], initial_weights(preset)
    with mg.device("meta"):
        model = Transformer(sizes.config(recipe.VOCABULARIES[preset]))
    for key, parameter in model.named_parameters():
        parameter.data = mg.tensor(weights[key], device=device)
    step = recipe.make_step(model, recipe.make_optimizer(model, sizes.lr), half=device == "cuda")
    target = mg.device(device)
    peak = target.xp.get_default_memory_pool().total_bytes if device == "cuda" else peak_resident_bytes
    step = mg.compile(step) if name == "minigrad" else step
    return Contender(step, lambda array: mg.tensor(array, device=device), target.synchronize, peak)


def set_up_torch(name: str, preset: str, device: str) -> Contender:
    import torch
    import torch_reference

    sizes, on_gpu, graphed = recipe.PRESETS[preset], device == "cuda", name == "torch-cuda-graph"
    model = torch_reference.Transformer(sizes.config(recipe.VOCABULARIES[preset]))
    model.load_state_dict({key: torch.from_numpy(array) for key, array in initial_weights(preset).items()})
    step = torch_reference.make_step(
        model.to(device), sizes.lr, half=on_gpu, compiled=name != "torch-eager", capturable=graphed
    )
    return Contender(
        torch_reference.in_cuda_graph(step) if graphed else step,
        lambda array: torch.from_numpy(array).to(device),
        torch.cuda.synchronize if on_gpu else lambda: None,
        torch.cuda.max_memory_reserved if on_gpu else peak_resident_bytes,
    )


def serve(name: str, preset: str, device: str, pipe: Connection, caches: str) -> None:
    """A contender's process: report the first steps, then time a round whenever asked."""
    for variable in ("MINIGRAD_CACHE", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(caches, variable)
    if name.startswith("torch"):
        importlib.import_module("torch._dynamo")  # its optimizers load this, even in eager mode
    libraries = peak_resident_bytes() if device == "cpu" else 0
    contender = (set_up_minigrad if name.startswith("minigrad") else set_up_torch)(name, preset, device)
    batches = [[*map(contender.to_device, batch)] for batch in make_batches(preset)]

    def seconds_a_step(count: int) -> float:
        contender.synchronize()
        start = time.perf_counter()
        for i in range(count):
            contender.step(*batches[i % BATCHES])
        contender.synchronize()
        return (time.perf_counter() - start) / count

    contender.synchronize()
    start = time.perf_counter()
    losses = [contender.step(*batches[0]).item()]
    first = time.perf_counter() - start
    losses += [contender.step(*batch).item() for batch in batches[1:CHECKED_STEPS]]
    count = max(3, round(ROUND_SECONDS / seconds_a_step(3)))
    pipe.send({"first_step_s": first, "losses": losses})
    while pipe.recv():
        time.sleep(0.2)  # lets the previous contender's threads stop spinning
        seconds_a_step(2)
        pipe.send(seconds_a_step(count))
    pipe.send(contender.peak_bytes() - libraries)


def race(names: list[str], preset: str, device: str, rounds: int) -> dict[str, dict[str, Any]]:
    context, pipes, results = multiprocessing.get_context("spawn"), {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        try:
            for name in names:
                pipes[name], theirs = context.Pipe()
                context.Process(target=serve, args=(name, preset, device, theirs, os.path.join(caches, name))).start()
                theirs.close()
                results[name] = pipes[name].recv() | {"step_ms": []}
                gap = np.abs(np.subtract(results[name]["losses"], results[names[0]]["losses"])).max()
                if not gap < (3e-2 if device == "cuda" else 1e-4):
                    raise SystemExit(f"{preset}: the losses of {name} and {names[0]} differ by {gap:.2g}")
                results[name]["loss_gap"] = float(gap)
            for name in names * rounds:
                pipes[name].send(True)
                results[name]["step_ms"].append(pipes[name].recv() * 1e3)
            for name in names:
                pipes[name].send(False)
                results[name]["peak_mb"] = pipes[name].recv() / 1e6
        finally:
            for process in context.active_children():
                process.join(5 if len(results) == len(names) else 0)
                process.terminate()
                process.join()
    return results


def print_table(preset: str, results: dict[str, dict[str, Any]]) -> None:
    print(f"\n{preset:18} ms a step (range)           vs eager torch  first step s  peak MB  loss gap")
    eager = statistics.median(results["torch-eager"]["step_ms"]) if "torch-eager" in results else None
    for name, result in results.items():
        times = result["step_ms"]
        middle, spread = statistics.median(times), f"({min(times):.2f}-{max(times):.2f})"
        ratio = f"{eager / middle:.2f}x" if eager else ""
        rest = f"{result['first_step_s']:14.2f}{result['peak_mb']:9.0f}{result['loss_gap']:10.1e}"
        print(f"{name:18}{middle:10.3f} {spread:17}{ratio:>15}{rest}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the reference training step beside PyTorch.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--presets", nargs="+", choices=recipe.PRESETS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    names, everything = args.contenders or list(CONTENDERS if on_gpu else CONTENDERS[:-1]), {}
    print(mg.device(args.device).describe())
    for preset in args.presets or (("nano", "baby") if on_gpu else ("micro", "nano")):
        everything[preset] = race(names, preset, args.device, args.rounds)
        print_table(preset, everything[preset])
        if args.json:
            args.json.write_text(json.dumps({"version": 1, "device": args.device, "presets": everything}, indent=1))


if __name__ == "__main__":
    main()

"""Attention: its time beside PyTorch's, and a training step's memory as the context grows.

    python benchmarks/attention.py time [--device cpu|cuda] [--only nano odd ...]
    python benchmarks/attention.py memory [--device cpu|cuda] [--preset nano] [--batch N]

What is timed is a chain of attentions, each the next one's query, by the wall clock. So a call's fixed cost is spread
thin, and no two can overlap. minigrad's chain is compiled; on CUDA, PyTorch's is replayed as a CUDA graph.
MINIGRAD_CUDNN=0 in the environment keeps minigrad to its own kernels.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from contenders import peak_resident_bytes
from timing import take_turns
from workloads import WORKLOADS, step_and_batch

import minigrad as mg

CHAIN = {"cpu": 4, "cuda": 16}
TOLERANCE = {"float32": 1e-5, "tf32": 2e-3, "bfloat16": 2e-2}  # of the error's norm, relative to the result's
BACKENDS = {"torch": None, "torch-flash": "FLASH_ATTENTION", "torch-cudnn": "CUDNN_ATTENTION"}


class Case(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    size: int
    dropout: float = 0.0
    precision: str = "float32"
    mask: str = "causal"  # the flag, or one of `mask_of`


def mask_of(case: Case) -> np.ndarray | None:
    """All of these hide the future, except the padding."""
    row, column = np.ogrid[: case.length, : case.length]
    past, ends = column <= row, np.random.default_rng(0).integers(case.length // 2, case.length, (case.batch, 1, 1, 1))
    slopes = 2 ** (-8 * np.arange(1, case.heads + 1).reshape(1, -1, 1, 1) / case.heads)
    masks = {
        "causal": lambda: None,
        "triangle": lambda: past,
        "window": lambda: past & (row - column < 64),
        "padding": lambda: column < ends,
        "documents": lambda: past & ((row < ends) == (column < ends)),
        "ALiBi": lambda: np.where(past, slopes * (column - row), -np.inf),
    }
    return masks[case.mask]()


def cases(device: str) -> dict[str, Case]:
    found, precision = {}, "bfloat16" if device == "cuda" else "float32"
    for name in ("nano", "baby", "small", "gpt2-gpu") if device == "cuda" else ("micro", "nano", "gpt2-cpu"):
        x = WORKLOADS[name].sizes
        found[name] = Case(x.batch, x.heads, x.heads, x.context, x.width // x.heads, x.dropout, precision)
    base = found["small"] if device == "cuda" else Case(2, 4, 4, 256, 64)
    short = found.get("baby", base)
    for mask in ("triangle", "window", "padding", "documents", "ALiBi"):
        found[f"mask: {mask}"] = short._replace(mask=mask)
    for other in ("tf32", "float32") if device == "cuda" else ("bfloat16",):
        found[other], found[f"{other}, long"] = (
            x._replace(precision=other) for x in (short, base._replace(length=1024))
        )
    return found | {
        "head size 32": base._replace(size=32),
        "head size 128": base._replace(size=128),
        "grouped heads": base._replace(kv_heads=base.heads // 4),
        "dropout": base._replace(dropout=0.1),
        "odd length": base._replace(length=base.length - 23),
    }


def chain(lib: Any, case: Case, inputs: list[Any], backward: bool) -> list[Any]:
    """`inputs` are the mask, then the output's gradient, a query, and pairs of key and value.

    All but the mask are [batch, length, heads, size].
    """
    mask, leaves = inputs[0], [x.detach().requires_grad_(backward) for x in inputs[2:]]
    gradient, x, *pairs = (x.transpose(1, 2) for x in (inputs[1], *leaves))
    for key, value in zip(pairs[::2], pairs[1::2], strict=True):
        x = lib.nn.functional.scaled_dot_product_attention(
            x, key, value, mask, case.dropout, is_causal=mask is None, enable_gqa=case.kv_heads != case.heads
        )
    return [x.detach(), *lib.autograd.grad(x, leaves, gradient)] if backward else [x]


def torch_chain(name: str, case: Case, inputs: list[Any], backward: bool) -> list[Any]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    backend = BACKENDS[name]
    with sdpa_kernel(getattr(SDPBackend, backend)) if backend else contextlib.nullcontext():
        return chain(torch, case, inputs, backward)


def replayed(function: Callable[[], Any]) -> Callable[[], None]:
    import torch

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
        function()
    with torch.cuda.graph(graph, stream=side):
        function()
    return graph.replay


def compiled_chain(case: Case, inputs: list[mg.Tensor], backward: bool) -> Callable[[], Any]:
    """A compiled function copies its results out, so this one returns only a corner of each."""
    return mg.compile(lambda: mg.stack([x[0, 0, 0, 0] for x in chain(mg, case, inputs, backward)]))


def agreeing(case: Case, ours: list[mg.Tensor], theirs: list[Any], device: str) -> list[str]:
    """Checks one attention and its gradients against PyTorch in float32. Returns the peers that take this case.

    Dropout draws other bits in each library, so there the distance from the result without dropout must agree.
    """
    import torch

    def distances(name: str, case: Case) -> np.ndarray:
        if name == "minigrad":
            results = mg.compile(lambda: chain(mg, case, ours, backward=True))()
            results = [torch.tensor(x.float().numpy(), device=device) for x in results]
        else:
            results = torch_chain(name, case, theirs, backward=True)
        return np.array([((x.float() - y).norm() / y.norm()).item() for x, y in zip(results, exact, strict=True)])

    plain, names = case._replace(dropout=0.0), []
    widened = [x.float() if x is not None and x.is_floating_point() else x for x in theirs]
    exact = torch_chain("torch", plain, widened, backward=True)
    for name in ("minigrad", *(BACKENDS if device == "cuda" else ["torch"])):
        try:
            errors = distances(name, plain)
            noise = distances(name, case) / distances("torch", case) if case.dropout else np.ones(1)
        except RuntimeError:
            if BACKENDS.get(name) is None:
                raise
            continue
        if not (errors.max() < TOLERANCE[case.precision] and np.abs(noise - 1).max() < 0.15):
            raise SystemExit(f"{name} disagrees on {case}: errors of out, dq, dk, dv {errors}; dropout's noise {noise}")
        names.append(name)
    return names[1:]


def time_case(case: Case, device: str, rounds: int) -> dict[str, dict[str, float]]:
    """Seconds for one attention, by direction and contender."""
    import torch

    on_gpu, random = device == "cuda", np.random.default_rng(0)
    heads = (case.heads, case.heads, case.kv_heads, case.kv_heads)
    arrays = [random.standard_normal((case.batch, case.length, count, case.size), np.float32) for count in heads]

    def tensors(lib: Any) -> list[Any]:
        lib.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
        dtype = lib.bfloat16 if case.precision == "bfloat16" else lib.float32
        return [
            x if x is None else lib.tensor(x, device=device).to(lib.bool if x.dtype == bool else dtype)
            for x in (mask_of(case), *arrays)
        ]

    ours, theirs = tensors(mg), tensors(torch)
    peers = agreeing(case, ours, theirs, device)
    for inputs in (ours, theirs):
        inputs += [x * 1 for _ in range(CHAIN[device] - 1) for x in inputs[3:5]]
    synchronize, found = torch.cuda.synchronize if on_gpu else lambda: None, {}
    for direction, backward in (("forward", False), ("both", True)):
        functions = {"minigrad": compiled_chain(case, ours, backward)}
        for name in peers:
            function = functools.partial(torch_chain, name, case, theirs, backward)
            functions[name] = replayed(function) if on_gpu else function
        functions["minigrad"]()  # the first two calls trace; take_turns makes the second
        times = take_turns(functions, synchronize, rounds, round_seconds=0.03 if on_gpu else 0.1)
        found[direction] = {name: seconds / CHAIN[device] for name, seconds in times.items()}
    return found


def print_times(args: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", message=".*Triggered internally.*")  # a backend's refusal shows as a dash
    names = ["minigrad", *(BACKENDS if args.device == "cuda" else ["torch"])]
    print(f"{'µs':17}{'batch, heads, kv, length, size, dropout':41}{'':8}" + "".join(f"{x:>13}" for x in names), end="")
    print("  vs fastest peer")
    for label, case in cases(args.device).items():
        if any(word in label for word in args.only):
            for direction, times in time_case(case, args.device, args.rounds).items():
                cells = "".join(f"{times[x] * 1e6:13,.1f}" if x in times else f"{'-':>13}" for x in names)
                ratio = min(times[x] for x in times if x != "minigrad") / times["minigrad"]
                print(f"{label:17}{', '.join(map(str, case[:6])):41}{direction:8}{cells}{ratio:16.2f}x", flush=True)


def step_memory(preset: str, device: str, sizes: dict[str, int]) -> tuple[int, int]:
    """The bytes of the plan's temporaries, and the peak after two steps. It needs a process of its own."""
    libraries = peak_resident_bytes()
    step, batch = step_and_batch(preset, device, **sizes)
    compiled = mg.compile(step)
    if not np.isfinite([compiled(*batch).item() for _ in range(2)]).all():
        raise RuntimeError(f"the loss is not finite with {sizes}")
    on_gpu = device == "cuda"
    peak = mg.device(device).xp.get_default_memory_pool().total_bytes() if on_gpu else peak_resident_bytes() - libraries
    return compiled.explain(*batch).arena_bytes, peak


def print_memory(args: argparse.Namespace) -> None:
    preset = WORKLOADS[args.preset].sizes
    batch = args.batch or preset.batch
    print(f"{args.preset}, batch {batch}\ncontext  temporaries MB  kB a token  measured peak MB")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for context in (preset.context * factor for factor in args.factors):
            sizes = {"context": context, "batch": batch}
            arena, peak = pool.submit(step_memory, args.preset, args.device, sizes).result()
            print(
                f"{context:7}{arena / 1e6:16,.1f}{arena / 1e3 / batch / context:12.1f}{peak / 1e6:18,.1f}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure attention.")
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("time", help="forward, and both ways, beside PyTorch")
    timing.add_argument("--only", nargs="+", default=[""], help="the cases whose names contain one of these")
    timing.add_argument("--rounds", type=int, default=5)
    memory = commands.add_parser("memory", help="a compiled training step's memory against its context")
    memory.add_argument("--preset", choices=WORKLOADS, default="nano")
    memory.add_argument("--batch", type=int, help="default: the preset's")
    memory.add_argument("--factors", nargs="+", type=int, default=[1, 2, 5, 10], help="multiples of the context")
    for command, run in ((timing, print_times), (memory, print_memory)):
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
        command.set_defaults(run=run)
    args = parser.parse_args()
    cudnn = args.device == "cuda" and os.environ.get("MINIGRAD_CUDNN") != "0" and importlib.util.find_spec("cudnn")
    print(mg.device(args.device).describe() + ("; minigrad may use cuDNN" if cudnn else ""), flush=True)
    args.run(args)


if __name__ == "__main__":
    main()

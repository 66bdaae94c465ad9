"""Times rope, clip, partial_concat and topk, each way, beside PyTorch and a plain copy.

    python benchmarks/op_speed.py [--device cpu|cuda] [--dtypes float32 ...] [--only rope ...] [--json FILE]

Everything goes through the public functions: the op itself, and `autograd.grad` for backward. Results must agree
with PyTorch's before anything is timed. Calls follow each other without waiting, and the clock stops when the device
is idle, so the slower of host and device counts. docs/performance.md has the figures.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import op_cases
import torch
import torch._functorch.config
from timing import take_turns

import minigrad as mg

DTYPES = ("float32", "bfloat16", "float16", "float64")
PAST_THE_CACHE, MOST_SETS = 200e6, 8  # small inputs rotate among several sets


def to_torch(x: mg.Tensor) -> torch.Tensor:
    """A copy, which stays on the device."""
    data = x.device.xp.ascontiguousarray(x._cell.value.data)
    return torch.from_dlpack(data.view("u1")).view(getattr(torch, x.dtype.name)).clone()


def rotating(calls: list[Callable[[], Any]]) -> Callable[[], Any]:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def check(case: op_cases.Case, direction: str, ours: Any, theirs: Any) -> None:
    for found, expected in zip(map(to_torch, ours), theirs, strict=True):
        if case.name.startswith("topk") and direction == "backward":  # PyTorch breaks ties in its own way
            found, expected = found.sort().values, expected.sort().values
        if case.name.startswith("rope"):  # PyTorch rounds each product, and multiplies its angles in float32
            agree = (found - expected).abs().max() < max(2e-2, 16 * torch.finfo(found.dtype).eps)
        else:
            agree = torch.equal(found, expected)
        if not agree:
            raise SystemExit(f"{case.name}: minigrad and PyTorch disagree {direction} in {found.dtype}")


def contenders(case: op_cases.Case, dtype: mg.dtype, device: str, compiled: bool) -> dict[str, dict[str, Any]]:
    """For each direction, a function for each contender."""
    sets = min(MOST_SETS, math.ceil(PAST_THE_CACHE / (sum(map(math.prod, case.shapes)) * dtype.itemsize)))
    tables = [mg.tensor(table, dtype, device) for table in case.tables]
    torch.compiler.reset()
    sides = {"minigrad": (case.ours, mg.autograd.grad, mg.clone), "eager": (case.theirs, torch.autograd.grad, to_torch)}
    if compiled:
        sides["compiled"] = torch.compile(case.theirs, dynamic=False), torch.autograd.grad, to_torch
    calls: dict[str, dict[str, list[Any]]] = {way: {name: [] for name in sides} for way in ("forward", "backward")}
    for _ in range(sets):
        inputs = [op_cases.draw(shape, case.order, dtype, device) for shape in case.shapes]
        upstream = [op_cases.draw(y.shape, "shuffled", dtype, device) for y in case.ours(*inputs, *tables)]
        for name, (function, grad, convert) in sides.items():
            xs, gs, fixed = ([*map(convert, group)] for group in (inputs, upstream, tables))
            leaves = [x.detach().requires_grad_() for x in xs]
            calls["forward"][name].append(functools.partial(function, *xs, *fixed))
            calls["backward"][name].append(functools.partial(grad, function(*leaves, *fixed), leaves, gs, True))
    for direction, each in calls.items():
        for peer in list(each)[1:]:
            check(case, direction, each["minigrad"][0](), each[peer][0]())
    return {way: {name: rotating(made) for name, made in each.items()} for way, each in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time rope, clip, partial_concat and topk beside PyTorch.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names contain one of these")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    args = parser.parse_args()
    # NumPy asks Linux for huge pages, which halve the cost of a fresh result. PyTorch does only if told so.
    huge_pages = os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read at its first large allocation
    device, on_gpu = mg.device(args.device), args.device == "cuda"
    cases = [case for case in op_cases.cases(args.device) if any(word in case.name for word in args.only)]
    if not cases:
        parser.error(f"no case's name contains {' or '.join(args.only)}")
    torch._functorch.config.donated_buffer = False  # or a compiled backward could run only once
    race = functools.partial(
        take_turns,
        synchronize=torch.cuda.synchronize if on_gpu else device.synchronize,
        rounds=args.rounds,
        round_seconds=0.02 if on_gpu else 0.1,
    )

    source = torch.randn(2**28 if on_gpu else 2**26, device=args.device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    print(f"{device.describe()}; PyTorch {torch.__version__}, THP_MEM_ALLOC_ENABLE={huge_pages}")
    print(f"{'':64}{'minigrad':>18}{'copy':>7}{'PyTorch, µs (and times ours)':>36}")
    print(f"{'case':37}{'dtype':9}{'way':9}{'MB':>9}{'µs':>10}{'of copy':>8}{'GB/s':>7}{'eager':>18}{'compiled':>18}")
    rows = []
    for case, name in itertools.product(cases, args.dtypes):
        dtype = getattr(mg, name)
        made = contenders(case, dtype, args.device, not args.no_compile)
        for direction, moved in zip(made, case.traffic(dtype.itemsize), strict=True):
            seconds = race({**made[direction], "copy": copy})
            bandwidth, ours = 2 * source.nbytes / seconds.pop("copy"), seconds["minigrad"]
            peers = "".join(f"{t * 1e6:10,.0f} ({t / ours:4.1f}x)" for peer, t in seconds.items() if peer != "minigrad")
            rates = f"{moved / ours / bandwidth:8.1%}{bandwidth / 1e9:7,.0f}"
            print(
                f"{case.name:37}{name:9}{direction:9}{moved / 1e6:9,.1f}{ours * 1e6:10,.1f}{rates}{peers}", flush=True
            )
            rows.append({"case": case.name, "dtype": name, "direction": direction, "bytes": moved})
            rows[-1] |= {"copy_bytes_a_second": bandwidth, "seconds": seconds}
        del made
        if on_gpu:
            device.xp.get_default_memory_pool().free_all_blocks()
            torch.cuda.empty_cache()
        if args.json:
            args.json.write_text(json.dumps({"version": 1, "device": args.device, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()

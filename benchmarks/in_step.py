"""Inside a compiled step, is an op's kernel or its fused decomposition faster? This decides each `in_compiled`.

    python benchmarks/in_step.py [--device cpu|cuda] [--only rope ...]

Each op runs forward and backward: alone, and between elementwise neighbours that a decomposition can fuse with.
The times are the launches' own, from `mg.profile()`. Last comes the whole reference step, which uses rope.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import op_cases
from timing import take_turns
from workloads import step_and_batch

import minigrad as mg

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from kernel_choice import kernels_of


def launch_seconds(function: Callable[[], Any]) -> float:
    with mg.profile() as p:
        function()
    return sum(row.seconds for row in p.kernels.values())


def both_ways(case: op_cases.Case, dtype: mg.dtype, device: str, neighbours: bool) -> Callable[[], Any]:
    xs = [op_cases.draw(shape, case.order, dtype, device).requires_grad_() for shape in case.shapes]
    tables = [mg.tensor(table, dtype, device, requires_grad="learned" in case.name) for table in case.tables]
    gs = [op_cases.draw(y.shape, "shuffled", dtype, device) for y in case.ours(*xs, *tables)]

    def scaled(tensors: Any) -> Any:
        return [x * 0.5 for x in tensors] if neighbours else tensors

    def function() -> Any:
        ys = scaled(case.ours(*scaled(xs), *tables))
        return [y.detach() for y in ys], mg.autograd.grad(ys, xs + [t for t in tables if t.requires_grad], gs)

    return function


def main() -> None:
    parser = argparse.ArgumentParser(description="Time kernels against fused decompositions, in compiled steps.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names contain one of these")
    args = parser.parse_args()
    device, on_gpu = mg.device(args.device), args.device == "cuda"
    dtype, cases = mg.bfloat16 if on_gpu else mg.float32, op_cases.cases(args.device)[:7]
    cases += [cases[2]._replace(name="rope half, learned tables"), op_cases.concat_case(8192, 2)]
    cases.append(op_cases.concat_case(8192, count=26, width=17, start=1, length=16))
    cases.append(op_cases.concat_case(131072, count=4, width=8, start=1, length=1))

    def wanted(name: str) -> bool:
        return any(word in name for word in args.only)

    def report(name: str, prepare: Callable[[], Callable[[], Any]], measure: Callable[[Any], float]) -> None:
        """The three take turns. Changing the kernels makes a function trace again, so each turn warms up first."""
        times: dict[Any, list[float]] = {"always": [], "never": [], None: []}
        for choice in [*times] * 3:
            with kernels_of(device, in_compiled=choice) if choice else contextlib.nullcontext():
                function = prepare()
                times[choice] += [measure(function) for _ in range(5)][2:]
        print(f"{name:56}" + "".join(f"{statistics.median(each) * 1e6:12,.0f}" for each in times.values()), flush=True)

    print(f"{device.describe()}; {dtype}\n{'µs, forward and backward':56}{'kernels':>12}{'fused':>12}{'as chosen':>12}")
    for case in (case for case in cases if wanted(case.name)):
        for neighbours in (False, True):
            function = both_ways(case, dtype, args.device, neighbours)
            report(
                case.name + ", with neighbours" * neighbours, functools.partial(mg.compile, function), launch_seconds
            )

    def reference_step(preset: str) -> Callable[[], Any]:
        step, batch = step_and_batch(preset, args.device)
        return functools.partial(mg.compile(step), *batch)

    def wall_seconds(step: Callable[[], Any]) -> float:
        return take_turns({"step": step}, device.synchronize, rounds=1, round_seconds=0.1)["step"]

    for preset in ("nano", "baby") if on_gpu else ("micro", "nano"):
        if wanted(f"the {preset} step"):
            report(f"the {preset} step", functools.partial(reference_step, preset), wall_seconds)


if __name__ == "__main__":
    main()

"""A `micro` training step on the emulated XPU: what the machine counts, and how fast the emulator is.

The CPU's eager step, which is also NumPy driven from Python, is timed beside it.

    python benchmarks/xpu_step.py
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import recipe

VOCABULARY, TURNS, STEPS_A_TURN = 65, 5, 4


def make_step(device: str, compiled: bool) -> Callable[[], Any]:
    preset = recipe.PRESETS["micro"]
    mg.manual_seed(0)
    model = Transformer(preset.config(VOCABULARY)).to(device)
    step = recipe.make_step(model, recipe.make_optimizer(model, preset.lr), half=False)
    batch = [mg.randint(VOCABULARY, (preset.batch, preset.context)).to(device) for _ in range(2)]
    run = functools.partial(mg.compile(step) if compiled else step, *batch)
    for _ in range(3):
        run()
    return run


def counts(name: str, run: Callable[[], Any]) -> None:
    with mg.strict(), mg.profile() as p:
        run()
    megabytes = [p.bytes_by_level["global"] / 1e6, p.bytes_by_level["l3"] / 1e6, p.peak_memory["global"] / 1e6]
    cells = [f"{p.launches:,}", *(f"{x:.1f}" for x in megabytes), f"{p.spills:,}", f"{p.modelled_seconds * 1e6:,.0f}"]
    print(f"{name:28}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


def main() -> None:
    print(mg.device("xpu").describe())
    print(
        " " * 28 + "".join(f"{x:>13}" for x in ("launches", "global MB", "L3 MB", "peak MB", "spills", "modelled µs"))
    )
    counts("eager", make_step("xpu", compiled=False))
    counts("compiled", make_step("xpu", compiled=True))
    for name, settings in {"no L3": {"l3_bytes": 0}, "2 KiB local": {"local_bytes": 2048}}.items():
        with mg.xpu.configure(**settings):
            counts(f"compiled, {name}", make_step("xpu", compiled=True))

    steps = {"xpu, compiled": make_step("xpu", True), "xpu, eager": make_step("xpu", False)}
    steps["cpu, eager"] = make_step("cpu", False)
    rates: dict[str, list[float]] = {name: [] for name in steps}
    for name, run in [*steps.items()] * TURNS:
        start = time.perf_counter()
        for _ in range(STEPS_A_TURN):
            run()
        rates[name].append(STEPS_A_TURN / (time.perf_counter() - start))
    for name, found in rates.items():
        print(f"{name:28}{statistics.median(found):6.1f} steps a second ({min(found):.1f} to {max(found):.1f})")


if __name__ == "__main__":
    main()

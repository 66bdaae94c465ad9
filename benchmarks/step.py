"""Times a training step beside PyTorch and JAX.

    python benchmarks/step.py [--device cpu|cuda] [--presets micro nano] [--contenders ...] [--json FILE]

Each contender runs in a process of its own, with empty compiler caches, from the same weights and on the same
batches. Their first losses must agree before anything is timed. Then they take turns, one round each, so that
a machine whose speed drifts treats them alike. docs/performance.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from contenders import OURS, PEERS, Process, Training
from workloads import WORKLOADS, Workload

import minigrad as mg

DEFAULT_PRESETS = {"cpu": ("micro", "nano", "gpt2-cpu"), "cuda": ("nano", "baby", "gpt2-gpu")}
LOSS_TOLERANCE = {"cpu": 1e-4, "cuda": 3e-2}
DROPOUT_TOLERANCE = 0.1  # each library draws other bits, so losses agree only up to that noise
EAGER_LOGITS = 1 << 26  # with more than this, the eager contenders would crowd the others out of memory
Results = dict[str, dict[str, Any]]


class Race:
    """One workload's processes and what they have reported."""

    def __init__(self, preset: str, device: str, folder: Path) -> None:
        self.preset, self.workload, self.device, self.folder = preset, WORKLOADS[preset], device, folder
        self.weights = folder / "weights.safetensors"
        self.results: Results = {}
        self.failed: list[str] = []
        self.running: dict[str, Process] = {}
        self.started: list[Process] = []
        safetensors.numpy.save_file(self.workload.weights(), self.weights)

    def start(self, name: str, workload: Workload, caches: str) -> Process:
        self.started.append(Process(name, Training(workload, self.weights), self.device, self.folder / caches))
        return self.started[-1]

    def give_up(self, name: str, what: str) -> None:
        print(f"{self.preset}: {name} failed {what}", flush=True)
        self.failed.append(f"{name} {what}")

    def compare(self, name: str, results: Results, tolerance: float) -> float:
        """The largest gap between this contender's losses and the first one's."""
        first = next(iter(results))
        gap = float(np.abs(np.subtract(results[name]["losses"], results[first]["losses"])).max())
        if not gap < tolerance / self.workload.strictness:
            both = "".join(f"\n{each}: {np.round(results[each]['losses'], 4).tolist()}" for each in (first, name))
            raise SystemExit(f"{self.preset}: the losses of {name} and {first} differ by {gap:.2g}{both}")
        return gap

    def check_without_dropout(self, names: list[str]) -> None:
        """The exact check that dropout rules out. Eager PyTorch is the judge, so that no peer compiles twice."""
        plain, results = self.workload.changed(dropout=0.0), {}
        for process in [self.start(name, plain, f"{name}, no dropout") for name in ("torch-eager", *names)]:
            if (report := process.answer()) is None:
                raise SystemExit(f"{self.preset}: {process.name} failed with dropout off, so nothing can be checked")
            process.finish()
            results[process.name] = report
        for name in names:
            gap = self.compare(name, results, LOSS_TOLERANCE[self.device])
            print(f"{self.preset}: with dropout off, {name} is within {gap:.1e} of torch-eager's losses", flush=True)
        for process in self.started:
            process.close()

    def set_up(self, names: list[str]) -> None:
        """Start these side by side, and check their first losses."""
        tolerance = DROPOUT_TOLERANCE if self.workload.sizes.dropout else LOSS_TOLERANCE[self.device]
        for process in [self.start(name, self.workload, name) for name in names]:
            if (report := process.answer()) is None:
                self.give_up(process.name, "to start")
                continue
            self.running[process.name] = process
            self.results[process.name] = report | {"first_step_alone": len(names) == 1, "step_ms": []}
            self.results[process.name]["loss_gap"] = self.compare(process.name, self.results, tolerance)

    def start_warm(self, name: str) -> None:
        """A second process on the first one's caches. It also shows whether a seed gives the same losses twice."""
        process, result = self.start(name, self.workload, name), self.results[name]
        if (report := process.answer()) is None:
            self.give_up(name, "to start from a warm cache")
            return
        process.finish()
        process.close()
        gap = float(np.abs(np.subtract(report["losses"], result["losses"])).max())
        result |= {"warm_first_step_s": report["first_step_s"], "repeat_gap": gap}

    def run(self, names: list[str], side_by_side: bool, rounds: int, round_seconds: float) -> None:
        if self.workload.sizes.dropout and (ours := [name for name in names if name in OURS]):
            self.check_without_dropout(ours)
        alone = [name for name in names if name == "minigrad" or not side_by_side]
        for name in alone:
            self.set_up([name])
            if name == "minigrad" and name in self.running:
                self.start_warm(name)
        self.set_up([name for name in names if name not in alone])
        for _ in range(rounds):
            for name, process in list(self.running.items()):
                if (seconds := process.time_a_round(round_seconds)) is None:
                    self.give_up(name, "while it was timed")
                    del self.running[name], self.results[name]
                else:
                    self.results[name]["step_ms"].append(seconds * 1e3)
        for name, process in self.running.items():
            self.results[name]["peak_mb"] = (process.finish() or np.nan) / 1e6
        for process in self.started:
            process.close()


def print_table(preset: str, results: Results) -> None:
    medians = {name: statistics.median(result["step_ms"]) for name, result in results.items()}
    fastest = min((name for name in medians if name in PEERS), key=medians.__getitem__, default=None)
    print(f"\n{preset:18} ms a step (range)          vs fastest peer  vs torch-eager  first step s  peak MB  loss gap")
    for name, result in results.items():
        spread = f"({min(result['step_ms']):.3f}-{max(result['step_ms']):.3f})"
        ratios = (f"{medians[x] / medians[name]:.2f}x" if x in medians else "" for x in (fastest, "torch-eager"))
        first = f"{result['first_step_s']:13.2f}{' ' if result['first_step_alone'] else '*'}"
        rest = f"{result['peak_mb']:9.0f}{result['loss_gap']:10.1e}"
        print(f"{name:18}{medians[name]:10.3f} {spread:17}{''.join(f'{x:>16}' for x in ratios)}{first}{rest}")
    if fastest:
        print(f"The fastest peer is {fastest}.")
    if not all(result["first_step_alone"] for result in results.values()):
        print("* Set up side by side, so not comparable.")
    if "repeat_gap" in (ours := results.get("minigrad", {})):
        losses = f"differ by {ours['repeat_gap']:.1e}" if ours["repeat_gap"] else "are the same, bit for bit"
        print(f"From a warm cache, minigrad's first step takes {ours['warm_first_step_s']:.2f} s; its losses {losses}.")
    print(flush=True)


def default_contenders(workload: Workload, device: str) -> list[str]:
    left_out = set() if device == "cuda" else {"minigrad-cudnn", "torch-cuda-graph"}
    if importlib.util.find_spec("cudnn") is None:
        left_out.add("minigrad-cudnn")
    if workload.sizes.batch * workload.sizes.context * workload.vocabulary > EAGER_LOGITS:
        left_out |= {"minigrad-eager", "torch-eager"}
    return [name for name in OURS + PEERS if name not in left_out]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a training step beside PyTorch and JAX.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--presets", nargs="+", choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=OURS + PEERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--round-seconds", type=float, default=0.5)
    parser.add_argument("--parallel-setup", action="store_true", help="after minigrad, compile the rest side by side")
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    args = parser.parse_args()
    if args.rounds < 1 or not args.round_seconds > 0:
        parser.error("--rounds and --round-seconds must be positive")
    record: dict[str, Any] = {"version": 1, "device": args.device, "presets": {}, "failed": {}}
    print(mg.device(args.device).describe(), flush=True)
    for preset in args.presets or DEFAULT_PRESETS[args.device]:
        names = list(dict.fromkeys(args.contenders or default_contenders(WORKLOADS[preset], args.device)))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            race = Race(preset, args.device, Path(folder))
            try:
                race.run(names, args.parallel_setup, args.rounds, args.round_seconds)
            finally:
                for process in race.started:
                    process.close(patience=0)
        record["presets"][preset], record["failed"][preset] = race.results, race.failed
        print_table(preset, race.results)
        if args.json:
            args.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()

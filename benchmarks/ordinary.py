"""Times scripts as people write them, beside PyTorch.

    python benchmarks/ordinary.py [--device cpu|cuda] [--forms loop by-hand ...] [--sizes 3 96 4 128 6] [--fused]

ordinary_gpt.py has the forms. For each, both libraries run the same source in processes of their own, from the same
weights and on the same batches. Their first losses must agree before anything is timed. Then they take turns, one
round each. docs/performance.md has the figures.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import ordinary_gpt
from contenders import Contender, Process
from ordinary_gpt import FORMS, SIZES, Form, Sizes

import minigrad as mg

DEFAULT_FORMS = {
    "cpu": [name for name in FORMS if name not in ("tf32", "step-window", "step-heads")],
    "cuda": [name for name in FORMS if name != "heads"],
}
LIBRARIES = ("minigrad", "torch")


class Script(NamedTuple):
    """What one library's process runs."""

    form: Form
    sizes: Sizes
    fused: bool  # is PyTorch asked for its fused AdamW? In a whole step it always is.
    thread: bool  # is there a second thread, which has made a tensor and then sleeps?

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return ordinary_gpt.batches(self.sizes)

    def set_up(self, library: str, device: str) -> Contender:
        torch, is_whole, on_gpu = importlib.import_module(library), self.form.compiles == "step", device == "cuda"
        adam = {"fused": True, "capturable": is_whole and on_gpu} if self.fused or is_whole else {}
        if self.thread:
            threading.Thread(target=lambda: (torch.ones(1), threading.Event().wait()), daemon=True).start()
        step = ordinary_gpt.training_step(torch, self.form, self.sizes, device, **adam)
        if is_whole and torch is mg:
            step = mg.compile(step)
        elif is_whole and on_gpu:
            step = importlib.import_module("torch_reference").in_cuda_graph(step)
        wait = torch.cuda.synchronize if on_gpu else lambda: None
        reserved = torch.cuda.memory_reserved  # neither library gives any back, so that is the peak
        return Contender(step, lambda array: torch.tensor(array, device=device), wait, reserved)

    def tolerance(self, device: str) -> float:
        """For the first ten losses. Rounding can send a token to another expert, which moves them more."""
        if device == "cpu":
            return 1e-3 if self.form.experts else 1e-4
        return 1e-3 if self.form.tf32 else 5e-3


def race(name: str, script: Script, device: str, processes: list[Process], rounds: int, seconds: float) -> str:
    """A row of the table. `processes` has minigrad's first."""
    reports = [process.answer() for process in processes]
    if None in reports:
        raise RuntimeError(f"{name}: {processes[reports.index(None)].name} failed")
    ours, theirs = (report["losses"] for report in reports)
    if not (gap := float(np.abs(np.subtract(ours, theirs)).max())) < script.tolerance(device):
        raise RuntimeError(f"{name}: the losses differ by {gap:.2g}\nminigrad: {ours}\nPyTorch: {theirs}")
    turns = [[process.time_a_round(seconds) for process in processes] for _ in range(rounds)]
    if any(None in turn for turn in turns):
        raise RuntimeError(f"{name}: a process failed while it was timed")
    times = [[1e3 * x for x in each] for each in zip(*turns, strict=True)]
    medians = [*map(statistics.median, times)]
    cells = [f"{median:8.2f} ({min(x):.2f}-{max(x):.2f})" for median, x in zip(medians, times, strict=True)]
    peaks = " / ".join(f"{(process.finish() or np.nan) / 1e6:.0f}" for process in processes)
    losses = f"{ours[-1]:.4f} / {theirs[-1]:.4f}"
    return f"{name:13}{cells[0]:26}{cells[1]:26}{medians[1] / medians[0]:6.2f}x{losses:>18}{gap:10.1e}{peaks:>14}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time scripts as people write them, beside PyTorch.")
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--forms", nargs="+", choices=FORMS)
    parser.add_argument("--sizes", nargs=5, type=int, metavar=Sizes._fields)
    parser.add_argument("--fused", action="store_true", help="pass fused=True to AdamW, which speeds up PyTorch's")
    parser.add_argument("--thread", action="store_true", help="keep a second thread alive that has made a tensor")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--round-seconds", type=float, default=0.5)
    parser.add_argument("--parallel-setup", action="store_true", help="compile all the forms side by side first")
    args = parser.parse_args()
    if args.rounds < 1 or not args.round_seconds > 0:
        parser.error("--rounds and --round-seconds must be positive")
    sizes = Sizes(*args.sizes or SIZES[args.device])
    names = args.forms or DEFAULT_FORMS[args.device]
    scripts = {name: Script(FORMS[name], sizes, args.fused, args.thread) for name in names}
    print(f"{mg.device(args.device).describe()}\n{sizes}")
    print(f"{'ms a step':13}{'minigrad':26}{' PyTorch':26}as fast     tenth losses  loss gap       peak MB", flush=True)
    failures: list[str] = []
    started: dict[str, list[Process]] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        try:
            for name, script in scripts.items():
                new = [each for each in (scripts if args.parallel_setup else [name]) if each not in started]
                for each in new:
                    started[each] = [Process(x, scripts[each], args.device, Path(caches)) for x in LIBRARIES]
                for process in (x for each in new for x in started[each]):
                    process.wait()  # nothing is timed while another process compiles
                try:
                    print(race(name, script, args.device, started[name], args.rounds, args.round_seconds), flush=True)
                except RuntimeError as error:
                    failures.append(str(error))
        finally:
            for process in (x for pair in started.values() for x in pair):
                process.close(patience=0)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()

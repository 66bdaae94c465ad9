"""What `minigrad train` adds to the compiled step: batching, logging, the progress bar and validations.

    python benchmarks/train_loop.py [--device cpu|cuda] [--preset nano] [--steps 2000] [--data FILE] [--dropout P]

The command runs in this process, with its output on a pseudo-terminal. The clock runs from the end of its first
validation to the start of its last, so that compiling is left out. The bare step, on batches that are already on the
device, is timed before and after each run.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from timing import take_turns
from workloads import Workload

import minigrad as mg
from minigrad import cli
from minigrad.training import recipe, settings, text
from minigrad.training.loop import Loop


@contextlib.contextmanager
def on_a_terminal() -> Iterator[bytearray]:
    """Sends what is printed to a pseudo-terminal, and collects it."""
    (screen, terminal), shown = os.openpty(), bytearray()

    def read() -> None:
        with contextlib.suppress(OSError):  # Linux's way to say that the terminal has closed
            while chunk := os.read(screen, 1 << 16):
                shown.extend(chunk)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    with (
        open(terminal, "w", encoding="utf-8") as file,
        contextlib.redirect_stdout(file),
        mock.patch.dict(os.environ, TERM="xterm", COLUMNS="120"),
    ):
        yield shown
    reader.join()
    os.close(screen)


def time_the_command(options: list[str], interval: int) -> tuple[float, float]:
    """Seconds a step, without validations and with them. Saving the best weights is part of a validation."""
    spans: list[tuple[float, float]] = []
    validate = Loop._validate

    def timed(loop: Loop) -> bool:
        start = time.perf_counter()  # the losses have just been read, so the device is idle
        if validated := validate(loop):
            spans.append((start, time.perf_counter()))
        return validated

    with (
        tempfile.TemporaryDirectory() as folder,
        on_a_terminal() as shown,
        mock.patch.object(Loop, "_validate", timed),
        mock.patch("minigrad.cli.training.continue_text"),  # the closing sample is no part of training
    ):
        status = cli.main(["train", *options, "--validate-every", str(interval), "--out", folder])
    if status or "━" not in shown.decode():
        raise SystemExit("minigrad train failed, or drew no progress bar")
    training = statistics.mean(start - end for (_, end), (start, _) in itertools.pairwise(spans))
    validating = statistics.mean(end - start for start, end in spans[1:-1])
    return training / interval, (training + validating) / interval


def main() -> None:
    parser = argparse.ArgumentParser(description="Time `minigrad train` beside the bare step.", allow_abbrev=False)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--preset", choices=recipe.PRESETS, default="nano")
    parser.add_argument("--steps", type=int, default=2000, help="of each run; it validates after each tenth")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.steps < settings.VALIDATIONS or args.steps % settings.VALIDATIONS:
        parser.error(f"--steps must be a multiple of {settings.VALIDATIONS}")
    names = [name for name in ("device", "preset", "steps", "data", "dropout") if getattr(args, name) is not None]
    options = [f"--{name}={getattr(args, name)}" for name in names]
    sizes, device = dataclasses.replace(recipe.PRESETS[args.preset], dropout=args.dropout), mg.device(args.device)
    found = text.read([args.data]) if args.data else text.language_reference()
    workload = Workload(sizes, len(set(found.content.decode())))
    step = mg.compile(workload.step(args.device))
    batches = itertools.cycle([[mg.tensor(part, device=device) for part in batch] for batch in workload.batches()])

    def bare() -> float:
        return take_turns({"step": lambda: step(*next(batches))}, device.synchronize, 3, 0.3)["step"]

    print(f"{device.describe()}\n{args.preset + ', ms a step':18}{'bare':>8}{'train':>18}{'with validations':>18}")
    step(*next(batches))
    after = bare()
    for number in range(1, args.rounds + 1):
        before, times, after = after, time_the_command(options, args.steps // settings.VALIDATIONS), bare()
        base = (before + after) / 2
        cells = "".join(f"{seconds * 1e3:10.3f}{seconds / base - 1:+8.1%}" for seconds in times)
        print(f"{f'run {number}':18}{base * 1e3:8.3f}{cells}", flush=True)


if __name__ == "__main__":
    main()

"""What the commands share: printing, the progress bar, and the choice of a device."""

import os
import shutil
import sys
import time
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

import minigrad as mg
from minigrad.base.launcher import launched
from minigrad.core import DEVICES

WINDOW_SECONDS = 15  # the speed is an average over this long


def say(words: str, end: str = "\n", file: Any = None) -> None:
    """Print users' text as text: a control character in it must not steer the terminal."""
    safe = (ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in words)
    print("".join(safe), end=end, file=file, flush=True)


def discard_output() -> None:
    """What could not be written, and all that follows. Or Python would try again as it ends, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_progress(lines: Iterable[dict[str, Any]], done: int, steps: int, tokens_a_step: int) -> None:
    """Where output is not a terminal, a plain line at each validation takes the bar's place."""
    # Open MPI gives its ranks a terminal, wherever its own output goes.
    console = Console(markup=False, highlight=False, emoji=False, force_terminal=False if launched() else None)
    recent: list[tuple[float, int]] = []  # (time, step); it starts after the first step, which compiles
    validation = ""
    columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4) as progress:
        task = progress.add_task("preparing the first step", completed=done, total=steps)
        for line in lines:
            now, step = time.monotonic(), line["step"]
            recent = [point for point in recent[:-1] if now - point[0] < WINDOW_SECONDS] + recent[-1:] + [(now, step)]
            if "val_loss" in line:
                validation = f"  val {line['val_loss']:.3f}"
            status = f"{step:>{len(str(steps))}}/{steps}  loss {line['loss']:.3f}{validation}"
            if step > recent[0][1]:
                rate = (step - recent[0][1]) / (now - recent[0][0])
                minutes, seconds = divmod(round((steps - step) / rate), 60)
                status += f"  {rate * tokens_a_step:,.0f} tokens/s  {minutes}:{seconds:02} left"
            progress.update(task, completed=step, description=status)
            if not console.is_terminal and "val_loss" in line:
                print(f"step {status}", flush=True)


def choose_device(name: str | None) -> mg.Device:
    device = mg.device(name if name is not None else "cuda" if mg.cuda.is_available() else "cpu")
    if name is None and device == "cpu" and shutil.which("nvidia-smi"):
        reason = DEVICES["cuda"].why_unavailable()
        warnings.warn(f"using the CPU, because cuda is not available: {reason}", stacklevel=1)
    if not device.holds_data:
        raise ValueError(f"the {device} device holds no data, so it cannot train or sample")
    return device

"""Kill `minigrad train` at random moments, resume it each time, and compare the end with an unbroken run's.

    python benchmarks/kills.py [--kills 50] [--ranks 2] [--disk FOLDER]

Half of the kills come after a random time, start-up included. The others wait for a save to begin, and then for up to
a few milliseconds. With --disk, the run is kept in that folder, which must be a small file system of its own (such as
a tmpfs of 16 MB), and instead of a kill the disk fills up.

The text is short, so the run overfits, and its best weights are not its last. After each kill this script works out
their validation loss by itself. It must not have risen, nor be above any that the run has logged.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import minigrad as mg
from minigrad.base import files
from minigrad.nn import functional as F
from minigrad.training import checkpoint, text
from minigrad.training.folder import RUN_FILES

SAVE_EVERY, STEPS_A_KILL, LARGEST_DISK = 10, 100, 1 << 28
VALIDATE_EVERY, CHARACTERS_A_STEP, ROUNDING = 20, 4, 1e-5


def saved_step(folder: Path) -> int:
    return len(mg.load(folder / "model.safetensors")["history"]["losses"])


def logged_step(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def lowest_logged(folder: Path) -> float:
    lines = (folder / "metrics.jsonl").read_text().split("\n")[:-1]  # a kill may have cut the last one short
    return min((json.loads(line).get("val_loss", math.inf) for line in lines), default=math.inf)


@mg.no_grad
def validation_loss(path: Path, content: str) -> float:
    """Of a checkpoint's weights, over the last tenth of the text."""
    if not path.exists():
        return math.inf
    model, alphabet = checkpoint.load_model(path)[1], sorted(set(content))
    ids, context = mg.tensor([*map(alphabet.index, content[len(content) * 9 // 10 :])]), model.config.context
    windows = (ids[start : start + context + 1] for start in range(0, len(ids) - 1, context))
    return sum(F.cross_entropy(model(x[None, :-1])[0], x[1:], reduction="sum").item() for x in windows) / (len(ids) - 1)


def bits(folder: Path) -> list[bytes]:
    found = mg.load(folder / "model.safetensors")
    tensors = [*found["model"].values(), *(x for state in found["optimizer"]["state"].values() for x in state.values())]
    return [*(x.numpy().tobytes() for x in tensors), (folder / "metrics.jsonl").read_bytes()]


def kill(job: subprocess.Popen[str], ranks: int) -> None:
    """mpiexec's proxy and ranks have sessions of their own. They are found by their parents, and killed first."""

    def below(pid: int) -> list[int]:
        children = [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
        return [*(each for child in children for each in below(child)), pid]

    with contextlib.suppress(OSError):
        for pid in below(job.pid) if ranks > 1 else [job.pid]:
            os.kill(pid, signal.SIGKILL)
    job.kill()


def wait_for_a_step(job: subprocess.Popen[str], folder: Path, step: int) -> None:
    while job.poll() is None and logged_step(folder) <= step:
        time.sleep(0.002)


def fill(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--disk", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.disk and shutil.disk_usage(args.disk).total > LARGEST_DISK:
        parser.error(f"--disk will be filled, so it must be a file system of at most {LARGEST_DISK >> 20} MB")
    steps, chance = args.kills * STEPS_A_KILL, random.Random(args.seed)
    train = ["mpiexec", "-n", str(args.ranks)] * (args.ranks > 1) + [sys.executable, "-m", "minigrad", "train"]
    train += f"--device cpu --preset micro --dropout 0.1 --steps {steps} --save-every {SAVE_EVERY}".split()
    content = text.language_reference().content.decode()[: min(steps * CHARACTERS_A_STEP, 40_000)]
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory(dir=args.disk) as scratch:
        folder, filler = Path(scratch, "run"), Path(scratch, "filler")
        (data := Path(unbroken, "text.txt")).write_text(content, encoding="utf-8")
        train += ["--validate-every", str(VALIDATE_EVERY), "--data", str(data), "--out"]
        subprocess.run([*train, unbroken], check=True, capture_output=True)

        def start() -> subprocess.Popen[str]:
            resume = ["--resume"] * (folder / "model.safetensors").exists()
            return subprocess.Popen(
                [*train, folder, *resume], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            )

        began, job = time.perf_counter(), start()
        wait_for_a_step(job, folder, 2 * SAVE_EVERY)
        usual = time.perf_counter() - began  # to start, and save twice
        saved, best, lost, moments = 0, math.inf, [], collections.Counter[str]()
        for number in range(args.kills):
            job, logged = start() if number else job, logged_step(folder)
            if args.disk or number % 2:
                wait_for_a_step(job, folder, logged)
            if args.disk:
                time.sleep(chance.uniform(0, 0.1))
                while job.poll() is None:  # a save frees the room of the one before
                    fill(filler.with_suffix(f".{time.monotonic_ns()}"))
            elif number % 2:
                while job.poll() is None and not any(folder.glob(f"{files.SCRATCH}*")):
                    pass
                time.sleep(chance.uniform(0, 0.004))
            else:
                time.sleep(chance.uniform(0, 1.2 * usual))
            if not args.disk:
                kill(job, args.ranks)
            errors = job.communicate()[1]
            if job.returncode == 0 or (args.disk and ("No space left" not in errors or errors.count("\n") != 1)):
                raise SystemExit(f"the run did not stop as it should: status {job.returncode}\n{errors}")
            for each in filler.parent.glob("filler.*"):
                each.unlink()
            before, saved = saved, saved_step(folder)
            lost.append(max(logged_step(folder) - saved, 0))
            if saved < before or lost[-1] > SAVE_EVERY:
                raise SystemExit(f"steps were lost: saved {before}, then {saved}, and logged {logged_step(folder)}")
            bound, best = min(best, lowest_logged(folder)), validation_loss(folder / "best.safetensors", content)
            if not best <= bound + ROUNDING:
                raise SystemExit(f"the best weights were lost: their loss is {best}, and {bound} had been reached")
            moments["inside a save" if any(folder.glob(f"{files.SCRATCH}*")) else "elsewhere"] += 1
        if start().wait() or bits(folder) != bits(Path(unbroken)) or sorted(os.listdir(folder)) != sorted(RUN_FILES):
            raise SystemExit("the run did not end as the unbroken one")
        bound = min(best, lowest_logged(Path(unbroken)))
        best, last = (validation_loss(folder / name, content) for name in ("best.safetensors", "model.safetensors"))
        if not best <= bound + ROUNDING:
            raise SystemExit(f"the best weights end at {best}, and {bound} had been reached")
        unbroken_best = validation_loss(Path(unbroken, "best.safetensors"), content)
    print(f"{args.kills} " + (f"full disks, each reported as: {errors}" if args.disk else f"kills: {dict(moments)}"))
    print(f"at most {max(lost)} logged steps were lost at a time, with a save every {SAVE_EVERY}")
    print(f"after {steps:,} steps, weights, optimizer state and metrics have the unbroken run's bits")
    print(
        f"the best weights have a loss of {best:.4f}; the unbroken run's {unbroken_best:.4f}, and the last {last:.4f}"
    )


if __name__ == "__main__":
    main()

"""A run's folder. One process at a time writes there.

The checkpoints are the truth. The other files are made from them, so no kill between two files can do harm.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from minigrad.base import files
from minigrad.training import checkpoint
from minigrad.training.checkpoint import BEST_NAME, FILE_NAME, Run
from minigrad.training.history import History
from minigrad.training.plot import loss_plot

METRICS_NAME, PLOT_NAME, PATHS_NAME = "metrics.jsonl", "loss.svg", "minigrad-paths.json"
# They are moved and removed in this order, so that what a kill leaves behind is still known as a run.
RUN_FILES = (PLOT_NAME, METRICS_NAME, FILE_NAME, PATHS_NAME, BEST_NAME)
# Each overwritten run waits in a subfolder of its own until a later one has finished. The mark lets it be removed.
OVERWRITTEN, WAITING_MARK = "overwritten-run", ".minigrad-overwritten"
_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf", "*.pt", "*.pth")


def check_unused(path: Path, overwrite: bool) -> None:
    """Only what `minigrad train` wrote is ever replaced, and only with --overwrite."""
    if os.path.lexists(path) and not path.is_dir():
        raise ValueError(f"--out must be a folder, but {path} is a file")
    is_run = checkpoint.holds_run(path)
    if not is_run and (path / "config.json").exists() and any(any(path.glob(pattern)) for pattern in _WEIGHTS):
        raise ValueError(f"{path} is not a run of `minigrad train`: it holds a pretrained model; choose another --out")
    for name in (FILE_NAME, BEST_NAME) if is_run else (FILE_NAME, BEST_NAME, METRICS_NAME, PLOT_NAME):
        if os.path.lexists(path / name) and not checkpoint.is_run(path / name):
            cause = f"{path / name} is not from a run of `minigrad train`, or is damaged"
            raise ValueError(f"{cause}, so it will not be replaced; choose another --out")
    if is_run and not overwrite:
        resume = "--resume" if (path / FILE_NAME).exists() else "--resume best"
        raise ValueError(f"{path} holds an earlier run; pass {resume} to go on with it, or --overwrite to replace it")
    if not overwrite and (earlier := waiting_runs(path)):
        raise ValueError(f"{earlier[0]} holds an earlier run; move it away, or pass --overwrite to replace it")


def waiting_runs(path: Path) -> list[Path]:
    marks = path.glob(f"{OVERWRITTEN}*/{WAITING_MARK}")
    found = [mark.parent for mark in marks if mark.parent.name.removeprefix(OVERWRITTEN).lstrip("-0123456789") == ""]
    return sorted(found, key=lambda folder: (len(folder.name), folder.name))


def make_numbered(parent: Path, name: str, first: str = "-1") -> Path:
    parent.mkdir(exist_ok=True)
    for ending in itertools.chain([first], (f"-{number}" for number in itertools.count(2))):
        with contextlib.suppress(FileExistsError):
            (path := parent / f"{name}{ending}").mkdir()
            break
    return path


class Folder:
    """It is locked until `stack` closes, or the process dies. `made` says that it was made for this run."""

    def __init__(self, path: Path, stack: contextlib.ExitStack, made: bool = False) -> None:
        self._descriptor = stack.enter_context(files.opened(path))
        if not files.claim(path, self._descriptor):
            raise ValueError(f"another process is training in {path}; wait for it, or choose another --out")
        self._path, self._made, self._logged = path, made, 0
        self._set_aside_in: str | None = None
        self._paths_written: list[str] = []
        self.saved: int | None = None  # the step of this run's checkpoint

    @property
    def path(self) -> Path:
        """The user may have renamed the folder, and another run may have taken its name."""
        for find in (lambda: self._path, Path(f"/proc/self/fd/{self._descriptor}").readlink):
            with contextlib.suppress(OSError):
                if os.path.samestat((path := find()).stat(), os.fstat(self._descriptor)):
                    self._path = path
                    return path
        self.saved = None
        raise ValueError(f"the run's folder {self._path} is gone")

    def begin(self, run: Run, state: dict[str, Any]) -> None:
        """Save a new run before its first step, so that there is never a doubt which one to resume."""
        if checkpoint.holds_run(self.path):
            self._set_aside(RUN_FILES)
        self.save(run, state)

    def resume(self, run: Run) -> None:
        (self.path / WAITING_MARK).unlink(missing_ok=True)  # an overwritten run that is trained again is wanted
        self._follow_checkpoint(run)

    def go_back(self, run: Run, state: dict[str, Any]) -> None:
        """Make the best checkpoint the newest too. The one that it replaces waits, as an overwritten run does."""
        if os.path.lexists(self.path / FILE_NAME):
            self._set_aside((PLOT_NAME, METRICS_NAME, FILE_NAME, PATHS_NAME))
        self.save(run, state)

    def abandon(self) -> None:
        """Undo `begin` for a run that took no step, so that the mended command is not refused."""
        with contextlib.suppress(OSError, ValueError):
            if self.saved == 0:
                self.saved = None
                _remove(RUN_FILES, self.path)
            if self._set_aside_in:
                _move(reversed(RUN_FILES), earlier := self.path / self._set_aside_in, self.path)
                _remove_waiting(earlier)
            if self._made:
                self.path.rmdir()

    def finish(self) -> None:
        for earlier in waiting_runs(self.path):
            with contextlib.suppress(OSError), files.opened(earlier) as descriptor:
                if not earlier.is_symlink() and files.claim(earlier, descriptor):
                    _remove_waiting(earlier)

    def save(self, run: Run, state: dict[str, Any]) -> None:
        checkpoint.save(run, state, self.path / FILE_NAME)
        self._follow_checkpoint(run)

    def log(self, history: History) -> None:
        if self._logged < history.steps:
            path = self.path / METRICS_NAME
            try:
                with path.open("a", encoding="utf-8") as log:
                    log.writelines(history.text(range(self._logged + 1, history.steps + 1)))
            except OSError as error:  # one from writing names no file
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None
            self._logged = history.steps

    def _set_aside(self, names: Iterable[str]) -> None:
        place = make_numbered(self.path, OVERWRITTEN, first="")
        self._set_aside_in = place.name
        (place / WAITING_MARK).touch()
        _move(names, self.path, place)

    def _follow_checkpoint(self, run: Run) -> None:
        """Bring the other files up to the checkpoint, which holds `run`."""
        self.saved = steps = run.history.steps
        self._write_paths(run)
        if self._logged in (0, steps):  # the last line may have gained its validation
            with files.replacing(self.path / METRICS_NAME) as partial, partial.open("w", encoding="utf-8") as log:
                log.writelines(run.history.text(range(1, steps + 1)))
            self._logged = steps
        self.log(run.history)
        if steps:
            files.write_bytes(self.path / PLOT_NAME, loss_plot(run.history, run.tokenizer.unit).encode())

    def _write_paths(self, run: Run) -> None:
        """The home folder is written as ~, which keeps the user's name out of the file."""
        home = os.path.join(os.path.realpath(os.path.expanduser("~")), "")
        paths = [os.path.realpath(self.path), *run.paths]
        if run.text["names"] and paths != self._paths_written:
            folder, *names = (f"~/{path[len(home) :]}" if path.startswith(home) else path for path in paths)
            content = json.dumps({"folder": folder, "files": names}, indent=1) + "\n"
            files.write_bytes(self.path / PATHS_NAME, content.encode())
            self._paths_written = paths


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            (source / name).replace(target / name)


def _remove(names: Iterable[str], path: Path) -> None:
    for name in names:
        (path / name).unlink(missing_ok=True)


def _remove_waiting(path: Path) -> None:
    """The user's own files there stay."""
    _remove((*RUN_FILES, WAITING_MARK), path)
    path.rmdir()

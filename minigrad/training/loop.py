"""The training loop: steps in chunks, and between them validations, saves and the decision to stop.

Clocks and signals differ between ranks, so after each chunk they agree on all that depends on those.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.base import ranks
from minigrad.training.best import Best
from minigrad.training.checkpoint import Run
from minigrad.training.folder import Folder
from minigrad.training.history import Validation
from minigrad.training.stopping import Stop
from minigrad.training.trainer import Trainer

CHUNK_SECONDS = 0.1  # reading losses waits for the GPU, so steps run in chunks of about this long
SAVE_SECONDS = 60.0  # without --save-every
# Open MPI's mpiexec kills its ranks a quarter of a second after Ctrl-C, which is seldom enough to finish a step and
# save. So there a run saves this often, if that takes no more than this share of its time.
OPEN_MPI_SECONDS, OPEN_MPI_SHARE = 5.0, 1 / 20
# A validation before the last reads this share of the tokens trained on since the one before, or at least so many.
SAMPLED_SHARE, SAMPLED_TOKENS = 1 / 16, 8192
STOPPING_SECONDS = 5.0  # that a run which has been stopped and saved may spend to see if its weights are the best
# A run can be beyond saving some steps before its loss is infinite. Its weights must not replace good ones either.
LARGEST_LOSS, LARGEST_WEIGHT = 1e3, 1e4


class Diverged(ValueError):
    def __init__(self, what: str, value: float, when: str) -> None:
        became = f"rose to {value:.1e}" if math.isfinite(value) else "stopped being finite"
        super().__init__(f"{what} {became} {when}; try a smaller --lr")


class Loop:
    def __init__(self, trainer: Trainer, stored: Run, folder: Folder | None, stop: Stop) -> None:
        """`stored` is the trainer's run with the options that its checkpoint has. Only rank 0 has a folder."""
        run = trainer.run
        self._stored, self._trainer, self._folder, self._stop = stored, trainer, folder, stop
        self._history, self._settings, self._best = run.history, run.settings, Best(trainer, folder)
        self._began, self._saved_at = time.perf_counter() - run.history.seconds, time.perf_counter()
        self._size, self._overdue, self._stopping = 1, False, False
        self._save_took = 0.0
        self._compared = run.history.steps  # the last step whose weights were compared with the best
        trained = run.settings.validation_interval * run.settings.batch * run.settings.context * ranks.world.size
        self._sample = max(SAMPLED_SHARE * trained, SAMPLED_TOKENS)

    def lines(self) -> Iterator[dict[str, Any]]:
        """Train until the end or a signal, and save. Yields the newest line of metrics a few times a second."""
        history, settings = self._history, self._settings
        first, unreported = history.steps, False
        with self._stop.at_once():
            self._prepare()
        if self._validate():  # a signal cut it short before the run was saved
            self._save()
            yield history.line(history.steps)
        while history.steps < settings.steps and not self._stopping:
            intervals = settings.validation_interval, settings.save_every or settings.steps
            last = min(history.steps + self._size, settings.steps, *((history.steps // n + 1) * n for n in intervals))
            started = time.perf_counter()
            with self._stop.at_once() if history.steps == first else contextlib.nullcontext():
                self._trainer.start(range(history.steps + 1, last + 1))
            if unreported:  # while the device works
                yield self._report()
            self._finish_chunk(started)
            self._validate()
            due = last % settings.save_every == 0 if settings.save_every else self._overdue
            if due or self._stopping or last == settings.steps:
                self._save()
                self._compare_saved()
            if not (unreported := self._size > 1 and last < settings.steps and not self._stopping):
                yield self._report()

    def _prepare(self) -> None:
        """The weights that a run resumes from may be its best, and the next save will replace them."""
        history = self._history
        if history.steps and not (self._best.exists() and history.best and history.steps in history.validations):
            self._compare(self._stored, bool)
        elif not self._settings.eager:  # compile now what a save will need, when a launcher may leave it little time
            self._trainer.validation_loss(tokens=1)

    def _compare_saved(self) -> None:
        """Between validations, so that `generate` does not prefer weights that the run has left far behind."""
        step, deadline = self._history.steps, time.perf_counter() + STOPPING_SECONDS
        if step > self._compared and (self._stopping or step >= 2 * self._compared) and self._best.exists():
            halted = (lambda: time.perf_counter() > deadline) if self._stopping else self._signalled
            self._compare(self._trainer.run, halted)

    def _compare(self, run: Run, halted: Callable[[], bool]) -> None:
        if (found := self._measure(self._sample, halted)) and found.loss < LARGEST_LOSS:
            self._best.offer(run, found, self._sample)

    def _measure(self, tokens: float, halted: Callable[[], bool]) -> Validation | None:
        """The weights' loss, once that of the best is known for the same tokens. None if `halted` came true."""
        if not self._best.measure(tokens, halted) or (found := self._trainer.validation_loss(tokens, halted)) is None:
            return None
        self._compared = self._history.steps
        return Validation(found[0], self._history.steps, self._history.seconds, found[1])

    def _signalled(self) -> bool:
        return bool(self._stop.signal)

    def _report(self) -> dict[str, Any]:
        if self._folder:
            self._folder.log(self._history)
        return self._history.line(self._history.steps)

    def _finish_chunk(self, started: float) -> None:
        own, now = self._trainer.stepper.losses(), time.perf_counter()
        size = min(int(CHUNK_SECONDS * len(own) / (now - started)) + 1, self._trainer.stepper.rows)
        heard = ranks.world.gather((own, size, self._stop.signal, now - self._saved_at > self._between_saves()))
        each, sizes, signals, overdue = zip(*heard, strict=True)
        self._size, self._overdue, self._stopping = min(sizes), overdue[0], any(signals)
        self._stop.signal = max(self._stop.signal, *signals)
        with np.errstate(all="ignore"):
            losses = np.mean(each, 0)
        good = int(np.logical_and.accumulate(losses < LARGEST_LOSS).sum())
        self._history.losses.extend(losses[:good])
        self._history.seconds = now - self._began
        if good < len(losses):
            if self._folder:
                self._folder.log(self._history)
            raise Diverged("the loss", losses[good], f"at step {self._history.steps + 1:,}")

    def _between_saves(self) -> float:
        if "OMPI_COMM_WORLD_RANK" not in os.environ:
            return SAVE_SECONDS
        return min(max(OPEN_MPI_SECONDS, self._save_took / OPEN_MPI_SHARE), SAVE_SECONDS)

    def _validate(self) -> bool:
        """If one is due at this step, and no signal comes between."""
        history, settings, step = self._history, self._settings, self._history.steps
        if not step or step in history.validations or (step % settings.validation_interval and step < settings.steps):
            return False
        tokens = math.inf if step == settings.steps else self._sample
        if (found := self._measure(tokens, self._signalled)) is None:
            self._stop.signal, self._stopping = max(ranks.world.gather(self._stop.signal)), True
            return False
        if not found.loss < LARGEST_LOSS:
            raise Diverged("the validation loss", found.loss, f"after step {step:,}")
        history.seconds = time.perf_counter() - self._began
        history.validations[step] = found = found._replace(seconds=history.seconds)
        self._best.offer(self._trainer.run, found, tokens)
        return True

    def _save(self) -> None:
        """A step's loss says nothing of the weights that it leaves. They must prove good before they replace others."""
        started = time.perf_counter()
        if self._history.steps not in self._history.validations:
            probe = self._trainer.validation_loss(tokens=1)
            if probe and not probe[0] < LARGEST_LOSS:
                raise Diverged("the loss", probe[0], f"after step {self._history.steps:,}")
        if self._folder:
            state = self._trainer.state()
            if not (largest := np.max([abs(x.numpy()).max() for x in state["model"].values()])) < LARGEST_WEIGHT:
                raise Diverged("a weight", largest, f"at step {self._history.steps:,}")
            self._folder.save(self._trainer.run, state)
        self._saved_at = time.perf_counter()
        self._save_took = self._saved_at - started

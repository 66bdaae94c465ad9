"""The training loop: batches in; metrics, a checkpoint and a plot out."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import checkpoint, recipe
from minigrad.training.plot import loss_plot
from minigrad.training.stepper import ROWS, Stepper
from minigrad.training.text import IGNORED, Corpus

METRICS_NAME, PLOT_NAME, METRICS_VERSION = "metrics.jsonl", "loss.svg", 1
RUN_FILES = (checkpoint.FILE_NAME, METRICS_NAME, PLOT_NAME)
BUNCH_SECONDS = 0.1  # reading losses waits for the GPU, so steps run in bunches of about this long
VALIDATIONS = 10
# A validation before the last reads this share of the tokens trained on since the one before, or at least so many.
SAMPLED_SHARE, SAMPLED_TOKENS = 1 / 16, 8192
VALIDATION_BATCH_TOKENS = 4096  # smaller batches are enlarged, or their calls would cost more than their work


class Validation(NamedTuple):
    loss: float
    step: int
    seconds: float  # since the run began, compiling included
    whole: bool  # did it cover all of the split?


class Trainer:
    def __init__(self, corpus: Corpus, preset: recipe.Preset, device: mg.Device, seed: int, eager: bool) -> None:
        self.corpus, self.preset, self.device = corpus, preset, device
        self.metrics: list[dict[str, Any]] = []
        self.validations: list[Validation] = []
        self._random = np.random.default_rng(seed)
        mg.manual_seed(seed)
        self.model = Transformer(preset.config(len(corpus.alphabet))).to(device)  # the same weights on any device
        self._stepper = Stepper(self.model, preset, corpus.train, device, eager)

        @mg.no_grad
        def total_loss(ids: mg.Tensor, targets: mg.Tensor) -> mg.Tensor:
            return recipe.loss_of(self.model, ids, targets, half=device.type == "cuda", reduction="sum")

        self._total_loss = total_loss if eager else mg.compile(total_loss)

    def validation_loss(self, tokens: float | None) -> tuple[float, bool]:
        """The loss over about so many tokens of the split, or over all of it, and whether that was all of it."""
        context = self.preset.context
        size = max(self.preset.batch, min(VALIDATION_BATCH_TOKENS, len(self.corpus.validation)) // context)
        at_most = None if tokens is None else max(round(tokens / (size * context)), 1)
        ids, targets = self.corpus.validation_batches(size, at_most)
        on_device = [[mg.tensor(x, device=self.device) for x in batch] for batch in zip(ids, targets, strict=True)]
        self.model.eval()
        totals = [self._total_loss(*batch) for batch in on_device]
        self.model.train()
        count = int((targets != IGNORED).sum())
        return sum(total.item() for total in totals) / count, count == len(self.corpus.validation) - 1

    def run(self, steps: int, folder: Path, validate_every: int | None = None) -> Iterator[dict[str, Any]]:
        """Train, writing metrics.jsonl as it goes. Yields the newest line a few times a second."""
        replacing = (folder / checkpoint.FILE_NAME).exists()  # that run stays whole until this one is saved
        self._log = folder / (f"{METRICS_NAME}.new" if replacing else METRICS_NAME)
        with self._log.open("w", encoding="utf-8") as log:
            for lines in self._bunches(steps, validate_every or max(steps // VALIDATIONS, 20)):
                log.writelines(map(self._accept, lines))
                log.flush()
                yield lines[-1]

    def _bunches(self, steps: int, interval: int) -> Iterator[list[dict[str, Any]]]:
        """The lines of each bunch of steps. They are handed out while the device works on the next bunch."""
        preset, began = self.preset, time.perf_counter()
        sample = max(SAMPLED_SHARE * interval * preset.batch * preset.context, SAMPLED_TOKENS)
        done, size = 0, 1
        lines: list[dict[str, Any]] = []
        while done < steps:
            numbers = range(done + 1, min(done + size, (done // interval + 1) * interval, steps) + 1)
            starts = self.corpus.random_starts((len(numbers), preset.batch), self._random)
            started = time.perf_counter()
            self._stepper.start(starts, [recipe.learning_rate(step, steps, preset.lr) for step in numbers])
            if lines:
                yield lines
            lines = [{"step": step, "loss": loss} for step, loss in zip(numbers, self._stepper.losses(), strict=True)]
            done, size = numbers[-1], min(int(BUNCH_SECONDS * len(numbers) / (time.perf_counter() - started)) + 1, ROWS)
            if done % interval == 0 or done == steps:
                loss, whole = self.validation_loss(None if done == steps else sample)
                self.validations.append(Validation(loss, done, time.perf_counter() - began, whole))
                lines[-1]["val_loss"] = loss
            if size == 1 or done == steps:  # the next bunch is too long to wait for, or there is none
                yield lines
                lines = []

    def _accept(self, line: dict[str, Any]) -> str:
        if not all(map(math.isfinite, line.values())):
            raise ValueError(f"the loss stopped being finite at step {line['step']}; try a smaller --lr")
        self.metrics.append(line)
        return json.dumps(line | {"version": METRICS_VERSION} if line["step"] == 1 else line) + "\n"

    def save(self, folder: Path) -> None:
        checkpoint.save(self.model, self.corpus.alphabet, folder)
        self._log.replace(folder / METRICS_NAME)
        (folder / PLOT_NAME).write_text(loss_plot(self.metrics), encoding="utf-8")

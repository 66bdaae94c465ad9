"""The training loop: batches in; metrics, a checkpoint and a plot out."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import checkpoint, recipe
from minigrad.training.plot import loss_plot
from minigrad.training.text import IGNORED, Batch, Corpus

METRICS_NAME, PLOT_NAME, METRICS_VERSION = "metrics.jsonl", "loss.svg", 1
RUN_FILES = (checkpoint.FILE_NAME, METRICS_NAME, PLOT_NAME)
READ_EVERY_SECONDS = 0.1  # reading a loss waits for the GPU, so losses are read in bunches
VALIDATIONS, SAMPLED_TOKENS = 10, 8192  # those before the last look at a sample of the split


class Trainer:
    def __init__(self, corpus: Corpus, preset: recipe.Preset, device: mg.Device, seed: int, eager: bool) -> None:
        self.corpus, self.preset, self.device = corpus, preset, device
        self.metrics: list[dict[str, Any]] = []
        self._random = np.random.default_rng(seed)
        mg.manual_seed(seed)
        self.model = Transformer(preset.config(len(corpus.alphabet))).to(device)  # the same weights on any device
        self._optimizer = recipe.make_optimizer(self.model, preset.lr)
        half = device.type == "cuda"

        @mg.no_grad
        def total_loss(ids: mg.Tensor, targets: mg.Tensor) -> mg.Tensor:
            return recipe.loss_of(self.model, ids, targets, half, reduction="sum")

        step = recipe.make_step(self.model, self._optimizer, half)
        self._step = step if eager else mg.compile(step)
        self._total_loss = total_loss if eager else mg.compile(total_loss)

    def _on_device(self, batch: Batch) -> list[mg.Tensor]:
        return [mg.tensor(part, device=self.device) for part in batch]

    def validation_loss(self, *, whole: bool) -> float:
        size = self.preset.batch
        at_most = None if whole else -(-SAMPLED_TOKENS // (size * self.preset.context))
        batches = list(self.corpus.validation_batches(size, at_most))
        self.model.eval()
        totals = [self._total_loss(*self._on_device(batch)) for batch in batches]
        self.model.train()
        return sum(total.item() for total in totals) / sum(int((targets != IGNORED).sum()) for _, targets in batches)

    def run(self, steps: int, folder: Path) -> Iterator[dict[str, Any]]:
        """Train, writing metrics.jsonl as it goes. Yields the newest line a few times a second."""
        unread: list[tuple[int, mg.Tensor]] = []
        last_read, interval = 0.0, max(steps // VALIDATIONS, 20)
        replacing = (folder / checkpoint.FILE_NAME).exists()  # that run stays whole until this one is saved
        self._log = folder / (f"{METRICS_NAME}.new" if replacing else METRICS_NAME)
        with self._log.open("w", encoding="utf-8") as log:
            for step in range(1, steps + 1):
                for group in self._optimizer.param_groups:
                    group["lr"] = recipe.learning_rate(step, steps, self.preset.lr)
                batch = self.corpus.random_batch(self.preset.batch, self._random)
                unread.append((step, self._step(*self._on_device(batch))))
                validating = step % interval == 0 or step == steps
                if validating or time.monotonic() - last_read > READ_EVERY_SECONDS:
                    lines: list[dict[str, Any]] = [{"step": number, "loss": loss.item()} for number, loss in unread]
                    if validating:
                        lines[-1]["val_loss"] = self.validation_loss(whole=step == steps)
                    log.writelines(map(self._accept, lines))
                    log.flush()
                    unread, last_read = [], time.monotonic()
                    yield lines[-1]

    def _accept(self, line: dict[str, Any]) -> str:
        if not all(map(math.isfinite, line.values())):
            raise ValueError(f"the loss stopped being finite at step {line['step']}; try a smaller --lr")
        self.metrics.append(line)
        return json.dumps(line | {"version": METRICS_VERSION} if line["step"] == 1 else line) + "\n"

    def save(self, folder: Path) -> None:
        checkpoint.save(self.model, self.corpus.alphabet, folder)
        self._log.replace(folder / METRICS_NAME)
        (folder / PLOT_NAME).write_text(loss_plot(self.metrics), encoding="utf-8")

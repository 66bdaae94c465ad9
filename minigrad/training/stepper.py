"""Training steps that need nothing from the host.

A small model's step takes a GPU a fraction of a millisecond, and a copy to or from the host would stall it for about
as long. So the text stays on the device, beside three queues with a row for each of many steps: where its windows
start, its learning rate, and its loss. A step takes the first two from the front, cuts its own batch, and puts its
loss at the back. It has no argument and no result, so steps follow each other without a gap.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import recipe

ROWS = 512


def _advance(queue: mg.Tensor, last: mg.Tensor) -> None:
    queue.copy_(mg.cat([queue[1:], last[None]]))


class Stepper:
    def __init__(
        self, model: Transformer, preset: recipe.Preset, text: np.ndarray, device: mg.Device, eager: bool
    ) -> None:
        tokens = mg.tensor(text, mg.int32, device)
        self._starts = mg.zeros(ROWS, preset.batch, dtype=mg.int64, device=device)
        self._rates, self._losses = mg.zeros(ROWS, device=device), mg.zeros(ROWS, device=device)
        self._count = 0
        optimizer = recipe.make_optimizer(model, preset.lr)
        learn = recipe.make_step(model, optimizer, half=device.type == "cuda")

        def step() -> None:
            starts, rate = self._starts[0], self._rates[0]
            windows = tokens[starts[:, None] + mg.arange(preset.context + 1, device=device)].long()
            for group in optimizer.param_groups:
                group.rate(group["params"][0]).copy_(rate)
            _advance(self._losses, learn(windows[:, :-1], windows[:, 1:]))
            _advance(self._starts, starts)
            _advance(self._rates, rate)

        self._step = step if eager else mg.compile(step)

    def start(self, starts: np.ndarray, rates: Sequence[float]) -> None:
        """Start a step for each row of `starts` [at most ROWS, batch], without waiting for them."""
        self._count = len(starts)
        for queue, rows in ((self._starts, starts), (self._rates, rates)):
            padded = np.zeros(queue.shape, queue.dtype.numpy)
            padded[: self._count] = rows
            queue.copy_(mg.tensor(padded, device=queue.device))
        for _ in range(self._count):
            self._step()

    def losses(self) -> list[float]:
        """Wait for the steps that were last started."""
        return self._losses.numpy()[ROWS - self._count :].tolist()

"""Training steps that need nothing from the host.

A small model's step takes a GPU a fraction of a millisecond, and a copy to or from the host would stall it for about
as long. So the device holds three tables with a row for each of many steps: its windows of text, its learning rate,
and its loss. A step reads its row of the first two, writes its row of the third, and counts. It has no argument and
no result, so steps follow each other without a gap.
"""

from collections.abc import Sequence

import numpy as np

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import recipe

ROWS, TOKENS = 512, 1 << 18  # the tables' limits


class Stepper:
    def __init__(self, model: Transformer, optimizer: mg.optim.Optimizer, batch: int, eager: bool) -> None:
        device, length = model.norm.weight.device, model.config.context + 1
        self.rows, self._count = min(max(TOKENS // (batch * length), 1), ROWS), 0
        self._windows = mg.zeros(self.rows, batch, length, dtype=mg.int32, device=device)
        self._rates, self._losses = mg.zeros(self.rows, device=device), mg.zeros(self.rows, device=device)
        self._row = mg.zeros((), dtype=mg.int64, device=device)
        parallel = mg.distributed.is_initialized()
        learn = recipe.make_step(model, optimizer, half=device.type == "cuda", parallel=parallel)

        def step() -> None:
            windows, rate = self._windows[self._row].long(), self._rates[self._row]
            for group in optimizer.param_groups:
                group.rate(group["params"][0]).copy_(rate)
            loss = learn(windows[:, :-1], windows[:, 1:])
            self._losses.copy_(mg.where(mg.arange(self.rows, device=device) == self._row, loss, self._losses))
            self._row.add_(1)

        self._step = step if eager else mg.compile(step)

    def start(self, windows: np.ndarray, rates: Sequence[float]) -> None:
        """Start a step for each row of `windows` [at most `rows`, batch, context + 1], without waiting for them."""
        self._count = len(windows)
        for table, rows in ((self._windows, windows), (self._rates, rates)):
            padded = np.zeros(table.shape, table.dtype.numpy)
            padded[: self._count] = rows
            table.copy_(mg.tensor(padded, device=table.device))
        self._row.zero_()
        for _ in range(self._count):
            self._step()

    def losses(self) -> np.ndarray:
        """Wait for the steps that were last started."""
        return self._losses.numpy()[: self._count]

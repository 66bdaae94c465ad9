"""A run's best weights: a second checkpoint, which only better weights replace.

Two losses can be compared only if they were measured on the same tokens. That is not so for a sample and the whole
split, nor after a run is resumed with other options. So the weights in the file are then measured again, and no
stored number ever decides.
"""

import math
from collections.abc import Callable

from minigrad.base import ranks
from minigrad.training import checkpoint
from minigrad.training.checkpoint import BEST_NAME, Run
from minigrad.training.folder import Folder
from minigrad.training.history import Validation
from minigrad.training.trainer import Trainer


class Best:
    """Every rank makes the same calls. Only rank 0 has a folder."""

    def __init__(self, trainer: Trainer, folder: Folder | None) -> None:
        self._trainer, self._folder = trainer, folder
        self._kept: dict[float, Validation] = {}  # the file's loss, by the tokens that it was measured on

    def exists(self) -> bool:
        return ranks.world.gather(self._folder is not None and (self._folder.path / BEST_NAME).exists())[0]

    def measure(self, tokens: float, halted: Callable[[], bool]) -> bool:
        """Find the loss to beat over so many tokens. False if `halted` came true first."""
        if not self.exists():
            self._kept.clear()
        elif tokens not in self._kept:
            weights, when = None, None
            if self._folder:
                run, model = checkpoint.load_model(self._folder.path / BEST_NAME)
                weights, when = model.state_dict(), (run.history.steps, run.history.seconds)
            with self._trainer.using(weights):
                found = self._trainer.validation_loss(tokens, halted)
            if found is None:
                return False
            step, seconds = ranks.world.gather(when)[0]
            self._kept[tokens] = Validation(math.inf if math.isnan(found[0]) else found[0], step, seconds, found[1])
        return True

    def offer(self, run: Run, found: Validation, tokens: float) -> None:
        """Keep the trainer's weights if they are better. `measure` comes first, with the same `tokens`."""
        kept = self._kept.get(tokens)
        better = kept is None or found.loss < kept.loss
        run.history.best = found if better else kept
        if better:
            if self._folder:
                checkpoint.save(run, self._trainer.state(), self._folder.path / BEST_NAME)
            self._kept = dict.fromkeys((tokens, math.inf) if found.whole else (tokens,), found)

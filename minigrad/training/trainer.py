"""The model, its optimizer and the random numbers: all that a step changes. Each rank has the same."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.base import ranks
from minigrad.models import Transformer
from minigrad.training import checkpoint, recipe
from minigrad.training.corpus import IGNORED, Corpus
from minigrad.training.stepper import Stepper

VALIDATION_BATCH_TOKENS = 4096  # smaller batches are enlarged, or their calls would cost more than their work
RANK_DRAWS = 1 << 40  # the ranks' dropout counters are this far apart


class Trainer:
    def __init__(self, run: checkpoint.Run, corpus: Corpus, device: mg.Device, model: Transformer | None) -> None:
        """Without a model it makes one, with the same weights on any device and any rank."""
        self.run, self.corpus, self.device, settings = run, corpus, device, run.settings
        self._random = np.random.default_rng(settings.seed)
        mg.manual_seed(settings.seed)
        self.model = (Transformer(run.config) if model is None else model).to(device)
        self._dropout = mg.default_generator.counter(device).add_(ranks.world.rank * RANK_DRAWS)
        self._optimizer = recipe.make_optimizer(self.model, settings.lr)
        self.stepper = Stepper(self.model, self._optimizer, settings.batch, settings.eager)

        @mg.no_grad
        def total_loss(ids: mg.Tensor, targets: mg.Tensor) -> mg.Tensor:
            return recipe.loss_of(self.model, ids, targets, half=device.type == "cuda", reduction="sum")

        self._total_loss = total_loss if settings.eager else mg.compile(total_loss)

    def state(self) -> dict[str, Any]:
        random = {"batches": self._random.bit_generator.state, "dropout": self._dropout.item()}
        return {"model": self.model.state_dict(), "optimizer": self._optimizer.state_dict(), "random": random}

    def restore(self, state: dict[str, Any]) -> None:
        """All of rank 0's `state` but the model."""
        self._optimizer.load_state_dict(state["optimizer"])
        self._random.bit_generator.state = state["random"]["batches"]
        self._dropout.fill_(state["random"]["dropout"] + ranks.world.rank * RANK_DRAWS)

    @contextlib.contextmanager
    def using(self, weights: dict[str, mg.Tensor] | None) -> Iterator[None]:
        """In this block the model has other weights, which only rank 0 gives."""
        own = {name: x.numpy().copy() for name, x in self.model.state_dict().items()}
        self._load({name: ranks.world.broadcast(weights[name].numpy() if weights else x, 0) for name, x in own.items()})
        yield
        self._load(own)

    def _load(self, arrays: dict[str, np.ndarray]) -> None:
        self.model.load_state_dict({name: mg.tensor(x, device="cpu") for name, x in arrays.items()})

    def start(self, steps: range) -> None:
        """The ranks draw one large batch alike, and each takes its share. Many steps draw as they would one by one."""
        world, settings = ranks.world, self.run.settings
        # A window has a token more than the context: the last one's target.
        windows = np.lib.stride_tricks.sliding_window_view(self.corpus.train, settings.context + 1)
        chosen = self._random.integers(len(windows), size=(len(steps), world.size, settings.batch))
        rates = [recipe.learning_rate(step, settings.steps, settings.lr) for step in steps]
        self.stepper.start(windows[chosen[:, world.rank]], rates)

    def validation_loss(self, tokens: float, halted: Callable[[], bool] = bool) -> tuple[float, bool] | None:
        """The loss over about so many tokens of the split, which may be infinity, and whether that was all of it.

        None if `halted` came true on any rank.
        """
        world, context = ranks.world, self.run.settings.context
        enlarged = min(VALIDATION_BATCH_TOKENS, len(self.corpus.validation)) // context
        size = world.size * max(self.run.settings.batch, -(-enlarged // world.size))
        at_most = None if tokens == math.inf else max(round(tokens / (size * context)), 1)
        ids, targets = self.corpus.validation_batches(size, at_most)
        own = zip(ids[:, world.rank :: world.size], targets[:, world.rank :: world.size], strict=True)
        on_device = [[mg.tensor(x, device=self.device) for x in batch] for batch in own]
        self.model.eval()
        totals = [self._total_loss(*batch) for batch in on_device if not halted()]
        self.model.train()
        sums = world.gather(sum(total.item() for total in totals) if len(totals) == len(ids) else None)
        count = int((targets != IGNORED).sum())
        return None if None in sums else (sum(sums) / count, count == len(self.corpus.validation) - 1)

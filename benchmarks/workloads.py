"""What the benchmarks train: the presets of the reference model, and a GPT-2-style model at awkward sizes.

step, batch = workloads.step_and_batch("gpt2-gpu", "meta", half=True)
print(mg.compile(step).explain(*batch))
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from gpt2 import GPT2

import minigrad as mg
from minigrad.models import Transformer, TransformerConfig
from minigrad.training import recipe

BATCHES = 32
Weights = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Workload:
    sizes: recipe.Preset
    vocabulary: int
    gpt2: bool = False
    strictness: float = 1  # the benchmark divides its tolerances for the losses by this

    @property
    def config(self) -> TransformerConfig:
        return self.sizes.config(self.vocabulary)

    def changed(self, **sizes: Any) -> Workload:
        return dataclasses.replace(self, sizes=dataclasses.replace(self.sizes, **sizes))

    def meta_model(self) -> Any:
        with mg.device("meta"):
            return (GPT2 if self.gpt2 else Transformer)(self.config)

    def weights(self) -> Weights:
        """Gains are one. Biases are drawn like the matrices, so that a missing one shows in the loss."""
        random = np.random.default_rng(0)
        return {
            name: random.standard_normal(x.shape, np.float32) * np.float32(0.02)
            if x.ndim == 2 or name.endswith("bias")
            else np.ones(x.shape, np.float32)
            for name, x in self.meta_model().state_dict().items()
        }

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each token is close to the one before, so there is something to learn."""
        random = np.random.default_rng(1)
        jumps = random.integers(1, 4, (BATCHES, self.sizes.batch, self.sizes.context + 1))
        firsts = random.integers(self.vocabulary, size=(BATCHES, self.sizes.batch, 1))
        tokens = (firsts + jumps.cumsum(2)) % self.vocabulary
        return [(np.ascontiguousarray(rows[:, :-1]), np.ascontiguousarray(rows[:, 1:])) for rows in tokens]

    def step(self, device: str, weights: Weights | None = None, half: bool | None = None) -> Callable[..., mg.Tensor]:
        """minigrad's step on a new model, not compiled. Matmuls are bfloat16 on CUDA, unless `half` says otherwise."""
        model = self.meta_model()
        if device != "meta":
            weights = weights or self.weights()
            for name, parameter in model.named_parameters():
                parameter.data = mg.tensor(weights[name], device=device)
        optimizer = recipe.make_optimizer(model, self.sizes.lr)
        return recipe.make_step(model, optimizer, half=device == "cuda" if half is None else half)


WORKLOADS = {name: Workload(sizes, recipe.VOCABULARIES[name]) for name, sizes in recipe.PRESETS.items()} | {
    "gpt2-cpu": Workload(
        recipe.Preset(layers=3, width=120, heads=5, hidden=480, context=72, batch=10, dropout=0.1), 301, gpt2=True
    ),
    # At a rate of 6e-4, ten losses of PyTorch in bfloat16 leave its own float32 ones by 0.04, and can judge nothing.
    "gpt2-gpu": Workload(
        recipe.Preset(layers=6, width=576, heads=9, hidden=2304, context=600, batch=20, lr=1e-4, dropout=0.1),
        50_257,
        gpt2=True,
        strictness=6,  # with so many tokens, ten steps move the loss by only 0.06
    ),
}


def step_and_batch(
    name: str, device: str, half: bool | None = None, **sizes: Any
) -> tuple[Callable[..., mg.Tensor], list[mg.Tensor]]:
    """A workload's step, not compiled, and its arguments. `sizes` replace the workload's, as in `layers=1`."""
    workload = WORKLOADS[name].changed(**sizes)
    return workload.step(device, half=half), [mg.tensor(part, device=device) for part in workload.batches()[0]]

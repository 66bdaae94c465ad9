"""Drawing tokens from a transformer, one at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from minigrad.core.modes import no_grad
from minigrad.core.tensor import Tensor
from minigrad.functions import tensor
from minigrad.models.transformer import Transformer
from minigrad.nn.compiled import compile


def generate(
    model: Transformer,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    eager: bool = False,
) -> Iterator[int]:
    """The tokens that follow `prompt`. Temperature 0 is greedy. Call `model.eval()` first to turn dropout off."""
    if not len(prompt):
        raise ValueError("the prompt must have at least one token")
    if max_new_tokens < 0 or not 0 <= temperature < math.inf or (top_k is not None and top_k < 1):
        raise ValueError("max_new_tokens and temperature must not be negative, and top_k must be at least 1")
    context, device = model.config.context, model.embedding.weight.device

    @no_grad
    def logits_at(window: Tensor, position: Tensor) -> Tensor:
        return model(window)[0][position].float()

    def tokens() -> Iterator[int]:
        step, history, random = logits_at if eager else compile(logits_at), list(prompt), np.random.default_rng(seed)
        for _ in range(max_new_tokens):
            # Attention is causal, so padding on the right changes nothing, and one shape serves every position.
            recent = history[-context:]
            window = tensor([recent + [0] * (context - len(recent))], device=device)
            history.append(
                _draw(step(window, tensor(len(recent) - 1, device=device)).numpy(), temperature, top_k, random)
            )
            yield history[-1]

    return tokens()


def _draw(logits: np.ndarray, temperature: float, top_k: int | None, random: np.random.Generator) -> int:
    if not np.isfinite(logits.max()):
        raise ValueError("the model's output is not finite; its weights are damaged, or its training diverged")
    candidates = np.argsort(-logits, kind="stable")[:top_k]
    if temperature == 0:
        return int(candidates[0])
    with np.errstate(over="ignore"):
        weights = np.exp((logits[candidates].astype(np.float64) - logits.max()) / temperature)
    return int(random.choice(candidates, p=weights / weights.sum()))

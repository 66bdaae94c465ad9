"""Choosing a token from logits. It runs on the host, and sorts no more of the vocabulary than it must."""

from __future__ import annotations

import math

import numpy as np


class TokenSampler:
    """Divide by `temperature` (0 is greedy), keep the `top_k` likeliest, then the fewest that add up to `top_p`."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be a number that is not negative, got {temperature}")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ValueError("the model's output is not finite; its weights are damaged, or its training diverged")
        if self._temperature == 0:
            return best
        ids = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            ids = _likeliest(logits, np.partition(logits, -self._top_k)[-self._top_k])[: self._top_k]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p is not None and self._top_p < 1:
            total = weights.sum()
            # All the tokens below this bound together weigh less than what is left out.
            order = _likeliest(weights, (1 - self._top_p) * total / len(weights) / 2)
            order = order[: np.searchsorted(weights[order].cumsum(), self._top_p * total) + 1]
            ids, weights = ids[order], weights[order]
        ends = weights.cumsum()
        return int(ids[np.searchsorted(ends, self._random.random() * ends[-1], side="right")])


def _likeliest(scores: np.ndarray, least: float) -> np.ndarray:
    """The positions of the scores from `least` up, best first. Ties go to the lower position."""
    found = np.flatnonzero(scores >= least)
    return found[np.argsort(-scores[found], kind="stable")]

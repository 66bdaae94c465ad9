"""Writing text, one token at a time. Each kind of model has one compiled step that serves every position."""

import math
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from minigrad.autograd.grad_mode import no_grad
from minigrad.core import Tensor
from minigrad.models.llama import KVCache, Llama
from minigrad.models.transformer import Transformer
from minigrad.nn.compiled import compile
from minigrad.ops.functions import tensor


class Decoder:
    """A Llama model with a cache for `length` tokens. Keep it from one text to the next, and `step` compiles once."""

    def __init__(self, model: Llama, length: int, *, eager: bool = False) -> None:
        self.model, self.cache = model, (cache := KVCache(model, length))
        self._device, self._seen = model.model.norm.weight.device, list[int]()

        @no_grad
        def step(token_and_position: Tensor) -> Tensor:
            token, position = token_and_position.view(2, 1, 1)
            return model(token, position, cache).float()

        self.step = step if eager else compile(step)

    @no_grad
    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Those of what follows `tokens`. If they are the last call's and one more, it is one step."""
        if not 0 < len(tokens) <= self.cache.length:
            raise ValueError(f"this decoder takes from 1 to {self.cache.length} tokens, got {len(tokens)}")
        tokens, seen, self._seen = list(tokens), self._seen, []
        if seen and tokens[:-1] == seen:
            found = self.step(tensor([tokens[-1], len(seen)], device=self._device))
        else:  # a prompt is read once, so compiling for its length would not pay
            features = self.model.model(tensor([tokens], device=self._device), cache=self.cache)
            found = self.model.lm_head(features[:, -1]).float()
        logits, self._seen = found.numpy().flatten(), tokens
        return logits


def _by_window(model: Transformer, eager: bool) -> Callable[[Sequence[int]], np.ndarray]:
    """The model looks at its last `context` tokens afresh each time, so the text may be of any length."""
    context, device = model.config.context, model.embedding.weight.device

    @no_grad
    def logits_at(window: Tensor, position: Tensor) -> Tensor:
        return model(window)[0][position].float()

    step = logits_at if eager else compile(logits_at)

    def logits(tokens: Sequence[int]) -> np.ndarray:
        # Attention is causal, so padding on the right changes nothing.
        recent = [*tokens[-context:]]
        window = tensor([recent + [0] * (context - len(recent))], device=device)
        return step(window, tensor(len(recent) - 1, device=device)).numpy()

    return logits


class TokenSampler:
    """Divide by `temperature` (0 is greedy), keep the `top_k` likeliest, then the fewest that add up to `top_p`.

    It runs on the host, and sorts no more of the vocabulary than it must.
    """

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


def generate(
    model: Transformer | Llama | Decoder,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_ids: Container[int] = (),
    seed: int | None = None,
    eager: bool = False,
) -> Iterator[int]:
    """The tokens that follow `prompt`. Temperature 0 is greedy. Call `model.eval()` first to turn dropout off.

    It ends early before one of `stop_ids`, and where a Llama model has no position left.
    """
    if isinstance(prompt, str):
        raise TypeError("the prompt must be token ids, such as a tokenizer's encode(text) gives")
    if not len(prompt):
        raise ValueError("the prompt must have at least one token")
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must not be negative, got {max_new_tokens}")
    draw, history = TokenSampler(temperature, top_k, top_p, seed), [*map(int, prompt)]
    if isinstance(model, Llama):
        model = Decoder(model, min(len(prompt) + max_new_tokens, model.config.context), eager=eager)
    elif isinstance(model, Decoder) and eager:
        raise ValueError("for a Decoder, eager=True is given when it is made")
    if isinstance(model, Decoder):
        if len(prompt) > model.cache.length:
            raise ValueError(f"the prompt has {len(prompt):,} tokens, and there is room for {model.cache.length:,}")
        logits, max_new_tokens = model.logits, min(max_new_tokens, model.cache.length - len(prompt) + 1)
    else:
        logits = _by_window(model, eager)

    def tokens() -> Iterator[int]:
        for _ in range(max_new_tokens):
            if (token := draw(logits(history))) in stop_ids:
                return
            history.append(token)
            yield token

    return tokens()

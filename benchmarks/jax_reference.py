"""Both benchmark models and their step in plain JAX. Parameter names match minigrad's.

The whole step is one `jax.jit`, which updates its state in place. `half` does by hand what autocast does: matmuls
and attention take bfloat16, while weights, optimizer state, norms, the residual stream and the loss stay float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from minigrad.models import TransformerConfig

Weights = dict[str, jax.Array]
BETA1, BETA2, EPSILON, WEIGHT_DECAY = 0.9, 0.99, 1e-8, 0.1


class Layers:
    """What one forward pass is made of."""

    def __init__(self, config: TransformerConfig, weights: Weights, key: jax.Array, half: bool) -> None:
        self.config, self.weights, self.key, self.half = config, weights, key, half
        self.draws = 0

    def linear(self, name: str, x: jax.Array) -> jax.Array:
        dtype = jnp.bfloat16 if self.half else jnp.float32
        y = jnp.einsum("...i,oi->...o", x.astype(dtype), self.weights[f"{name}.weight"].astype(dtype))
        return y + self.weights[f"{name}.bias"].astype(dtype) if f"{name}.bias" in self.weights else y

    def rms_norm(self, name: str, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weights[f"{name}.weight"]

    def layer_norm(self, name: str, x: jax.Array) -> jax.Array:
        return self.rms_norm(name, x - x.mean(-1, keepdims=True)) + self.weights[f"{name}.bias"]

    def dropout(self, x: jax.Array) -> jax.Array:
        if not self.config.dropout:
            return x
        self.draws += 1
        keep = 1 - self.config.dropout
        return jnp.where(jax.random.bernoulli(jax.random.fold_in(self.key, self.draws), keep, x.shape), x / keep, 0)

    def heads(self, qkv: jax.Array) -> list[jax.Array]:
        return [part.reshape(*qkv.shape[:2], self.config.heads, -1) for part in jnp.split(qkv, 3, -1)]

    def rope(self, x: jax.Array) -> jax.Array:
        _, length, _, size = x.shape
        angles = np.arange(length).reshape(-1, 1, 1) * 10000.0 ** (-np.arange(0, size, 2) / size)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def attention(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """Causal, over [batch, length, heads, size]. `jax.nn`'s has no dropout, so that takes the plain formula."""
        batch, length, _, size = q.shape
        cudnn = self.half and jax.default_backend() == "gpu"
        if not self.config.dropout:
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn" if cudnn else "xla")
        else:
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * size**-0.5
            shares = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf))
            mixed = jnp.einsum("bhqk,bkhd->bqhd", self.dropout(shares).astype(v.dtype), v)
        return mixed.reshape(batch, length, -1)


def transformer(f: Layers, ids: jax.Array) -> jax.Array:
    x = f.dropout(f.weights["embedding.weight"][ids])
    for block in (f"blocks.{i}" for i in range(f.config.layers)):
        q, k, v = f.heads(f.linear(f"{block}.attention.qkv", f.rms_norm(f"{block}.attention_norm", x)))
        x = x + f.dropout(f.linear(f"{block}.attention.out", f.attention(f.rope(q), f.rope(k), v)))
        y = f.rms_norm(f"{block}.mlp_norm", x)
        y = jax.nn.silu(f.linear(f"{block}.mlp.gate", y)) * f.linear(f"{block}.mlp.up", y)
        x = x + f.dropout(f.linear(f"{block}.mlp.down", y))
    return f.linear("embedding", f.rms_norm("norm", x))


def gpt2(f: Layers, ids: jax.Array) -> jax.Array:
    x = f.dropout(f.weights["embedding.weight"][ids] + f.weights["positions.weight"][: ids.shape[1]])
    for block in (f"blocks.{i}" for i in range(f.config.layers)):
        q, k, v = f.heads(f.linear(f"{block}.qkv", f.layer_norm(f"{block}.attention_norm", x)))
        x = x + f.dropout(f.linear(f"{block}.out", f.attention(q, k, v)))
        y = jax.nn.gelu(f.linear(f"{block}.up", f.layer_norm(f"{block}.mlp_norm", x)), approximate=True)
        x = x + f.dropout(f.linear(f"{block}.down", y))
    return f.linear("embedding", f.layer_norm("norm", x))


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """The target's logit is picked with a mask, whose gradient fuses. A gather's would be a scatter."""
    logits = logits.astype(jnp.float32)
    picked = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - picked).mean()


class Step:
    """Forward, loss, backward, clipping and AdamW. A call returns the loss without waiting for it."""

    def __init__(
        self, model: Callable[..., jax.Array], config: TransformerConfig, weights: dict[str, Any], lr: float, half: bool
    ) -> None:
        def loss_of(weights: Weights, count: jax.Array, ids: jax.Array, targets: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.key(0, impl="rbg"), count)
            return cross_entropy(model(Layers(config, weights, key, half), ids), targets)

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state: Any, ids: jax.Array, targets: jax.Array) -> tuple[Any, jax.Array]:
            weights, means, squares, count = state
            loss, gradients = jax.value_and_grad(loss_of)(weights, count, ids, targets)
            norm = jnp.sqrt(sum((g * g).sum() for g in gradients.values()))
            clip, count = jnp.minimum(1 / (norm + 1e-6), 1), count + 1
            rate, unbias = lr / (1 - BETA1**count), jax.lax.rsqrt(1 - BETA2**count)

            def update(weight: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
                decayed = weight * (1 - lr * WEIGHT_DECAY) if weight.ndim == 2 else weight
                return decayed - rate * mean / (jnp.sqrt(square) * unbias + EPSILON)

            means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * (g * clip), means, gradients)
            squares = jax.tree.map(lambda s, g: BETA2 * s + (1 - BETA2) * (g * clip) ** 2, squares, gradients)
            return (jax.tree.map(update, weights, means, squares), means, squares, count), loss

        means, squares = (jax.tree.map(np.zeros_like, weights) for _ in range(2))
        self._step, self._state = step, jax.device_put((weights, means, squares, np.int32(0)), may_alias=False)

    def __call__(self, ids: jax.Array, targets: jax.Array) -> jax.Array:
        self._state, loss = self._step(self._state, ids, targets)
        return loss

    def synchronize(self) -> None:
        jax.block_until_ready(self._state)

"""The Llama architecture, with the parameter names of the hub's checkpoints, and its cache of keys and values."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Self

import numpy as np

from minigrad import nn
from minigrad.base import dtypes
from minigrad.core import Tensor, apply
from minigrad.models.llama_config import LlamaConfig
from minigrad.models.memory import require_memory
from minigrad.nn import functional as F
from minigrad.nn.quantized import WeightOnlyLinear
from minigrad.ops.common import checked_ids
from minigrad.ops.functions import arange, tensor, zeros
from minigrad.ops.rope import POSITION_LIMIT, rope

INT4_GROUP = 32  # inputs that share a scale


class KVCache:
    """Room for the keys and values of `length` positions. Each layer has two tensors [length, batch, heads, size].

    The position comes first, so that writing a token replaces whole rows, which a compiled step does in place.
    """

    def __init__(self, model: Llama, length: int, batch: int = 1) -> None:
        config, like = model.config, model.model.norm.weight
        if not (1 <= length <= config.context and batch >= 1):
            wanted = f"length must be from 1 to the model's {config.context} positions, and batch at least 1"
            raise ValueError(f"KVCache: {wanted}, got {length} and {batch}")
        self.length, self.batch = length, batch
        shape = length, batch, config.key_heads, config.head_size
        size = 2 * len(model.model.layers) * math.prod(shape) * like.dtype.itemsize
        require_memory(f"a cache for {length * batch:,} tokens", size, like.device)
        empty = functools.partial(zeros, shape, dtype=like.dtype, device=like.device)
        self.layers = [(empty(), empty()) for _ in model.model.layers]


class Places(NamedTuple):
    """Where the tokens of one call stand. All layers share it."""

    rotation: dict[str, Any]  # rope's arguments
    positions: Tensor | None  # [batch, tokens], or None for 0, 1, 2, ...
    rows: Tensor | None  # [batch, tokens]: theirs in a cache whose first two axes are one


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.size, self.dropout = config.head_size, config.attention_dropout
        width, bias = config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * self.size, bias)
        self.k_proj = nn.Linear(width, config.key_heads * self.size, bias)
        self.v_proj = nn.Linear(width, config.key_heads * self.size, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.size, width, bias)

    def forward(self, x: Tensor, places: Places, cache: tuple[Tensor, ...] | None) -> Tensor:
        q, k, v = (layer(x).view(*x.shape[:2], -1, self.size) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rope(q, k, pairing="half", **places.rotation)
        for stored, new in zip(cache or (), (k, v), strict=False):
            stored.flatten(0, 1)[places.rows] = new.to(stored.dtype)
        if cache is None or places.positions is None:
            q, k, v = (part.transpose(1, 2) for part in (q, k, v))
            dropout = self.dropout if self.dropout and self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, None, dropout, True, enable_gqa=True).transpose(1, 2)
        else:
            k, v = (stored.transpose(0, 1) for stored in cache)
            mixed = apply("cached_attention", q.to(k.dtype), k, v, places.positions, scale=1 / math.sqrt(self.size))
        return self.o_proj(mixed.flatten(2))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, places: Places, cache: tuple[Tensor, ...] | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), places, cache)
        return x + self.mlp(self.post_attention_layernorm(x))

    def quantize_(self, bits: int) -> None:
        for owner in (self.self_attn, self.mlp):
            for name, old in list(owner.named_children()):
                if isinstance(old, nn.Linear):
                    group_size = math.gcd(INT4_GROUP, old.in_features) if bits == 4 else None
                    setattr(owner, name, WeightOnlyLinear(old.weight, old.bias, bits, group_size))
                elif old.bits != bits:
                    raise ValueError(f"quantize_: the model already has {old.bits}-bit weights")


class Body(nn.Module):
    """Maps token ids to the last layer's normalised features."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens: nn.Module = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm: Any = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def _rotation(self, count: int, positions: Tensor | None) -> dict[str, Any]:
        """rope's arguments. It finds plain angles itself. Scaled ones come as tables, with a row for each token."""
        if (speeds := self.config.scaled_frequencies()) is None:
            return {"position_ids": positions, "base": self.config.rope_theta}
        like = self.norm.weight
        positions = arange(count, device=like.device) if positions is None else checked_ids(positions, POSITION_LIMIT)
        # As in rope, an angle is counted in 2^-64 of a turn, so that its product with any position is exact.
        steps = tensor((speeds / math.tau * 2**64).astype(np.int64), device=like.device)
        angles = (positions.reshape(-1, count, 1, 1) * steps).to(dtypes.widened(like.dtype)) * (math.tau / 2**64)
        return {"sin": angles.sin(), "cos": angles.cos()}

    def _places(self, ids: Tensor, position_ids: Tensor | None, cache: KVCache | None) -> Places:
        if ids.ndim != 2 or not ids.numel():
            raise ValueError(f"Llama: ids must be [batch, tokens] and not empty, got shape {ids.shape}")
        batch, count = ids.shape
        if position_ids is not None and position_ids.shape not in (ids.shape, (1, count), (count,)):
            raise ValueError(f"Llama: position_ids of shape {position_ids.shape} do not fit ids of shape {ids.shape}")
        positions = None if position_ids is None else position_ids.expand(ids.shape)
        rotation = self._rotation(count, positions)
        if cache is None:
            return Places(rotation, positions, None)
        if batch != cache.batch or count > cache.length or len(cache.layers) != len(self.layers):
            raise ValueError(f"Llama: a cache for {cache.batch} x {cache.length} tokens does not fit ids {ids.shape}")
        slots = arange(count, device=ids.device) if positions is None else checked_ids(positions, cache.length)
        return Places(rotation, positions, slots * batch + arange(batch, device=ids.device).unsqueeze(1))

    def forward(self, ids: Tensor, position_ids: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        places, embedding = self._places(ids, position_ids, cache), self.embed_tokens
        x = embedding.rows(ids, self.norm.weight.dtype) if isinstance(embedding, WeightOnlyLinear) else embedding(ids)
        for number, layer in enumerate(self.layers):
            x = layer(x, places, None if cache is None else cache.layers[number])
        return self.norm(x)


class Llama(nn.Module):
    """Maps token ids [batch, tokens] to next-token logits [batch, tokens, vocabulary].

    `position_ids` default to 0, 1, 2, ... With a `cache`, each token's key and value are stored at its position, and
    it attends to all that is stored up to there.
    """

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Body(config)
        self.lm_head: nn.Module = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor, position_ids: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        return self.lm_head(self.model(ids, position_ids, cache))

    def quantize_(self, bits: int) -> Self:
        """Replace the matrices by 8-bit or 4-bit ones. The head, whose errors go straight to the logits, keeps 8."""
        for layer in self.model.layers:
            layer.quantize_(bits)
        if isinstance(self.lm_head, nn.Linear):
            self.lm_head = WeightOnlyLinear(self.lm_head.weight)
            if self.config.tie_word_embeddings:
                self.model.embed_tokens = self.lm_head
        return self

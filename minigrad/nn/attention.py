"""Attention: the function over heads, and the module that projects into and out of them.

PyTorch's two kinds of bool mask are opposites. The function's is True where a query may look, and the module's is
True where it may not.
"""

import contextlib
import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

from minigrad.base import DType, Shape, broadcast_shapes, dtypes, replaced
from minigrad.core import Tensor, apply
from minigrad.nn import init
from minigrad.nn.layers import Linear, dropout, linear
from minigrad.nn.module import Module
from minigrad.nn.parameter import Parameter
from minigrad.ops import random
from minigrad.ops.common import positions, require_tensors, where
from minigrad.ops.functions import Where, cat, zeros
from minigrad.ops.rope import rope

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    """The names of PyTorch's attention kernels, for `sdpa_kernel`."""

    MATH, FLASH_ATTENTION, EFFICIENT_ATTENTION, CUDNN_ATTENTION = range(4)


@contextlib.contextmanager
def sdpa_kernel(backends: SDPBackend | Sequence[SDPBackend], set_priority: bool = False) -> Iterator[None]:
    """Only a hint: these are PyTorch's kernels, and minigrad chooses among its own."""
    if not all(isinstance(x, SDPBackend) for x in (backends if isinstance(backends, Sequence) else [backends])):
        raise TypeError(f"sdpa_kernel: expected an SDPBackend or a list of them, got {backends!r}")
    yield


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over [..., heads, length, features]. A bool mask is True where a query may look; a float mask
    is added to the scores. A query that may look nowhere gives zeros.
    """
    inputs = [query, key, value]
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError(f"attention: inputs need at least two axes, got shapes {[x.shape for x in inputs]}")
    shared = 3 if enable_gqa else 2  # the axes before these broadcast
    if len(set(batches := [x.shape[:-shared] for x in inputs])) > 1:
        batch = broadcast_shapes("attention", *batches)
        inputs = [x.expand(batch + x.shape[-shared:]) for x in inputs]
    has_heads, batch = inputs[0].ndim > 2, inputs[0].shape[:-3]
    if isinstance(attn_mask, Tensor) and 1 < math.prod(attn_mask.shape[:-3]) < math.prod(batch):
        # The kernels have one batch axis, so a mask must have all the batch axes or none.
        attn_mask = attn_mask.expand(broadcast_shapes("attention", attn_mask.shape, (*batch, 1, 1, 1)))
    out, _ = apply(
        "attention",
        *(x if has_heads else x.unsqueeze(0) for x in inputs),
        attn_mask,
        random.next_key(query.device) if dropout_p else None,
        causal=is_causal,
        scale=1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale,
        dropout=dropout_p,
    )
    return out if has_heads else out.squeeze(0)


def fused_rotary_position_embedding(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Any, ...]:
    """`mg.rope` in PaddlePaddle's spelling, which always returns three values.

    `use_neox_rotary_style=True` means *adjacent* pairs, the opposite of "neox" in Hugging Face and vLLM.
    """
    pairing = "adjacent" if use_neox_rotary_style else "half"
    angles: dict[str, Any] = {"sin": sin, "cos": cos, "position_ids": position_ids, "base": rotary_emb_base}
    rotated = rope(q, k, v, pairing=pairing, time_major=time_major, **angles)
    results = iter(rotated if isinstance(rotated, tuple) else [rotated])
    return tuple(None if x is None else next(results) for x in (q, k, v))


def future(queries: int, keys: int, device: Any) -> Tensor:
    """[queries, keys], True where the key comes after the query."""
    row, column = (positions((queries, keys), dim, device) for dim in (0, 1))
    return column > row


def _check_mask(name: str, mask: Tensor, *shapes: Shape) -> None:
    require_tensors("MultiheadAttention", **{name: mask})
    if mask.dtype is not dtypes.bool_ and not mask.dtype.is_floating_point:
        raise TypeError(f"MultiheadAttention: {name} must be bool or floating-point, got {mask.dtype}")
    if mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"MultiheadAttention: {name} must have shape {wanted}, got {mask.shape}")


def _with_zeros(x: Tensor, dim: int, count: int) -> Tensor:
    """`x` and then `count` zeros along `dim`."""
    return cat([x, zeros(replaced(x.shape, dim % x.ndim, count), dtype=x.dtype, device=x.device)], dim)


class MultiheadAttention(Module):
    """Inputs are [T, B, E], or [B, T, E] with `batch_first`, or [T, E]. Inside, q, k and v are [B, H, T, E / H]."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            got = f"got {embed_dim} and {num_heads}"
            raise ValueError(f"MultiheadAttention: embed_dim must be a positive multiple of num_heads, {got}")
        random.check_probability("MultiheadAttention", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def add(name: str, wanted: bool, *shape: int) -> None:
            self.register_parameter(name, Parameter(zeros(shape, device=device, dtype=dtype)) if wanted else None)

        packed = self.kdim == self.vdim == embed_dim
        add("in_proj_weight", packed, 3 * embed_dim, embed_dim)
        for letter, width in zip("qkv", (embed_dim, self.kdim, self.vdim), strict=True):
            add(f"{letter}_proj_weight", not packed, embed_dim, width)
        add("in_proj_bias", bias, 3 * embed_dim)
        add("bias_k", add_bias_kv, 1, 1, embed_dim)
        add("bias_v", add_bias_kv, 1, 1, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for fill, parameters in (
            (init.xavier_uniform_, (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights: [B, T, S], or [B, H, T, S] if not averaged.

        `key_padding_mask` is [B, S], and `attn_mask` [T, S] or [B H, T, S]. `is_causal` promises that `attn_mask` is
        the causal one, which may then be left out. Without weights and `attn_mask`, no [T, S] matrix need be stored.
        """
        self._check_inputs(query, key, value)
        batched = query.ndim == 3
        q, k, v = map(self._heads, self._project(query, key, value))
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        if self.bias_k is not None:
            k = cat([k, self.bias_k.to(k.dtype).reshape(1, heads, 1, -1).expand(batch, -1, -1, -1)], 2)
            v = cat([v, self.bias_v.to(v.dtype).reshape(1, heads, 1, -1).expand(batch, -1, -1, -1)], 2)
        if self.add_zero_attn:
            k, v = _with_zeros(k, 2, 1), _with_zeros(v, 2, 1)
        added_keys = k.shape[2] - keys

        masks = []
        if key_padding_mask is not None:
            _check_mask("key_padding_mask", key_padding_mask, (batch, keys) if batched else (keys,))
            masks.append(key_padding_mask.reshape(batch, 1, 1, keys))
        # As in PyTorch, the flag hides the added keys too, unless there is padding; then `attn_mask` is not ignored.
        by_flag = is_causal and not need_weights and not (masks and (added_keys or attn_mask is not None))
        if attn_mask is not None:
            _check_mask("attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))
            if not by_flag:
                masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.reshape(batch, heads, queries, keys))
        elif is_causal and not by_flag:
            masks.append(future(queries, keys, q.device))
        mask = None
        for given in masks:
            term = where(given, -math.inf, 0.0) if given.dtype is dtypes.bool_ else given
            mask = term if mask is None else mask + term
        if mask is not None and added_keys:
            mask = _with_zeros(mask, -1, added_keys)

        p, weights = self.dropout if self.dropout and self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1), p)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights.squeeze(0)
        else:
            mixed = scaled_dot_product_attention(q, k, v, mask, p, by_flag)
        mixed = mixed.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        return self.out_proj(mixed.reshape(query.shape)), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        require_tensors("MultiheadAttention", query=query, key=key, value=value)
        axis = 0 if self.batch_first else 1
        if (
            query.ndim not in (2, 3)
            or not query.ndim == key.ndim == value.ndim
            or (query.shape[-1], key.shape[-1], value.shape[-1]) != (self.embed_dim, self.kdim, self.vdim)
            or key.shape[:-1] != value.shape[:-1]
            or (query.ndim == 3 and query.shape[axis] != key.shape[axis])
        ):
            of_query, of_key = ("B, T", "B, S") if self.batch_first else ("T, B", "S, B")
            raise ValueError(
                f"MultiheadAttention: expected query [{of_query}, {self.embed_dim}], key [{of_key}, {self.kdim}] and "
                f"value [{of_key}, {self.vdim}], or all without B, got {query.shape}, {key.shape} and {value.shape}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Inputs that are the same tensor share one matrix product."""
        packed, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if packed is not None and query is key is value:
            return [*linear(query, packed, bias).split(width, -1)]
        shared = packed is not None and key is value
        inputs, sizes = ([query, key], [width, 2 * width]) if shared else ([query, key, value], [width] * 3)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if packed is None else packed.split(sizes)
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        q, *rest = map(linear, inputs, weights, biases)
        return [q, *(rest[0].split(width, -1) if shared else rest)]

    def _heads(self, x: Tensor) -> Tensor:
        x = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        if x.ndim == 3:
            return x.transpose(0, 1).unsqueeze(0)
        return x.permute((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

"""Layers and losses as functions, with PyTorch's names and arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import dtypes
from minigrad.core.dispatch import apply
from minigrad.core.meta import broadcast_shapes, integers
from minigrad.core.modes import scoped
from minigrad.core.tensor import Tensor
from minigrad.functions import as_function
from minigrad.ops import random
from minigrad.ops.common import where, wide
from minigrad.ops.rope import rope

__all__ = [
    "cross_entropy",
    "dropout",
    "embedding",
    "fused_rotary_position_embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]

softmax, log_softmax = as_function(Tensor.softmax), as_function(Tensor.log_softmax)
sigmoid, tanh = as_function(Tensor.sigmoid), as_function(Tensor.tanh)


def _returned(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return input.copy_(result) if inplace else result


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _returned(input, apply("relu", input), inplace)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _returned(input, apply("silu", input), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return apply("gelu", input, approximate=approximate)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    random.check_probability("dropout", p)
    if not (training and p):
        return input
    return _returned(input, apply("dropout", input, random.next_key(input.device), p=p), inplace)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply("linear", input, weight, bias)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    return apply("embedding", input, weight, padding_idx=padding_idx)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`eps` defaults to the machine epsilon of the type that the norm computes in."""
    if eps is None:
        eps = float(np.finfo(np.float64 if input.dtype is dtypes.float64 else np.float32).eps)
    return apply("rms_norm", input, weight, shape=integers("rms_norm", [normalized_shape]), eps=eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return apply("layer_norm", input, weight, bias, shape=integers("layer_norm", [normalized_shape]), eps=eps)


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
    has_heads = inputs[0].ndim > 2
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
    rotated = rope(
        q,
        k,
        v,
        sin=sin,
        cos=cos,
        position_ids=position_ids,
        pairing=pairing,
        time_major=time_major,
        base=rotary_emb_base,
    )
    results = iter(rotated if isinstance(rotated, tuple) else [rotated])
    return tuple(None if x is None else next(results) for x in (q, k, v))


def _reduce(op: str, losses: Tensor, reduction: str, count: Any) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if reduction == "none":
        return losses
    total = wide(losses).sum()
    return (total / count if reduction == "mean" else total).to(losses.dtype)


@scoped
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    errors = (input - target) ** 2
    return _reduce("mse_loss", errors, reduction, errors.numel())


@scoped
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Logits are [C], [N, C] or [N, C, ...]. Targets are class numbers, or probabilities of the logits' shape."""
    if not (isinstance(input, Tensor) and isinstance(target, Tensor) and input.ndim):
        raise TypeError("cross_entropy: logits must be a tensor with at least one axis, and targets a tensor")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing must be between 0 and 1, got {label_smoothing}")
    class_axis = min(1, input.ndim - 1)
    order = [*(dim for dim in range(input.ndim) if dim != class_axis), class_axis]
    logits = input.permute(order)
    shape, classes = logits.shape[:-1], logits.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"cross_entropy: weight must have shape ({classes},), got {weight.shape}")

    def spread_loss(probabilities: Any) -> Tensor:
        return -(logits.log_softmax(-1) * probabilities * (1 if weight is None else weight)).sum(-1)

    if target.dtype.is_floating_point and target.shape == input.shape:
        losses = spread_loss(target.permute(order) * (1 - label_smoothing) + label_smoothing / classes)
        return _reduce("cross_entropy", losses, reduction, losses.numel())
    if target.shape != shape:
        raise ValueError(
            f"cross_entropy: logits of shape {input.shape} need targets of shape {shape}, got {target.shape}"
        )
    rows = logits.reshape(target.numel(), classes)
    losses = apply("cross_entropy", rows, target.flatten(), ignore_index=ignore_index).reshape(shape)
    share = counts = target.long() != ignore_index
    if weight is not None:
        share = where(counts, weight[where(counts, target, 0)], 0)
        losses = losses * share
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + where(counts, spread_loss(label_smoothing / classes), 0)
    return _reduce("cross_entropy", losses, reduction, wide(share).sum())

"""The fused ops that PyTorch does not have. `mg.nn.functional` offers them."""

from __future__ import annotations

import math

from minigrad.autograd.grad_mode import no_grad
from minigrad.base import dtypes
from minigrad.core.dispatch import apply
from minigrad.core.tensor import Tensor
from minigrad.ops.quantize import BITS


def fused_layer_norm(
    x: Tensor,
    weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float = 1e-5,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_alpha: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """With h = x + bias + residual_alpha * residual: layer_norm(h) over the last axis, and h."""
    if isinstance(eps, Tensor) or isinstance(residual_alpha, Tensor):
        raise TypeError("fused_layer_norm: eps and residual_alpha must be numbers")
    return apply("fused_layer_norm", x, weight, norm_bias, bias, residual, eps=float(eps), alpha=float(residual_alpha))


@no_grad
def weight_quantize(w: Tensor, bits: int = 8, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """`qweight` and `scale` for a weight [out, in]. Each row has a scale, or each `group_size` inputs of a row."""
    return apply("weight_quantize", w, bits=bits, group_size=group_size)


def weight_only_linear(
    x: Tensor,
    qweight: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    """`linear` with the results of `weight_quantize`. They show `bits` and `group_size`, which are only checked."""
    if not (isinstance(x, Tensor) and x.dtype.is_floating_point):
        raise TypeError(f"weight_only_linear: x must be a floating-point tensor, got {getattr(x, 'meta', type(x))}")

    def computed(given: Tensor | None) -> Tensor | None:
        is_float = isinstance(given, Tensor) and given.dtype.is_floating_point
        return given.to(dtypes.widened(x.dtype)) if given is not None and is_float else given

    y = apply("weight_only_linear", computed(x), qweight, computed(scale), computed(bias))
    actual = {"bits": BITS[qweight.dtype], "group_size": x.shape[-1] // math.prod(scale.shape[1:])}
    for (name, value), given in zip(actual.items(), (bits, group_size), strict=True):
        if given not in (None, value):
            raise ValueError(f"weight_only_linear: these weights have {name} {value}, not {given!r}")
    return y.to(x.dtype)

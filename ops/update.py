"""The arithmetic after the backward pass: the gradients' joint norm, and Adam's update.

Each is plain Tensor code. It is an op so that eager mode can run it as a kernel or two, and not as dozens.
"""

from __future__ import annotations

import math
from typing import Any

from minigrad.core import dtypes
from minigrad.core.meta import Meta
from minigrad.core.registry import register_op
from minigrad.core.tensor import Tensor
from minigrad.ops.common import require_floating, require_same_dtype, require_tensors, reshaped, wide
from minigrad.ops.views import cat

# total_norm: the norm of all the tensors' elements, taken as one vector


def _total_norm_meta(*xs: Meta, order: float) -> Meta:
    for x in xs:
        require_floating("total_norm", x=x)
    return Meta((), dtypes.widened(dtypes.result_type(*(x.with_shape(()) for x in xs))), xs[0].device)


def _total_norm(*xs: Tensor, order: float) -> Tensor:
    if order == math.inf:
        return cat([reshaped(wide(x).abs().amax(None, True), (1,)) for x in xs]).amax()
    sizes = [wide(x) if order == 2 else wide(x).abs() for x in xs]
    return cat([reshaped((size**order).sum(None, True), (1,)) for size in sizes]).sum() ** (1 / order)


register_op("total_norm", composite=True, infer_meta=_total_norm_meta, forward=_total_norm, dtypes=dtypes.FLOATS)

# adam: one parameter's new weight, step count and moments. `peak`, the largest square so far, is for AMSGrad.


def _adam_meta(weight: Meta, gradient: Meta, lr: Meta, step: Meta, *moments: Meta, **settings: Any) -> tuple[Meta, ...]:
    require_tensors("adam", weight=weight, gradient=gradient, lr=lr, step=step)
    require_same_dtype("adam", weight, gradient, lr, step, *moments)
    if weight.dtype not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"adam: the weight must be float32 or float64, got {weight}")
    if lr.ndim or step.ndim or any(x != weight for x in (gradient, *moments)):
        raise ValueError(f"adam: lr and step must be 0-d, and the gradient and the moments like the weight, {weight}")
    return weight, step, *moments


def _adam(
    weight: Tensor,
    gradient: Tensor,
    lr: Tensor,
    count: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    peak: Tensor | None = None,
    *,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    decoupled: bool,
    maximize: bool,
) -> tuple[Tensor, ...]:
    beta1, beta2 = betas
    gradient = -gradient if maximize else gradient
    if decay and decoupled:
        weight = weight * (1 - lr * decay)
    elif decay:
        gradient = gradient + decay * weight
    step = count + 1
    mean = beta1 * exp_avg + (1 - beta1) * gradient
    square = beta2 * exp_avg_sq + (1 - beta2) * gradient * gradient
    moments = (mean, square) if peak is None else (mean, square, peak.maximum(square))
    size = moments[-1].sqrt() * _unbiasing(beta2, step).rsqrt() + eps
    return weight - lr / _unbiasing(beta1, step) * mean / size, step, *moments


def _unbiasing(beta: float, step: Tensor) -> Tensor:
    """1 - beta^step, without the cancellation that would cost float32 three digits."""
    return -(step * (math.log(beta) if beta else -math.inf)).expm1()


register_op("adam", composite=True, infer_meta=_adam_meta, forward=_adam, dtypes=(dtypes.float32, dtypes.float64))

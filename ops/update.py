"""The arithmetic after the backward pass: the gradients' joint norm, and Adam's update.

Each is plain Tensor code. It is an op so that eager mode can run it as a kernel or two, and not as dozens.
"""

import math
from typing import Any

from minigrad.base import dtypes
from minigrad.ops.common import require_floating, require_same_dtype, require_tensors, reshaped, wide
from minigrad.ops.define import Meta, Sample, Tensor, composite
from minigrad.ops.views import cat


# The norm of all the tensors' elements, taken as one vector.
@composite("total_norm", samples=[Sample((2, 3), (2,), order=2.0)])
class TotalNorm:
    def infer_meta(*xs: Meta, order: float) -> Meta:
        for x in xs:
            require_floating("total_norm", x=x)
        return Meta((), dtypes.widened(dtypes.result_type(*(x.with_shape(()) for x in xs))), xs[0].device)

    def forward(*xs: Tensor, order: float) -> Tensor:
        if order == math.inf:
            return cat([reshaped(wide(x).abs().amax(None, True), (1,)) for x in xs]).amax()
        sizes = [wide(x) if order == 2 else wide(x).abs() for x in xs]
        return cat([reshaped((size**order).sum(None, True), (1,)) for size in sizes]).sum() ** (1 / order)


def rates_of(betas: Any) -> list[float]:
    """For each of the two: beta, the newest gradient's share of the average, and log(beta).

    They are worked out here, since float32 keeps too few digits of a beta near 1 to give the other two.
    """
    first, second = map(float, betas)
    return [x for beta in (first, second) for x in (beta, 1 - beta, math.log(beta) if beta else -math.inf)]


def adam(lib: Any, *inputs: Any, betas: Any, eps: Any, decay: Any, decoupled: bool, maximize: bool) -> tuple[Any, ...]:
    """Adam's formula, for tensors or arrays. `lib` has their `sqrt`, `expm1` and `maximum`."""
    weight, gradient, lr, count, exp_avg, exp_avg_sq, *optional = inputs
    peak, *rates = optional or [None]
    beta1, share1, log1, beta2, share2, log2 = rates or rates_of(betas)
    gradient = -gradient if maximize else gradient
    if decay and decoupled:
        weight = weight * (1 - lr * decay)
    elif decay:
        gradient = gradient + decay * weight
    step = count + 1
    mean = beta1 * exp_avg + share1 * gradient
    square = beta2 * exp_avg_sq + share2 * gradient * gradient
    moments = (mean, square) if peak is None else (mean, square, lib.maximum(peak, square))
    # These are 1 - beta^step, without the cancellation that would cost float32 three digits.
    first, second = -lib.expm1(step * log1), -lib.expm1(step * log2)
    size = lib.sqrt(moments[-1]) * (1 / lib.sqrt(second)) + eps
    return weight - lr / first * mean / size, step, *moments


# One parameter's new weight, step count and moments. `peak`, the largest square so far, is for AMSGrad.
# Betas that change from step to step come as six more inputs, their `rates_of`, with `betas=None`.
@composite("adam", dtypes=(dtypes.float32, dtypes.float64))
class Adam:
    def infer_meta(weight: Meta, gradient: Meta, lr: Meta, step: Meta, *rest: Meta, **attrs: Any) -> tuple[Meta, ...]:
        require_tensors("adam", weight=weight, gradient=gradient, lr=lr, step=step)
        require_same_dtype("adam", weight, gradient, lr, step, *rest)
        moments, rates = [x for x in rest[:3] if x is not None], rest[3:]
        if [x.shape for x in rates] != ([()] * 6 if attrs["betas"] is None else []):
            raise ValueError("adam: give either betas, or their rates as six 0-d tensors")
        if weight.dtype not in (dtypes.float32, dtypes.float64):
            raise TypeError(f"adam: the weight must be float32 or float64, got {weight}")
        if lr.ndim or step.ndim or any(x != weight for x in (gradient, *moments)):
            expected = "lr and step must be 0-d, and the gradient and the moments like the weight"
            raise ValueError(f"adam: {expected}, {weight}")
        return weight, step, *moments

    def forward(
        *inputs: Any, betas: tuple[float, float] | None, eps: float, decay: float, decoupled: bool, maximize: bool
    ) -> tuple[Tensor, ...]:
        return adam(Tensor, *inputs, betas=betas, eps=eps, decay=decay, decoupled=decoupled, maximize=maximize)

    _SETTINGS: Any = {"betas": (0.8, 0.9), "eps": 0.01, "decay": 0.1, "decoupled": True, "maximize": False}
    samples = [Sample((3,), (3,), (), (), (3,), (3,), positive=True, **_SETTINGS)]

"""Adam's update of a small weight, in NumPy. As thirty ops, it would cost more to dispatch than to compute.

It does the arithmetic of ops/update.py in the same order, so it gives the same bits.
"""

import math
from typing import Any

import numpy as np

from minigrad.base import Meta
from minigrad.devices.kernels.generated import LEAST_ELEMENTS, can_replace_parts
from minigrad.plugins import register_kernel


def _accepts(*inputs: Any, betas: Any, **settings: Any) -> bool | str:
    if betas is None or sum(x.numel for x in inputs if type(x) is Meta) >= LEAST_ELEMENTS:
        return "it takes small weights and fixed betas"
    return can_replace_parts(inputs[0].device)


@np.errstate(all="ignore")
def _adam(*inputs: Any, betas: Any, eps: float, decay: float, decoupled: bool, maximize: bool) -> tuple[Any, ...]:
    weight, gradient, lr, count, exp_avg, exp_avg_sq = inputs[:6]
    peak = inputs[6] if len(inputs) > 6 else None
    gradient = -gradient if maximize else gradient
    if decay and decoupled:
        weight = weight * (1 - lr * float(decay))
    elif decay:
        gradient = gradient + float(decay) * weight
    step, (beta1, beta2) = count + 1, betas
    mean = float(beta1) * exp_avg + float(1 - beta1) * gradient
    square = float(beta2) * exp_avg_sq + float(1 - beta2) * gradient * gradient
    moments = (mean, square) if peak is None else (mean, square, np.maximum(peak, square))
    first, second = (-np.expm1(step * (math.log(beta) if beta else -math.inf)) for beta in betas)
    size = np.sqrt(moments[-1]) * (1 / np.sqrt(second)) + float(eps)
    return weight - lr / first * mean / size, step, *moments


register_kernel("adam", "cpu", _adam, accepts=_accepts, in_compiled="never", name="NumPy")

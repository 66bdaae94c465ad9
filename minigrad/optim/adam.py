"""Adam, and AdamW, which decays the weights directly and not through the gradient."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from minigrad.core.tensor import Tensor
from minigrad.optim.optimizer import Group, Optimizer


class Adam(Optimizer):
    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        """`foreach` and `fused` are hints, and change nothing."""
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, {"lr": lr, **settings, "maximize": maximize})

    def check(self, group: Mapping[str, Any]) -> None:
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers in [0, 1), got {group['betas']}")
        if not (group["eps"] >= 0 and group["weight_decay"] >= 0):
            raise ValueError(f"{type(self).__name__}: eps and weight_decay must not be negative")

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])
        return {"step": (), **dict.fromkeys(moments, parameter.shape)}

    def update(self, weight: Tensor, gradient: Tensor, lr: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        gradient = -gradient if group["maximize"] else gradient
        if decay and self._decoupled:
            weight = weight * (1 - lr * decay)
        elif decay:
            gradient = gradient + decay * weight
        step = state["step"].add_(1)
        mean = state["exp_avg"].copy_(beta1 * state["exp_avg"] + (1 - beta1) * gradient)
        square = state["exp_avg_sq"].copy_(beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
        size = square.sqrt() * _unbiasing(beta2, step).rsqrt() + group["eps"]
        return weight - lr / _unbiasing(beta1, step) * mean / size


def _unbiasing(beta: float, step: Tensor) -> Tensor:
    """1 - beta^step, without the cancellation that would cost float32 three digits."""
    return -(step * (math.log(beta) if beta else -math.inf)).expm1()


class AdamW(Adam):
    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

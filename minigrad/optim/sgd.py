"""Stochastic gradient descent, with momentum."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from minigrad.core.tensor import Tensor
from minigrad.ops.common import where
from minigrad.optim.optimizer import Group, Optimizer


class SGD(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        """`foreach` and `fused` are hints, and change nothing."""
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings, "maximize": maximize})

    def check(self, group: Mapping[str, Any]) -> None:
        if not (group["momentum"] >= 0 and group["weight_decay"] >= 0):
            raise ValueError("SGD: momentum and weight_decay must not be negative")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening")

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        return {"momentum_buffer": parameter.shape, "step": ()} if group["momentum"] else {}

    def update(self, weight: Tensor, gradient: Tensor, lr: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        gradient = -gradient if group["maximize"] else gradient
        if group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * weight
        if momentum := group["momentum"]:
            first = state["step"].add_(1) == 1  # the first gradient goes in undamped
            pushed = where(first, gradient, (1 - group["dampening"]) * gradient) if group["dampening"] else gradient
            velocity = state["momentum_buffer"].copy_(momentum * state["momentum_buffer"] + pushed)
            gradient = gradient + momentum * velocity if group["nesterov"] else velocity
        return weight - lr * gradient

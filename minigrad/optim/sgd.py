"""Stochastic gradient descent, with momentum."""

from collections.abc import Iterable, Mapping
from typing import Any

from minigrad.core import Tensor
from minigrad.ops.common import where
from minigrad.optim.group import Group
from minigrad.optim.optimizer import Optimizer, refuse_differentiable


class SGD(Optimizer):
    """weight -= lr * gradient. With `momentum`, it follows a decaying sum of the gradients instead."""

    _reads = ("momentum", "dampening", "weight_decay", "nesterov", "maximize")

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
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        refuse_differentiable(self, differentiable)
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings, "maximize": maximize})

    def check(self, group: Mapping[str, Any]) -> None:
        self._require_not_negative(group, "momentum", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening")

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        return {"momentum_buffer": parameter.shape, "step": ()} if has_momentum(group) else {}

    def update(self, weight: Tensor, gradient: Tensor, lr: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        gradient = with_decay(gradient, weight, group)
        if has_momentum(group):
            momentum = momentum_of(group, weight)
            first = state["step"].add_(1) == 1  # the first gradient goes in undamped
            pushed = where(first, gradient, group.rest("dampening") * gradient) if group["dampening"] else gradient
            velocity = state["momentum_buffer"].copy_(momentum * state["momentum_buffer"] + pushed)
            gradient = gradient + momentum * velocity if group["nesterov"] else velocity
        return weight - lr * gradient


def with_decay(gradient: Tensor, weight: Tensor, group: Group) -> Tensor:
    """The gradient of what is minimised, which includes the penalty on the weight."""
    gradient = -gradient if group["maximize"] else gradient
    return gradient + group["weight_decay"] * weight if group["weight_decay"] else gradient


def has_momentum(group: Group) -> bool:
    return group.is_scheduled("momentum") or bool(group["momentum"])


def momentum_of(group: Group, weight: Tensor) -> Tensor | float:
    return group.tensors("momentum", weight)[0] if group.is_scheduled("momentum") else group["momentum"]

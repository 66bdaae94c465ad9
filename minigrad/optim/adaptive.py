"""RMSprop and Adagrad. Both divide the gradient by the root of its past squares: their running mean, or their sum."""

from collections.abc import Iterable, Mapping
from typing import Any

from minigrad.core import Tensor
from minigrad.ops.common import where
from minigrad.optim.group import Group
from minigrad.optim.optimizer import Optimizer, refuse_differentiable
from minigrad.optim.sgd import has_momentum, momentum_of, with_decay


class RMSprop(Optimizer):
    """Divides the gradient by the root of a running mean of its square."""

    _reads = ("alpha", "eps", "weight_decay", "momentum", "centered", "maximize")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        refuse_differentiable(self, differentiable)
        settings = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {"lr": lr, **settings, "centered": centered, "maximize": maximize})

    def check(self, group: Mapping[str, Any]) -> None:
        self._require_not_negative(group, "alpha", "eps", "weight_decay", "momentum")

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        wanted = {"square_avg": True, "grad_avg": group["centered"], "momentum_buffer": has_momentum(group)}
        return {"step": (), **{name: parameter.shape for name, is_wanted in wanted.items() if is_wanted}}

    def update(self, weight: Tensor, gradient: Tensor, lr: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        gradient, alpha, share = with_decay(gradient, weight, group), group["alpha"], group.rest("alpha")
        state["step"].add_(1)
        square = state["square_avg"].copy_(alpha * state["square_avg"] + share * gradient * gradient)
        if group["centered"]:
            mean = state["grad_avg"].copy_(alpha * state["grad_avg"] + share * gradient)
            square = square - mean * mean
        change = gradient / (square.sqrt() + group["eps"])
        if has_momentum(group):
            change = state["momentum_buffer"].copy_(momentum_of(group, weight) * state["momentum_buffer"] + change)
        return weight - lr * change


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    _reads = ("lr_decay", "weight_decay", "initial_accumulator_value", "eps", "maximize")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        refuse_differentiable(self, differentiable)
        settings = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
        super().__init__(params, {**settings, "initial_accumulator_value": initial_accumulator_value})

    def check(self, group: Mapping[str, Any]) -> None:
        self._require_not_negative(group, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        return {"step": (), "sum": parameter.shape}

    def update(self, weight: Tensor, gradient: Tensor, lr: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        gradient, done, total = with_decay(gradient, weight, group), state["step"].clone(), state["sum"]
        if start := group["initial_accumulator_value"]:
            total = where(done == 0, start, total)
        total = state["sum"].copy_(total + gradient * gradient)
        state["step"].add_(1)
        return weight - lr / (1 + done * group["lr_decay"]) * gradient / (total.sqrt() + group["eps"])

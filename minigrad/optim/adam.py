"""Adam, and AdamW, which decays the weights directly and not through the gradient. ops/update.py has the formula."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from minigrad.core import Tensor, apply
from minigrad.ops.update import adam
from minigrad.optim.group import Arguments, Group
from minigrad.optim.optimizer import Optimizer, refuse_differentiable


class Adam(Optimizer):
    """Divides a running mean of the gradient by the root of a running mean of its square."""

    _decoupled = False
    _reads = ("betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        refuse_differentiable(self, differentiable)
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad, "maximize": maximize}
        settings |= {"decoupled_weight_decay": True} if decoupled_weight_decay else {}
        super().__init__(params, {"lr": lr, **settings})

    def check(self, group: Mapping[str, Any]) -> None:
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers in [0, 1), got {group['betas']}")
        self._require_not_negative(group, "eps", "weight_decay")

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        shapes = {"step": (), "exp_avg": (shape := parameter.shape), "exp_avg_sq": shape}
        return shapes | {"max_exp_avg_sq": shape} if group.fixed("amsgrad") else shapes

    def update(self, weight: Tensor, gradient: Tensor, lr: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        old = [state["step"], state["exp_avg"], state["exp_avg_sq"]]
        old += [state["max_exp_avg_sq"]] if group.fixed("amsgrad") else []
        rates = group.tensors("betas", weight) if group.is_scheduled("betas") else []
        # An op's attributes are numbers, so the formula itself takes the settings that are arguments of a kernel.
        weight, *new = (partial(adam, Tensor) if type(group) is Arguments else partial(apply, "adam"))(
            *(weight, gradient, lr, *old),
            *([None] * (4 - len(old)) + rates if rates else ()),
            betas=None if rates else tuple(map(float, group["betas"])),
            eps=group.fixed("eps"),
            maximize=group.fixed("maximize"),
            decay=group.fixed("weight_decay"),
            decoupled=group.get("decoupled_weight_decay", self._decoupled),
        )
        for tensor, value in zip(old, new, strict=True):
            tensor.copy_(value)
        return weight


class AdamW(Adam):
    """Adam, with a weight decay that shrinks the weights directly and not through the gradient."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        refuse_differentiable(self, differentiable)
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

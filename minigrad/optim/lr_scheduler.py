"""Learning-rate schedules. `last_epoch` counts the calls of `step`, be they epochs or batches.

Most schedules change the rate that they find, so several can work on one optimizer, and a rate that is set by hand
carries on. LambdaLR, CosineAnnealingWarmRestarts and OneCycleLR compute it from the step number alone.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minigrad.optim.optimizer import Optimizer
from minigrad.optim.scheduler import ChainedScheduler, LRScheduler, SequentialLR

__all__ = [
    "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ExponentialLR",
    "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR", "PolynomialLR",
    "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip

_LRScheduler = LRScheduler
Factor = Callable[[int], float]


def _require(scheduler: LRScheduler, holds: bool, what: str, got: Any) -> None:
    if not holds:
        raise ValueError(f"{type(scheduler).__name__}: {what}, got {got!r}")


def _for_each_group(scheduler: LRScheduler, name: str, value: Any) -> list[Any]:
    count = len(scheduler.optimizer.param_groups)
    values = list(value) if isinstance(value, (list, tuple)) else [value] * count
    _require(scheduler, len(values) == count, f"{name} must be one value, or one for each of {count} groups", value)
    return values


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


# The user's own function


class _ByFunction(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1) -> None:
        self._attach(optimizer)
        self.lr_lambdas = _for_each_group(self, "lr_lambda", lr_lambda)
        _require(self, all(map(callable, self.lr_lambdas)), "lr_lambda must be a function", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """A function is not saved. The attributes of a callable object are."""
        saved = [None if inspect.isroutine(f) else dict(getattr(f, "__dict__", {})) for f in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": saved}

    def _load(self, name: str, value: Any) -> None:
        if name != "lr_lambdas":
            return super()._load(name, value)
        for function, attributes in zip(self.lr_lambdas, value, strict=False):
            if attributes:
                vars(function).update(attributes)


class LambdaLR(_ByFunction):
    """The initial rate times `lr_lambda(step)`."""

    def get_lr(self) -> list[float]:
        return [base * f(self.last_epoch) for base, f in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class MultiplicativeLR(_ByFunction):
    """The last rate times `lr_lambda(step)`."""

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        return [rate * f(self.last_epoch) for rate, f in zip(self._rates(), self.lr_lambdas, strict=False)]


# A factor on the initial rate


class _Scaling(LRScheduler):
    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def _change(self, step: int) -> float:
        """The factor at this step over the one before. A resumed optimizer's rate already has it."""
        before = self._factor(step - 1)
        return self._factor(step) / before if before and not self._is_initial else 1.0

    def get_lr(self) -> list[float]:
        change = self._change(self.last_epoch)
        return [rate * change for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self._factor(self.last_epoch) for base in self.base_lrs]


class StepLR(_Scaling):
    """Times `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        _require(self, step_size > 0, "step_size must be positive", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** (step // self.step_size)

    def _change(self, step: int) -> float:
        return 1.0 if step % self.step_size or step == 0 else self.gamma


class MultiStepLR(_Scaling):
    """Times `gamma` at each milestone."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** sum(milestone <= step for milestone in self.milestones)

    def _change(self, step: int) -> float:
        return self.gamma ** self.milestones.count(step)


class ExponentialLR(_Scaling):
    """Times `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma**step

    def _change(self, step: int) -> float:
        return 1.0 if self._is_initial else self.gamma


class ConstantLR(_Scaling):
    """Times `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        _require(self, 0 <= factor <= 1, "factor must be between 0 and 1", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1.0

    def _change(self, step: int) -> float:
        return self.factor if step == 0 else 1 / self.factor if step == self.total_iters else 1.0


class LinearLR(_Scaling):
    """A factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        _require(self, 0 < start_factor <= 1, "start_factor must be above 0 and at most 1", start_factor)
        _require(self, 0 <= end_factor <= 1, "end_factor must be between 0 and 1", end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return _linear(self.start_factor, self.end_factor, min(step / self.total_iters, 1) if self.total_iters else 0)

    def _change(self, step: int) -> float:
        return self.start_factor if step == 0 else super()._change(step)


class PolynomialLR(_Scaling):
    """The factor (1 - step / total_iters) ** power, down to zero."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        _require(self, total_iters > 0, "total_iters must be positive", total_iters)
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return max(1 - step / self.total_iters, 0.0) ** self.power


# Cosines


class CosineAnnealingLR(LRScheduler):
    """Half a cosine from the initial rate down to `eta_min` in `T_max` steps. After that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        _require(self, T_max > 0, "T_max must be positive", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        before, now = (_cosine(1, 0, step / self.T_max) for step in (self.last_epoch - 1, self.last_epoch))
        if before == 0:  # no factor leads up from the bottom
            pairs = zip(self._rates(), self.base_lrs, strict=False)
            return [rate + (base - self.eta_min) * now for rate, base in pairs]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half a cosine in `T_0` steps, then again from the top, each time `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _require(self, isinstance(T_0, int) and T_0 > 0, "T_0 must be a positive integer", T_0)
        _require(self, isinstance(T_mult, int) and T_mult > 0, "T_mult must be a positive integer", T_mult)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i, self.T_cur = T_0, last_epoch  # the length of this round, and the position in it
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: Any = None) -> None:
        """`epoch` may be a fraction, such as `epoch + batch / batches`."""
        if epoch is None:
            self.last_epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        else:
            _require(self, epoch >= 0, "epoch must not be negative", epoch)
            self.last_epoch, self.T_i = math.floor(epoch), self.T_0
            self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())


class OneCycleLR(LRScheduler):
    """Up from max_lr / div_factor to `max_lr`, then far down. The momentum, or Adam's first beta, does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        counts: list[Any] = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        whole = all(isinstance(count, int) and count > 0 for count in counts)
        _require(self, whole, "total_steps, or else epochs and steps_per_epoch, must be positive integers", counts)
        _require(self, 0 <= pct_start <= 1, "pct_start must be between 0 and 1", pct_start)
        _require(self, anneal_strategy in ("cos", "linear"), "anneal_strategy is 'cos' or 'linear'", anneal_strategy)
        can_cycle = not cycle_momentum or "betas" in optimizer.defaults or "momentum" in optimizer.defaults
        _require(self, can_cycle, "cycle_momentum needs an optimizer with momentum or betas", type(optimizer).__name__)
        self.total_steps, self.pct_start, self.three_phase = math.prod(counts), pct_start, three_phase
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        columns = [_for_each_group(self, name, value) for name, value in given.items()]
        for group, peak, low, high in zip(optimizer.param_groups, *columns, strict=True) if last_epoch == -1 else ():
            group.update(initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor)
            group.update({"base_momentum": low, "max_momentum": high} if cycle_momentum else {})
        super().__init__(optimizer, last_epoch)

    def _between(self, start: float, turn: float, end: float) -> float:
        """The present value of what goes from `start` to `turn` and on to `end`; in three phases, by way of `start`."""
        rise = self.pct_start * self.total_steps - 1
        points = [(0.0, start), (rise, turn), (self.total_steps - 1, end)]
        if self.three_phase:
            points.insert(2, (2 * rise, start))
        while len(points) > 2 and self.last_epoch > points[1][0]:
            del points[0]
        (first, a), (last, b) = points[:2]
        progress = (self.last_epoch - first) / (last - first) if last != first else 1
        return (_cosine if self.anneal_strategy == "cos" else _linear)(a, b, progress)

    def get_lr(self) -> list[float]:
        _require(self, self.last_epoch <= self.total_steps, f"it has {self.total_steps} steps", self.last_epoch)
        groups = self.optimizer.param_groups
        for group in groups if self.cycle_momentum else ():
            momentum = self._between(group["max_momentum"], group["base_momentum"], group["max_momentum"])
            if "betas" in self.optimizer.defaults:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum
        return [self._between(group["initial_lr"], group["max_lr"], group["min_lr"]) for group in groups]


class ReduceLROnPlateau(LRScheduler):
    """Times `factor` whenever a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        _require(self, mode in ("min", "max"), "mode is 'min' or 'max'", mode)
        _require(self, threshold_mode in ("rel", "abs"), "threshold_mode is 'rel' or 'abs'", threshold_mode)
        _require(self, factor < 1, "factor must be below 1", factor)
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = _for_each_group(self, "min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, (list, tuple)) else min_lr  # for groups that come later
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    def _is_better(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
        self.min_lrs = _for_each_group(self, "min_lr", floors)
        value, rates = float(metrics), self._rates()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if self._is_better(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lower = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs, strict=True)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lower, strict=True)]
        self._set_rates(rates)

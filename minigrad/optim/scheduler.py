"""What all learning-rate schedules share, and the two that combine others. lr_scheduler.py has the formulas.

A scheduler is plain Python that assigns each group's "lr". The group passes the number on to a tensor, so a compiled
step follows it.
"""

import bisect
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from minigrad.optim.group import check_rate
from minigrad.optim.optimizer import Optimizer


class LRScheduler:
    """Sets an optimizer's learning rates at each `step`. Subclasses write `get_lr`."""

    _is_initial = False  # is this the step that the constructor takes?

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise KeyError(f"{type(self).__name__}: resuming needs an 'initial_lr' in each of the optimizer's groups")
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: expected an optimizer, got {type(optimizer).__name__}")
        self.optimizer = optimizer

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            self._is_initial = False

    def get_lr(self) -> list[float]:
        """Compute each group's rate for the step number `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates after a jump to `last_epoch`, for a schedule whose `get_lr` builds on the present ones."""
        return self.get_lr()

    def step(self, epoch: Any = None) -> None:
        """Go on by one step, or jump to `epoch`."""
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        """Groups that were added after the scheduler was made may be left over."""
        rates = list(rates)
        for rate in rates:
            check_rate(rate)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._rates()

    def get_last_lr(self) -> list[float]:
        """Each group's rate, as the last `step` set it."""
        return list(self._last_lr)

    def _rewind(self) -> None:
        """Take back the constructor's step."""
        self.last_epoch -= 1

    def _take_over(self) -> None:
        """Start from the initial rates, whatever another scheduler has made of them."""
        self.step(0)

    def state_dict(self) -> dict[str, Any]:
        """The schedule's settings and position. The rates themselves are part of the optimizer's state."""
        return {name: copy.copy(value) for name, value in vars(self).items() if name != "optimizer"}

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        built_in = type(self).__module__.startswith("minigrad.")
        if missing := (self.state_dict().keys() if built_in else {"last_epoch"}) - state_dict.keys():
            raise ValueError(f"load_state_dict: the state is another scheduler's; it lacks {sorted(missing)}")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from the position in a `state_dict()`."""
        self._check_state(state_dict)
        for name, value in state_dict.items():
            self._load(name, value)

    def _load(self, name: str, value: Any) -> None:
        setattr(self, name, copy.copy(value))


class _Combination(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name}: got no schedulers")
        if not all(isinstance(x, LRScheduler) for x in schedulers):
            raise TypeError(f"{name}: expected a list of schedulers")
        if not all(hasattr(x, "base_lrs") or isinstance(x, _Combination) for x in schedulers):
            raise ValueError(f"{name}: ReduceLROnPlateau needs a metric, so it must be stepped by itself")
        self._attach(optimizer or schedulers[0].optimizer)
        if any(x.optimizer is not self.optimizer for x in schedulers):
            raise ValueError(f"{name}: the schedulers must all belong to the same optimizer")
        self._schedulers, self._last_lr = list(schedulers), self._rates()
        self._step_count, self._is_initial = 0, False

    def _reset_rates(self) -> None:
        self._set_rates([group["initial_lr"] for group in self.optimizer.param_groups])

    def _rewind(self) -> None:
        for scheduler in self._schedulers:
            scheduler._rewind()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [x.state_dict() for x in self._schedulers]}

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        if len(state_dict["_schedulers"]) != len(self._schedulers):
            raise ValueError(f"load_state_dict: the state is not that of {len(self._schedulers)} schedulers")
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler._check_state(state)

    def _load(self, name: str, value: Any) -> None:
        if name != "_schedulers":
            return super()._load(name, value)
        for scheduler, state in zip(self._schedulers, value, strict=True):
            scheduler.load_state_dict(state)


class SequentialLR(_Combination):
    """One scheduler after another. At each milestone the next one starts from the initial rates."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1 or list(milestones) != sorted(milestones):
            raise ValueError(f"SequentialLR: need {len(schedulers) - 1} milestones in rising order, got {milestones}")
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        self._reset_rates()
        self._rewind()
        schedulers[0]._initial_step()
        self._last_lr = self._rates()

    def _take_over(self) -> None:
        self.last_epoch = 0
        self._schedulers[0]._take_over()
        self._last_lr = self._rates()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        scheduler = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            scheduler._take_over()
        else:
            scheduler.step()
        self._last_lr = self._rates()


class ChainedScheduler(_Combination):
    """Several schedulers at once: each works on the rates that the one before it left."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers)
        self.last_epoch = 0

    def _take_over(self) -> None:
        self._reset_rates()
        for scheduler in self._schedulers:
            scheduler.last_epoch = -1
            scheduler._initial_step()
        self.last_epoch, self._last_lr = 0, self._rates()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()

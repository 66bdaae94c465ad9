"""A parameter group: a dict of settings that a compiled step follows.

A number that traced code reads is compiled in, so the trace is told, and another value means another plan. That
would not do for what a schedule changes at every step. Those numbers are also kept in 0-d tensors: the learning rate
always, and Adam's betas or SGD's momentum from their first assignment on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from minigrad.core import dtypes
from minigrad.core.device import Device
from minigrad.core.modes import Switch, modes
from minigrad.core.tensor import Tensor
from minigrad.functions import full


class Watched(dict[str, Any]):
    """A dict whose reads a compiled function checks before each call, and whose writes it repeats after."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        if modes.trace is not None:
            modes.trace.adopt(self)

    def __getitem__(self, name: str) -> Any:
        if modes.trace is not None:
            modes.trace.reads(self, self, name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        if modes.trace is not None:
            modes.trace.reads(self, self, name)
        return super().get(name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        if modes.trace is not None:
            modes.trace.writes(self, self, name)
        super().__setitem__(name, value)

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class Group(Watched):
    """An entry of `param_groups`."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self._tensors: dict[str, dict[tuple[Device, dtypes.DType], list[Tensor]]] = {}
        self._scheduled = Watched({"betas": False, "momentum": False})

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            check_rate(value)
            for parameter in self["params"] if modes.trace is not None else ():
                self.rate(parameter)  # made now, with the old number
        for tensors in self._tensors.get(name, {}).values():
            for tensor, number in zip(tensors, _numbers(name, value), strict=True):
                tensor.fill_(number)
        if name in self._scheduled:  # a momentum of 0 is another formula, and a trace's own numbers are constants
            self._scheduled[name] = modes.trace is None and bool(value)
        super().__setitem__(name, value)

    def load(self, entries: Mapping[str, Any]) -> None:
        """`update`, which is not taken for the start of a schedule."""
        steady = {name: False for name, scheduled in self._scheduled.items() if not scheduled}
        self.update(entries)
        self._scheduled.update(steady)

    def rate(self, parameter: Tensor) -> Tensor:
        """The learning rate as a tensor."""
        return self.tensors("lr", parameter)[0]

    def is_scheduled(self, name: str) -> bool:
        return self._scheduled[name]

    def tensors(self, name: str, parameter: Tensor) -> list[Tensor]:
        """A setting's numbers as tensors. For the betas they hold 1 - beta, as the op wants."""
        key = device, dtype = parameter.device, dtypes.widened(parameter.dtype)
        known = self._tensors.setdefault(name, {})
        if key not in known:
            with lasting_as_long_as(self):
                known[key] = [full((), number, device=device, dtype=dtype) for number in _numbers(name, self[name])]
        return known[key]


def _numbers(name: str, value: Any) -> list[float]:
    if name != "betas":
        return [float(value)]
    beta1, beta2 = value
    return [1 - float(beta1), 1 - float(beta2)]


def lasting_as_long_as(owner: object) -> Switch:
    """Tensors made in this block are real ones, unless their owner was itself made inside the trace."""
    return Switch() if modes.trace is not None and modes.trace.owns(owner) else Switch(trace=None)


def check_rate(value: Any) -> None:
    """It may be negative: a linear schedule often ends just below zero, after its last use."""
    if isinstance(value, Tensor):
        raise TypeError("lr must be a number. Set param_groups[i]['lr'] between steps; that does not recompile")
    if math.isnan(value):
        raise ValueError("lr must be a number, got nan")

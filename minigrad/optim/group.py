"""A parameter group: a dict of settings that a compiled step follows.

A schedule changes some numbers at every step. They are also kept in 0-d tensors, which is where the update reads
them: the learning rate always, and Adam's betas or SGD's momentum from their first assignment on. So a compiled step
can replay whatever they are, unless its Python looks at one. That is why a group reports each look.
"""

import math
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

from minigrad.base import dtypes
from minigrad.core import Device, Tensor
from minigrad.devices.kernels.multi_tensor import set_number
from minigrad.ops.functions import full
from minigrad.ops.update import rates_of
from minigrad.plugins import Tracer, is_tracing, untraced

_RATES = ("beta1", "share1", "log1", "beta2", "share2", "log2")


class Group(dict[str, Any]):
    """An entry of `param_groups`."""

    reported = ("lr", "betas", "momentum")  # the keys that a compiled function watches only once they are read

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self._tensors: dict[str, dict[tuple[Device, dtypes.DType], list[Tensor]]] = {}
        self._scheduled = {"betas": False, "momentum": False}

    def __getitem__(self, name: str) -> Any:
        if trace := Tracer.current():
            trace.reads(self, name)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if trace := Tracer.current():
            trace.reads(self, name)
        if name == "lr":
            check_rate(value)
            for parameter in self["params"] if is_tracing() and name in self and not self._tensors else ():
                self.rate(parameter)  # made now, so that the first compiled step has the ops of the later ones
        for tensors in self._tensors.get(name, {}).values():
            for tensor, number in zip(tensors, _numbers(name, value), strict=True):
                set_number(tensor, number)
        if name in self._scheduled:  # a momentum of 0 is another formula
            self._scheduled[name] = bool(value)
        super().__setitem__(name, value)

    def __iter__(self) -> Iterator[str]:
        """With this defined, `dict(group)` and `{**group}` go through __getitem__."""
        return super().__iter__()

    # dict's own methods would pass by the two above.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    __eq__, __ne__ = Mapping.__eq__, object.__ne__
    setdefault, update = MutableMapping.setdefault, MutableMapping.update

    # `group.fixed("eps")` is `group["eps"]` without a Python call. It is for the keys that are not `reported`.
    fixed = dict.__getitem__

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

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
        """A setting's numbers as tensors. For the betas they are the six rates that the op wants."""
        key = device, dtype = parameter.device, dtypes.widened(parameter.dtype)
        known = self._tensors.setdefault(name, {})
        if key not in known:
            with untraced():
                known[key] = [full((), number, device=device, dtype=dtype) for number in _numbers(name, self[name])]
        return known[key]

    def rest(self, name: str) -> Any:
        """1 minus a setting."""
        return 1 - self[name]

    def as_arguments(self, names: Collection[str]) -> dict[str, Any]:
        """These settings, as floats and flags under the names that `Arguments` knows."""
        given = {name: x for name, x in super().items() if name in names and name != "betas" and x is not None}
        found = {name: x if type(x) is bool else float(x) for name, x in given.items()}
        found |= {f"1 - {name}": float(1 - given[name]) for name in ("alpha", "dampening") if name in given}
        return found | dict(zip(_RATES, rates_of(self.fixed("betas")), strict=True)) if "betas" in names else found


class Arguments(dict[str, Any]):
    """Stands for a Group while an update is traced for its multi-tensor kernels. Its nonzero numbers are tensors."""

    fixed = dict.__getitem__

    def __missing__(self, name: str) -> None:
        return None

    def is_scheduled(self, name: str) -> bool:
        return name == "betas"

    def tensors(self, name: str, parameter: Tensor) -> list[Any]:
        return [self[rate] for rate in _RATES]

    def rest(self, name: str) -> Any:
        return self[f"1 - {name}"]


def _numbers(name: str, value: Any) -> list[float]:
    return rates_of(value) if name == "betas" else [float(value)]


def check_rate(value: Any) -> None:
    """It may be negative: a linear schedule often ends just below zero, after its last use."""
    if isinstance(value, Tensor):
        raise TypeError("lr must be a number. Set param_groups[i]['lr'] between steps; that does not recompile")
    if math.isnan(value):
        raise ValueError("lr must be a number, got nan")

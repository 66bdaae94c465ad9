"""What all optimizers share: parameter groups, state, and float32 master weights for halves.

An update is plain Tensor code for one parameter. The compiler fuses it and batches the parameters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from minigrad.core import dtypes
from minigrad.core.device import Device
from minigrad.core.modes import Scope, Switch, enable_grad, modes
from minigrad.core.tensor import Tensor
from minigrad.functions import full, zeros
from minigrad.nn.module import clear_gradients
from minigrad.ops.common import where, wide

STATE_VERSION = 1


class Group(dict[str, Any]):
    """An entry of `param_groups`. Setting "lr" also writes a tensor, which a compiled step reads at each call.

    A number that traced code reads from here is compiled in, so the trace is told.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self._rates: dict[tuple[Device, dtypes.DType], Tensor] = {}
        if modes.trace is not None:
            modes.trace.adopt(self)

    def __getitem__(self, name: str) -> Any:
        if modes.trace is not None:
            modes.trace.reads(self, self, name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            _check_rate(value)
            for parameter in self["params"] if modes.trace is not None else ():
                self.rate(parameter)  # made now, with the old number
            for rate in self._rates.values():
                rate.fill_(value)
        if modes.trace is not None:
            modes.trace.writes(self, self, name)
        super().__setitem__(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (dict(self),)

    def rate(self, parameter: Tensor) -> Tensor:
        key = device, dtype = parameter.device, dtypes.widened(parameter.dtype)
        if key not in self._rates:
            with _lasting_as_long_as(self):
                self._rates[key] = full((), self["lr"], device=device, dtype=dtype)
        return self._rates[key]


def _lasting_as_long_as(owner: object) -> Switch:
    """Tensors made in this block are real ones, unless their owner was itself made inside the trace."""
    return Switch() if modes.trace is not None and modes.trace.owns(owner) else Switch(trace=None)


def _check_rate(value: Any) -> None:
    if isinstance(value, Tensor):
        raise TypeError("lr must be a number. Set param_groups[i]['lr'] between steps; that does not recompile")
    if not value >= 0:
        raise ValueError(f"lr must not be negative, got {value}")


class Optimizer:
    """Subclasses write `initial_state` and `update`."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, (Tensor, set)):
            raise TypeError(f"{type(self).__name__}: params must be a list or iterator of tensors, or of dicts")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        if modes.trace is not None:
            modes.trace.adopt(self)
        given = list(params)
        if not given:
            raise ValueError(f"{type(self).__name__}: got no parameters")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def check(self, group: Mapping[str, Any]) -> None:
        """Raise ValueError for settings that make no sense."""

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor of state. They start at zero."""
        return {}

    def update(self, weight: Tensor, gradient: Tensor, lr: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        """Write the new state, and return the new weight. Halves arrive as float32."""
        raise NotImplementedError

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        for parameter in params:
            if not isinstance(parameter, Tensor) or not parameter.is_leaf or parameter.dtype.is_complex:
                raise TypeError(f"{type(self).__name__}: parameters must be real leaf tensors")
        everything = [*params, *self._parameters()]
        if len(set(everything)) != len(everything):
            raise ValueError(f"{type(self).__name__}: a parameter is listed more than once")
        group = Group({**self.defaults, **param_group, "params": params})
        _check_rate(group["lr"])
        self.check(group)
        self.param_groups.append(group)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient."""
        loss = enable_grad(closure)() if closure else None
        with _lasting_as_long_as(self):  # the user may have put a plain dict there
            self.param_groups[:] = [group if isinstance(group, Group) else Group(group) for group in self.param_groups]
        name = type(self).__name__
        with Switch(grad=False, autocast=(), within=name, scope=(*modes.scope, Scope(name))):
            for group in self.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        self._step(parameter, gradient, group)
        if modes.trace is not None:
            modes.trace.reads(self, vars(self), "state")
            modes.trace.reads(self, vars(self), "param_groups")
        return loss

    def _step(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        state, weight = self._state_of(parameter, group), wide(parameter)
        if parameter.dtype in dtypes.HALVES:
            # A master weight that no longer rounds to the parameter means someone else has written there.
            weight = where(state["master"].to(parameter.dtype) == parameter, state["master"], weight)
        weight = self.update(weight, wide(gradient), group.rate(parameter), state, group)
        if parameter.dtype in dtypes.HALVES:
            state["master"].copy_(weight)
        parameter.copy_(weight)

    def _shapes(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        master = {"master": parameter.shape} if parameter.dtype in dtypes.HALVES else {}
        return self.initial_state(parameter, group) | master

    def _state_of(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """State is made at the first step, and follows the parameter to another device or dtype."""
        state, dtype, device = self.state.setdefault(parameter, {}), dtypes.widened(parameter.dtype), parameter.device
        for name, shape in self._shapes(parameter, group).items():
            if name not in state or state[name].meta[1:] != (dtype, device):
                with _lasting_as_long_as(self):
                    known = state[name] if name in state else zeros(shape, dtype=dtype, device=device)
                    state[name] = known.to(device, dtype)
        return state

    def state_dict(self) -> dict[str, Any]:
        """Parameters are numbered in order, as in PyTorch. The tensors follow later steps."""
        numbers = {parameter: i for i, parameter in enumerate(self._parameters())}
        return {
            "version": STATE_VERSION,
            "state": {numbers[p]: {name: x.detach() for name, x in state.items()} for p, state in self.state.items()},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """If anything is wrong, nothing is changed."""
        if state_dict.get("version", STATE_VERSION) > STATE_VERSION:
            raise ValueError(f"load_state_dict: version {state_dict['version']} needs a newer minigrad")
        saved_groups = state_dict["param_groups"]
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("load_state_dict: the saved groups do not have the sizes of this optimizer's")
        groups, state = [], {}
        for own, saved in zip(self.param_groups, saved_groups, strict=True):
            if missing := self.defaults.keys() - saved.keys():
                raise ValueError(f"load_state_dict: the state is another optimizer's; it lacks {sorted(missing)}")
            groups.append(group := Group({**saved, "params": own["params"]}))
            _check_rate(group["lr"])
            self.check(group)
            for parameter, number in zip(own["params"], saved["params"], strict=True):
                if tensors := state_dict["state"].get(number):
                    shapes = self._shapes(parameter, group)
                    if wrong := [name for name, x in tensors.items() if x.shape != shapes.get(name, x.shape)]:
                        raise ValueError(f"load_state_dict: {wrong} of parameter {number} do not fit {parameter.shape}")
                    state[parameter] = {name: x.detach().clone() for name, x in tensors.items()}
        for own, group in zip(self.param_groups, groups, strict=True):
            own.update(group)
        self.state = defaultdict(dict, state)

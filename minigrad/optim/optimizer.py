"""What all optimizers share: parameter groups, state, and float32 master weights for 16-bit floats.

An update is plain Tensor code for one parameter. In a compiled step, the compiler fuses it and batches the parameters.
In eager mode, a built-in update becomes multi-tensor kernels, which change all the parameters where they lie.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import Any

from minigrad.autograd.grad_mode import enable_grad
from minigrad.base import Scope, dtypes
from minigrad.core import Switch, Tensor, modes
from minigrad.devices.kernels.multi_tensor import at_once, by_kind
from minigrad.nn.module import clear_gradients
from minigrad.ops.common import where, wide
from minigrad.ops.functions import zeros
from minigrad.optim.group import Arguments, Group, check_rate
from minigrad.plugins import is_tracing, untraced, warn

STATE_VERSION = 1


class Optimizer:
    """Updates parameters from their gradients. Subclasses write `initial_state` and `update`, or a whole `step`.

    The built-in optimizers take PyTorch's `foreach`, `capturable` and `fused` as hints, which change nothing.
    """

    _reads: tuple[str, ...] = ()  # the settings that a built-in `update` reads, beside lr. A group may hold other keys.

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, (Tensor, set)):
            raise TypeError(f"{type(self).__name__}: params must be a list or iterator of tensors, or of dicts")
        if not isinstance(params, Iterable) and callable(params):  # a module, or its method
            raise TypeError(f"{type(self).__name__}: params must be tensors, such as model.parameters() gives")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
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
        """Write the new state, and return the new weight. 16-bit floats arrive as float32."""
        raise NotImplementedError(f"{type(self).__name__} must define update() or step()")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters with settings of their own. "params" holds tensors, or pairs of a name and a tensor."""
        name = type(self).__name__
        if not isinstance(param_group, Mapping) or isinstance(given := param_group["params"], set):
            raise TypeError(f"{name}: a group must be a dict, whose 'params' are in a fixed order")
        pairs = [x if isinstance(x, tuple) else (None, x) for x in ([given] if isinstance(given, Tensor) else given)]
        names: dict[Tensor, str | None] = {}
        for label, parameter in pairs:
            if not isinstance(parameter, Tensor) or not parameter.is_leaf or parameter.dtype.is_complex:
                raise TypeError(f"{name}: parameters must be real leaf tensors")
            names.setdefault(parameter, label)
        if not names.keys().isdisjoint(self._parameters()):
            raise ValueError(f"{name}: a parameter is in more than one group")
        named = {label is not None for label in names.values()}
        if len(named | {"param_names" in group for group in self.param_groups if group["params"]}) > 1:
            raise ValueError(f"{name}: either all parameters have names, or none")
        if len(names) < len(pairs):
            warn(f"{name}: a parameter is listed more than once; it is stepped once", stacklevel=3)
        group = Group({**self.defaults, **param_group, "params": list(names)})
        if True in named:
            group["param_names"] = list(names.values())
        self._check_group(group)
        self._require_not_negative(group, *{"lr"} & group.keys())
        self.param_groups.append(group)

    def _check_group(self, group: Group) -> None:
        if "lr" in group:
            check_rate(group["lr"])
        self.check(group)

    def _require_not_negative(self, group: Mapping[str, Any], *names: str) -> None:
        for name in names:
            if not group[name] >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must not be negative, got {group[name]}")

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's gradient: to None, or else to zeros."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient."""
        loss = enable_grad(closure)() if closure else None
        self._convert_groups()
        name = type(self).__name__
        with Switch(grad=False, autocast=(), within=name, scope=(*modes.scope, Scope(name))):
            for group in self.param_groups:
                parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
                if not is_tracing() and is_built_in(self.initial_state, self.update):
                    kinds = ([parameters[i] for i in rows] for rows in by_kind(parameters))
                    parameters = [p for alike in kinds if not self._step_at_once(alike, group) for p in alike]
                for p in parameters:
                    self._step_parameter(p, p.grad, group.rate(p), self._state_of(p, group), group)
        return loss

    def _convert_groups(self) -> None:
        """The user may have put a plain dict among them."""
        self.param_groups[:] = [group if isinstance(group, Group) else Group(group) for group in self.param_groups]

    def _make_state(self) -> None:
        """Make now what `step` would make, for each parameter that has a gradient."""
        self._convert_groups()
        for group in self.param_groups if type(self).update is not Optimizer.update else ():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._state_of(parameter, group)

    def _step_at_once(self, parameters: list[Tensor], group: Group) -> bool:
        """Step parameters of one dtype and device by multi-tensor kernels. Returns False if that cannot be done."""
        names = self._shapes(parameters[0], group).keys()
        self._state_of(parameters[0], group)  # which may convert it. Others that need that are then stepped one by one.
        states = [x if names <= (x := self.state.get(p, {})).keys() else self._state_of(p, group) for p in parameters]

        def step(parameter: Tensor, gradient: Tensor, *state: Tensor, lr: Tensor, **settings: Any) -> None:
            self._step_parameter(parameter, gradient, lr, dict(zip(names, state, strict=True)), Arguments(settings))

        columns: list[Any] = [
            parameters,
            [p._grad for p in parameters],
            *([state[name] for state in states] for name in names),
        ]
        settings = {"lr": group.rate(parameters[0]), **group.as_arguments(self._reads)}
        return at_once(type(self).__name__, type(self), step, columns, settings)

    def _step_parameter(self, parameter: Tensor, gradient: Tensor, lr: Tensor, state: Any, group: Any) -> None:
        weight = wide(parameter)
        if has_master := weight is not parameter:
            # A master weight that no longer rounds to the parameter means someone else has written there.
            weight = where(state["master"].to(parameter.dtype) == parameter, state["master"], weight)
        weight = self.update(weight, wide(gradient), lr, state, group)
        if has_master:
            state["master"].copy_(weight)
        parameter.copy_(weight)

    def _shapes(self, parameter: Tensor, group: Group) -> dict[str, tuple[int, ...]]:
        master = {"master": parameter.shape} if parameter.dtype in dtypes.FLOATS16 else {}
        return self.initial_state(parameter, group) | master

    def _state_of(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """State is made at the first step, and follows the parameter to another device or dtype."""
        state, (_, dtype, device) = self.state.setdefault(parameter, {}), parameter.meta
        dtype = dtypes.widened(dtype)
        for name, shape in self._shapes(parameter, group).items():
            if name not in state or state[name].meta[1:] != (dtype, device):
                with untraced():  # so that the first compiled step has the ops of the later ones
                    known = state[name] if name in state else zeros(shape, dtype=dtype, device=device)
                    state[name] = known.to(device, dtype)
        return state

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups. Parameters are numbered in order, as in PyTorch. The tensors follow later steps."""
        numbers = {parameter: i for i, parameter in enumerate(self._parameters())}
        return {
            "version": STATE_VERSION,
            "state": {numbers.get(p, p): _map_tensors(Tensor.detach, state) for p, state in self.state.items()},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over the state and settings of a `state_dict()`. If anything is wrong, nothing is changed."""
        if state_dict.get("version", STATE_VERSION) > STATE_VERSION:
            raise ValueError(f"load_state_dict: version {state_dict['version']} needs a newer minigrad")
        if missing := {"state", "param_groups"} - state_dict.keys():
            raise ValueError(f"load_state_dict: this is no optimizer's state; it lacks {sorted(missing)}")
        saved_groups = state_dict["param_groups"]
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("load_state_dict: the saved groups do not have the sizes of this optimizer's")
        groups = []
        named = {key: x for key, x in state_dict["state"].items() if isinstance(key, str)}  # of no one parameter
        state = _map_tensors(_snapshot, named)
        for own, saved in zip(self.param_groups, saved_groups, strict=True):
            if type(self).__setstate__ is Optimizer.__setstate__:  # or else that may still add them
                self._require_settings(saved)
            groups.append(Group({**saved, "params": own["params"]}))
            self._check_group(group := Group({**self.defaults, **groups[-1]}))
            for parameter, number in zip(own["params"], saved["params"], strict=True):
                if entries := state_dict["state"].get(number):
                    state[parameter] = self._loaded(entries, parameter, number, group)
        self._convert_groups()
        before = self.state, self.param_groups
        try:
            self.__setstate__({"state": defaultdict(dict, state), "param_groups": groups})
            groups = self.param_groups
            for group in groups:
                self._require_settings(group)
        except BaseException:
            self.state = before[0]
            raise
        finally:
            self.param_groups = before[1]  # a compiled step and a scheduler hold these very groups
        for own, group in zip(self.param_groups, groups, strict=True):
            own.load(group)

    def _require_settings(self, group: Mapping[str, Any]) -> None:
        if missing := self.defaults.keys() - group.keys():
            raise ValueError(f"load_state_dict: the state is another optimizer's; it lacks {sorted(missing)}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading ends here, so that a subclass can bring an older state up to date."""
        vars(self).update(state)

    def _loaded(self, entries: Mapping[str, Any], parameter: Tensor, number: int, group: Group) -> dict[str, Any]:
        """A copy of one parameter's saved state, on its device."""
        shapes = self._shapes(parameter, group)
        if wrong := [name for name, x in entries.items() if name in shapes and getattr(x, "shape", 0) != shapes[name]]:
            raise ValueError(f"load_state_dict: {wrong} of parameter {number} do not fit {parameter.shape}")
        return _map_tensors(lambda x: _snapshot(x).to(parameter.device), dict(entries))

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for i, group in enumerate(self.param_groups):
            lines += [f"Parameter Group {i}", *(f"    {key}: {group[key]}" for key in sorted(group) if key != "params")]
        return "\n".join([*lines, ")"])


def is_built_in(*methods: Any) -> bool:
    """Are these methods the library's own? Then they only write tensors. Anyone else's Python may do more."""
    return all(isinstance(x, MethodType) and x.__func__.__globals__["__package__"] == __package__ for x in methods)


def refuse_differentiable(optimizer: Optimizer, differentiable: bool) -> None:
    if differentiable:
        raise ValueError(f"{type(optimizer).__name__}: differentiable=True is not supported")


def _snapshot(x: Tensor) -> Tensor:
    return x.detach().clone()


def _map_tensors(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    """A subclass may keep numbers and lists in its state too."""
    if isinstance(x, dict):
        return {key: _map_tensors(function, item) for key, item in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_map_tensors(function, item) for item in x)
    return function(x) if isinstance(x, Tensor) else x

"""Module: a tree of parameters, buffers and submodules (see tree.py) that can be called, saved and moved."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from minigrad.core import dtypes
from minigrad.core.device import Device
from minigrad.core.hooks import RemovableHandle
from minigrad.core.missing import type_name
from minigrad.core.modes import Scope, modes, no_grad, warn
from minigrad.core.tensor import Tensor
from minigrad.functions import Where, zeros_like
from minigrad.nn.hooks import Hooked, call_with_hooks
from minigrad.nn.tree import Tree


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def _in_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method's ops are noted as the module's. `__call__`, `forward` and `super().forward` share one Scope."""

    @functools.wraps(method)
    def wrapper(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = modes.scope
        try:
            if not (outer and outer[-1].module and outer[-1].module() is self):
                modes.scope = (*outer, Scope(type(self).__name__, weakref.ref(self), vars(self).get("_attribute", "")))
            return method(self, *args, **kwargs)
        finally:
            modes.scope = outer

    return wrapper


class Module(Hooked):
    """Subclass it, assign layers and Parameters in `__init__`, and write `forward`."""

    training: bool
    _load_hooks: tuple[tuple[Callable[..., Any], bool], ...] = ()  # does each take the module too?

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(training=True, _hooks=())

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if inspect.isfunction(forward := vars(cls).get("forward")):
            cls.forward = _in_scope(forward)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    @_in_scope
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    # The whole tree at once

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    # State

    def _state(self) -> dict[str, Tensor]:
        return dict(self._tensors(Tree._own_state, "", recurse=True, remove_duplicate=False))

    def state_dict(
        self, *, destination: dict[str, Tensor] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """The entries follow the module's later values; `clone()` them for a snapshot."""
        state = {} if destination is None else destination
        state.update({prefix + name: x if keep_vars else x.detach() for name, x in self._state().items()})
        return state

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, state_dict, prefix, metadata, strict, missing, unexpected, errors)` may edit what is loaded."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        """The older spelling, which models call on themselves."""
        entry, owner = (hook, with_module), _uncompiled(self)
        owner._load_hooks += (entry,)
        return RemovableHandle(
            lambda: setattr(owner, "_load_hooks", tuple(other for other in owner._load_hooks if other is not entry))
        )

    @no_grad
    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy values in; with `assign`, share them, dtype and device too. If anything is wrong, nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict of tensors, got {type(state_dict).__name__}")
        state_dict, keys = dict(state_dict), IncompatibleKeys([], [])
        problems: list[str] = []
        for path, member in self.named_modules(remove_duplicate=False):
            module = _uncompiled(member)
            for hook, with_module in module._load_hooks:
                hook(*[module] * with_module, state_dict, path and f"{path}.", {}, True, *keys, problems)
        own = self._state()
        keys.missing_keys.extend(name for name in own if name not in state_dict)
        keys.unexpected_keys.extend(name for name in state_dict if name not in own)
        problems += [
            f"{label} {names}" for label, names in zip(("missing", "unexpected"), keys, strict=True) if strict and names
        ]
        given = {name: state_dict[name] for name in own if name in state_dict}
        for name, value in given.items():
            if not isinstance(value, Tensor) or value.shape != own[name].shape:
                got = value.shape if isinstance(value, Tensor) else type_name(value)
                problems.append(f"{name!r} must be a minigrad tensor of shape {own[name].shape}, got {got}")
            elif assign and own[name].requires_grad and value.dtype.category < dtypes.FLOATING:
                problems.append(f"{name!r} requires grad, so it must be floating-point, got {value.dtype}")
        if problems:
            raise RuntimeError(f"load_state_dict: {'; '.join(problems)}")
        if assign:
            for name, value in given.items():
                own[name].data, own[name].grad = value, None
            return keys
        if any(value.device.holds_data and not own[name].device.holds_data for name, value in given.items()):
            warn("load_state_dict: the meta device keeps no values; pass assign=True", stacklevel=3)
        for name, value in [(name, value.to(own[name]).clone()) for name, value in given.items()]:
            own[name].copy_(value)
        return keys

    def extra_repr(self) -> str:
        """What `repr` shows beside the children. By default, a childless module's plain settings."""
        settings = {} if any(True for _ in self.children()) else vars(self)
        shown = (int, float, str, tuple)
        return ", ".join(
            f"{k}={v!r}" for k, v in settings.items() if k[0] != "_" and k != "training" and isinstance(v, shown)
        )

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._members.items() if isinstance(child, Module)]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        lines = "\n".join([*self.extra_repr().splitlines(), *children])
        return f"{type(self).__name__}(\n  " + lines.replace("\n", "\n  ") + "\n)"

    # Conversions. They come last because their names hide Python's types in the rest of the class.

    @no_grad
    def _convert(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Each tensor stays the same object, so ties hold and optimizers still know it."""
        tensors = [*self.parameters(recurse), *self.buffers(recurse)]
        converted = [(convert(x), None if x.grad is None else convert(x.grad)) for x in tensors]
        for tensor, (value, gradient) in zip(tensors, converted, strict=True):
            tensor.data, tensor.grad = value, gradient
        return self

    def to(self, *targets: Any, **named: Any) -> Self:
        """Move or cast in place, with Tensor.to's arguments. Only floating-point tensors change dtype."""

        def convert(tensor: Tensor) -> Tensor:
            moved = tensor.to(*targets, **named)
            if tensor.dtype.category < dtypes.FLOATING:
                return tensor.to(moved.device)
            if moved.dtype.category < dtypes.FLOATING:
                raise TypeError(f"Module.to: dtype must be floating-point, got {moved.dtype}")
            return moved

        return self._convert(convert)

    def to_empty(self, *, device: Where, recurse: bool = True) -> Self:
        """Move without the values, which become zeros. It is the way off the meta device."""
        return self._convert(lambda tensor: zeros_like(tensor, device=device), recurse)

    def type(self, dst_type: dtypes.DType) -> Self:
        """Cast every tensor, the integer ones too."""
        if dtypes.checked("Module.type", dst_type).category < dtypes.FLOATING:
            raise TypeError(f"Module.type: dtype must be floating-point, got {dst_type}")
        return self._convert(lambda tensor: tensor.to(dst_type))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | str | Device | None = None) -> Self:
        name = "cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else str(device)
        if not name.startswith("cuda"):
            raise ValueError(f"Module.cuda: expected a CUDA device, got {name!r}")
        return self.to(name)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)


def _uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def clear_gradients(parameters: Any, set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad = (parameter.grad.detach() if parameter.grad.requires_grad else parameter.grad).zero_()

"""Module: a tree of parameters, buffers and submodules (tree.py) that can be called, moved and saved (state.py)."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Self, TypeVar

from minigrad.autograd.grad_mode import no_grad
from minigrad.base import Scope, dtypes
from minigrad.core import Device, Tensor, modes
from minigrad.devices.kernels.multi_tensor import for_each
from minigrad.nn.hooks import call_with_hooks
from minigrad.nn.state import Stateful
from minigrad.ops.functions import Where, zeros_like
from minigrad.plugins import known_device

M = TypeVar("M", bound="Module")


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


class Module(Stateful):
    """Subclass it, assign layers and Parameters in `__init__`, and write `forward`."""

    training: bool

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(training=True, _hooks=())

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if inspect.isfunction(forward := vars(cls).get("forward")):
            cls.forward = _in_scope(forward)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes. Call the module itself, `model(x)`, so that its hooks run too."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    @_in_scope
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    # The whole tree at once

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every submodule. Dropout and batch norm look at it."""
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every submodule, children first, and then on this module."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's gradient: to None, or else to zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze every parameter with False, or train them again with True."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def extra_repr(self) -> str:
        """What `repr` shows beside the children. By default, a childless module's plain settings."""
        settings = {} if any(True for _ in self.children()) else vars(self)
        shown = {k: v for k, v in settings.items() if k[0] != "_" and k != "training"}
        return ", ".join(f"{k}={v!r}" for k, v in shown.items() if isinstance(v, (int, float, str, tuple)))

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._members.items() if isinstance(child, Module)]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        lines = "\n".join([*self.extra_repr().splitlines(), *children])
        return f"{type(self).__name__}(\n  " + lines.replace("\n", "\n  ") + "\n)"

    # Conversions. They come last because their names hide Python's types in the rest of the class.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every conversion comes here. Each Parameter stays the same object, so ties hold and optimizers know it."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for parameter in self.parameters(recurse=False):
            with no_grad():
                parameter.data = fn(parameter)
                if parameter.grad is not None:
                    parameter.grad.data = fn(parameter.grad)
        for name, buffer in self._tensors("buffers", "", recurse=False, distinct=False):
            self._members[name] = fn(buffer)  # whoever else holds the old one keeps it as it is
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

        return _convert(self, convert)

    def to_empty(self, *, device: Where, recurse: bool = True) -> Self:
        """Move without the values, which become zeros. It is the way off the meta device."""
        return _convert(self, lambda tensor: zeros_like(tensor, device=device), recurse)

    def type(self, dst_type: dtypes.DType) -> Self:
        """Cast every tensor, the integer ones too."""
        if dtypes.checked("Module.type", dst_type).category < dtypes.FLOATING:
            raise TypeError(f"Module.type: dtype must be floating-point, got {dst_type}")
        return _convert(self, lambda tensor: tensor.to(dst_type))

    def cpu(self) -> Self:
        """Move the parameters and buffers to the CPU."""
        return Module.to(self, "cpu")

    def cuda(self, device: int | str | Device | None = None) -> Self:
        """Move the parameters and buffers to the GPU."""
        if (found := known_device("cuda" if device is None else device)).type != "cuda":
            raise ValueError(f"Module.cuda: expected a CUDA device, got {str(device)!r}")
        return Module.to(self, found)

    def half(self) -> Self:
        """Cast the floating-point parameters and buffers to float16."""
        return Module.to(self, dtypes.float16)

    def bfloat16(self) -> Self:
        """Cast the floating-point parameters and buffers to bfloat16."""
        return Module.to(self, dtypes.bfloat16)

    def double(self) -> Self:
        """Cast the floating-point parameters and buffers to float64."""
        return Module.to(self, dtypes.float64)

    def float(self) -> Self:
        """Cast the floating-point parameters and buffers to float32."""
        return Module.to(self, dtypes.float32)


def _convert(module: M, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
    """A buffer that several modules hold is converted once, so that they still share it."""
    holders = Counter(id(buffer) for _, buffer in module.named_buffers(remove_duplicate=False))
    shared = {id(x): (x, convert(x)) for x in module.buffers(recurse) if holders[id(x)] > 1}

    def fn(tensor: Tensor) -> Tensor:
        return shared[id(tensor)][1] if id(tensor) in shared else convert(tensor)

    return module._apply(fn) if recurse else module._apply(fn, recurse=False)


def clear_gradients(parameters: Any, set_to_none: bool) -> None:
    gradients = []
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif (gradient := parameter.grad) is not None:
            gradients.append(gradient.detach() if gradient.requires_grad else gradient)
            parameter.grad = gradients[-1]
    for_each(_zero_gradient, gradients)


def _zero_gradient(gradient: Tensor) -> None:
    gradient.fill_(0)

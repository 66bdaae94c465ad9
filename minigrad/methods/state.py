"""A tensor's place on the tape, reading its data into Python, and copying it."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from minigrad.autograd import gradients, hooks
from minigrad.base import dtypes
from minigrad.core import Node, Tensor, aliasing
from minigrad.memory import ties
from minigrad.memory.backing import origin
from minigrad.memory.in_place import with_own_data
from minigrad.memory.static import steady_data
from minigrad.methods.publish import extends_tensor
from minigrad.plugins import Tracer


@extends_tensor
class State:
    """The methods that call no op."""

    # The tape

    @property
    def requires_grad(self: Tensor) -> bool:
        """Do ops on it go on the tape?"""
        return self._now(reads=False)._edge is not None

    @requires_grad.setter
    def requires_grad(self: Tensor, wanted: bool) -> None:
        x = self._now(reads=False)
        if wanted and x._edge is None:
            if x.dtype.category < dtypes.FLOATING:
                raise TypeError(f"only floating-point and complex tensors can require grad, got {x.dtype}")
            if x._view is not None:
                ties.tie(x, x)
            x._become_leaf()
        elif not wanted:
            if not x.is_leaf:
                raise RuntimeError("requires_grad can only be switched off on a leaf; use detach()")
            x._edge = None

    def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
        """Set `requires_grad`, and return the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self: Tensor) -> Node | None:
        """The tape's Node for the op that made it, or None for a leaf."""
        edge = self._now(reads=False)._edge
        return edge.node if edge is not None and edge.node.op is not None else None

    @property
    def is_leaf(self: Tensor) -> bool:
        """Is it not the result of a taped op? Only a leaf gets a `.grad` without being asked."""
        return self.grad_fn is None

    def backward(
        self: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Add this tensor's gradient to the `.grad` of every leaf that it depends on, or only to that of `inputs`."""
        gradients.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> hooks.RemovableHandle:
        """Call `hook` with this tensor's whole gradient in each backward pass. A result replaces the gradient."""
        return hooks.register(self._now(), "gradient", hook, "register_hook")

    def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> hooks.RemovableHandle:
        """Call `hook` with this leaf whenever `backward()` has added to its `.grad`."""
        if not self.is_leaf:
            raise RuntimeError("register_post_accumulate_grad_hook: only a leaf accumulates a gradient")
        return hooks.register(self._now(), "accumulated", hook, "register_post_accumulate_grad_hook")

    def retain_grad(self: Tensor) -> None:
        """Let backward fill `.grad`, although this tensor is not a leaf."""
        x = self._now()
        if x._edge is None or not (x.is_leaf or x.retains_grad):
            hooks.register(x, "retain", hooks.Retainer(x), "retain_grad")

    @property
    def retains_grad(self: Tensor) -> bool:
        """Was `retain_grad` called?"""
        x = self._now()
        functions = (hook.function for hook in hooks.on(x._edge))
        return any(isinstance(f, hooks.Retainer) and f.tensor() is x for f in functions)

    def detach(self: Tensor) -> Tensor:
        """A tensor with the same memory that is not on the tape."""
        return aliasing.detach(self)

    @property
    def data(self: Tensor) -> Tensor:
        """`detach()`. Assigning to it gives the tensor other memory, and leaves its place on the tape."""
        return self.detach()

    @data.setter
    def data(self: Tensor, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"data must be a tensor, got {type(other).__name__}")
        x, other = self._now(reads=False), other._now(reads=False)
        if x._edge is not None and other.dtype.category < dtypes.FLOATING:
            raise TypeError(f"the data of a tensor that requires grad must be floating-point, got {other.dtype}")
        if x._view and other._view and x._view.cell is other._view.cell and x._view.steps is other._view.steps:
            return  # the end of `view.data -= ...`
        if other._view is not None:
            ties.tie(x, other)
        else:
            x._cell, x._view, x._layout = other._cell, None, other._layout

    # Reading the data

    def _array(self: Tensor, wanted_for: str) -> Any:
        value = self._now()._cell.value
        return steady_data(trace.with_data(value, wanted_for) if (trace := Tracer.current()) else value)

    def _host(self: Tensor, wanted_for: str) -> np.ndarray:
        return self.device.to_numpy(self._array(wanted_for))

    def _number(self: Tensor, wanted_for: str) -> Any:
        if self.numel() != 1:
            raise ValueError(f"{wanted_for} needs a tensor of one element, got shape {self.shape}")
        return _printable(self._host(wanted_for)).item()

    def tolist(self: Tensor) -> Any:
        """The elements as nested lists of Python numbers."""
        return _printable(self._host("tolist()")).tolist()

    def item(self: Tensor) -> Any:
        """The only element, as a Python number."""
        return self._number("item()")

    def __bool__(self: Tensor) -> bool:
        return bool(self._number("a branch on a tensor"))

    def __int__(self: Tensor) -> int:
        return int(self._number("int()"))

    def __float__(self: Tensor) -> float:
        return float(self._number("float()"))

    def __index__(self: Tensor) -> int:
        if self.dtype.category > dtypes.INTEGER:
            raise TypeError(f"only an integer tensor can be used as an index, got {self.dtype}")
        return int(self._number("a tensor used as a size or position"))

    def __format__(self: Tensor, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self: Tensor) -> str:
        if (trace := Tracer.current()) and (text := trace.text_of(self._now())):
            return text
        if trace or not self.device.holds_data:
            return f"tensor(<{self.meta}>, device='{self.device}')"
        parts = [np.array2string(_printable(self._host("repr")), precision=4, separator=", ", prefix="tensor(")]
        if self.device.type != "cpu":
            parts.append(f"device='{self.device}'")
        if self.dtype not in dtypes.DEFAULTS:
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
        return f"tensor({', '.join(parts)})"

    def __copy__(self: Tensor) -> Any:
        """Another leaf with the same memory."""
        return self._leaf_over(self)

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Any:
        """Tensors that share memory and are copied together still share it."""
        base, steps = origin(self._now())
        if id(base._cell) not in memo:
            whole = with_own_data(base.detach())
            whole._layout = base._layout
            memo[id(base._cell)] = whole, base._cell  # holding the Cell keeps its id from being used again
        whole = memo[id(base._cell)][0]
        result = self._leaf_over(aliasing.replay(whole, steps) if steps else whole)
        result.grad = None if (gradient := self.grad) is None else gradient.detach().clone()
        return result

    def _leaf_over(self: Tensor, data: Any) -> Any:
        if not self.is_leaf:
            raise RuntimeError("only leaves can be copied; use clone(), or detach the tensor first")
        result = type(self)._of(self._now()._cell.value, None)
        result.data = data
        return result.requires_grad_(self.requires_grad)

    def __reduce__(self: Tensor) -> NoReturn:
        raise TypeError("tensors do not pickle; store the arrays from .numpy(), for instance with safetensors")


def _printable(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == dtypes.bfloat16.numpy else array

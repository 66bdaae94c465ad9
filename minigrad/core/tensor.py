"""The state of a Tensor: which value it points at, and where its gradient goes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from minigrad.base import dtypes
from minigrad.base.layout import Layout
from minigrad.base.meta import Meta
from minigrad.core import aliasing, hooks, ties
from minigrad.core import backward as autograd
from minigrad.core.device import Device
from minigrad.core.modes import modes
from minigrad.core.tape import Edge, Node
from minigrad.core.value import Cell

if TYPE_CHECKING:
    from minigrad.methods import Methods
else:
    Methods = object


class Tensor(Methods):
    """An n-dimensional array that records how it was computed. Make one with `mg.tensor`."""

    __slots__ = ("__dict__", "__weakref__", "_cell", "_edge", "_grad", "_hooks", "_layout", "_maker", "_view")

    _cell: Cell
    _edge: Edge | None  # None if no gradient is wanted
    _view: aliasing.View | None
    _grad: Tensor | None
    _hooks: dict[int, hooks.Hook] | None  # a leaf keeps them while it is frozen
    _layout: Layout | None  # if it is no view, and yet PyTorch would not store it row by row
    _maker: object  # marks the trace, if any, in which it was made

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._of(None, None)  # __init__ gives it a value

    @classmethod
    def _of(cls, value: Any, edge: Edge | None) -> Any:
        handle = object.__new__(cls)
        handle._cell, handle._edge = Cell(value), edge
        handle._view = handle._grad = handle._hooks = handle._layout = handle._maker = None
        if modes.trace is not None:
            modes.trace.born(handle)
        return handle

    def _now(self: Any, reads: bool = True) -> Tensor:
        return aliasing.current(self, reads)

    @property
    def meta(self) -> Meta:
        return self._cell.value.meta

    @property
    def dtype(self) -> dtypes.DType:
        return self._cell.value.meta.dtype

    @property
    def device(self) -> Device:
        return self._cell.value.meta.device

    @property
    def ndim(self) -> int:
        return len(self._cell.value.meta.shape)

    def numel(self) -> int:
        return math.prod(self._cell.value.meta.shape)

    # The tape

    @property
    def requires_grad(self) -> bool:
        return self._now(reads=False)._edge is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        x = self._now(reads=False)
        if wanted and x._edge is None:
            if x.dtype.category < dtypes.FLOATING:
                raise TypeError(f"only floating-point and complex tensors can require grad, got {x.dtype}")
            if x._view is not None:
                ties.tie(x, x)
            x._edge = Edge(Node(leaf=weakref.ref(x), output_metas=(x.meta,), hooks=x._hooks))
        elif not wanted:
            if not x.is_leaf:
                raise RuntimeError("requires_grad can only be switched off on a leaf; use detach()")
            x._edge = None

    def requires_grad_(self: Any, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        edge = self._now(reads=False)._edge
        return edge.node if edge is not None and edge.node.op is not None else None

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Any:
        x = self._now(reads=False)
        if modes.trace is not None:
            modes.trace.touch_grad(x, reading=True)
        return x._grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        x = self._now()
        if gradient is not None and (not isinstance(gradient, Tensor) or gradient.meta != x.meta):
            raise ValueError(f"grad must be None or a {x.meta} tensor on {x.device}")
        if modes.trace is not None:
            modes.trace.touch_grad(x, reading=False)
        x._grad = gradient

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> hooks.RemovableHandle:
        """Call `hook` with this tensor's whole gradient in each backward pass. A result replaces the gradient."""
        return hooks.register(self._now(), "gradient", hook, "register_hook")

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> hooks.RemovableHandle:
        """Call `hook` with this leaf whenever `backward()` has added to its `.grad`."""
        if not self.is_leaf:
            raise RuntimeError("register_post_accumulate_grad_hook: only a leaf accumulates a gradient")
        return hooks.register(self._now(), "accumulated", hook, "register_post_accumulate_grad_hook")

    def retain_grad(self) -> None:
        """Let backward fill `.grad`, although this tensor is not a leaf."""
        x = self._now()
        if x._edge is None or not (x.is_leaf or x.retains_grad):
            hooks.register(x, "retain", hooks.Retainer(x), "retain_grad")

    @property
    def retains_grad(self) -> bool:
        x = self._now()
        return any(
            isinstance(hook.function, hooks.Retainer) and hook.function.tensor() is x for hook in hooks.on(x._edge)
        )

    def detach(self: Any) -> Tensor:
        return aliasing.detach(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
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

    def _array(self, wanted_for: str) -> Any:
        value = self._now()._cell.value
        return value.data if modes.trace is None else modes.trace.data_of(value, wanted_for)

    def _host(self, wanted_for: str) -> np.ndarray:
        return self.device.to_numpy(self._array(wanted_for))

    def _number(self, wanted_for: str) -> Any:
        if self.numel() != 1:
            raise ValueError(f"{wanted_for} needs a tensor of one element, got shape {self.shape}")
        return _printable(self._host(wanted_for)).item()

    def tolist(self) -> Any:
        return _printable(self._host("tolist()")).tolist()

    def item(self) -> Any:
        return self._number("item()")

    def __bool__(self) -> bool:
        return bool(self._number("a branch on a tensor"))

    def __int__(self) -> int:
        return int(self._number("int()"))

    def __float__(self) -> float:
        return float(self._number("float()"))

    def __index__(self) -> int:
        if self.dtype.category > dtypes.INTEGER:
            raise TypeError(f"only an integer tensor can be used as an index, got {self.dtype}")
        return int(self._number("a tensor used as a size or position"))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self) -> str:
        if modes.trace is not None and (text := modes.trace.text_of(self._now())):
            return text
        if modes.trace is not None or not self.device.holds_data:
            return f"tensor(<{self.meta}>, device='{self.device}')"
        parts = [np.array2string(_printable(self._host("repr")), precision=4, separator=", ", prefix="tensor(")]
        if self.device.type != "cpu":
            parts.append(f"device='{self.device}'")
        if self.dtype not in dtypes.DEFAULTS:
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
        return f"tensor({', '.join(parts)})"

    def __copy__(self) -> Any:
        """Another leaf with the same memory."""
        return self._leaf_over(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Tensors that share memory and are copied together still share it."""
        base, steps = ties.origin(self._now())
        if id(base._cell) not in memo:
            whole = aliasing.snapshot(base, taped=False)
            whole._layout = base._layout
            memo[id(base._cell)] = whole, base._cell  # holding the Cell keeps its id from being used again
        whole = memo[id(base._cell)][0]
        result = self._leaf_over(aliasing.replay(whole, steps) if steps else whole)
        result.grad = None if self.grad is None else self.grad.detach().clone()
        return result

    def _leaf_over(self, data: Any) -> Any:
        if not self.is_leaf:
            raise RuntimeError("only leaves can be copied; use clone(), or detach the tensor first")
        result = type(self)._of(self._now()._cell.value, None)
        result.data = data
        return result.requires_grad_(self.requires_grad)

    def __reduce__(self) -> NoReturn:
        raise TypeError("tensors do not pickle; store the arrays from .numpy(), for instance with safetensors")


def extends_tensor(methods: type) -> Any:
    """A class decorator: what the class defines becomes a part of Tensor."""
    for name, method in vars(methods).items():
        if name not in ("__dict__", "__doc__", "__module__", "__weakref__", "__annotations__"):
            setattr(Tensor, name, method)
    return methods


def _printable(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == dtypes.bfloat16.numpy else array

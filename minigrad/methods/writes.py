"""The methods that change a tensor. Values never change, so a write points the tensor at a new one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import type_name
from minigrad.core import Observer, Switch, Tensor, apply, modes
from minigrad.memory.in_place import write
from minigrad.methods import indexing
from minigrad.methods.publish import extends_tensor, named
from minigrad.methods.views import Views
from minigrad.plugins import Watcher


def filler(op: str, x: Tensor, value: Any) -> Tensor:
    """`value` as a 0-d tensor with the dtype and device of `x`."""
    if not isinstance(value, Tensor):
        return apply("full", value=value.item() if isinstance(value, np.generic) else value, meta=x.meta.with_shape(()))
    if value.ndim:
        raise ValueError(f"{op}: the value must be a number or a 0-d tensor, got shape {value.shape}")
    return value.to(x)


def _in_place_view(method: Callable[..., Tensor]) -> Any:
    """`x.squeeze_()` from `x.squeeze()`. No value is written: the tensor becomes that view of what it was."""
    name = method.__name__

    @functools.wraps(method)
    def become_view(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = self._now()
        if x.requires_grad and x.is_leaf:
            raise RuntimeError(f"{name}_: a leaf that requires grad cannot change its shape; use {name}()")
        old = x._of(x._cell.value, x._edge)
        old._cell, old._view, old._layout = x._cell, x._view, x._layout
        with Switch(grad=True):
            view = getattr(old, name)(*args, **kwargs)
        x._cell, x._edge, x._view, x._layout = view._cell, view._edge, view._view, view._layout
        return self

    return named(become_view, f"{name}_", f"`{name}`, in place: this tensor takes the new shape.")


@extends_tensor
class Writes:
    def copy_(self: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        """Write `source` to this tensor, converted and broadcast to fit."""
        if not isinstance(source, Tensor):
            raise TypeError(f"copy_: expected a tensor, got {type_name(source)}")
        if source.meta != self.meta:
            source = source.to(self).expand(self.shape)
        is_seen = modes.grad or Observer.current() or Watcher.current()  # the op computes nothing, but leaves a record
        write(self, apply("overwrite", self, source) if is_seen else source)
        return self

    def fill_(self: Tensor, value: Any) -> Tensor:
        """Set every element to `value`."""
        return self.copy_(filler("fill_", self, value))

    def zero_(self: Tensor) -> Tensor:
        """Set every element to 0."""
        return self.fill_(0)

    def detach_(self: Tensor) -> Tensor:
        """Take this tensor off the tape."""
        if self._now()._view is not None and self.requires_grad:
            raise RuntimeError("detach_: a view follows its base; use detach()")
        self._now()._edge = None
        return self

    squeeze_, unsqueeze_ = _in_place_view(Views.squeeze), _in_place_view(Views.unsqueeze)
    transpose_ = _in_place_view(Views.transpose)
    __setitem__ = indexing.put

"""A Tensor is a handle. It says which data it has (`_cell`), and where its gradient goes (`_edge`).

>>> import minigrad as mg
>>> x = mg.tensor([1.0, 2.0], requires_grad=True)
>>> x._edge.node, (x + 1)._edge.node, x.detach()._edge
(<leaf>, <add>, None)
>>> x.detach()._cell is x._cell
True

This file has only that state. `minigrad.methods` and `minigrad.ops` add the other methods to the class.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Self

from minigrad.base.layout import Layout
from minigrad.base.meta import Meta
from minigrad.core.switches import modes
from minigrad.core.tape import Edge, Node
from minigrad.core.value import Cell, Placeholder

if TYPE_CHECKING:
    from minigrad.autograd.hooks import Hooks
    from minigrad.core.aliasing import View
    from minigrad.methods import Methods
else:
    Methods = object


class Tensor(Methods):
    """An n-dimensional array that records how it was computed. Make one with `mg.tensor`."""

    __slots__ = ("__dict__", "__weakref__", "_cell", "_edge", "_grad", "_hooks", "_layout", "_maker", "_view")

    _cell: Cell
    _edge: Edge | None  # None if no gradient is wanted
    _grad: Tensor | None
    _view: View | None  # for a view: the tensor that it shows a part of
    _layout: Layout | None  # the order in which PyTorch would store its elements, unless that is row by row
    _hooks: Hooks | None  # a leaf keeps them while requires_grad is off
    _maker: object  # marks the trace, if any, in which it was made

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return cls._of(None, None)  # __init__ gives it a value

    @classmethod
    def _of(cls, value: Any, edge: Edge | None) -> Any:
        """A new tensor with this Value and this Edge."""
        x = object.__new__(cls)
        x._cell, x._edge = Cell(value), edge
        x._grad = x._view = x._layout = x._hooks = x._maker = None
        for each in modes.interceptors:
            each.born(x)
        return x

    def _now(self, reads: bool = True) -> Tensor:
        """Itself, brought up to date. Code calls this before it uses `_cell.value` or `_edge`.

        A view is out of date after a write to its base. A caller that will not look at the data passes `reads=False`.
        """
        may_wait = False
        for each in modes.interceptors:
            each.touch(self)
            may_wait |= each.defers
        if not may_wait and isinstance(data := self._cell.value.data, Placeholder):
            data.fill(self._cell.value)
        if (view := self._view) is not None:
            view.update(self, reads)
        if (backing := self._cell.backing) is not None:
            backing.update(self._cell, reads)
        return self

    def _become_leaf(self) -> None:
        """Start a tape here. This is what `requires_grad = True` does."""
        self._edge = Edge(Node(leaf=weakref.ref(self), output_metas=(self.meta,), hooks=self._hooks))

    @property
    def grad(self) -> Any:
        """The sum of the gradients that `backward()` has brought to this tensor, or None."""
        for each in modes.interceptors:
            each.touch_grad(self._now(reads=False), reading=True)
        return self._grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        meta = self._cell.value.meta
        if gradient is not None and (not isinstance(gradient, Tensor) or gradient._cell.value.meta != meta):
            raise ValueError(f"grad must be None or a {meta} tensor on {meta.device}")
        for each in modes.interceptors:
            each.touch_grad(self._now(), reading=False)
        self._grad = gradient

    @property
    def meta(self) -> Meta:
        """The shape, dtype and device."""
        return self._cell.value.meta

"""A tie lets a tensor that has its own place on the tape keep sharing memory with another.

`Parameter(w.t())` and `p.data = flat[:2]` are not views, since their gradients do not flow to `w` or `flat`. But
their data is still a part of that tensor's. So their Cell has a Tie, which reads and writes through a hidden view.
"""

from __future__ import annotations

import itertools
import weakref
from sys import getrefcount

from minigrad.core import aliasing
from minigrad.core import tensor as tensors
from minigrad.core.modes import Switch
from minigrad.core.value import Backing, Cell, Value


class _Ties(weakref.WeakSet["Tie"]):
    """All the ties to one Cell."""

    overlap: bool | None = None  # not known yet


_TIES: weakref.WeakKeyDictionary[Cell, _Ties] = weakref.WeakKeyDictionary()


class Tie(Backing):
    def __init__(self, view: tensors.Tensor) -> None:
        self.view = aliasing.detach(view)
        assert self.view._view is not None
        self._all = _TIES.setdefault(self.view._view.cell, _Ties())
        self._all.add(self)
        self._all.overlap = None

    def update(self, cell: Cell, reads: bool) -> None:
        value = aliasing.current(self.view)._cell.value
        if cell.value is not value and not cell.value.is_moved(value):
            cell.value = value
        if self._is_needless():
            cell.backing = None

    def store(self, cell: Cell, value: Value) -> None:
        with Switch(grad=False):
            aliasing.write(self.view, tensors.Tensor._of(value, None))

    def _is_needless(self) -> bool:
        """Could nothing else see a write? That is so for `Parameter(randn(3, 4).t())`, and saves copying the base."""
        if (view := self.view._view) is None:
            return self.view._cell.backing is None
        # Each tie holds the Cell twice, in its view and in that view's base. The call's argument is one more.
        if view.cell.backing is not None or getrefcount(view.cell) > 2 * len(self._all) + 1:
            return False
        if len(self._all) > 1 and self._all.overlap is None:
            spans = sorted(tie._span() for tie in self._all)
            self._all.overlap = any(start < end for (_, end), (start, _) in itertools.pairwise(spans))
        return len(self._all) == 1 or not self._all.overlap

    def _span(self) -> tuple[float, float]:
        """Its first byte in the base, and the one after its last."""
        if self.view._view is None or any(step.op == "pick" for step in self.view._view.steps):
            return 0, float("inf")
        layout, size = aliasing.layout_as_it_is(self.view), self.view.dtype.itemsize
        return layout.offset * size, layout.end * size


def tie(x: tensors.Tensor, view: tensors.Tensor) -> None:
    """Let `x` have the data of this view from now on. `x` may be the view itself."""
    view = aliasing.current(view)
    cell, layout = Cell(view._cell.value), aliasing.layout_as_it_is(view)
    cell.backing = Tie(view)
    x._cell, x._view, x._layout = cell, None, layout.unless_plain(view.numel())

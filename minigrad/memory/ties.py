"""A tie lets a tensor that has its own place on the tape keep sharing memory with another.

`Parameter(w.t())` and `p.data = flat[:2]` are not views, since their gradients do not flow to `w` or `flat`. But
their data is still a part of that tensor's. So their Cell has a Tie, which reads and writes through a hidden view.
"""

import contextlib
import itertools
import weakref
from sys import getrefcount
from typing import Any

from minigrad.base import Layout, NotStridedError
from minigrad.core import OPS, Cell, Observer, Placeholder, Switch, Tensor, Value, aliasing, intercepting
from minigrad.memory import in_place, layouts
from minigrad.memory.backing import Backing, origin
from minigrad.memory.sharing import array_over
from minigrad.plugins import Tracer, untraced

MANY = 8  # ties to one base. With so many, a write to one of them must not copy all the others.


class _Ties(weakref.WeakSet["Tie"]):
    """All the ties to one Cell."""

    overlap: bool | None = None  # not known yet
    array: Any = None  # while this is held, the base lies in memory that can be written a part at a time


_TIES: weakref.WeakKeyDictionary[Cell, _Ties] = weakref.WeakKeyDictionary()


class Tie(Backing):
    def __init__(self, view: Tensor) -> None:
        self.view = aliasing.detach(view)
        self._all = _TIES.setdefault(self.root, _Ties())
        self._all.add(self)
        self._all.overlap = None

    @property
    def root(self) -> Cell:
        return aliasing.root_cell(self.view)

    def update(self, cell: Cell, reads: bool) -> None:
        trace = Tracer.current()
        if trace is not None and trace.has_left_alone(self.root, self.view._cell):  # so it need not know of the base
            with intercepting({Tracer: None, Observer: None}):
                self.update(cell, reads)
            return trace.renewed(cell)
        is_only_tied = self._is_only_tied()
        if is_only_tied:
            self._all.array = None
            aliasing.base_of(self.view)[0]._now()
        value = self.view._now()._cell.value
        if cell.value is not value and not cell.value.has_same_contents(value):
            cell.value = value
        if is_only_tied and self.root.backing is None:
            cell.backing = None

    def store(self, cell: Cell, value: Value) -> None:
        base, trace = aliasing.base_of(self.view)[0], Tracer.current()
        can_move = self.root.backing is None and not isinstance(self.root.value.data, Placeholder)
        can_move = can_move and base.device.type in ("cpu", "cuda") and (trace is None or trace.is_real)
        if len(self._all) >= MANY and can_move:
            with untraced():
                self._all.array = array_over(base)
        with Switch(grad=False):
            in_place.write(self.view, Tensor._of(value, None))

    def _is_only_tied(self) -> bool:
        """Could no other tensor see a write? That is so for `Parameter(randn(3, 4).t())`, which then needs no tie."""
        if self.view._view is None:
            return True
        # Each tie holds the Cell twice, in its view and in that view's base. The call's argument is one more.
        if getrefcount(self.view._view.cell) > 2 * len(self._all) + 1:
            return False
        if self.root.backing is not None and self._all.array is None and not self.root.backing.is_private():
            return False
        if len(self._all) > 1 and self._all.overlap is None:
            spans = sorted(tie._span() for tie in self._all)
            self._all.overlap = any(start < end for (_, end), (start, _) in itertools.pairwise(spans))
        return len(self._all) == 1 or not self._all.overlap

    def _span(self) -> tuple[float, float]:
        """Its first byte in the base, and the one after its last."""
        with contextlib.suppress(NotStridedError):
            if self.view._view is not None and all(step.op != "pick" for step in self.view._view.steps):
                layout, size = layouts.layout_from(self.view._view.layout, self.view), self.view.dtype.itemsize
                return layout.offset * size, layout.end * size
        return 0, float("inf")


def tie(x: Tensor, view: Tensor) -> None:
    """Let `x` have the data of this view from now on. `x` may be the view itself."""
    view = view._now()
    layout, (base, steps) = layouts.layout(view), origin(view)
    with contextlib.suppress(NotStridedError):  # so that `p.data = p.data.t()` in a loop does not build a chain
        if not (steps := _without_detours(steps, base)):
            x._cell, x._view, x._layout = base._cell, None, base._layout
            return
        if base is not aliasing.base_of(view)[0] or len(steps) < len(aliasing.base_of(view)[1]):
            view = aliasing.replay(aliasing.detach(base), steps)
    cell = Cell(view._now()._cell.value)
    cell.backing = Tie(view)
    x._cell, x._view, x._layout = cell, None, layout.unless_plain(view.numel()) if layout.is_one_to_one() else None


def _without_detours(steps: tuple[aliasing.Step, ...], base: Tensor) -> tuple[aliasing.Step, ...]:
    """Leave out each run of steps that ends where it began."""
    layout, shape = base._layout or Layout.contiguous(base.numel()), tuple(base.shape)
    kept, places = list[aliasing.Step](), [(layout, shape)]
    for step in steps:
        if step.op not in ("reshape", "permute", "slice", "expand") or 0 in step.input_shape:
            return steps
        op = OPS[step.op]
        layout = op.relayout(layout, shape, **step.attrs)  # type: ignore[misc]
        shape = op.infer_meta(base.meta.with_shape(shape), **step.attrs).shape
        kept.append(step)
        places.append((layout, shape))
        first = places.index(places[-1])
        del kept[first:], places[first + 1 :]
    return tuple(kept)

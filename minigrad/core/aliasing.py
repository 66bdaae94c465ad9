"""PyTorch's aliasing, on top of values that never change.

A view is a base tensor plus the view ops that lead from it. Reading a view replays those ops if the base
has been written since. Writing a view runs them backwards to compute a new base.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Shape
from minigrad.core import dispatch, hooks, ties
from minigrad.core import tensor as tensors
from minigrad.core.modes import Switch, modes
from minigrad.core.op import OPS
from minigrad.core.tape import Edge
from minigrad.core.value import Backing, Cell, Placeholder, Value


class Step(NamedTuple):
    op: str
    attrs: dict[str, Any]
    input_shape: Shape


class View(NamedTuple):
    base: tensors.Tensor
    steps: tuple[Step, ...]
    # The base as it was when the view was last computed:
    cell: Cell
    value: Value
    edge: Edge | None
    layout: Layout | None


def current(x: tensors.Tensor, reads: bool = True) -> tensors.Tensor:
    """`x`, with an up-to-date value. All code calls this before it reads or changes a tensor.

    A caller that wants only the tensor's edge, base or layout passes `reads=False`.
    """
    if modes.trace is not None:
        modes.trace.touch(x)
    elif isinstance(data := x._cell.value.data, Placeholder):
        data.fill(x._cell.value)
    if (view := x._view) is not None:
        if view.cell.backing is not None:
            view.cell.backing.serve(x, reads)
        base, now = view.base, view.cell.value
        is_written = now is not view.value and not now.is_moved(view.value)
        has_left_array = x._cell.backing is not None and view.cell.backing is None
        if is_written or has_left_array or base._edge is not view.edge or base._cell is not view.cell:
            _catch_up(x, view)
    if x._cell.backing is not None:
        x._cell.backing.update(x._cell, reads)
    return x


def _catch_up(x: tensors.Tensor, view: View) -> None:
    base = parts(view.base)[0]  # after `unsqueeze_()`, it is a view of its old self
    if base._cell is view.cell:
        fresh = replay(base, view.steps)
        x._cell.value, x._cell.backing = fresh._cell.value, fresh._cell.backing
        x._view = fresh._view
        if not (base._edge is view.edge and hooks.on(x._edge)):  # else its old edge still leads to the right place
            hooks.move(x, fresh._edge)
    else:  # `base.data = ...` gave the base other memory. The view stays with the old.
        old = tensors.Tensor._of(None, None)
        old._cell, old._layout, old._maker = view.cell, view.layout, view.base._maker
        ties.tie(x, replay(old, view.steps))


def parts(x: tensors.Tensor) -> tuple[tensors.Tensor, tuple[Step, ...]]:
    """Its base and the steps from there. A tensor that is no view is its own base."""
    return (x._view.base, x._view.steps) if x._view else (x, ())


def root_cell(x: tensors.Tensor) -> Cell:
    """The Cell that holds its data. For a view, that is its base's."""
    return x._view.cell if x._view else x._cell


def replay(base: tensors.Tensor, steps: tuple[Step, ...]) -> tensors.Tensor:
    result = base
    with Switch(grad=True):
        for step in steps:
            result = dispatch.apply(step.op, result, **step.attrs)
    return _served(link(result, base, steps))


def make_view(x: tensors.Tensor, op: str, **attrs: Any) -> tensors.Tensor:
    backing = backing_of(x)
    result = None if backing is None else backing.view_of(x, op, attrs)
    return as_view(dispatch.apply(op, x, **attrs) if result is None else result, x, op, attrs)


def backing_of(x: tensors.Tensor) -> Backing | None:
    return None if root_cell(x).backing is None else current(x, reads=False)._cell.backing


def as_view(result: tensors.Tensor, x: tensors.Tensor, op: str, attrs: dict[str, Any]) -> tensors.Tensor:
    """`result` holds what this view op gives for `x`. From now on it follows `x`."""
    x = current(x, reads=False)
    base, steps = parts(x)
    if base._edge is not None and not modes.grad:
        base = detach(base)
    return _served(link(result, base, (*steps, Step(op, attrs, x.shape))))


def _served(view: Any) -> tensors.Tensor:
    if (backing := view._view.cell.backing) is not None:
        backing.serve(view, reads=False, is_new=True)
    return view


def link(view: tensors.Tensor, base: tensors.Tensor, steps: tuple[Step, ...]) -> tensors.Tensor:
    view._view = View(base, steps, base._cell, base._cell.value, base._edge, base._layout)
    return view


def detach(x: tensors.Tensor) -> tensors.Tensor:
    """A handle to the same cell that is not on the tape."""
    x = current(x, reads=False)
    alias = tensors.Tensor._of(x._cell.value, None)
    if x._view is not None:
        alias._cell.backing = x._cell.backing
        return link(alias, detach(x._view.base), x._view.steps)
    alias._cell, alias._layout = x._cell, x._layout
    return alias


def snapshot(x: tensors.Tensor, taped: bool) -> tensors.Tensor:
    """A handle to the present value of `x` that later writes do not reach."""
    x = current(x)
    return tensors.Tensor._of(x._cell.value, x._edge if taped else None)


def write(x: tensors.Tensor, new: tensors.Tensor) -> None:
    """Point `x` at the value of `new`, which has the same Meta."""
    x = current(x)
    base, steps = parts(x)
    if modes.grad and base._edge is not None and base._edge.node.op is None:
        raise RuntimeError("a leaf that requires grad, or a view of one, can only be written under mg.no_grad()")
    new, part = current(new), x._cell.backing if steps else None  # a view of an array can be written by itself
    if part is not None and part.can_store_part() and not (modes.grad and (base._edge or new._edge)):
        return part.store(x._cell, new._cell.value)
    whole = new
    while steps:
        before = current(base)._cell.value
        whole = current(_written_back(base, steps, new))
        if base._cell.value is before or modes.trace is not None:
            break  # or else another thread has written another part meanwhile
    if base._cell.backing is None:
        base._cell.value = whole._cell.value
    else:
        base._cell.backing.store(base._cell, whole._cell.value)
    if modes.grad and base._edge is not whole._edge:
        hooks.move(current(base, reads=False), whole._edge)


def _written_back(base: tensors.Tensor, steps: tuple[Step, ...], new: tensors.Tensor) -> tensors.Tensor:
    parents = [base]
    for step in steps[:-1]:
        parents.append(dispatch.apply(step.op, parents[-1], **step.attrs))
    for parent, step in reversed(list(zip(parents, steps, strict=False))):
        write_back = OPS[step.op].write_back
        assert write_back is not None
        new = write_back(parent, new, **step.attrs)
    return new


def layout(x: tensors.Tensor) -> Layout:
    """Where PyTorch would keep the elements of `x`. It decides whether `reshape` and `contiguous` alias."""
    return layout_as_it_is(current(x, reads=False))


def layout_as_it_is(x: tensors.Tensor) -> Layout:
    try:
        return layout_from(parts(x)[0]._layout, x)
    except NotStridedError:  # a view that PyTorch would have refused; see `Tensor.view`
        return Layout.contiguous(x.numel())


def layout_from(start: Layout | None, x: tensors.Tensor) -> Layout:
    """The layout of `x` if its base has this one. None stands for row-major."""
    if 0 in x.shape:
        return Layout.contiguous(0)
    base, steps = parts(x)
    result = start or Layout.contiguous(base.numel())
    for step in steps:
        relayout = OPS[step.op].relayout
        assert relayout is not None
        result = relayout(result, step.input_shape, **step.attrs)
    if start is not None:
        result.strides(x.shape)  # which raises if there are none
    return result


def laid_out_like(result: tensors.Tensor, inputs: Sequence[Any]) -> tensors.Tensor:
    """In PyTorch, an elementwise result keeps the order of its inputs' axes.

    No data moves here. It only decides whether a later `reshape` or `contiguous` aliases.
    """
    result._layout, shape = None, result._cell.value.meta.shape
    for x in inputs if len(shape) > 1 and 0 not in shape else ():
        if isinstance(x, tensors.Tensor) and (x._view or x._layout):
            operands = [_strides_among(len(shape), y) for y in inputs if isinstance(y, tensors.Tensor)]
            result._layout = Layout.ordered_as(tuple(operands), shape)
            break
    return result


def row_major(result: tensors.Tensor) -> tensors.Tensor:
    """For a result that PyTorch stores row by row, however its inputs lie."""
    return snapshot(result, modes.grad)


def _strides_among(ndim: int, x: tensors.Tensor) -> Shape:
    """Its strides when it is broadcast to so many axes."""
    try:
        strides = layout_as_it_is(x).strides(x._cell.value.meta.shape)
    except NotStridedError:
        strides = ()
    return (0,) * (ndim - len(strides)) + strides


def can_view(x: tensors.Tensor, shape: Shape, if_row_major: bool = False) -> bool:
    try:
        if (x._view or x._layout) and 0 < x.numel() == math.prod(shape):
            (layout_from(None, x) if if_row_major else layout(x)).strides(shape)
    except NotStridedError:
        return False
    return True

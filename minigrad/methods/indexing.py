"""`x[key]` and `x[key] = value`.

Integers, 0-d tensors, slices, None and `...` make a view. Other tensors then pick rows: their axes move to the
front and flatten into one, the indices fold into one row number, and `take_rows` does the rest.
"""

import math
import operator
from typing import Any

import numpy as np

from minigrad.base import Shape, broadcast_shapes, dtypes
from minigrad.base.layout import inverse
from minigrad.core import Tensor, aliasing, dispatch, modes
from minigrad.memory import in_place
from minigrad.memory.copying import from_data
from minigrad.memory.static import steady_data
from minigrad.methods import bounds


def get(x: Tensor, key: Any) -> Tensor:
    if (picked := _get_rows(x, key if type(key) is tuple else (key,))) is not None:
        return picked
    view, indices = _basic(x, _parts(x, key))
    if not indices:
        return view
    rows, order = _rows(view, indices)
    picked = dispatch.apply("take_rows", _table(view, order, len(indices)), rows)
    return aliasing.snapshot(_permuted(picked, _result_order(indices, rows.ndim, len(order))), modes.grad)


def _get_rows(x: Tensor, parts: tuple[Any, ...]) -> Tensor | None:
    """`x[i]`, `x[i, j, None]` or `x[mask]` in at most two ops, as a router wants them. None for any other key."""
    indices = [part for part in parts if isinstance(part, Tensor)]
    if not indices or modes.interceptors or not bounds.has_arrays(x) or aliasing.root_cell(x).backing:
        return None
    if any(part is not None for part in parts[len(indices) :]):
        return None
    meta, first, count = x.meta, indices[0].meta, len(indices)
    if count == 1 and first.shape and first == (meta.shape[: first.ndim], dtypes.bool_, meta.device):
        rows, count = bounds.nonzero(indices[0], is_flat=True)[0], first.ndim
    elif (folded := bounds.folded(indices, meta)) is not None:
        rows = folded
    else:
        return None
    shape = math.prod(meta.shape[:count]), *[1] * (len(parts) - len(indices)), *meta.shape[count:]
    return dispatch.apply("take_rows", x if shape == meta.shape else dispatch.apply("reshape", x, shape=shape), rows)


def put(x: Tensor, key: Any, value: Any) -> None:
    parts = _parts(x, key)
    value = value if isinstance(value, Tensor) else from_data(value, x.dtype, x.device)
    if len(parts) == 1 and _is_mask(parts[0]) and value.numel() == 1:  # needs no data-dependent shape
        mask = _checked_mask(parts[0], x, 0)
        x.copy_(x.masked_fill(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), value.reshape(())))
        return
    with in_place.taking_turns():
        if not _put_one_row(x, parts, value):
            view, indices = _basic(x, parts)
            if indices:
                _put_rows(view, indices, value)
            else:
                view.copy_(_without_leading_ones(value, view.ndim))


def _put_one_row(x: Tensor, parts: list[Any], row: Tensor) -> bool:
    """`x[i] = row` in a loop needs no view, which for each new `i` would be a new kind of call."""
    shape, source = x.meta.shape, row._now()._cell.value
    is_row = 0 < len(parts) <= len(shape) and source.meta == x.meta.with_shape(shape[len(parts) :])
    if not (is_row and all(type(i) is int and -n <= i < n for i, n in zip(parts, shape, strict=False))):
        return False

    def put(array: Any) -> None:
        x.device.assign(array[(*parts, ...)], steady_data(source))

    return in_place.overwrite(x, put, row, may_tape=False)


def _put_rows(view: Tensor, indices: dict[int, Tensor], value: Tensor) -> None:
    rows, order = _rows(view, indices)
    result_order = _result_order(indices, rows.ndim, len(order))
    shape = rows.shape + tuple(view.shape[d] for d in order[len(indices) :])
    value, wanted = _without_leading_ones(value, len(shape)).to(view), tuple([shape[d] for d in result_order])
    value = _permuted(value if value.shape == wanted else value.expand(wanted), inverse(result_order))
    # These Values get copies if they lie in the memory that is about to be written.
    where, what = rows._now()._cell.value, value._now()._cell.value

    def put(array: Any) -> None:
        table, rest, positions = array.transpose(order), steady_data(where), list[Any]()
        for size in reversed(table.shape[: len(indices)]):
            positions.insert(0, rest % size)
            rest = rest // size
        table[tuple(positions)] = steady_data(what)

    if not (value.numel() and in_place.overwrite(view, put, value, may_tape=False)):
        table = dispatch.apply("put_rows", _table(view, order, len(indices)), rows, value)
        table = table.reshape([view.shape[d] for d in order]) if len(indices) > 1 else table
        view.copy_(_permuted(table, inverse(order)))


def _parts(x: Tensor, key: Any) -> list[Any]:
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, (list, tuple, range, np.ndarray)):
            part = from_data(part, None if np.size(part) else dtypes.int64, x.device)
        if isinstance(part, Tensor):
            if part.dtype is dtypes.uint8:  # PyTorch reads it as a mask, and NumPy as positions
                raise IndexError("index: a uint8 index is ambiguous; convert it with .bool() or .long()")
            if part.dtype.category > dtypes.INTEGER or (_is_mask(part) and not part.ndim):
                raise IndexError(f"index: a tensor index must hold integers or be a mask with axes, got {part.meta}")
            part = part.to(x.device)
        elif isinstance(part, bool) or not (part is None or part is ... or isinstance(part, (slice, int, np.integer))):
            raise IndexError(f"index: expected integers, slices, None, ... or tensors, got {part!r}")
        parts.append(part)
    return parts


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype is dtypes.bool_


def _checked_mask(mask: Tensor, x: Tensor, dim: int) -> Tensor:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(f"index: a mask of shape {mask.shape} does not match {x.shape} at axis {dim}")
    return mask


def _basic(x: Tensor, parts: list[Any]) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the key's basic parts select, and the tensor index of each remaining indexed axis."""
    used = sum(part.ndim if _is_mask(part) else part is not None and part is not ... for part in parts)
    if used > x.ndim or sum(part is ... for part in parts) > 1:
        raise IndexError(f"index: too many indices for a tensor of shape {x.shape}")
    view, dim, indices = x, 0, {}
    for part in parts:
        if part is ...:
            dim += x.ndim - used
        elif part is None:
            view, dim = view.unsqueeze(dim), dim + 1
        elif isinstance(part, slice):
            span = range(*part.indices(view.shape[dim]))
            if span.step < 0:
                raise ValueError("index: a slice's step must be positive; flip() reverses an axis")
            if len(span) != view.shape[dim]:
                view = aliasing.make_view(view, "slice", dim=dim, start=span.start, length=len(span), step=span.step)
            dim += 1
        elif isinstance(part, Tensor) and not part.ndim:
            view = aliasing.make_view(view, "pick", dim=dim, index=row_numbers(part, view.shape[dim]))
        elif isinstance(part, Tensor):
            for index in _checked_mask(part, view, dim).nonzero(as_tuple=True) if _is_mask(part) else (part,):
                indices[dim], dim = index, dim + 1
        else:
            view = view.select(dim, operator.index(part))
    return (view.view(x.shape) if view is x and not indices else view), indices


def row_numbers(index: Tensor, size: int) -> Tensor:
    """Checked, and counted from the front."""
    if bounds.are_below(index := index.long(), size):
        return aliasing.snapshot(index, taped=False)
    index = dispatch.apply("check_index", index, low=-size, high=size)
    return index.where(index >= 0, index + size)


def _rows(x: Tensor, indices: dict[int, Tensor]) -> tuple[Tensor, Shape]:
    """The row numbers to pick from `_table`, and the order of axes that makes that table."""
    try:
        broadcast_shapes("index", *(index.shape for index in indices.values()))
    except ValueError as error:
        raise IndexError(*error.args) from None
    rows: Any = None
    for dim, index in indices.items():
        index = row_numbers(index, x.shape[dim])
        rows = index if rows is None else rows * x.shape[dim] + index
    return rows, (*indices, *(dim for dim in range(x.ndim) if dim not in indices))


def _table(x: Tensor, order: Shape, count: int) -> Tensor:
    """`x` with its axes in this order, and the first `count` of them flattened into one."""
    x = _permuted(x, order)
    return x.flatten(0, count - 1) if count > 1 else x


def _permuted(x: Tensor, order: Shape) -> Tensor:
    return x if order == tuple(range(len(order))) else x.permute(order)


def _result_order(indices: dict[int, Tensor], index_ndim: int, ndim: int) -> Shape:
    """Adjacent indexed axes leave their result in place; otherwise it comes first."""
    first = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    rest = range(index_ndim, index_ndim + ndim - len(indices))
    return (*rest[:first], *range(index_ndim), *rest[first:])


def _without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    while value.ndim > ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    return value

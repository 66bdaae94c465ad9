"""What eager mode knows about a tensor of indices, so that it need not check them, or wait for a GPU, at each use.

Values never change, so what is known about one stays true. The results of `nonzero` are in range by construction.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.base import Meta, Shape, dtypes
from minigrad.core import Tensor, Value
from minigrad.memory.static import steady_data
from minigrad.plugins import is_tracing

MOST_COPIED = 1 << 16  # more indices than this are checked on the GPU, and are not copied to the host
_bounds: weakref.WeakKeyDictionary[Value, tuple[int, int]] = weakref.WeakKeyDictionary()  # the least and the largest
#: For the last result of a `nonzero`: its other results, the mask's shape, and the positions in the flattened mask.
_flat: weakref.WeakKeyDictionary[Value, tuple[list[Value], Shape, Value]] = weakref.WeakKeyDictionary()


def has_arrays(x: Tensor) -> bool:
    """May the Python work on its array? A trace must note each step instead, since a replay has other data."""
    return x.device.type in ("cpu", "cuda") and not is_tracing()


def are_below(ids: Tensor, count: int) -> bool:
    """Are these int64 ids all in [0, count)? False also where only `check_index` can tell."""
    return ids.dtype is dtypes.int64 and has_arrays(ids) and _are_below(ids._now()._cell.value, count)


def _are_below(ids: Value, count: int) -> bool:
    low, high = _bounds.get(ids, (0, count))
    if high >= count and 0 < ids.meta.numel <= MOST_COPIED:
        host = data if type(data := steady_data(ids)) is np.ndarray else ids.meta.device.to_numpy(data)
        low, high = _bounds[ids] = int(host.min()), int(host.max())
    return low >= 0 and high < count


def folded(indices: Sequence[Tensor], x: Meta) -> Tensor | None:
    """The row numbers that these indices pick from the first axes of `x`, if they are alike and need no check."""
    values = [index._now()._cell.value for index in indices]
    meta = values[0].meta
    if meta.dtype is not dtypes.int64 or meta.device is not x.device or not meta.shape or len(values) > len(x.shape):
        return None
    if (flat := _flat.get(values[-1])) and flat[:2] == (values[:-1], x.shape[: len(values)]):
        return Tensor._of(flat[2], None)
    rows = None
    for value, size in zip(values, x.shape, strict=False):
        if value.meta != meta or not _are_below(value, size):
            return None
        rows = steady_data(value) if rows is None else rows * size + steady_data(value)
    return Tensor._of(values[0] if len(values) == 1 else Value(rows, meta), None)


def nonzero(mask: Tensor, is_flat: bool = False) -> tuple[Tensor, ...]:
    """For each axis, the positions where the mask holds, or those in the flattened mask. It `has_arrays`."""
    device, array, found = mask.device, steady_data(mask._now()._cell.value), list[Value]()
    rest: Any = array.ravel().nonzero()[0]
    flat = Value(rest, Meta(rest.shape, dtypes.int64, device))
    for axis, size in reversed([*enumerate((array.size,) if is_flat or not array.shape else array.shape)]):
        rest, positions = device.xp.divmod(rest, size) if axis and size else (rest, rest)
        found.insert(0, Value(positions, flat.meta))
        _bounds[found[0]] = 0, size - 1
    if len(found) > 1:
        _flat[found[-1]] = found[:-1], array.shape, flat
    return tuple([Tensor._of(value, None) for value in found])

"""What eager mode knows about a tensor of indices, so that it need not check them, or wait for a GPU, at each use.

Values never change, so what is known about one stays true. The results of `nonzero` are in range by construction.
"""

import weakref
from typing import Any

import numpy as np

from minigrad.base import Meta, dtypes
from minigrad.core import Tensor, Value
from minigrad.plugins import is_tracing

MOST_COPIED = 1 << 16  # more indices than this are checked on the GPU, and are not copied to the host
_bounds: weakref.WeakKeyDictionary[Value, tuple[int, int]] = weakref.WeakKeyDictionary()  # the least and the largest


def has_arrays(x: Tensor) -> bool:
    """May the Python work on its array? A trace must note each step instead, since a replay has other data."""
    return x.device.type in ("cpu", "cuda") and not is_tracing()


def are_below(ids: Tensor, count: int) -> bool:
    """Are these int64 ids all in [0, count)? False also where only `check_index` can tell."""
    if ids.dtype is not dtypes.int64 or not has_arrays(ids):
        return False
    value = ids._now()._cell.value
    low, high = _bounds.get(value, (0, count))
    if high >= count and 0 < value.meta.numel <= MOST_COPIED:
        host = value.data if type(value.data) is np.ndarray else ids.device.to_numpy(value.data)
        low, high = _bounds[value] = int(host.min()), int(host.max())
    return low >= 0 and high < count


def nonzero(mask: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the positions where the mask holds. It `has_arrays`."""
    device, array, found = mask.device, mask._now()._cell.value.data, list[Tensor]()
    rest: Any = device.xp.flatnonzero(array)
    for axis, size in reversed([*enumerate(array.shape or (1,))]):
        rest, positions = device.xp.divmod(rest, size) if axis and size else (rest, rest)
        value = Value(positions, Meta(positions.shape, dtypes.int64, device))
        _bounds[value] = 0, size - 1
        found.insert(0, Tensor._of(value, None))
    return tuple(found)

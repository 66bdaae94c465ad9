"""Eager mode's sums over the leading axes, such as the gradient of a bias or of a norm's weight.

The GPU has columns.cu for them. CuPy's own sum reads such a matrix column by column, and widens 16-bit floats
in a pass of its own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import DType, Meta, Shape, dtypes
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.kernel_source import KernelSource, number_type
from minigrad.devices.cuda.dialect import MOST_THREADS
from minigrad.devices.cuda.launch import PIECE_BYTES, loaded, packed
from minigrad.devices.kernels import parts
from minigrad.ops.reduction import Sum
from minigrad.plugins import register_kernel

_PARTS = frozenset(["sum"])
STRIP_BYTES = 32  # as in columns.cu
FEWEST_ROWS = 256  # with fewer, most of a block's threads would have none
MOST_ROWS, ROWS_IN_PART = 1 << 15, 1 << 12  # more than the first are added up in parts


def source(given: DType, wanted: DType, is_aligned: bool) -> KernelSource:
    types = number_type("In", given), number_type("Out", wanted)
    return KernelSource.of("columns.cu", *types, vector=PIECE_BYTES // given.itemsize if is_aligned else 1)


@functools.cache
def _queue(given: np.dtype[Any], wanted: np.dtype[Any], is_aligned: bool) -> Callable[[list[int], int], None]:
    arguments = {name: Given(i) for i, name in enumerate(["x", "out", "rows", "width", "parts"])}
    text = source(dtypes.from_numpy(given), dtypes.from_numpy(wanted), is_aligned)
    return loaded(text.launch("sum_columns", arguments, Given(5), MOST_THREADS))


def _summed_in_parts(x: Any, width: int, count: int, out: Any) -> Any:
    row_bytes = width * x.itemsize
    given = [x.data.ptr, out.data.ptr, x.size // width, width, count, -(-row_bytes // STRIP_BYTES) * count]
    _queue(x.dtype, out.dtype, row_bytes % PIECE_BYTES == 0)(given, 0)
    return out


def summed(x: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """The sums of the columns, where a row is the last elements of `x` that fill this shape."""
    x, width, allocate = packed(x), math.prod(shape), type(x)
    if (rows := x.size // width) > MOST_ROWS:
        count, wide = rows // ROWS_IN_PART, dtypes.widened(dtypes.from_numpy(x.dtype))
        x = _summed_in_parts(x, width, count, allocate((count, width), wide.numpy))
    return _summed_in_parts(x, width, 1, allocate(shape, dtype))


def _accepts(x: Meta, *, dims: Shape) -> bool | str:
    kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
    if not (dims and math.prod(x.shape[dims[-1] + 1 :]) == math.prod(kept) > 1):
        return "it sums over the leading axes, and keeps the rest"
    return x.numel >= FEWEST_ROWS * math.prod(kept) or f"it takes {FEWEST_ROWS} rows or more"


def _sum(x: Any, *, dims: Shape) -> Any:
    return summed(x, (1,) * (dims[-1] + 1) + x.shape[dims[-1] + 1 :], x.dtype)


def _accepts_rows(*xs: Meta, shape: Shape) -> bool | str:
    return parts.can_replace(xs[0].device, _PARTS) if all(x.numel for x in xs) else "an input is empty"


def _sum_rows(summed: Callable[..., Any], *xs: Any, shape: Shape) -> list[Any]:
    return [summed(x, shape, x.dtype) for x in xs]


def summed_on_cpu(x: Any, shape: Shape, dtype: Any = None) -> Any:
    """`summed`, by the array code of `sum`. It takes no 16-bit floats, so the result has the dtype of `x`."""
    return dtypes.QUIET.copy().run(Sum.forward, np, x, dims=tuple(range(x.ndim - len(shape)))).reshape(shape)


_facts: dict[str, Any] = {"dtypes": (dtypes.float32, dtypes.float64), "in_compiled": "never", "name": "columns"}
register_kernel("sum_rows", "cpu", functools.partial(_sum_rows, summed_on_cpu), accepts=_accepts_rows, **_facts)
register_kernel("sum_rows", "cuda", functools.partial(_sum_rows, summed), accepts=_accepts_rows, **_facts)
register_kernel("sum", "cuda", _sum, dtypes=dtypes.FLOATS, accepts=_accepts, in_compiled="never", name="columns")

"""A tensor with a copy of Python or NumPy data."""

from typing import Any

import numpy as np

from minigrad.base import DType, Meta, dtypes
from minigrad.core import Device, Switch, Tensor, dispatch


def from_data(data: Any, dtype: DType | None, device: Device) -> Tensor:
    """A tensor with a copy of `data`. Python floats become float32; NumPy arrays keep their type."""
    with Switch(grad=False):  # it may hold tensors
        array = np.array(data)
    if array.dtype.kind in "OUS":
        raise TypeError(f"tensor: expected numbers of at most 64 bits, got {type(data).__name__} {data!r:.60}")
    if dtype is None:
        dtype, first = dtypes.from_numpy(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")), data
        while isinstance(first, (list, tuple)) and first:
            first = first[0]
        if not hasattr(first, "dtype") and dtype in (dtypes.float64, dtypes.complex128):
            dtype = dtypes.DEFAULTS[dtype.category]
    elif array.size and not dtypes.checked("tensor", dtype).is_complex:
        must_fit = dtype.category == dtypes.INTEGER or array.dtype.kind == "c"
        for extreme in (array.min(), array.max()) if must_fit else ():
            dtypes.check_fits("tensor", extreme.item(), dtype)
    with np.errstate(all="ignore"):
        array = array.astype(dtypes.checked("tensor", dtype).numpy, order="C", copy=False)
    return dispatch.apply("constant", array=array, meta=Meta(array.shape, dtype, device))

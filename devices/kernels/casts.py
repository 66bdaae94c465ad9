"""The launch of casts.cu, with which autocast converts a Linear's input, weight and bias at once."""

import functools
from collections.abc import Callable
from typing import Any

from minigrad.base import DType, dtypes
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.kernel_source import KernelSource, number_type
from minigrad.devices.cuda.dialect import THREADS
from minigrad.devices.cuda.launch import loaded, packed

MOST, VECTOR = 3, 8  # as in casts.cu


def source(given: DType, wanted: DType) -> KernelSource:
    return KernelSource.of("casts.cu", number_type("In", given), number_type("Out", wanted))


@functools.cache
def _queue(given: Any, wanted: DType) -> Callable[[list[int], int], None]:
    casts = [{"x": Given(i), "out": Given(i + 1), "count": Given(i + 2)} for i in range(0, 3 * MOST, 3)]
    return loaded(source(dtypes.from_numpy(given), wanted).launch("cast_all", {"at": casts}, Given(-1), THREADS))


def cast_all(xs: list[Any], dtype: DType) -> list[Any]:
    """Up to three arrays of one dtype, in `dtype`."""
    inputs, outputs, given, threads = [*map(packed, xs)], [], list[int](), 0
    for x in inputs:
        outputs.append(out := type(x)(x.shape, dtype.numpy))
        given += x.data.ptr, out.data.ptr, x.size
        threads += -(-x.size // VECTOR)
    _queue(xs[0].dtype, dtype)(given + [0, 0, 0] * (MOST - len(xs)) + [-(-threads // THREADS)], 0)
    return outputs

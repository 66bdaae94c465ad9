"""The launch of casts.cu, with which autocast converts a Linear's input, weight and bias at once.

A compiled step copies its arguments with it too: the host starts one kernel sooner than two copies.
"""

import functools
from collections.abc import Callable
from typing import Any

from minigrad.base import DType, dtypes
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.kernel_source import KernelSource, number_type
from minigrad.devices.cuda.dialect import THREADS
from minigrad.devices.cuda.launch import PIECE_BYTES, loaded, packed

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


def copier(targets: list[Any], one_by_one: Callable[[list[Any]], object]) -> Callable[[list[Any]], object]:
    """A function that copies an array into each of these contiguous ones, as 4-byte words where it can."""
    if not 1 < len(targets) <= MOST or any(x.nbytes % 4 or x.data.ptr % PIECE_BYTES for x in targets):
        return one_by_one
    queue, threads = _queue(dtypes.int32.numpy, dtypes.int32), sum(-(-x.nbytes // (4 * VECTOR)) for x in targets)
    given = [word for x in targets for word in (0, x.data.ptr, x.nbytes // 4)]
    given += [0, 0, 0] * (MOST - len(targets)) + [-(-threads // THREADS)]

    def copy(sources: list[Any]) -> object:
        for i, x in enumerate(sources):
            given[3 * i] = at = x.data.ptr
            if at % PIECE_BYTES or not x.flags.c_contiguous:
                return one_by_one(sources)
        return queue(given, 0)

    return copy

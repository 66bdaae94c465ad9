"""The joint norm of many tensors, in eager mode.

Each tensor is taken as rows of WIDTH elements, and what is left over as rows of one. Multi-tensor kernels reduce all
those rows into one short vector, and array code reduces that. On the CPU, a small call is array code alone. The two
ways add in different orders, so only the sizes choose between them, and a resumed run rounds as the first would have.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.base import DType, Meta, dtypes
from minigrad.core import DEVICES, Device, Tensor
from minigrad.devices.common.tables import ANY_SIZE, Column, TableKernels, is_readable
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.kernels.generated import LEAST_ELEMENTS, can_replace_parts
from minigrad.jit.originals import replaced_methods
from minigrad.plugins import register_kernel

WIDTH = 1024


@functools.lru_cache(64)
def _reducer(given: Meta, result: DType, order: float) -> Any:
    def reduce(out: Tensor, rows: Tensor) -> None:
        sizes = rows.to(result).abs()
        out.copy_(sizes.amax(1) if order == math.inf else (sizes**order).sum(1))

    return TableKernels.of(reduce, [Meta((ANY_SIZE,), result, given.device), given], {})


def _prepared(column: Column, arrays: Sequence[Any], order: float) -> tuple[Any, list[Callable[[], None]]]:
    """The vector, and the launches that fill it."""
    device, result = column.stand_in.device, dtypes.float64 if dtypes.float64 in column.dtypes else dtypes.float32
    counts, launches = np.array(np.divmod(column.sizes, WIDTH)), []
    room = (counts + 3) // 4 * 4  # so that each part of the vector is aligned
    vector = device.xp.zeros(int(room.sum()) + 1, result.numpy)
    places = device.backend().address(vector) + (room.cumsum().reshape(room.shape) - room) * result.itemsize
    for dtype in column.dtypes:
        chosen = np.array([x.dtype == dtype.numpy for x in arrays]) if column.dtypes[1:] else slice(None)
        starts = column.starts, column.starts + counts[0] * (WIDTH * dtype.itemsize)
        for width, place, start, count in zip((WIDTH, 1), places, starts, counts, strict=True):
            reducer = _reducer(Meta((ANY_SIZE, width), dtype, device), result, order)
            launches.append(reducer.prepare([place[chosen], start[chosen]], count[chosen]))
    return vector, launches


@np.errstate(all="ignore")
def _by_rows(device: Device, *arrays: Any, order: float) -> Any:
    while (column := Column.of(arrays, device)) is None:
        arrays = tuple([x if is_readable(x, device) else device.copy(x) for x in arrays])
    if order not in column.prepared:
        column.prepared[order] = _prepared(column, arrays, order)
    vector, launches = column.prepared[order]
    for launch in launches:
        launch()
    if order == math.inf:
        return vector.max()
    return device.xp.sqrt(vector.sum()) if order == 2 else vector.sum() ** (1 / order)


def _is_worth_compiling(*xs: Meta, order: float) -> bool | str:
    if not order > 0 or replaced_methods():
        return "it takes a positive order, and Tensor's own methods"
    if xs[0].device.type == "cpu" and (
        sum(x.numel for x in xs) < LEAST_ELEMENTS or CpuKernel.can_compile() is not True
    ):
        return "the call is too small to be worth compiling for, or there is no C compiler"
    return can_replace_parts(xs[0].device)


@np.errstate(all="ignore")
def _in_numpy(*arrays: Any, order: float) -> Any:
    if order == math.inf:
        return np.stack([np.abs(x).max() for x in arrays]).max()
    return np.sqrt(np.stack([np.square(x).sum() for x in arrays]).sum())


def _is_usual(*xs: Meta, order: float) -> bool | str:
    is_usual = order in (2, math.inf) and len({x.dtype for x in xs}) == 1
    return is_usual or "it takes the 2-norm or the infinity norm, of tensors of one dtype"


_register = functools.partial(register_kernel, "total_norm", in_compiled="never")
_register("cpu", _in_numpy, dtypes=(dtypes.float32, dtypes.float64), accepts=_is_usual, name="NumPy")
for _device in DEVICES["cpu"], DEVICES["cuda"]:
    _register(_device, functools.partial(_by_rows, _device), accepts=_is_worth_compiling, name="multi-tensor")

"""The DMA engine: the only code that touches the bytes behind a buffer. It counts what it copies."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.status import Fault, Status


class Dma:
    """The other side of each copy is an array: a tile in local memory, or the host's data."""

    def __init__(self, other_side: str) -> None:
        self.traffic: Counter[str] = Counter()
        self._other_side = other_side

    def _cells(self, buffer: XpuArray, copied: int) -> np.ndarray:
        block, itemsize = buffer.buffer, buffer.itemsize
        if block.memory is None:
            raise Fault(Status.INVALID_PARAMETER, "a scratch buffer is used after the end of its scope")
        self.traffic[self._other_side] += copied * itemsize
        if self._other_side == "local":
            self.traffic[block.memory.level] += copied * itemsize
        cells = block.memory.cells[block.address : block.address + block.nbytes]  # NumPy checks the window's bounds
        strides = [stride * itemsize for stride in buffer.strides]
        return np.ndarray(buffer.shape, buffer.dtype, cells.data, buffer.offset * itemsize, strides)

    def read(self, buffer: XpuArray, into: np.ndarray) -> None:
        if into.size:
            into.reshape(buffer.shape)[...] = self._cells(buffer, into.size)

    def write(self, buffer: XpuArray, data: np.ndarray) -> None:
        if data.size:
            self._cells(buffer, data.size)[...] = data.reshape(buffer.shape)

    def gather(self, buffer: XpuArray, index: Sequence[Any], mask: Any, into: np.ndarray) -> None:
        """into = buffer[index] where the mask is true, and 0 elsewhere."""
        if mask is None:
            into[...] = self._cells(buffer, into.size)[_checked(buffer, index)]
        else:
            mask, into[...] = np.broadcast_to(mask, into.shape), 0
            if copied := np.count_nonzero(mask):
                into[mask] = self._cells(buffer, int(copied))[_checked(buffer, _chosen(index, mask))]

    def scatter(self, buffer: XpuArray, index: Sequence[Any], mask: Any, data: np.ndarray, add: bool) -> None:
        """buffer[index] = data where the mask is true. Adding is atomic, and costs a read and a write."""
        mask = np.broadcast_to(True if mask is None else mask, data.shape)
        if copied := np.count_nonzero(mask):
            at, cells = _checked(buffer, _chosen(index, mask)), self._cells(buffer, int(copied) * (1 + add))
            if not at:  # no axes
                at, cells = (np.zeros(copied, int),), cells[None]
            if add:
                np.add.at(cells, at, data[mask])
            else:
                cells[at] = data[mask]


def _chosen(index: Sequence[Any], mask: np.ndarray) -> list[np.ndarray]:
    return [np.broadcast_to(positions, mask.shape)[mask] for positions in index]


def _checked(buffer: XpuArray, index: Sequence[Any]) -> tuple[np.ndarray, ...]:
    arrays = tuple(map(np.asarray, index))
    if len(arrays) != buffer.ndim or any(positions.dtype.kind not in "iu" for positions in arrays):
        raise Fault(Status.INVALID_PARAMETER, f"an index needs integers for each axis of {list(buffer.shape)}")
    for axis, (positions, size) in enumerate(zip(arrays, buffer.shape, strict=True)):
        if positions.min() < 0 or positions.max() >= size:
            raise Fault(Status.RUNTIME_ERROR, f"an address lies outside axis {axis} of {list(buffer.shape)}")
    return arrays

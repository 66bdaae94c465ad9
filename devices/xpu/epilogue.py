"""A matmul's epilogue on the XPU: the interpreter runs its kernels on a tile of the product, which is in local memory.

That tile is no box in a kernel's own axes: its rows may be the end of one sequence and the start of the next. So each
element's position is worked out, and the loads and stores are gathers and scatters.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.base import Shape, Window
from minigrad.compiler import FusedKernel, Instruction
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Tile
from minigrad.devices.xpu.interpreter import Interpreter, position
from minigrad.devices.xpu.status import Fault, Status


class Finisher(Interpreter):
    """One kernel of an epilogue. Its column 0 goes with column `first` of each of the product's parts."""

    def __init__(self, kernel: FusedKernel, product: Window, first: int, local_bytes: int) -> None:
        program, self._starts = kernel.as_epilogue(product)
        super().__init__(program, local_bytes, at_hand=self._starts)
        self._first, self._pitch, self._width = first, product.shape[1], math.prod(self._axes[self._row_rank :])
        self.step = self.tile  # it takes fewer rows at a time if it must, but never a part of one

    def rows_in(self, room: int, width: int) -> int:
        """On how many rows of a tile of that width it can work in so many bytes."""
        fixed, row, element = self._bytes
        return (room - fixed) // (row + element * min(width, self._width))

    def finish(self, tile: Tile, product: np.ndarray, room: int, buffers: Sequence[XpuArray]) -> None:
        """`product` has the tile's values, as [cores, rows, parts, columns]."""
        height = self.rows_in(room, product.shape[-1])
        for top, step in zip(itertools.count(0, height), tile.steps((height, *tile.shape[1:]))):
            piece = _Piece(step, product[:, top : top + height], self._axes, self._row_rank, self._first)
            self._run(piece, 1, buffers)

    def _load(self, tile: Any, each: Instruction, masks: list[Any], buffers: Sequence[XpuArray]) -> Any:
        if each.slot not in self._starts:
            return super()._load(tile, each, masks, buffers)
        cores, rows, parts, width = tile.product.shape
        column = position(tile, each) + self._starts[each.slot] - tile.rows * self._pitch
        part, column = np.divmod(column - tile.left, self._pitch // parts)
        happens = functools.reduce(np.logical_and, masks, tile.has)
        if (happens & ((part < 0) | (part >= parts) | (column >= width))).any():
            raise Fault(Status.RUNTIME_ERROR, "an epilogue reads the product outside its core's tile")
        core, row = np.ogrid[:cores, :rows, :1][:2]
        return np.where(happens, tile.product[core, row, part * happens, column * happens], 0)


class _Piece(Tile):
    """The rows and columns of a kernel that go with a tile of the product. A core `has` those that lie in its own."""

    def __init__(self, tile: Tile, product: np.ndarray, axes: Shape, rank: int, first: int) -> None:
        (self.cores, rows, _, width), columns = product.shape, math.prod(axes[rank:])
        self._cores, self.product, self.shape = tile._cores, product, (rows, min(width, columns))
        self.rows, self.left = tile.index(0).reshape(-1, rows, 1), tile.index(2).reshape(-1, 1, width)[..., :1]
        start = self.left - first
        column = start.clip(0, columns - self.shape[1]) + np.arange(self.shape[1])
        self.has = (column >= start) & (column < start + width)
        self._index = [*_unravelled(self.rows, axes[:rank]), *_unravelled(column, axes[rank:])]

    def index(self, axis: int) -> np.ndarray:
        return self._index[axis]

    def load(self, buffer: XpuArray) -> np.ndarray:
        return self.gather(buffer, self._places(buffer))

    def store(self, buffer: XpuArray, values: Any) -> None:
        self.scatter(buffer, index := self._places(buffer), values, self._mask(*index))

    def gather(self, buffer: XpuArray, index: Sequence[Any], mask: Any = True) -> np.ndarray:
        return super().gather(buffer, index, mask & self._mask(*index, mask))

    def _places(self, buffer: XpuArray) -> list[Any]:
        return [index if size > 1 else 0 for index, size in zip(self._index, buffer.shape, strict=True)]

    def _mask(self, *arrays: Any) -> np.ndarray:
        """What is the same in all columns is copied once."""
        return self.has if self._broadcast(*arrays)[1] > 1 else self.has.any(2, keepdims=True)


def _unravelled(flat: np.ndarray, sizes: Shape) -> list[np.ndarray]:
    return [flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]

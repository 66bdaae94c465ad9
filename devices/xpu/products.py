"""C[..., M, N] = A[..., M, K] B[..., K, N].

A core keeps one tile of C in local memory, and walks along K with a tile of A and one of B. So A is read once for
each column of tiles, and B once for each row of them. An operand that is read often is first copied to scratch.

In a compiled step, an epilogue then works on the finished tile, in the room that the operands have left.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler import ExternCall
from minigrad.compiler.tiles import Tiling
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, in_registers
from minigrad.devices.xpu.launch import move
from minigrad.devices.xpu.machine import machine

WORTH_STAGING = 3  # reads; fewer do not repay the copy
ANY_TILES = Tiling(parts=1, span=1, firsts=(), rows=1)


class Tiles(NamedTuple):
    """A tile of C has `width` columns from each of its `parts`. Its sums leave `room` bytes of local memory."""

    rows: int
    parts: int
    width: int
    room: int

    def reads(self, m: int, n: int) -> tuple[int, int]:
        """How often A and B are read."""
        return -(-n // (self.parts * self.width)), -(-m // self.rows)


def tiles_for(m: int, n: int, itemsize: int, tiling: Tiling = ANY_TILES) -> Tiles:
    """The sums, of `itemsize` bytes, get half of local memory. If no tile fits in that, `rows` is 0."""
    local_bytes, parts, span = machine().spec.local_bytes, tiling.parts, tiling.span
    half = max(1, local_bytes // itemsize // 2)
    longest = max(1, half // 4)
    rows = min(m, longest, max(math.isqrt(half), half // n))
    columns = min(n, longest, half // rows)
    width = max(span, columns // parts // span * span)
    if parts * width != columns:
        rows = min(m, longest, half // (parts * width)) if parts * width <= longest else 0
    return Tiles(rows, parts, width, local_bytes - rows * parts * width * itemsize)


def tiles_of(call: ExternCall, tiling: Tiling) -> Tiles:
    """The tiles of a compiled step's matmul."""
    (m, n), total = call.results[0].shape, in_registers(call.results[0].dtype.numpy)
    return tiles_for(m, n, total.itemsize, tiling)


def carries(call: ExternCall, tiling: Tiling) -> bool | str:
    """An epilogue saves reading C. Its tiles must not cost more than that, by reading A and B more often."""
    if call.results[0].ndim > 2:
        return "follows a batch of products"
    (m, k), n, tiles = call.inputs[0].shape, call.results[0].shape[1], tiles_of(call, tiling)

    def traffic(tiles: Tiles) -> int:
        copies = (reads + 2 * (reads >= WORTH_STAGING) for reads in tiles.reads(m, n))
        return k * sum(count * size for count, size in zip(copies, (m, n), strict=True))

    if not tiles.rows > 0:
        return "needs a tile that does not fit in local memory"
    return traffic(tiles) <= traffic(tiles_of(call, ANY_TILES)) + m * n


def multiply(cores: Cores, a: XpuArray, b: XpuArray, out: XpuArray, tiles: Tiles, finish: Callable[..., Any]) -> None:
    """Call `finish(tile, sums)` for each tile of [..., M, parts, N / parts, K]. `sums` lacks the batch axes and K."""
    (*batch, m, n), k, (rows, parts, width, room) = out.shape, a.shape[-1], tiles
    shape, depth = (*[1] * len(batch), rows, parts, width), max(1, room // ((rows + parts * width) * a.itemsize))
    with cores.scope() as scratch:

        def staged(x: XpuArray, reads: int) -> XpuArray:
            if reads < WORTH_STAGING:
                return x
            move(cores, x, copy := scratch(x.shape, x.dtype))
            return copy

        a, b = map(staged, (a, b), tiles.reads(m, n))
        a, b = a[..., None, None, :], b.transpose(*range(b.ndim - 2), -1, -2).reshape(*b.shape[:-2], 1, parts, -1, k)
        for tile in cores.tiles((*batch, m, parts, n // parts, k), (*shape, k)):
            sums = tile.local(tile.shape[-4:-1], out.dtype)
            for step in tile.steps((*shape, depth)):
                left, right = (step.load(x).reshape(tile.cores, -1, step.shape[-1]) for x in (a, b))
                sums += np.matmul(left, right.swapaxes(1, 2)).reshape(sums.shape)
            finish(tile, sums)

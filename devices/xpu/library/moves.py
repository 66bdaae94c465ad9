"""Calls that only move elements, and so take any dtype: copies, fills, concatenations and rows picked by number."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta, Shape
from minigrad.devices.xpu.buffer import Buffer
from minigrad.devices.xpu.cores import Cores, in_registers
from minigrad.devices.xpu.library.call import call, check_ids
from minigrad.ops.partial_concat import window


def move(cores: Cores, source: Buffer, target: Buffer) -> None:
    for tile in cores.tiles(target.shape, cores.room(target)):
        tile.copy(source, target)


def fill(cores: Cores, out: Buffer, value: Any = 0) -> None:
    for tile in cores.tiles(out.shape, cores.room(out)):
        tile.store(out, value)


def _words(x: Buffer) -> Buffer:
    """The elements as integers, which registers can hold. A new last axis has the words of one element."""
    word = np.dtype({1: np.int8, 2: np.int8, 4: np.int32}.get(x.itemsize, np.int64))
    count = x.itemsize // word.itemsize
    return Buffer(x._block, x._start, word, (*x.shape, count), (*(stride * count for stride in x.strides), 1))


@call
def copy(cores: Cores, x: Buffer, out: Buffer, **attrs: Any) -> None:
    move(cores, x, out)


@call
def full(cores: Cores, out: Buffer, *, value: Any, meta: Meta) -> None:
    fill(cores, out, dtypes.scalar(value, dtypes.widened(meta.dtype)))


@call
def cat(cores: Cores, *operands: Buffer, dim: int) -> None:
    (*parts, out), start = operands, 0
    for part in parts:
        move(cores, part, out[(slice(None),) * dim + (slice(start, start + part.shape[dim]),)])
        start += part.shape[dim]


@call
def partial_concat(cores: Cores, *operands: Buffer, start: int, length: int) -> None:
    """Reads the windows and writes the result."""
    *xs, out = operands
    start, length = window(xs[0].shape[1], start, length)
    for i, x in enumerate(xs):
        move(cores, x[:, start : start + length], out[:, i * length : (i + 1) * length])


@call
def partial_concat_grad(
    cores: Cores, g: Buffer, *dxs: Buffer, count: int, width: int, start: int, length: int, wanted: Shape
) -> None:
    """Reads the wanted parts of g, and writes each element of their gradients once."""
    start, length = window(width, start, length)
    for i, dx in zip(wanted, dxs, strict=True):
        fill(cores, dx[:, :start])
        move(cores, g[:, i * length : (i + 1) * length], dx[:, start : start + length])
        fill(cores, dx[:, start + length :])


def _row_tiles(cores: Cores, rows: Buffer, ids: Buffer, extra: int = 0) -> Any:
    """Tiles of rows [*ids.shape, ...], each with the index of its elements in the table."""
    ids, first = ids[(..., *[None] * (rows.ndim - ids.ndim))], ids.ndim
    for tile in cores.tiles(rows.shape, cores.room(ids, rows, rows, extra=extra)):
        yield tile, [tile.load(ids), *map(tile.index, range(first, rows.ndim))]


@call
def take_rows(cores: Cores, table: Buffer, ids: Buffer, out: Buffer) -> None:
    table, out = _words(table), _words(out)
    for tile, index in _row_tiles(cores, out, ids):
        tile.store(out, tile.gather(table, index))


@call
def put_rows(cores: Cores, table: Buffer, ids: Buffer, rows: Buffer, out: Buffer) -> None:
    move(cores, table, out)
    rows, out = _words(rows), _words(out)
    for tile, index in _row_tiles(cores, rows, ids):
        tile.scatter(out, index, tile.load(rows))


@call
def add_rows(cores: Cores, rows: Buffer, ids: Buffer, out: Buffer, *, count: int) -> None:
    """Atomic adds, which the emulator does in the order of the ids. Halves add up in float32 scratch."""
    with cores.scope() as scratch:
        table = out if in_registers(out.dtype) == out.dtype else scratch(out.shape, np.float32)
        fill(cores, table)
        for tile, index in _row_tiles(cores, rows, ids, table.itemsize):
            tile.scatter(table, index, tile.load(rows), add=True)
        for tile in () if table is out else cores.tiles(out.shape, cores.room(table, out)):
            tile.store(out, tile.load(table))


@call
def topk_grad(cores: Cores, g: Buffer, indices: Buffer, out: Buffer, *, shape: Shape, dim: int) -> None:
    """Writes zeros, then g at the indices."""
    fill(cores, out)
    g, out, indices = _words(g), _words(out), indices[..., None]
    for tile in cores.tiles(g.shape, cores.room(indices, g, g)):
        index = [*map(tile.index, range(g.ndim))]
        if shape:
            index[dim] = check_ids("index", tile.load(indices), 0, shape[dim])
        tile.scatter(out, index, tile.load(g))

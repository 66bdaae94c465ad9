"""Calls that only move elements, and so take any dtype: copies, fills, concatenations and rows picked by number."""

import functools
from typing import Any

import numpy as np

from minigrad.base import Meta, Shape, dtypes
from minigrad.core import OPS
from minigrad.devices.xpu import spec
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, in_registers
from minigrad.devices.xpu.launch import contiguous_copy, fill, kernel, move
from minigrad.devices.xpu.status import check_ids
from minigrad.ops.partial_concat import window
from minigrad.plugins import register_kernel


def _words(x: XpuArray) -> XpuArray:
    """The elements as integers, which registers can hold. A new last axis has the words of one element."""
    word = np.dtype({1: np.int8, 2: np.int8, 4: np.int32}.get(x.itemsize, np.int64))
    count = x.itemsize // word.itemsize
    return XpuArray(x.buffer, (*x.shape, count), word, (*(n * count for n in x.strides), 1), x.offset * count)


def _reshape(x: XpuArray, *, shape: Shape) -> XpuArray:
    try:
        return x.reshape(shape)
    except ValueError:
        return contiguous_copy(x).reshape(shape)


@kernel("never")
def full(cores: Cores, out: XpuArray, *, value: Any, meta: Meta) -> None:
    fill(cores, out, dtypes.scalar(value, dtypes.widened(meta.dtype)))


@kernel("never")
def cat(cores: Cores, *operands: XpuArray, dim: int) -> None:
    (*parts, out), start = operands, 0
    for part in parts:
        move(cores, part, out[(slice(None),) * dim + (slice(start, start + part.shape[dim]),)])
        start += part.shape[dim]


@kernel("alone")
def partial_concat(cores: Cores, *operands: XpuArray, start: int, length: int) -> None:
    """Reads the windows and writes the result."""
    *xs, out = operands
    start, length = window(xs[0].shape[1], start, length)
    for i, x in enumerate(xs):
        move(cores, x[:, start : start + length], out[:, i * length : (i + 1) * length])


@kernel("alone")
def partial_concat_grad(
    cores: Cores, g: XpuArray, *dxs: XpuArray, count: int, width: int, start: int, length: int, wanted: Shape
) -> None:
    """Reads the wanted parts of g, and writes each element of their gradients once."""
    start, length = window(width, start, length)
    for i, dx in zip(wanted, dxs, strict=True):
        fill(cores, dx[:, :start])
        move(cores, g[:, i * length : (i + 1) * length], dx[:, start : start + length])
        fill(cores, dx[:, start + length :])


def _row_tiles(cores: Cores, rows: XpuArray, ids: XpuArray, extra: int = 0) -> Any:
    """Tiles of rows [*ids.shape, ...], each with the index of its elements in the table."""
    ids, first = ids[(..., *[None] * (rows.ndim - ids.ndim))], ids.ndim
    for tile in cores.tiles(rows.shape, cores.room(ids, rows, rows, extra=extra)):
        yield tile, [tile.load(ids), *map(tile.index, range(first, rows.ndim))]


@kernel("always")
def take_rows(cores: Cores, table: XpuArray, ids: XpuArray, out: XpuArray) -> None:
    table, out = _words(table), _words(out)
    for tile, index in _row_tiles(cores, out, ids):
        tile.store(out, tile.gather(table, index))


@kernel("always")
def put_rows(cores: Cores, table: XpuArray, ids: XpuArray, rows: XpuArray, out: XpuArray) -> None:
    move(cores, table, out)
    rows, out = _words(rows), _words(out)
    for tile, index in _row_tiles(cores, rows, ids):
        tile.scatter(out, index, tile.load(rows))


@kernel("always")
def add_rows(cores: Cores, rows: XpuArray, ids: XpuArray, out: XpuArray, *, count: int) -> None:
    """Atomic adds, which the emulator does in the order of the ids. 16-bit floats add up in float32 scratch."""
    with cores.scope() as scratch:
        table = out if in_registers(out.dtype) == out.dtype else scratch(out.shape, np.float32)
        fill(cores, table)
        for tile, index in _row_tiles(cores, rows, ids, table.itemsize):
            tile.scatter(table, index, tile.load(rows), add=True)
        for tile in () if table is out else cores.tiles(out.shape, cores.room(table, out)):
            tile.store(out, tile.load(table))


@kernel("always")
def topk_grad(cores: Cores, g: XpuArray, indices: XpuArray, out: XpuArray, *, shape: Shape, dim: int) -> None:
    """Writes zeros, then g at the indices."""
    fill(cores, out)
    g, out, indices = _words(g), _words(out), indices[..., None]
    for tile in cores.tiles(g.shape, cores.room(indices, g, g)):
        index = [*map(tile.index, range(g.ndim))]
        if shape:
            index[dim] = check_ids("index", tile.load(indices), 0, shape[dim])
        tile.scatter(out, index, tile.load(g))


for op in spec.VIEWS:  # these launch nothing; a slice's array code works on an XpuArray as it is
    view = {"reshape": _reshape, "expand": lambda x, *, shape: x.expand(shape)}.get(op)
    register_kernel(op, "xpu", view or functools.partial(OPS[op].forward, None), in_compiled="never", name="view")

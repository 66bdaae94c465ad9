"""rope and rope_grad. One call gathers each token's sines and cosines into scratch; a second rotates q and k, and a
third v. The rotation reads and writes its tensors once. The cores that share a token each read its angles.
"""

import functools
import math
from typing import Any

import numpy as np

from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, Tile
from minigrad.devices.xpu.launch import call, move, register
from minigrad.devices.xpu.machine import machine
from minigrad.devices.xpu.status import check_ids
from minigrad.ops.rope import POSITION_LIMIT, Options, frequencies


def _positions(tile: Tile, ids: XpuArray | None, limit: int) -> np.ndarray:
    """For a tile of [B or 1, S, W]."""
    if ids is None:
        return tile.index(1)
    return check_ids("position id", tile.load(ids[..., None]).astype(np.int64), 0, limit)


@call
def rope_gather(cores: Cores, sin: XpuArray, cos: XpuArray, ids: XpuArray | None, *rows: XpuArray) -> None:
    """From tables [B or 1, P, W]."""
    for tile in cores.tiles(rows[0].shape, cores.room(sin, cos, rows[0], extra=8)):
        index = tile.index(0) if sin.shape[0] > 1 else 0, _positions(tile, ids, sin.shape[1]), tile.index(2)
        for table, out in zip((sin, cos), rows, strict=True):
            tile.store(out, tile.gather(table, index))


@call
def rope_angles(cores: Cores, turns: XpuArray, ids: XpuArray | None, sin: XpuArray, cos: XpuArray) -> None:
    """Without tables. `turns` are the frequencies in fixed point, so whole turns overflow away."""
    for tile in cores.tiles(sin.shape, cores.room(turns, sin, extra=8)):
        phase = _positions(tile, ids, POSITION_LIMIT) * tile.load(turns)
        angles = phase.astype(np.float32) * np.float32(math.tau / 2**64)
        tile.store(sin, np.sin(angles))
        tile.store(cos, np.cos(angles))


@call
def rope_rotate(
    cores: Cores, sin: XpuArray, cos: XpuArray, *pairs: tuple[XpuArray, XpuArray], options: Options, backward: bool
) -> None:
    """Each pair is an input [B, S, H, D] and its result. `sin` and `cos` are [B or 1, S, 1, W]."""
    width = options.sizes(pairs[0][0])[2]

    def members(x: XpuArray) -> tuple[XpuArray, XpuArray]:
        if x.shape[3] < width:  # a table with one entry a pair
            return x, x
        if options.pairing == "adjacent":
            return x[..., 0:width:2], x[..., 1:width:2]
        return x[..., : width // 2], x[..., width // 2 : width]

    for x, out in pairs:
        x, out = (each.transpose(1, 0, 2, 3) if options.time_major else each for each in (x, out))
        inputs, tables, (out_a, out_b) = members(x), (*members(sin), *members(cos)), members(out)
        distinct = dict.fromkeys(tables)
        for tile in cores.tiles(out_a.shape, cores.room(*inputs, *distinct, out)):
            (a, b), loaded = map(tile.load, inputs), {table: tile.load(table) for table in distinct}
            sin_a, sin_b, cos_a, cos_b = (loaded[table] for table in tables)
            if backward:
                sin_a, sin_b = -sin_b, -sin_a
            tile.store(out_a, a * cos_a - b * sin_a)
            tile.store(out_b, b * cos_b + a * sin_b)
        move(cores, x[..., width:], out[..., width:])


def _by_batch(table: XpuArray) -> XpuArray:
    return table[None] if table.ndim == 2 else table[:, 0] if table.shape[1] == 1 else table[:, :, 0]


def rope(name: str, sin: Any, cos: Any, ids: XpuArray | None, *buffers: XpuArray, options: Options) -> None:
    """The host's part: the scratch, and the calls. `buffers` are the inputs, then their results."""
    count = len(buffers) // 2
    pairs, (_, length, width) = [*zip(buffers[:count], buffers[count:], strict=True)], options.sizes(buffers[0])
    tables = [] if sin is None else [_by_batch(sin), _by_batch(cos)]
    batch = max([1, *(x.shape[0] for x in (*tables, ids) if x is not None and x.ndim > 1)])
    shape = batch, length, tables[0].shape[2] if tables else width // 2
    with machine().scope(name) as scratch:
        rows = [scratch(shape, np.float32) for _ in range(2)]
        if tables:
            rope_gather.checked(*tables, ids, *rows)
        else:
            turns = machine().upload(frequencies(options.base, width), scratch(shape[2:], np.int64))
            rope_angles.checked(turns, ids, *rows)
        for group in filter(None, (pairs[:2], pairs[2:])):
            rope_rotate.checked(*(x[:, :, None] for x in rows), *group, options=options, backward=name == "rope_grad")


for op in ("rope", "rope_grad"):
    register(op, functools.partial(rope, op), "alone")

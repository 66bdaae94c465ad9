"""topk, for rows of any length and any k, in a local memory of a few hundred elements.

Each core sorts a piece of a row and keeps its best k: a run. Neighbouring runs then merge in scratch, and are cut to
k again, until one is left. In a merge, an element's new place is its own plus the number of elements that beat it in
the other run, which a binary search finds. A row that fits in local memory is read once and needs no scratch.
"""

import itertools

import numpy as np

from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, in_registers
from minigrad.devices.xpu.launch import kernel
from minigrad.ops.topk import rank_keys

Runs = list[XpuArray]  # keys, of which the lowest is best, and indices; both [..., runs, length]
ELEMENT_BYTES = 32  # the most that a core holds for an element: two keys, an index and a place


def _keys(x: np.ndarray, largest: bool) -> np.ndarray:
    keys = rank_keys(np, x)
    return ~keys if largest else keys


@kernel("always")
def topk(cores: Cores, x: XpuArray, values: XpuArray, indices: XpuArray, *, k: int, dim: int, largest: bool) -> None:
    order = [*(d for d in range(x.ndim) if d != dim), dim]
    x, values, indices = (each.transpose(order) if x.ndim else each[None] for each in (x, values, indices))
    (*rows, n), room = x.shape, max(2, cores.room(extra=ELEMENT_BYTES))
    if n <= room:
        for tile in cores.tiles(x.shape, room):
            row = tile.load(x)
            best = np.argsort(_keys(row, largest), -1, kind="stable")[..., :k]
            tile.store(values, np.take_along_axis(row, best, -1))
            tile.store(indices, best)
        return
    levels = [(-(-n // room), min(k, room))]  # how many runs, and how long
    while levels[-1][0] > 1:
        levels.append((-(-levels[-1][0] // 2), min(k, 2 * levels[-1][1])))
    key_type = _keys(np.zeros(1, in_registers(x.dtype)), largest).dtype
    with cores.scope() as scratch:
        most = max(count * length for count, length in levels)
        spaces = [[scratch((*rows, most), dtype) for dtype in (key_type, np.int64)] for _ in range(2)]
        runs = [  # of each level. The levels take turns in the two spaces.
            [space[..., : count * length].reshape(*rows, count, length) for space in spaces[level % 2]]
            for level, (count, length) in enumerate(levels)
        ]
        _sort_pieces(cores, x, runs[0], room, largest)
        for old, new in itertools.pairwise(runs):
            _merge(cores, old, new, room)
        best_run = runs[-1][1][..., 0, :]
        for tile in cores.tiles(values.shape, room):
            best = tile.load(best_run)
            tile.store(values, tile.gather(x, [*map(tile.index, range(len(rows))), best]))
            tile.store(indices, best)


def _sort_pieces(cores: Cores, x: XpuArray, runs: Runs, piece: int, largest: bool) -> None:
    """The last piece is padded with the worst key. Ties go to the earlier element, so padding is never chosen."""
    space = (*runs[0].shape[:-1], piece)
    for tile in cores.tiles(space, piece):
        position = tile.index(-2) * piece + tile.index(-1)
        real = position < x.shape[-1]
        keys = _keys(tile.gather(x, [*map(tile.index, range(x.ndim - 1)), position], real), largest)
        keys = np.where(real, keys, np.iinfo(keys.dtype).max)
        best = np.argsort(keys, -1, kind="stable")[..., : runs[0].shape[-1]]
        tile.store(runs[0], np.take_along_axis(keys, best, -1))
        tile.store(runs[1], position[..., :1] + best)


def _merge(cores: Cores, old: Runs, new: Runs, room: int) -> None:
    """A last run without a neighbour is padded."""
    (*rows, count, length), worst = old[0].shape, np.iinfo(old[0].dtype).max
    if count % 2:
        for tile in cores.tiles((tail := new[0][..., -1, length:]).shape, room):
            tile.store(tail, worst)
    for tile in cores.tiles(old[0].shape, room):
        keys, indices = tile.load(old[0]), tile.load(old[1])
        row, run = [*map(tile.index, range(len(rows)))], tile.index(-2)
        beaten_by = tile.local(tile.shape, np.int32 if length < 2**30 else np.int64)
        for bit in reversed(range(length.bit_length())):
            probe = beaten_by + (1 << bit)
            exists = (probe <= length) & ((run ^ 1) < count)
            for step in tile.steps(tile.shape):  # one step, after which the probed keys' local memory is free again
                other = step.gather(old[0], [*row, run ^ 1, probe - 1], exists)
                np.copyto(beaten_by, probe, where=exists & np.where(run & 1, other <= keys, other < keys))
        place = tile.index(-1) + beaten_by
        for target, data in zip(new, (keys, indices), strict=True):
            tile.scatter(target, [*row, run >> 1, place], data, place < target.shape[-1])

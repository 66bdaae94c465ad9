"""Elementwise ops, clip, and reductions. Each input is read once and each result written once, except that every
core reads its own copy of what is broadcast.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base.meta import Shape
from minigrad.core.op import OPS
from minigrad.devices.xpu.buffer import Buffer
from minigrad.devices.xpu.cores import Cores, in_registers
from minigrad.devices.xpu.library.call import Call, call, check_ids
from minigrad.devices.xpu.library.moves import fill
from minigrad.devices.xpu.spec import ELEMENTWISE
from minigrad.devices.xpu.tiling import fit

#: A core's arithmetic on registers, which fused kernels use too. It is each op's array code, so that it rounds alike.
INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(OPS[name].forward, np) for name in ELEMENTWISE},
    "cast": lambda x, **attrs: x,  # a result takes its dtype when it is stored
    "check_index": lambda ids, *, low, high: check_ids("index", ids, low, high),
}
COMBINE = {"sum": np.add, "amax": np.maximum, "amin": np.minimum}


def _map(instruction: Callable[..., Any], cores: Cores, *operands: Any, **attrs: Any) -> None:
    *inputs, out = operands
    wide = in_registers(out.dtype)
    for tile in cores.tiles(out.shape, cores.room(*operands)):
        result = instruction(*(tile.load(x) if isinstance(x, Buffer) else x for x in inputs), **attrs)
        tile.store(out, result.astype(wide, copy=False))


def mapping(name: str, instruction: Callable[..., Any]) -> Call:
    return Call(name, functools.partial(_map, instruction))


def _comparable(x: np.ndarray, *bounds: Any) -> np.ndarray:
    """Integers between float bounds are clipped as float32."""
    return x.astype(np.float32, copy=False) if any(isinstance(bound, float) for bound in bounds) else x


def _clip(x: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """A NaN on either side wins. Between equals x does, so a zero on a bound keeps its sign."""
    x = _comparable(x, low, high)
    x = x if low is None else np.where((low > x) | (low != low), low, x)
    return x if high is None else np.where((high < x) | (high != high), high, x)


def _clip_grad(g: np.ndarray, x: np.ndarray, low: Any, high: Any) -> np.ndarray:
    x = _comparable(x, low, high)
    return np.where((x >= (x if low is None else low)) & (x <= (x if high is None else high)), g, 0)


clip, clip_grad = mapping("clip", _clip), mapping("clip_grad", _clip_grad)


@call
def iota(cores: Cores, out: Buffer, **attrs: Any) -> None:
    line = out.reshape(-1)
    for tile in cores.tiles(line.shape, cores.room(line)):
        tile.store(line, tile.index(0).astype(in_registers(out.dtype)))


def _reduce(combine: np.ufunc, cores: Cores, x: Buffer, out: Buffer, *, dims: Shape) -> None:
    """Each tile leaves one value for each of its rows. Until a tile holds whole rows, those go to scratch."""
    if not x.size:  # a sum over nothing
        return fill(cores, out)
    order = [*(dim for dim in range(x.ndim) if dim not in dims), *dims]
    x, out, rows, wide = x.transpose(order), out.transpose(order), x.ndim - len(dims), in_registers(x.dtype)
    with cores.scope() as scratch:
        while x is not out:
            size = fit(x.shape, max(2, cores.room(x, extra=wide.itemsize)))
            parts = [-(-n // step) for n, step in zip(x.shape[rows:], size[rows:], strict=True)]
            target = out if math.prod(parts) == 1 else scratch((*x.shape[:rows], *parts), wide)
            for tile in cores.tiles(x.shape, size):
                axes = tuple(range(rows + 1, x.ndim + 1))
                totals = combine.reduce(tile.load(x), axes, wide, keepdims=True)
                if target is out:
                    tile.store(out, totals)
                else:
                    part = [tile.index(d).min(axes, keepdims=True) // size[d] for d in range(rows, x.ndim)]
                    tile.scatter(target, [*map(tile.index, range(rows)), *part], totals)
            x = target


def reduction(name: str) -> Call:
    return Call(name, functools.partial(_reduce, COMBINE[name]))

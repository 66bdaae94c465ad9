"""Elementwise ops, clip, and reductions. Each input is read once and each result written once, except that every
core reads its own copy of what is broadcast.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import DType, Meta, Shape
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import COMBINE, INSTRUCTIONS, Cores, in_registers
from minigrad.devices.xpu.launch import XpuCall, copy, fill, kernel, register
from minigrad.devices.xpu.spec import ARITHMETIC
from minigrad.devices.xpu.tiling import fit


def mapping(name: str, instruction: Callable[..., Any]) -> XpuCall:
    def program(cores: Cores, *operands: Any, **attrs: Any) -> None:
        *inputs, out = operands
        wide = in_registers(out.dtype)
        for tile in cores.tiles(out.shape, cores.room(*operands)):
            result = instruction(*(tile.load(x) if isinstance(x, XpuArray) else x for x in inputs), **attrs)
            tile.store(out, result.astype(wide, copy=False))

    return XpuCall(name, program)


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


@kernel("never")
def iota(cores: Cores, out: XpuArray, **attrs: Any) -> None:
    line = out.reshape(-1)
    for tile in cores.tiles(line.shape, cores.room(line)):
        tile.store(line, tile.index(0).astype(in_registers(out.dtype)))


def _reduce(combine: np.ufunc, cores: Cores, x: XpuArray, out: XpuArray, *, dims: Shape) -> None:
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


def _casts_to_arithmetic(x: Meta, *, dtype: DType) -> bool | str:
    return dtype in ARITHMETIC or f"a core has no {dtype} arithmetic"


def _only_copies(x: Meta, *, dtype: DType) -> bool | str:
    return dtype is x.dtype or "it keeps the dtype"


clip, clip_grad = mapping("clip", _clip), mapping("clip_grad", _clip_grad)
reductions = {name: XpuCall(name, functools.partial(_reduce, combine)) for name, combine in COMBINE.items()}
for op, instruction in INSTRUCTIONS.items():
    register(op, mapping(op, instruction), conditions=(_casts_to_arithmetic,) if op == "cast" else ())
register("cast", copy, name="copy", dtypes=None, conditions=(_only_copies,))
for each in (*reductions.values(), clip, clip_grad):
    register(each.name, each)

"""Which tiles of a matrix product a loop can work on, so that it can be the matmul's *epilogue*.

A matmul computes its product tile by tile. An epilogue is a kernel that runs on each tile while it is still in fast
memory. That works if each of its elements reads the product inside one tile only. Its own rows must be the product's
rows, and its columns decide how narrow a tile can be. SwiGLU reads column c from both halves of a row, so a tile must
take the same columns of two *parts*:

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.lower import lower
>>> def tiling(follow):
...     g = Builder()
...     product = g.call("matmul", g.input(4, 8), g.input(8, 16))
...     call, *loops = lower(g.graph(follow(g, product))).work
...     return tiling_for(call.results[0], [loops])
>>> half = lambda g, x, start: g.call("slice", x, dim=1, start=start, length=8, step=1)
>>> tiling(lambda g, x: g.call("mul", half(g, x, 0), half(g, x, 8)))
Tiling(parts=2, span=1, firsts=(0,), rows=1)

RoPE mixes the columns of a head, so a tile must not cut through such a *span*. A norm's span is the whole row.

>>> tiling(lambda g, x: g.call("flip", g.call("reshape", x, shape=(4, 4, 4)), dims=(2,))).span
4
>>> tiling(lambda g, x: g.call("sum", x, dims=(1,))).span
16
>>> tiling(lambda g, x: g.call("flip", x, dims=(0,)))
"does not follow the product's rows"
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.base import Layout, Window
from minigrad.compiler.expr import Loop, nests, repeated

OTHER_ROWS = "does not follow the product's rows"


class Tiling(NamedTuple):
    """What a tile must be like. A tile of whole rows suits any `parts` and `span`."""

    parts: int  # a row has that many equal parts, and a tile takes the same columns of each
    span: int  # inside a part, its edges are at multiples of this
    firsts: tuple[int, ...]  # for each kernel, the column of a part that goes with its own column 0
    rows: int  # its top and bottom are at multiples of this, which is how many rows a column reduction combines


class _Load(NamedTuple):
    layout: Layout
    masks: tuple[tuple[Layout, int, int], ...]  # the load happens where each position is within its bounds


def as_matrix(result: Window) -> Window | None:
    """A call's result as rows that follow each other in memory. For attention's, a row holds all heads of one token."""
    if result.ndim <= 2:
        return result if result.ndim == 2 else None
    pitch, is_dense = result.strides[-2], result.numel == result.buffer.meta.numel and result.strides[-1] == 1
    return Window(result.buffer, (result.numel // pitch, pitch), result.dtype) if is_dense and pitch else None


def tiling_for(product: Window, kernels: Sequence[Sequence[Loop]]) -> Tiling | str:
    """The tiles on which these kernels can run. Or else why there are none, as the end of a sentence about one."""
    (rows, columns), found, combined = product.shape, [], 1
    for loops in kernels:
        numel = max(loop.numel for loop in loops)
        width, loads = numel // rows, set[_Load]()
        cuts = {cut * (numel // loop.numel) for loop in loops for cut in loop.expr.cuts() | loop.store.cuts()}
        if numel % rows or not nests(cuts | {width}):
            return OTHER_ROWS
        if others := [x for x in loops if x.columns not in (None, width)]:
            is_in_rows = all(_stays_in_a_row(product, x, width) for x in others)
            return "reduces parts of a row" if is_in_rows else "reduces across the product's rows"
        if not 1 < width <= columns:
            return "has only as many elements as the product has rows" if width == 1 else "is larger than the product"
        for loop in loops:
            loads.update(_loads_of(product, loop, numel // loop.numel))
            if loop.expr.kind == "column_reduce":
                combined = math.lcm(combined, loop.numel // loop.store.distinct)
        spans = () if any(x.expr.kind == "reduce" for x in loops) else sorted(n for n in cuts | {1} if n <= width)
        if not (tiling := _narrowest(frozenset(loads), rows, columns, product.strides[0], width, tuple(spans))):
            return OTHER_ROWS
        found.append(tiling)
    span, firsts = math.lcm(*(x.span for x in found)), tuple(x.firsts[0] for x in found)
    if len({x.parts for x in found}) > 1 or span >= columns or any(first % span for first in firsts):
        return Tiling(1, columns, (0,) * len(found), combined)
    return Tiling(found[0].parts, span, firsts, combined)


def _stays_in_a_row(product: Window, loop: Loop, width: int) -> bool:
    """Do the elements that this loop reduces to one number lie in one row of the product?"""
    for load in _loads_of(product, loop, 1):
        left = loop.columns or 1  # the innermost runs visit those elements
        for size, stride in reversed(load.layout.runs):
            if (min(size, left) - 1) * abs(stride) >= product.strides[0]:
                return False
            left = math.ceil(left / size)
    return width % (loop.columns or 1) == 0


def _loads_of(product: Window, loop: Loop, times: int) -> list[_Load]:
    loads = []
    for leaf in loop.expr.leaves():
        if leaf.buffer is product.buffer and leaf.layout:
            ranges = (mask.args for mask in leaf.args)
            masks = [
                (repeated(x.layout, times), a.numbers[0].value, b.numbers[0].value) for x, a, b in ranges if x.layout
            ]
            loads.append(_Load(repeated(leaf.layout, times), tuple(masks)))
    return loads


@functools.lru_cache(256)  # every layer asks the same
def _narrowest(
    loads: frozenset[_Load], rows: int, columns: int, pitch: int, width: int, spans: tuple[int, ...]
) -> Tiling | None:
    """For a kernel with rows of `width`. It works out which columns one row reads, and tries each of the `spans`.

    A span will do if each load shifts whole spans by one amount. RoPE on the keys, with heads of 4, reads columns
    [10, 11, 8, 9] for its own [0, 1, 2, 3]: spans of 4 are shifted by 8. Several shifts must be one part apart.
    """
    pairs = []  # for each load, the kernel's columns and the product's
    for layout, masks in loads:
        down, read = _along_a_row(layout, rows, width)
        happens = np.ones(width, bool)
        for position, start, end in masks:
            varies, at = _along_a_row(position, rows, width)
            happens &= (varies.distinct > 1) | ((at >= start) & (at < end))
        if down != Layout.of([(rows, pitch)]) or ((read < 0) | (read >= columns))[happens].any():
            return None
        pairs.append((happens.nonzero()[0], read[happens]))
    for span in spans:
        shifts = [{*((read // span - own // span) * span).tolist()} for own, read in pairs]
        starts = sorted(set().union(*shifts))
        if starts and max(map(len, shifts)) == 1 and columns % (len(starts) * span) == 0:
            part = columns // len(starts)
            if 0 <= starts[0] <= part - width and starts == [*range(starts[0], columns, part)]:
                return Tiling(len(starts), span, (starts[0],), 1)
    return Tiling(1, columns, (0,), 1)


def _along_a_row(layout: Layout, rows: int, width: int) -> tuple[Layout, np.ndarray]:
    """How a layout moves from row to row, and its positions in the first row."""
    down, across = layout.split((rows, width))
    positions = np.array(layout.offset)
    for size, stride in across:
        positions = positions[..., None] + np.arange(size) * stride
    return Layout.of(down), positions.reshape(-1)


def columns_read(product: Window, layouts: Sequence[Layout]) -> range:
    """A stretch of the product's columns that holds all that these layouts visit, such as the v of a packed qkv.

    A stride that is a multiple of the pitch only changes the row. The other strides add up to the column.
    """
    (_, columns), (pitch, _), ends = product.shape, product.strides, []
    for runs, offset in layouts:
        steps = [(size - 1) * stride for size, stride in runs if stride % pitch]
        ends += [offset % pitch + sum(pick(step, 0) for step in steps) for pick in (min, max)]
    if not ends:
        return range(0)
    return range(min(ends), max(ends) + 1) if min(ends) >= 0 and max(ends) < columns else range(columns)

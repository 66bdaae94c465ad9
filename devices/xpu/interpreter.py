"""The compiler's kernel IR as a core program.

Only loads, stores and running totals take local memory; the values in between are in registers, which is the whole
gain. A core takes as many rows as fit, and then loads each element once. A row that does not fit is walked in steps,
and loaded again for each round of reductions.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from minigrad.base import Shape, dtypes
from minigrad.compiler import Instruction, Program
from minigrad.compiler.printer import Printer
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import COMBINE, INSTRUCTIONS, Cores, Tile
from minigrad.devices.xpu.tiling import fit

# The two that lowering makes for a concatenation.
_JOINS: dict[str, Any] = {"in_range": lambda at, start, end: (at >= start) & (at < end), "select": np.where}
Values = dict[int, Any]  # by instruction


class Interpreter:
    def __init__(self, program: Program, local_bytes: int, at_hand: Container[int] = ()) -> None:
        """The slots `at_hand` are in local memory already."""
        self._instructions, self._axes = program.instructions, program.axes
        self._row_rank = len(program.axes) if program.row_rank is None else program.row_rank
        order = Printer(program, self._row_rank)
        self._pointers = order.pointers
        self._constants = {
            i: _rounded(x.value, x.dtype) for i, x in enumerate(self._instructions) if x.kind == "constant"
        }
        self._row_stores = [i for i in order.stores if not order.per_element[i]]
        self._passes = [(*work, [i for i in ends if i not in self._row_stores]) for *work, ends in order.sweeps()]
        self._bytes = self._local_bytes(order, at_hand)
        self.tile, self.step, self.needs = self._sizes(order, local_bytes)

    def _local_bytes(self, order: Printer, at_hand: Container[int]) -> tuple[int, int, int]:
        """What a core needs in any case, for each row, and for each element."""
        fixed = row = element = staging = 0
        for i, each in enumerate(self._instructions):
            if each.kind == "load" and each.slot in at_hand:
                continue
            if each.kind == "store":
                staging = max(staging, each.dtype.itemsize)
            elif each.kind == "reduce":
                row += dtypes.widened(each.dtype).itemsize
            elif each.kind == "load" and order.per_element[i]:
                element += each.dtype.itemsize
            elif each.kind == "load" and (each.args or any(each.strides)):
                row += each.dtype.itemsize
            elif each.kind == "load":
                fixed += each.dtype.itemsize
        return fixed, row, element + staging

    def _sizes(self, order: Printer, local_bytes: int) -> tuple[Shape, Shape, int]:
        """A core's share, the part of it that it holds at once, and the fewest bytes of local memory that will do."""
        (fixed, row, element), rows, columns = self._bytes, self._axes[: self._row_rank], self._axes[self._row_rank :]
        whole_rows = (local_bytes - fixed) // (row + order.columns * element)
        tile = (*fit(rows, whole_rows), *columns)
        step = tile if whole_rows > 0 else fit(tile, (local_bytes - fixed - row) // element)
        return tile, step, fixed + row + element

    def __call__(self, cores: Cores, buffers: Sequence[XpuArray]) -> None:
        """`buffers` has a line of elements for each slot."""
        for tile in cores.tiles(self._axes, self.tile):
            self._run(tile, self._row_rank, buffers)

    def _run(self, tile: Tile, row_rank: int, buffers: Sequence[XpuArray]) -> None:
        columns = tuple(range(row_rank + 1, len(tile.shape) + 1))
        row, row_shape = dict(self._constants), tile.shape[:row_rank] + (1,) * len(columns)
        for before, body, ends in self._passes:
            self._evaluate(tile, before, row, buffers)
            reduces = {i: self._instructions[i] for i in ends if self._instructions[i].kind == "reduce"}
            totals = {i: tile.local(row_shape, x.dtype, self._constants[x.args[1]]) for i, x in reduces.items()}
            for step in [tile] if self.step == self.tile else tile.steps(self.step) if ends else ():
                values = row if step is tile else dict(row)
                self._evaluate(step, [i for i in body if i not in values], values, buffers)
                self._evaluate(step, [i for i in ends if i not in totals], values, buffers)
                for i, total in totals.items():
                    terms = np.broadcast_to(values[reduces[i].args[0]], (step.cores, *step.shape))
                    combine = COMBINE[reduces[i].name]
                    combine(total, combine.reduce(terms, columns, total.dtype, keepdims=True), out=total)
            row.update((i, _rounded(total, reduces[i].dtype)) for i, total in totals.items())
        self._evaluate(tile, self._row_stores, row, buffers)

    def _evaluate(self, tile: Tile, instructions: list[int], values: Values, buffers: Sequence[XpuArray]) -> None:
        for i in instructions:
            each = self._instructions[i]
            args = [values[arg] for arg in each.args]
            if each.kind == "apply":
                attrs = {number.name: number.value for number in each.numbers}
                values[i] = _rounded(INSTRUCTIONS[each.name](*args, **attrs), each.dtype)
            elif each.kind in _JOINS:
                values[i] = _rounded(_JOINS[each.kind](*args), each.dtype)
            elif each.kind == "index":
                values[i] = _rounded(position(tile, each), each.dtype)
            elif each.kind == "store":
                tile.store(self._window(each, buffers), args[0])
            else:
                values[i] = self._load(tile, each, args, buffers)

    def _load(self, tile: Tile, each: Instruction, masks: list[Any], buffers: Sequence[XpuArray]) -> Any:
        if masks:  # where they are false, the position may lie outside the buffer
            return tile.gather(buffers[each.slot], [position(tile, each)], functools.reduce(np.logical_and, masks))
        return tile.load(self._window(each, buffers))

    def _window(self, each: Instruction, buffers: Sequence[XpuArray]) -> XpuArray:
        shape = [size if stride else 1 for size, stride in zip(self._axes, each.strides, strict=True)]
        return buffers[each.slot].as_strided(shape, each.strides, each.offset)

    def listing(self, name: str) -> str:
        """The program, for people."""

        def value(i: int) -> str:
            each = self._instructions[i]
            return str(self._constants[i]) if each.kind == "constant" else f"{each.label or each.name}_{i}"

        def line(i: int) -> str:
            each, args = self._instructions[i], ", ".join(map(value, self._instructions[i].args))
            place = f"strides {list(each.strides)}" + (f", offset {each.offset}" if each.offset else "")
            if each.kind == "store":
                return f"store {args} to {self._pointers[each.slot]}, {place}"
            if each.kind == "load":
                return f"{value(i)} = load {self._pointers[each.slot]}, {place}" + (f", if {args}" if args else "")
            if each.kind == "reduce":
                return f"{value(i)} = {each.name} of {value(each.args[0])} along the row"
            return f"{value(i)} = {each.name}({place if each.kind == 'index' else args})"

        lines, seen = [f"{name}: for each tile {list(self.tile)} of {list(self._axes)}, on a core:"], set[int]()
        for before, body, ends in self._passes:
            lines += [f"  {line(i)}" for i in before]
            if self.step == self.tile:
                lines += [f"  {line(i)}" for i in body + ends if i not in seen]
                seen.update(body)
            elif ends:
                lines += [f"  for each step of {list(self.step)}:", *(f"    {line(i)}" for i in body + ends)]
        return "\n".join(lines + [f"  {line(i)}" for i in self._row_stores])


def position(tile: Tile, each: Instruction) -> Any:
    """Where a load, store or index is, for each element of the tile."""
    terms = (tile.index(axis) * stride for axis, stride in enumerate(each.strides) if stride)
    return sum(terms, np.int64(each.offset))


def _rounded(value: Any, dtype: dtypes.DType) -> Any:
    """A 16-bit float lives in a float32, and is rounded wherever eager mode would round it."""
    wide = dtypes.widened(dtype).numpy
    value = np.asarray(value).astype(wide, copy=False)
    return value.astype(dtype.numpy).astype(wide) if dtype in dtypes.FLOATS16 else value

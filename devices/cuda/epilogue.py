"""How a fused kernel maps onto the finishers of matmul.cu, who run it on one tile of the product at a time.

It is the code of dialect.py, with two changes. The threads walk a tile's rows and columns, not the whole grid's. And a
load of the product reads the tile in shared memory.

A plain kernel hides the wait for memory behind its 2,048 threads on each multiprocessor. The finishers are a few
hundred. So each makes the loads for its next row before it works on the present one.
"""

import itertools
import math
import operator

from minigrad.base import Layout, Window
from minigrad.compiler import FusedKernel
from minigrad.compiler.printer import block, memory_type, unravel
from minigrad.devices.cuda.dialect import WARP, CudaPrinter

FEWEST_LANES = 8  # with 16 bytes each, they cover a cache line


class TilePrinter(CudaPrinter):
    """`threads` work on `height` rows and `width` columns of a part. The kernel's column 0 is the part's `first`."""

    def __init__(
        self, kernel: FusedKernel, product: Window, first: int, height: int, width: int, threads: int, turns: int
    ) -> None:
        program, rows = kernel.program, product.shape[0]
        rank = [*itertools.accumulate(program.axes, operator.mul, initial=1)].index(rows)
        super().__init__(program._replace(row_rank=rank))
        slots = enumerate(zip(kernel.buffers, kernel.starts, strict=True))
        self._starts = {slot: start for slot, (buffer, start) in slots if buffer is product.buffer}
        self._first, self._height, self._width, self.threads = first, height, width, threads
        self.vector, self.has_tail = math.gcd(self.vector, self.axes[-1], first), False
        self.group_axes = [*self.axes[rank:-1], self.axes[-1] // self.vector]
        self.groups = self.columns // self.vector
        self._is_whole = first == 0 and self.columns <= width  # does one tile have all its columns?
        groups, tasks = self.groups if self._is_whole else width // self.vector, height // program.combined_rows
        self.lanes = FEWEST_LANES
        # Threads that exchange values must leave the loop over the rows together.
        while self.lanes < WARP and (
            groups > turns * self.lanes
            or (threads > tasks * self.lanes and groups % (2 * self.lanes) == 0)
            or (self.reduces and math.gcd(tasks, self.tasks) % (WARP // self.lanes))
        ):
            self.lanes *= 2
        self.turns = -(-groups // self.lanes)
        self._groups_in_tile = groups
        loads = ((i, self.instructions[i]) for i in self._of_kind("load"))
        moving = [i for i, x in loads if x.slot not in self._starts and not x.args and any(x.strides[:rank])]
        self._early = [i for i in moving if self._is_wide(i) or not self.per_element[i]]

    def function(self, name: str) -> str:
        """A device function for one finisher and one tile."""
        count, start, end = self.program.combined_rows, self._first, self._first + self.columns
        task, stride = "task" if self.column_reduces else "row", self.threads // self.lanes
        following = f"row + {stride}" if count == 1 else f"row + ((row + 1) % {count} ? 1 : {(stride - 1) * count + 1})"
        row = ["const Loaded now = next;", f"load({following});", *self._row_axes(), *self.row()]
        head = f"for (int {task} = start; {task} < bottom / {count}; {task} += {stride})"
        lines = [
            f"if (tile.left + {self._width} <= {start} || tile.left >= {end}) return;",
            f"const int lane = finisher % {self.lanes}, start = (unsigned)tile.top / {count} + finisher / {self.lanes};",
            f"const int bottom = min(tile.top + {self._height}, {self.rows});",
            *self._loader(),
            f"load(start * {count});",
            "tile.wait_until_finished();",
            "#pragma unroll 1",
            *block(head, self._combining_rows(row) if self.column_reduces else row),
        ]
        pointers = [f"{kind} __restrict__ {self.pointers[slot]}" for slot, kind in enumerate(self.pointer_types())]
        return "\n".join(block(f"MG_INLINE void {name}(Tile tile, unsigned finisher, {', '.join(pointers)})", lines))

    def _row_axes(self) -> list[str]:
        return self.define_axes(0, unravel("(unsigned)row", self.axes[: self.row_rank]))

    def _loader(self) -> list[str]:
        """Declare `next`, and the function `load` that fills it for a row."""
        fields, lines, packs = [], ["if (row >= bottom) return;", *self._row_axes()], []
        for i in self._early:
            if self.per_element[i]:
                fields.append(f"{self._pack_type(i)} pack_{i}[{self.turns}];")
                packs.append(f"next.pack_{i}[turn] = {super()._pack_in_memory(i)};")
            else:
                fields.append(f"{memory_type(self.instructions[i].dtype)} x_{i};")
                lines.append(f"next.x_{i} = {super().element(i)};")
        lines += self._turns([*self._column_axes(), *packs]) if packs else []
        return [f"struct Loaded {{ {' '.join(fields)} }} next;", *block("const auto load = [&](int row)", lines), ";"]

    def fetches(self, pointers: list[str]) -> list[str]:
        """Statements that ask for the part of `row` from `left` on, of each matrix that it loads in order."""
        lines = []
        for each in (self.instructions[i] for i in self._of_kind("load")):
            down = Layout.of(zip(self.axes[: self.row_rank], each.strides, strict=False)).runs
            across = Layout.of(zip(self.axes[self.row_rank :], each.strides[self.row_rank :], strict=True))
            if each.slot in self._starts or each.args or len(down) != 1 or across != Layout.contiguous(self.columns):
                continue
            pitch, size = down[0][1], each.dtype.itemsize
            if pitch > 0 and math.gcd(pitch, each.offset, self.columns, self._first) * size % 16 == 0:
                at = f"{pointers[each.slot]} + (int64_t)row * {pitch} + {each.offset} + start"
                lines.append(f"fetch_into_l2({at}, (end - start) * {size});")
        start, end = f"max(left - {self._first}, 0)", f"min(left + {self._width - self._first}, {self.columns})"
        return block(f"if (const int start = {start}, end = {end}; start < end)", lines) if lines else []

    def _turns(self, body: list[str]) -> list[str]:
        place, checks = f"turn * {self.lanes} + lane", []
        if self._groups_in_tile % self.lanes:
            checks.append(f"{place} < {self._groups_in_tile}")
        if not self._is_whole:
            place += f" + (tile.left - {self._first}) / {self.vector}"
            if self._first % self._width or self.columns % self._width:
                checks.append(f"group < {self.groups}")  # a negative one has wrapped around
        lines = [f"const unsigned group = {place};", *(block(f"if ({' && '.join(checks)})", body) if checks else body)]
        return ["#pragma unroll", *self.loop("turn", 0, self.turns, lines)]

    def _in_tile(self, i: int, last_axis: str) -> str:
        each, rank = self.instructions[i], self.row_rank
        strides, offset = (*[0] * rank, *each.strides[rank:-1]), each.offset + self._starts[each.slot]
        column = self.position(each._replace(strides=strides, offset=offset))
        return f"in_tile(tile, row, {column}{f' + {last_axis} * {each.strides[-1]}' if each.strides[-1] else ''})"

    def element(self, i: int) -> str:
        if i in self._early and not self.per_element[i]:
            return f"now.x_{i}"
        is_in_tile = self.instructions[i].slot in self._starts and not self._is_wide(i)
        return f"*{self._in_tile(i, f'i{self.last}')}" if is_in_tile else super().element(i)

    def _pack_in_memory(self, i: int) -> str:
        if i in self._early:
            return f"now.pack_{i}[turn]"
        if self.instructions[i].slot not in self._starts:
            return super()._pack_in_memory(i)
        return f"*(const {self._pack_type(i)}*){self._in_tile(i, 'first')}"

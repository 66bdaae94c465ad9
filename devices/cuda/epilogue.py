"""How a fused kernel runs as an epilogue of matmul.cu or attention.cu, on one tile of a result at a time.

It is the code of dialect.py, with two changes. The threads walk a tile's rows and columns, not the whole grid's. And a
load of the product reads the tile in shared memory.

A plain kernel hides the wait for memory behind its 2,048 threads on each multiprocessor. An epilogue has a few
hundred *finishers*. So each makes the loads for its next row before it works on the present one.
"""

import itertools
import math

from minigrad.base import Layout, Window
from minigrad.compiler import Epilogue, FusedKernel
from minigrad.compiler.printer import block, memory_type, unravel
from minigrad.devices.cuda.dialect import WARP, CudaPrinter

LANES = (8, 16, WARP)  # that can share a row. Eight, with 16 bytes each, cover a cache line.
MOST_TURNS = 2  # a row gets more lanes if each would have to take more groups of it than this
LOADED_SHARE = 1 / 6  # of a thread's registers may hold the loads for its next row


def printed(
    epilogue: Epilogue | None, name: str, first_pointer: int, tile: tuple[int, int], threads: int, registers: int
) -> tuple[list[str], list[str]]:
    """The lines that define `name(arguments, tile, finisher)`, and the statements of `TilePrinter.fetches`."""
    lines, calls, fetches, numbers = [], [], [], itertools.count(first_pointer)
    for i, kernel in enumerate(epilogue.kernels if epilogue else ()):
        assert epilogue is not None
        printer = TilePrinter(kernel, epilogue.product, epilogue.tiling.firsts[i], tile, threads, registers)
        pointers = [f"({kind})a.pointers[{next(numbers)}]" for kind in printer.pointer_types()]
        lines.append(printer.function(f"{name}_{i}"))
        calls.append(f"{name}_{i}(tile, finisher, {', '.join(pointers)});")
        fetches += printer.fetches(pointers)
    return lines + block(f"MG_INLINE void {name}(const Arguments& a, Tile tile, int finisher)", calls), fetches


class TilePrinter(CudaPrinter):
    """`threads` work on a `tile` of rows by columns of a part. The kernel's column 0 is the part's `first`."""

    def __init__(
        self, kernel: FusedKernel, product: Window, first: int, tile: tuple[int, int], threads: int, registers: int
    ) -> None:
        program, self._starts = kernel.as_epilogue(product)
        super().__init__(program)
        rank = self.row_rank
        self._first, (self._height, self._width), self.threads = first, tile, threads
        self.vector, self.has_tail = math.gcd(self.vector, self.axes[-1], first), False
        self.group_axes = [*self.axes[rank:-1], self.axes[-1] // self.vector]
        self.groups = self.columns // self.vector
        self._is_whole = first == 0 and self.columns <= self._width  # does one tile have all its columns?
        self._groups_in_tile = self.groups if self._is_whole else self._width // self.vector
        loads = ((i, self.instructions[i]) for i in self._of_kind("load"))
        moving = [i for i, x in loads if x.slot not in self._starts and not x.args and any(x.strides[:rank])]
        self._early = [i for i in moving if self._is_wide(i) or not self.per_element[i]]
        for self.lanes in LANES:
            self.turns = -(-self._groups_in_tile // self.lanes)
            if self._has_enough_lanes(registers):
                break

    def _has_enough_lanes(self, registers: int) -> bool:
        """With fewer lanes to a row, a thread finds its row's place less often, and has more loads on their way."""
        tasks = self._height // self.program.combined_rows
        if self.reduces and math.gcd(tasks, self.tasks) % (WARP // self.lanes):
            return False  # the threads of a warp exchange values, so they must leave the loop over the rows together
        if self.threads > tasks * self.lanes and self._groups_in_tile % (2 * self.lanes) == 0:
            return False  # some would have no row
        loaded = sum(self._copies(i) * self.instructions[i].dtype.itemsize for i in self._early if self.per_element[i])
        return self.turns <= MOST_TURNS and loaded * self.vector / 4 <= LOADED_SHARE * registers

    def _copies(self, i: int) -> int:
        """For how many turns a load needs a place of its own. In RoPE's tables, every head reads the same."""
        strides, sizes = self.instructions[i].strides[self.row_rank :], self.axes[self.row_rank :]
        period = math.prod(sizes[next(axis for axis, stride in enumerate(strides) if stride) :])
        return 1 if self.lanes * self.vector % period == 0 and not self._checks() else self.turns

    def _checks(self) -> list[str]:
        """What must hold for a turn's `group` to be one of the kernel's, and in the tile."""
        checks = [f"turn * {self.lanes} + lane < {self._groups_in_tile}"] if self._groups_in_tile % self.lanes else []
        if not self._is_whole and (self._first % self._width or self.columns % self._width):
            checks.append(f"group < {self.groups}")  # a negative one has wrapped around
        return checks

    def function(self, name: str) -> str:
        """A device function for one finisher and one tile."""
        count, start, end = self.program.combined_rows, self._first, self._first + self.columns
        task, stride = "task" if self.column_reduces else "row", self.threads // self.lanes
        # A thread takes a run of `count` rows, and then skips the runs of the other threads.
        following = f"row + {stride}" if count == 1 else f"row + ((row + 1) % {count} ? 1 : {(stride - 1) * count + 1})"
        row = ["const Loaded now = next;", f"load({following});", *self._row_axes(), *self.row()]
        head = f"for (int {task} = start; {task} < tile.bottom / {count}; {task} += {stride})"
        lines = [
            f"if (tile.left + {self._width} <= {start} || tile.left >= {end}) return;",
            f"const int lane = finisher % {self.lanes};",
            f"const int start = (unsigned)tile.top / {count} + finisher / {self.lanes};",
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
        fields, lines, packs = [], ["if (row >= tile.bottom) return;", *self._row_axes()], []
        for i in self._early:
            if self.per_element[i]:
                fields.append(f"{self._pack_type(i)} pack_{i}[{self._copies(i)}];")
                packs.append(f"if (turn < {self._copies(i)}) next.pack_{i}[turn] = {super()._pack_in_memory(i)};")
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
            if pitch := down[0][1]:
                at = f"{pointers[each.slot]} + (int64_t)row * {pitch} + {each.offset} + start"
                lines.append(f"mg_fetch({at}, (end - start) * {each.dtype.itemsize}, 0, 1);")
        start, end = f"max(left - {self._first}, 0)", f"min(left + {self._width - self._first}, {self.columns})"
        return block(f"if (const int start = {start}, end = {end}; start < end)", lines) if lines else []

    def _turns(self, body: list[str]) -> list[str]:
        start, checks = "" if self._is_whole else f" + (tile.left - {self._first}) / {self.vector}", self._checks()
        lines = [f"const unsigned group = turn * {self.lanes} + lane{start};"]
        lines += block(f"if ({' && '.join(checks)})", body) if checks else body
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
            return f"now.pack_{i}[turn % {self._copies(i)}]"
        if self.instructions[i].slot not in self._starts:
            return super()._pack_in_memory(i)
        return f"*(const {self._pack_type(i)}*){self._in_tile(i, 'first')}"

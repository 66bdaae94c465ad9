"""How a fused kernel maps onto a CPU: threads share the rows, and the innermost loop is vectorised.

A C compiler may not reorder a sum, so a reduction keeps one accumulator for each vector lane and adds them
at the end. The order of additions is thereby fixed, whatever the compiler and the number of threads.
"""

import itertools
import math
from collections.abc import Sequence

from minigrad.compiler import Program
from minigrad.compiler.printer import MAX_COPIES, Printer, block, unravel

LANES = 16
TASK_ELEMENTS = 2048  # the most that a task of an elementwise kernel covers


class CpuPrinter(Printer):
    rows_at_once = 64  # when the vector runs across rows

    def __init__(self, program: Program, any_size: bool = False) -> None:
        rank = program.row_rank
        if rank is None:
            ranks = range(int(any_size), len(program.axes))
            rank = next((r for r in ranks if math.prod(program.axes[r:]) <= TASK_ELEMENTS), len(program.axes) - 1)
        super().__init__(program, rank, any_size)
        self.in_chunks = program.row_rank is None and (self.columns > TASK_ELEMENTS or (any_size and not rank))

    def function(self, name: str) -> str:
        lines = [*self.arguments(), *self.work(), f"return {'flag' if self.program.can_fault else 0};"]
        return "\n".join(block(f"int {name}(const int64_t* args, int thread, int threads)", lines))

    def arguments(self) -> list[str]:
        slots = enumerate(self.pointer_types())
        lines = [f"{kind} restrict {self.pointers[slot]} = ({kind})args[{slot}];" for slot, kind in slots]
        if self.program.can_fault:
            lines.append("int flag = 0, *fault = &flag;")
        if self.any_size:
            lines.append(f"const {self.index_type} size = args[{len(self.pointer_types())}];")
        return lines

    def work(self) -> list[str]:
        one_round = len({self.round[i] for i in self.reduces}) == 1
        if self.runs_across_rows and one_round and not any(self.per_element[i] for i in self.stores):
            return self._chunks(self.row_rank - 1, self.rows_at_once, self._across_rows())
        if self.in_chunks:
            return self._chunks(self.last, TASK_ELEMENTS, self.row())
        if self.column_reduces:
            return self._tasks(self.count(0, self.row_rank, self.program.combined_rows), self._combining_rows())
        return self._tasks(self.count(0, self.row_rank) if self.row_rank else "1", self._row_at("task"))

    def share(self, total: str) -> list[str]:
        """Where the tasks of one call start and end."""
        return [f"mg_share({total}, {thread}, threads)" for thread in ("thread", "thread + 1")]

    def _tasks(self, total: str, body: list[str]) -> list[str]:
        start, end = self.share(total)
        return block(f"for ({self.index_type} task = {start}, end = {end}; task < end; task++)", body)

    def _row_at(self, number: str) -> list[str]:
        return self.define_axes(0, unravel(number, self.axes[: self.row_rank])) + self.row()

    def _chunks(self, axis: int, chunk: int, body: list[str]) -> list[str]:
        """A task is one position of the axes before `axis`, and `width` steps from `first` along it."""
        length, chunks = self.count(axis, axis + 1), self.count(axis, axis + 1, chunk)
        *coordinates, which = unravel("task", [*self.axes[:axis], -(-self.axes[axis] // chunk)])
        is_even = (axis or not self.any_size) and self.axes[axis] % chunk == 0
        width = chunk if is_even else f"first + {chunk} <= {length} ? {chunk} : {length} - first"
        lines = self.define_axes(0, coordinates)
        lines.append(f"const {self.index_type} first = {which} * {chunk}, width = {width};")
        return self._tasks(f"(int64_t){self.count(0, axis)} * {chunks}" if axis else chunks, lines + body)

    def _combining_rows(self) -> list[str]:
        """A task is the rows that a column reduction combines."""
        place, count = f"task * {self.columns} + column", self.program.combined_rows
        starts = [f"{self.pointer_of(i)}[{place}] = {self.start(i)[1]};" for i in self.column_reduces]
        rows = self.loop("row", f"task * {count}", f"(task + 1) * {count}", self._row_at("row"))
        return self.loop("column", 0, self.columns, starts) + rows

    def _vectorized(self, loop: list[str], body: Sequence[int] = ()) -> list[str]:
        """Not if `body` checks an index, since all the lanes would write to the one fault flag."""
        ops = (self.instructions[i].op for i in body)
        return loop if any(op and op.checks_indices for op in ops) else ["#pragma omp simd", *loop]

    def _lanes(self, axis: int, first: object, count: object, body: list[int], extra: Sequence[str] = ()) -> list[str]:
        """Each lane runs the instructions `body`, and then the `extra` lines."""
        lines = [*self.define_axes(axis, [f"{first} + lane"]), *map(self.statement, body), *extra]
        return self._vectorized(self.loop("lane", 0, count, lines), body)

    def _nest(self, end: int, body: list[str]) -> list[str]:
        """Plain loops over the column axes before `end`."""
        for axis in reversed(range(self.row_rank, end)):
            body = self.loop(f"i{axis}", 0, self.axes[axis], body)
        return body

    def _accumulators(self, reduces: list[int], count: int) -> list[str]:
        declarations = [f"{self.start(i)[0]} partial_{i}[{count}];" for i in reduces]
        starts = [f"partial_{i}[lane] = {self.start(i)[1]};" for i in reduces]
        return declarations + self.loop("lane", 0, count, starts)

    def store_loop(self, body: list[int]) -> list[str]:
        if self.in_chunks:
            return self._lanes(self.last, "first", "width", body)
        lines, copies = [*map(self.statement, body)], 1
        for axis in reversed(range(self.row_rank, len(self.axes))):
            edges = self.seams(axis)
            if (copies := copies * (len(edges) - 1)) > MAX_COPIES:
                edges = [0, self.axes[axis]]
            loops = [self.loop(f"i{axis}", *span, lines) for span in itertools.pairwise(edges)]
            lines = [line for loop in loops for line in (self._vectorized(loop, body) if axis == self.last else loop)]
        return lines

    def reduce_loop(self, reduces: list[int], body: list[int]) -> list[str]:
        size = self.axes[-1]
        lanes = min(LANES, 1 << (size.bit_length() - 1))
        step = [self.combine(i, f"partial_{i}[lane]") for i in reduces]
        head = f"for ({self.index_type} column = 0; column < {size - size % lanes}; column += {lanes})"
        sweep = block(head, self._lanes(self.last, "column", lanes, body, step))
        if size % lanes:
            sweep += self._lanes(self.last, size - size % lanes, size % lanes, body, step)
        lines = self._accumulators(reduces, lanes) + self._nest(self.last, sweep)
        while lanes := lanes // 2:
            pairs = [self.combine(i, f"partial_{i}[lane]", f"partial_{i}[lane + {lanes}]") for i in reduces]
            lines += self._vectorized(self.loop("lane", 0, lanes, pairs))
        return lines + [self.define(i, f"partial_{i}[0]") for i in reduces]

    def _across_rows(self) -> list[str]:
        """Each lane reduces a row of its own, so that loads are contiguous."""
        axis, inputs = self.row_rank - 1, [self.instructions[i].args[0] for i in self.reduces]
        step = [self.combine(i, f"partial_{i}[lane]") for i in self.reduces]
        sweep = self._nest(len(self.axes), self._lanes(axis, "first", "width", self.needed(inputs, set()), step))
        totals = [self.define(i, f"partial_{i}[lane]") for i in self.reduces]
        rest = self.needed(self.stores, set(self.reduces))
        finish = [*self.define_axes(axis, ["first + lane"]), *totals, *map(self.statement, rest)]
        sweep += self._vectorized(self.loop("lane", 0, "width", finish), rest)
        return self._accumulators(self.reduces, self.rows_at_once) + sweep

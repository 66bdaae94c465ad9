"""How a fused kernel maps onto a CPU: threads share the rows, and the innermost loop is vectorised.

A C compiler may not reorder a sum, so a reduction keeps one accumulator for each vector lane and folds them
at the end. The order of additions is thereby fixed, whatever the compiler and the number of threads.
"""

from __future__ import annotations

import itertools
import math

from minigrad.compiler.kernel import Program
from minigrad.compiler.printer import Printer, block, unravel

LANES = 16
TASK_ELEMENTS = 2048  # the most that a task of an elementwise kernel covers
MAX_COPIES = 6  # of a loop body, made to get rid of masks
ROWS_AT_ONCE = 64  # when the vector runs across rows


class CpuPrinter(Printer):
    def __init__(self, program: Program) -> None:
        rank = program.row_rank
        if rank is None:
            fitting = (r for r in range(len(program.axes)) if math.prod(program.axes[r:]) <= TASK_ELEMENTS)
            rank = next(fitting, len(program.axes) - 1)
        super().__init__(program, rank)
        self.last = len(self.axes) - 1
        self.in_chunks = not self.reduces and self.columns > TASK_ELEMENTS

    def function(self, name: str) -> str:
        slots = enumerate(self.pointer_types())
        lines = [f"{kind} restrict {self.pointer(slot)} = ({kind})args[{slot}];" for slot, kind in slots]
        lines += ["int flag = 0, *fault = &flag;"] * self.program.can_fault
        rows = list(self.axes[: self.row_rank])
        one_round = len({self.round[i] for i in self.reduces}) == 1
        if self.runs_across_rows and one_round and not any(self.per_element[i] for i in self.stores):
            lines += self._tasks(rows[:-1], rows[-1], ROWS_AT_ONCE, self._across_rows())
        elif self.in_chunks:
            lines += self._tasks(rows, self.columns, TASK_ELEMENTS, self.row())
        else:
            lines += self._tasks(rows, 1, 1, self.row())
        lines.append(f"return {'flag' if self.program.can_fault else 0};")
        return "\n".join(block(f"int {name}(const int64_t* args, int thread, int threads)", lines))

    def _tasks(self, outer: list[int], length: int, chunk: int, body: list[str]) -> list[str]:
        """A task is one position of the `outer` axes, and `width` steps from `first` along an axis of `length`."""
        chunks, index = -(-length // chunk), self.index_type
        *coordinates, which = unravel("task", [*outer, chunks])
        lines = self.define_axes(0, coordinates)
        if length > 1:
            width = chunk if length % chunk == 0 else f"first + {chunk} <= {length} ? {chunk} : {length % chunk}"
            lines.append(f"const {index} first = {which} * {chunk}, width = {width};")
        total = math.prod(outer) * chunks
        start, end = (f"mg_share({total}, {thread}, threads)" for thread in ("thread", "thread + 1"))
        return block(f"for ({index} task = {start}, end = {end}; task < end; task++)", lines + body)

    def _loop(self, variable: str, start: object, end: object, body: list[str], *, vector: bool = False) -> list[str]:
        head = f"for ({self.index_type} {variable} = {start}; {variable} < {end}; {variable}++)"
        return ["#pragma omp simd"] * (vector and not self.program.can_fault) + block(head, body)

    def _lanes(self, axis: int, first: object, count: object, body: list[str]) -> list[str]:
        return self._loop("lane", 0, count, self.define_axes(axis, [f"{first} + lane"]) + body, vector=True)

    def _nest(self, end: int, body: list[str]) -> list[str]:
        """Plain loops over the column axes before `end`."""
        for axis in reversed(range(self.row_rank, end)):
            body = self._loop(f"i{axis}", 0, self.axes[axis], body)
        return body

    def _accumulators(self, reduces: list[int], count: int) -> list[str]:
        declarations = [f"{self.start(i)[0]} partial_{i}[{count}];" for i in reduces]
        return declarations + self._loop(
            "lane", 0, count, [f"partial_{i}[lane] = {self.start(i)[1]};" for i in reduces]
        )

    def store_loop(self, body: list[int]) -> list[str]:
        lines = [*map(self.statement, body)]
        if self.in_chunks:
            return self._lanes(self.last, "first", "width", lines)
        copies = 1
        for axis in reversed(range(self.row_rank, len(self.axes))):
            edges = self._seams(axis)
            if (copies := copies * (len(edges) - 1)) > MAX_COPIES:
                edges = [0, self.axes[axis]]
            loops = (
                self._loop(f"i{axis}", *span, lines, vector=axis == self.last) for span in itertools.pairwise(edges)
            )
            lines = list(itertools.chain(*loops))
        return lines

    def _seams(self, axis: int) -> list[int]:
        """The ends of an axis, and the points where a cat changes piece.

        With a loop for each stretch between them, the C compiler sees that the masks are constant and drops them.
        """
        seams = {0, self.axes[axis]}
        for each in self.instructions:
            if each.name == "inside":
                position, *bounds = (self.instructions[arg] for arg in each.args)
                if position.strides[axis] == max(position.strides) > 0:
                    steps = (
                        (int(b.text) - position.offset) / position.strides[axis] for b in bounds if b.text.isdigit()
                    )
                    seams.update(int(step) for step in steps if step.is_integer() and 0 < step < self.axes[axis])
        return sorted(seams)

    def reduce_loop(self, reduces: list[int], body: list[int]) -> list[str]:
        size = self.axes[-1]
        lanes = min(LANES, 1 << (size.bit_length() - 1))
        step = [*map(self.statement, body), *(self.combine(i, f"partial_{i}[lane]") for i in reduces)]
        head = f"for ({self.index_type} column = 0; column < {size - size % lanes}; column += {lanes})"
        sweep = block(head, self._lanes(self.last, "column", lanes, step))
        if size % lanes:
            sweep += self._lanes(self.last, size - size % lanes, size % lanes, step)
        lines = self._accumulators(reduces, lanes) + self._nest(self.last, sweep)
        while lanes := lanes // 2:
            folds = [self.combine(i, f"partial_{i}[lane]", f"partial_{i}[lane + {lanes}]") for i in reduces]
            lines += self._loop("lane", 0, lanes, folds, vector=True)
        return lines + [self.define(i, f"partial_{i}[0]") for i in reduces]

    def _across_rows(self) -> list[str]:
        """Each lane reduces a row of its own, so that loads are contiguous."""
        axis, inputs = self.row_rank - 1, [self.instructions[i].args[0] for i in self.reduces]
        body = [*map(self.statement, self.needed(inputs, set()))]
        body += [self.combine(i, f"partial_{i}[lane]") for i in self.reduces]
        finish = [self.define(i, f"partial_{i}[lane]") for i in self.reduces]
        finish += map(self.statement, self.needed(self.stores, set(self.reduces)))
        sweep = self._nest(len(self.axes), self._lanes(axis, "first", "width", body))
        return self._accumulators(self.reduces, ROWS_AT_ONCE) + sweep + self._lanes(axis, "first", "width", finish)

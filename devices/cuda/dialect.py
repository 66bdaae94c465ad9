"""How a fused kernel maps onto a GPU.

A row belongs to `lanes` threads: one, part of a warp, or a whole block. Each takes `vector` neighbouring
columns at a time, and moves them with 16-byte accesses where they are contiguous and aligned. Lanes combine
their reductions by exchanging registers, in a fixed order. The rows that a column reduction combines belong to the same
threads, which keep the running results in registers. Without reductions, the grid is one long row.
"""

import itertools
import math

from minigrad.base import dtypes
from minigrad.compiler import Program
from minigrad.compiler.printer import MAX_COPIES, Printer, block, memory_type, unravel
from minigrad.compiler.program import Instruction
from minigrad.devices.cuda import driver

THREADS = 256  # in a block; kernels that share a launch must agree on it
MOST_THREADS, FEW_ROWS = 1024, 128
#: From a row's least number of groups to the threads of a block and the blocks on a multiprocessor of 2,048 threads.
#: With so few blocks, their rows stay in the L1 cache between loops, and one can still compute while another waits.
LONG_ROWS = {4608: (MOST_THREADS, 2), 2048: (512, 3)}
WARP = 32
BUSY_THREADS = 1 << 15  # roughly what it takes to fill a large GPU
LONGEST_FETCH = 1 << 16  # columns. The longer rows of all blocks in flight would not fit in the L2 cache.
UNROLLED_TURNS = 8  # up to this many, a thread's loops are unrolled, and its loads stay in registers between them


def _is_a_stream(each: Instruction) -> bool:
    """Is it a load or a store that moves on with every axis, and goes through a row in order?"""
    return each.slot >= 0 and each.strides[-1] == 1 and all(each.strides)


class CudaPrinter(Printer):
    def __init__(self, program: Program, any_size: bool = False, *, alone: bool = True) -> None:
        super().__init__(program, program.row_rank or 0, any_size)
        self.by_rows, self.threads, self.resident = program.row_rank is not None, THREADS, 0
        across = self.runs_across_rows
        self.vector, self.has_tail = (1, False) if across else self._choose_vector()
        self.group_axes = [*self.axes[self.row_rank : -1], -(-self.axes[-1] // self.vector)]
        self.groups, self.tasks = math.prod(self.group_axes), self.rows // program.combined_rows
        if not self.reduces:
            self.lanes = self.groups
        else:
            if alone and not across and self.groups >= min(LONG_ROWS):
                self.threads = MOST_THREADS
                if not self.column_reduces and self.rows > FEW_ROWS and driver.capability() in (70, 80, 90, 100):
                    self.threads, self.resident = LONG_ROWS[max(n for n in LONG_ROWS if n <= self.groups)]
            wanted = self.threads if self.groups > UNROLLED_TURNS * WARP else WARP
            if across:
                wanted = min(WARP, BUSY_THREADS // (1 if any_size else self.rows))
            self.lanes = 1 << (max(min(wanted, self.groups), 1).bit_length() - 1)
        self.turns = -(-self.groups // self.lanes)
        self.blocks = -(-self.tasks * self.lanes // self.threads)
        self._in_tail = False

    def _choose_vector(self) -> tuple[int, bool]:
        """Also, whether a row ends with a part of a vector. That needs rows that are padded, or a single one."""
        streams = [*filter(_is_a_stream, self.instructions)]
        wanted = 8 if streams and max(x.dtype.itemsize for x in streams) <= 2 else 4
        if self.any_size and not self.last:
            return wanted, True
        padded = streams and all(n % wanted == 0 for x in streams for n in (*x.strides[:-1], x.offset))
        if padded and self.axes[-1] % wanted and self.axes[-1] > 32 * wanted and not self.column_reduces:
            return wanted, True
        return math.gcd(self.axes[-1], wanted), False

    def function(self, name: str) -> str:
        """A device function for one block. A launch's entry point calls it."""
        index = self.index_type if self.blocks * self.threads < 2**31 else "int64_t"
        lines = [f"const {index} thread = ({index})block * {self.threads} + threadIdx.x;"]
        if self.by_rows:
            task = "task" if self.column_reduces else "row"
            lines += [f"const {self.index_type} {task} = thread / {self.lanes}, lane = thread % {self.lanes};"]
            lines += [f"if ({task} >= {self.count(0, self.row_rank, self.program.combined_rows)}) return;"]
            row = self.define_axes(0, unravel("row", self.axes[: self.row_rank])) + self._fetches() + self.row()
            lines += self._combining_rows(row) if self.column_reduces else row
        else:
            end = f"{self.count(0, self.last)} * {self.group_axes[-1]}" if self.last else self.count(0, 1, self.vector)
            lines += [f"if (thread >= {end if self.any_size else self.groups}) return;", *self.row()]
        pointers = [f"{kind} __restrict__ {self.pointers[slot]}" for slot, kind in enumerate(self.pointer_types())]
        parameters = ["unsigned block", "int* fault", *pointers]
        if self.any_size:
            parameters.append(f"{self.index_type} size")
        return "\n".join(block(f"MG_INLINE void {name}({', '.join(parameters)})", lines))

    def _fetches(self) -> list[str]:
        """Ask for the whole row at once, if a thread's loads would else wait for each other.

        They do where its turns have branches, and where it takes several rows, since few threads are left then.
        """
        waits = self.turns > 1 and (self.has_tail or self.groups % self.lanes or self.column_reduces)
        if not (self.reduces and waits and self.row_rank == self.last and self.columns <= LONGEST_FETCH):
            return []
        lines = []
        for i in self._of_kind("load"):
            if _is_a_stream(each := self.instructions[i]) and not each.args:
                start = f"{self.pointer_of(i)} + ({self.position(each._replace(strides=each.strides[:-1]))})"
                lines.append(f"mg_fetch({start}, {self.columns * each.dtype.itemsize}, lane, {self.lanes});")
        return lines

    def _combining_rows(self, row: list[str]) -> list[str]:
        count, lines, stores = self.program.combined_rows, [], []
        for i in self.column_reduces:
            pack, start = self._pack_type(i), ", ".join([self.start(i)[1]] * self.vector)
            lines += [f"{pack} running_{i}[{self.turns}];", *self._turns([f"running_{i}[turn] = {{{start}}};"])]
            stores.append(f"(({pack}*){self.pointer_of(i)})[task * {self.groups} + group] = running_{i}[turn];")
        body = [*row, "__syncthreads();"] if self.reduces and self.lanes > WARP else row
        lines += ["#pragma unroll 1" if self.reduces else "#pragma unroll 4"]
        lines += self.loop("row", f"task * {count}", f"(task + 1) * {count}", body)
        return lines + self._turns(stores)

    @property
    def launch_bounds(self) -> str:
        """The compiler keeps to as few registers as it takes for the blocks that should be resident."""
        return f"__launch_bounds__({self.threads}{f', {self.resident}' if self.resident else ''})"

    def combine(self, i: int, accumulator: str, value: str | None = None) -> str:
        each = self.instructions[i]
        if each.name == "amax" and self.start(i)[0] == "float":
            return f"{accumulator} = mg_larger({accumulator}, {value or self.name(each.args[0])});"
        return super().combine(i, accumulator, value)

    def running(self, i: int) -> str:
        return f"running_{i}[turn].at[{'v' if self.vector > 1 else 0}]"

    def _is_wide(self, i: int) -> bool:
        """Can this load or store move a thread's columns at once? Buffers start on 16-byte boundaries."""
        each = self.instructions[i]
        if self.vector == 1 or self._in_tail or each.kind not in ("load", "store") or each.strides[-1] != 1:
            return False
        masks_hold = each.kind == "store" or not any(self._moves_with_vector(mask) for mask in each.args)
        aligned = all(n % self.vector == 0 for n in (*each.strides[:-1], each.offset))
        return self.per_element[i] and masks_hold and aligned

    def _moves_with_vector(self, i: int) -> bool:
        """Can this mask differ among a thread's columns? Not if it is a cat's, and the seams fall between vectors."""
        each = self.instructions[i]
        if each.kind == "in_range":
            position, *bounds = (self.instructions[arg] for arg in each.args)
            if position.kind == "index" and position.strides[-1] == 1:
                numbers = (*position.strides[:-1], position.offset, *(int(bound.value) for bound in bounds))
                return any(n % self.vector for n in numbers)
        return any(self.instructions[j].strides[self.last :] not in ((), (0,)) for j in self.needed([i], set()))

    def statement(self, i: int) -> str:
        each = self.instructions[i]
        if each.dtype not in dtypes.FLOATS16 or not self._is_wide(i):
            return super().statement(i)
        if each.kind == "store":
            return f"pack_{i}.set(v, {self.name(each.args[0])});"
        return f"const float {self.name(i)} = pack_{i}.get(v);"

    def element(self, i: int) -> str:
        return f"pack_{i}.at[v]" if self._is_wide(i) else super().element(i)

    def _turns(self, body: list[str]) -> list[str]:
        """The lanes of a row take its groups of columns in turns."""
        lines = [f"const {self.index_type} group = turn * {self.lanes} + lane;"]
        lines += block(f"if (group < {self.groups})", body) if self.groups % self.lanes else body
        unroll = "#pragma unroll" if self.turns <= UNROLLED_TURNS and not self.resident else "#pragma unroll 4"
        return [unroll, *self.loop("turn", 0, self.turns, lines)]

    def _column_axes(self) -> list[str]:
        """Define the axes for the first of this thread's columns."""
        *outer, inner = unravel("group" if self.by_rows else "thread", self.group_axes)
        if self.vector == 1:
            return self.define_axes(self.row_rank, [*outer, inner])
        first = f"const {self.index_type} first = {inner} * {self.vector};"
        return [*self.define_axes(self.row_rank, outer), first, *self.define_axes(self.last, ["first"])]

    def _columns(self, body: list[int], extra: list[str]) -> list[str]:
        """This thread's columns."""
        lines = self._column_axes()
        if self.vector == 1:
            work = [*map(self.statement, body), *extra]
        else:
            work = self._with_tail(body, extra) if self.has_tail else self._whole_vector(body, extra)
        lines += self._by_stretch(work) if any(self.instructions[i].kind == "in_range" for i in body) else work
        return self._turns(lines) if self.by_rows else lines

    def _by_stretch(self, work: list[str]) -> list[str]:
        """A branch for each piece of a cat, so that a thread does not compute the other pieces too."""
        for axis in range(max(self.row_rank, self.any_size), len(self.axes)):
            if 2 < len(edges := self.seams(axis)) <= MAX_COPIES + 1:
                heads = (f"if (i{axis} >= {first} && i{axis} < {end})" for first, end in itertools.pairwise(edges))
                return [line for head in heads for line in block(head, work)]
        return work

    def _whole_vector(self, body: list[int], extra: list[str]) -> list[str]:
        """Wide loads, then the body for each column, then wide stores."""
        wide = [i for i in body if self._is_wide(i)]
        loads = [i for i in wide if i not in self.stores]
        masks = [j for j in self.needed((m for i in loads for m in self.instructions[i].args), set()) if j in body]
        rest = [i for i in body if i not in masks or self.instructions[i].kind == "index"]
        each = [*self.define_axes(self.last, ["first + v"]), *map(self.statement, rest), *extra]
        lines = [*map(self.statement, masks), *map(self._declare_pack, wide), "#pragma unroll"]
        lines += block(f"for (int v = 0; v < {self.vector}; v++)", each)
        return lines + [f"{self._pack_in_memory(i)} = pack_{i};" for i in wide if i in self.stores]

    def _with_tail(self, body: list[int], extra: list[str]) -> list[str]:
        size = self.count(self.last, self.last + 1)
        lines = block(f"if (first + {self.vector} <= {size})", self._whole_vector(body, extra))
        self._in_tail = True
        tail = self.loop(f"i{self.last}", "first", size, [*map(self.statement, body), *extra])
        self._in_tail = False
        return lines + block("else", ["#pragma unroll 1", *tail])

    def _pack_type(self, i: int) -> str:
        if (dtype := self.instructions[i].dtype) in dtypes.FLOATS16:
            return f"Halves<{self.vector}, {'true' if dtype is dtypes.bfloat16 else 'false'}>"
        return f"Pack<{memory_type(dtype)}, {self.vector}>"

    def _pack_in_memory(self, i: int) -> str:
        each = self.instructions[i]
        start = self.position(each._replace(strides=each.strides[:-1]))
        kind = self._pack_type(i) if i in self.stores else f"const {self._pack_type(i)}"
        return f"*({kind}*)({self.pointer_of(i)} + ({start} + first))"

    def _declare_pack(self, i: int) -> str:
        if i in self.stores:
            return f"{self._pack_type(i)} pack_{i};"
        masks = " & ".join(map(self.name, self.instructions[i].args))
        value = f"{masks} ? {self._pack_in_memory(i)} : {self._pack_type(i)}{{}}" if masks else self._pack_in_memory(i)
        return f"const {self._pack_type(i)} pack_{i} = {value};"

    def store_loop(self, body: list[int]) -> list[str]:
        return self._columns(body, [])

    def once_a_row(self, stores: list[str]) -> list[str]:
        return block("if (lane == 0)", stores) if stores and self.by_rows and self.lanes > 1 else stores

    def reduce_loop(self, reduces: list[int], body: list[int]) -> list[str]:
        lines = [f"{self.start(i)[0]} partial_{i} = {self.start(i)[1]};" for i in reduces]
        lines += self._columns(body, [self.combine(i, f"partial_{i}") for i in reduces])
        lines += self._exchange(reduces, min(self.lanes, WARP))
        if self.lanes > WARP:  # each warp leaves its result, and then each combines them all
            warps = self.lanes // WARP
            for i in reduces:
                lines.append(f"__shared__ {self.start(i)[0]} warps_{i}[{warps}];")
                lines.append(f"if (lane % {WARP} == 0) warps_{i}[lane / {WARP}] = partial_{i};")
            lines += ["__syncthreads();", *(f"partial_{i} = warps_{i}[lane % {warps}];" for i in reduces)]
            lines += self._exchange(reduces, warps)
        return lines + [self.define(i, f"partial_{i}") for i in reduces]

    def _exchange(self, reduces: list[int], lanes: int) -> list[str]:
        steps = []
        for i in reduces:
            steps.append(f"const {self.start(i)[0]} other_{i} = mg_exchange(partial_{i}, distance);")
            steps.append(self.combine(i, f"partial_{i}", f"other_{i}"))
        return block(f"for (int distance = {lanes // 2}; distance; distance /= 2)", steps) if lanes > 1 else []

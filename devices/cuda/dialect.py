"""How a fused kernel maps onto a GPU.

A row belongs to `lanes` threads: one, part of a warp, or a whole block. Each takes `vector` neighbouring
columns at a time, and moves them with one wide access where they are contiguous and aligned. Lanes combine
their reductions by exchanging registers, in a fixed order. Without reductions, the grid is one long row.
"""

from __future__ import annotations

import math

from minigrad.compiler.kernel import Program
from minigrad.compiler.printer import Printer, block, memory_type, unravel

THREADS = 256  # in every block, so that any kernels can share a launch
WARP = 32
BUSY_THREADS = 1 << 15  # roughly what it takes to fill a large GPU


class CudaPrinter(Printer):
    def __init__(self, program: Program) -> None:
        super().__init__(program, program.row_rank or 0)
        self.last = len(self.axes) - 1
        across = self.runs_across_rows
        self.vector = 1 if across else math.gcd(self.axes[-1], 4)
        self.groups = self.columns // self.vector
        if not self.reduces:
            self.lanes, self.blocks = 1, -(-self.groups // THREADS)
            return
        if across:
            wanted = min(WARP, BUSY_THREADS // self.rows, self.groups)
        else:
            wanted = THREADS if self.groups >= 2 * THREADS else min(WARP, self.groups)
        self.lanes = 1 << (max(wanted, 1).bit_length() - 1)
        self.blocks = -(-self.rows * self.lanes // THREADS)

    def function(self, name: str) -> str:
        """A device function for one block. A launch's entry point calls it."""
        index = self.index_type if self.blocks * THREADS < 2**31 else "int64_t"
        lines = [f"const {index} thread = ({index})block * {THREADS} + threadIdx.x;"]
        if self.reduces:
            lines += [f"const {self.index_type} row = thread / {self.lanes}, lane = thread % {self.lanes};"]
            lines += [
                f"if (row >= {self.rows}) return;",
                *self.define_axes(0, unravel("row", self.axes[: self.row_rank])),
            ]
        else:
            lines.append(f"if (thread >= {self.groups}) return;")
        pointers = [f"{kind} __restrict__ {self.pointer(slot)}" for slot, kind in enumerate(self.pointer_types())]
        head = f"MG_INLINE void {name}({', '.join(['unsigned block', 'int* fault', *pointers])})"
        return "\n".join(block(head, lines + self.row()))

    def _is_wide(self, i: int) -> bool:
        """Can this load or store move a thread's columns at once? Buffers start on 256-byte boundaries."""
        each = self.instructions[i]
        if self.vector == 1 or each.slot < 0 or not self.per_element[i] or each.strides[-1] != 1:
            return False
        masks_hold = each.kind == "store" or not any(self._moves_with_vector(mask) for mask in each.args)
        aligned = all(n % self.vector == 0 for n in (*each.strides[:-1], each.offset))
        return masks_hold and aligned and each.dtype.itemsize * self.vector <= 16

    def _moves_with_vector(self, i: int) -> bool:
        return any(self.instructions[j].strides[self.last :] not in ((), (0,)) for j in self.needed([i], set()))

    def element(self, i: int) -> str:
        return f"pack_{i}.at[v]" if self._is_wide(i) else super().element(i)

    def _columns(self, body: list[int], extra: list[str]) -> list[str]:
        """This thread's columns: wide loads, then the body for each of them, then wide stores."""
        sizes = [*self.axes[self.row_rank : -1], self.axes[-1] // self.vector]
        *outer, inner = unravel("group" if self.reduces else "thread", sizes)
        lines = self.define_axes(self.row_rank, outer)
        if self.vector == 1:
            lines += [*self.define_axes(self.last, [inner]), *map(self.statement, body), *extra]
        else:
            lines.append(f"const {self.index_type} first = {inner} * {self.vector};")
            wide = [i for i in body if self._is_wide(i)]
            loads = [i for i in wide if i not in self.stores]
            masks = [j for j in self.needed((m for i in loads for m in self.instructions[i].args), set()) if j in body]
            lines += [*map(self.statement, masks), *map(self._declare_pack, wide)]
            each = [*self.define_axes(self.last, ["first + v"]), *(self.statement(i) for i in body if i not in masks)]
            lines += ["#pragma unroll", *block(f"for (int v = 0; v < {self.vector}; v++)", each + extra)]
            lines += [f"{self._pack_in_memory(i)} = pack_{i};" for i in wide if i in self.stores]
        if not self.reduces:
            return lines
        head = f"for ({self.index_type} group = lane; group < {self.groups}; group += {self.lanes})"
        return ["#pragma unroll 4", *block(head, lines)]

    def _pack_type(self, i: int) -> str:
        return f"Pack<{memory_type(self.instructions[i].dtype)}, {self.vector}>"

    def _pack_in_memory(self, i: int) -> str:
        each = self.instructions[i]
        start = self.position(each._replace(strides=each.strides[:-1]))
        kind = "const " * (i not in self.stores) + self._pack_type(i)
        return f"*({kind}*)({self.pointer(each.slot)} + ({start} + first))"

    def _declare_pack(self, i: int) -> str:
        if i in self.stores:
            return f"{self._pack_type(i)} pack_{i};"
        masks = " & ".join(map(self.name, self.instructions[i].args))
        value = f"{masks} ? {self._pack_in_memory(i)} : {self._pack_type(i)}{{}}" if masks else self._pack_in_memory(i)
        return f"const {self._pack_type(i)} pack_{i} = {value};"

    def store_loop(self, body: list[int]) -> list[str]:
        return self._columns(body, [])

    def once_a_row(self, stores: list[str]) -> list[str]:
        return block("if (lane == 0)", stores) if stores and self.lanes > 1 else stores

    def reduce_loop(self, reduces: list[int], body: list[int]) -> list[str]:
        lines = [f"{self.start(i)[0]} partial_{i} = {self.start(i)[1]};" for i in reduces]
        lines += self._columns(body, [self.combine(i, f"partial_{i}") for i in reduces])
        for i in reduces:
            kind, partial = self.start(i)[0], f"partial_{i}"
            if self.lanes > 1:
                fold = [f"const {kind} other = mg_exchange({partial}, distance);", self.combine(i, partial, "other")]
                lines += block(f"for (int distance = {min(self.lanes, WARP) // 2}; distance; distance /= 2)", fold)
            if self.lanes > WARP:
                lines += [
                    f"__shared__ {kind} warps_{i}[{THREADS // WARP}];",
                    f"if (lane % {WARP} == 0) warps_{i}[lane / {WARP}] = {partial};",
                    "__syncthreads();",
                    f"{partial} = warps_{i}[0];",
                    f"for (int w = 1; w < {THREADS // WARP}; w++) {self.combine(i, partial, f'warps_{i}[w]')}",
                ]
            lines.append(self.define(i, partial))
        return lines

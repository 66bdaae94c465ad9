"""A fused kernel as a flat list of instructions: loads, constants, indices, elementwise ops, reductions and stores.

A kernel walks a nest of axes. The leading ones number its rows, and the rest its columns. A reduction turns a value for
each element into a value for each row, which later instructions may use with either. Equal instructions appear once,
and a buffer that only the kernel itself reads is not stored.

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.schedule import schedule
>>> g = Builder()
>>> x = g.input(4, 8)
>>> (kernel,) = schedule(g.graph(g.call("div", x, g.call("sum", x, dims=(1,))))).kernels
>>> [(each.kind, each.args) for each in kernel.program.instructions]  # the constant is the 0 that the sum starts at
[('load', ()), ('constant', ()), ('reduce', (0, 1)), ('apply', (0, 2)), ('store', (3,))]

A column reduction is a store that several neighbouring rows share: it combines their values, column by column.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from minigrad.base import DType, Layout, Shape, Window
from minigrad.compiler.expr import Expr, GraphBuffer, Loop, Number, origins_of, repeated
from minigrad.compiler.fuse import Group
from minigrad.compiler.graph import Origin
from minigrad.core.op import Op

WIDEST_VECTOR = 8  # elements that a GPU's thread loads at once


class Instruction(NamedTuple):
    """One step of a kernel. It is named by its place in the list."""

    kind: str  # an Expr's kind, or "store"
    dtype: DType
    args: tuple[int, ...]  # earlier instructions
    name: str = ""
    op: Op | None = None
    numbers: tuple[Number, ...] = ()
    slot: int = -1  # which of the kernel's buffers
    strides: Shape = ()  # of a load, store or index: one for each axis
    offset: int = 0
    label: str = ""  # only in the source that a report shows; what is compiled holds no text of the user's

    @property
    def value(self) -> Any:
        """Of a constant."""
        return self.numbers[0].value


class Program(NamedTuple):
    """A kernel without its buffers. Identical layers have equal programs, and share the compiled code."""

    axes: Shape
    row_rank: int | None  # None without reductions: the device then picks rows as it likes
    instructions: tuple[Instruction, ...]
    combined_rows: int = 1  # how many rows its column reductions combine
    overwrites: tuple[tuple[int, int], ...] = ()  # a slot that is stored, and the loaded one whose memory it takes

    @property
    def can_fault(self) -> bool:
        """Can it meet a bad index?"""
        return any(each.op and each.op.checks_indices for each in self.instructions)


@dataclass(eq=False)
class FusedKernel:
    """A program, and the buffers that it runs on."""

    program: Program
    buffers: list[GraphBuffer]
    starts: list[int]  # the element of each buffer that its pointer points at
    writes: list[GraphBuffer]
    origins: frozenset[Origin]
    labels: dict[int, str]  # by instruction

    def pointers(self, address: Callable[[GraphBuffer], int]) -> list[int]:
        """The address for each slot."""
        return [address(b) + start * b.meta.dtype.itemsize for b, start in zip(self.buffers, self.starts, strict=True)]

    def as_epilogue(self, product: Window) -> tuple[Program, dict[int, int]]:
        """Its program, with the product's rows as its rows. And the slots that read the product, with their starts."""
        rank = [*itertools.accumulate(self.program.axes, operator.mul, initial=1)].index(product.shape[0])
        starts = {slot: start for slot, start in enumerate(self.starts) if self.buffers[slot] is product.buffer}
        return self.program._replace(row_rank=rank), starts


def _is_one_slice(buffer: GraphBuffer, layouts: set[Layout]) -> bool:
    """Does a kernel touch the buffer in one way only, inside its bounds, and from where a vector can start?"""
    layout, *others = layouts
    is_inside = layout.offset > 0 and layout.end <= buffer.meta.numel
    return not others and is_inside and layout.offset % WIDEST_VECTOR == 0 and layout.is_one_to_one()


def build_kernel(group: Group, needed: Container[GraphBuffer]) -> FusedKernel:
    """Flatten a group's loops. Only buffers that are `needed` outside it are stored."""
    cuts = sorted(group.cuts | {1}, reverse=True)
    axes = tuple(outer // inner for outer, inner in itertools.pairwise(cuts)) or (1,)
    numbered: dict[Instruction, int] = {}  # equal instructions are emitted once
    slots: dict[tuple[GraphBuffer, int], int] = {}
    computed: dict[GraphBuffer, int] = {}
    labels: dict[int, str] = {}
    layouts: dict[GraphBuffer, set[Layout]] = defaultdict(set)
    for loop in group.loops:
        for buffer, layout in (*loop.loads, (loop.target, loop.store)):
            layouts[buffer.memory].add(layout)

    def addressed(instruction: Instruction, buffer: GraphBuffer | None, layout: Layout, times: int) -> Instruction:
        # Kernels on the scalars of a stack, or on the slices of a matrix, differ only in where those lie. With that in
        # the pointer, they share a program.
        is_scalar = instruction.kind == "store" and layout.distinct == 1
        start = layout.offset if is_scalar or (buffer and _is_one_slice(buffer, layouts[buffer.memory])) else 0
        slot = -1 if buffer is None else slots.setdefault((buffer.memory, start), len(slots))
        strides = repeated(layout, times).strides(axes)
        return instruction._replace(slot=slot, strides=strides, offset=layout.offset - start)

    def flat(expr: Expr, times: int) -> Instruction:
        args = tuple(emit(arg, times) for arg in expr.args)
        instruction = Instruction(expr.kind, expr.dtype, args, expr.name, expr.op, expr.numbers)
        return addressed(instruction, expr.buffer, expr.layout, times) if expr.layout else instruction

    def emit(expr: Expr, times: int) -> int:
        if expr.buffer in computed:
            return computed[expr.buffer]
        number = numbered.setdefault(flat(expr, times), len(numbered))
        if expr.label:
            labels[number] = expr.label
        return number

    stores: dict[Loop, Instruction] = {}
    for loop in group.loops:
        expr, times = loop.expr, group.numel // loop.numel
        if expr.kind == "column_reduce":
            store = flat(expr, times)
        else:
            computed[loop.target] = emit(expr, times)
            store = Instruction("store", loop.target.meta.dtype, (computed[loop.target],))
        if loop.target in needed:
            stores[loop] = store
    placed = [addressed(store, loop.target, loop.store, group.numel // loop.numel) for loop, store in stores.items()]
    combined = [loop.numel // loop.store.distinct for loop in stores if loop.expr.kind == "column_reduce"]
    row_rank = None if group.columns is None else cuts.index(group.columns)
    program = Program(axes, row_rank, (*numbered, *placed), max(combined, default=1))
    origins = origins_of(loop.expr for loop in group.loops)
    buffers, starts = [buffer for buffer, _ in slots], [start for _, start in slots]
    return FusedKernel(program, buffers, starts, [loop.target for loop in stores], origins, labels)

"""One printer for C and CUDA. It is the only part of the compiler that handles C text.

It writes the work of one row: a loop over the columns for each round of reductions, then a last loop for the stores.
Values that hold for the whole row are computed once, between the loops. Values of an element are computed again in each
loop that needs them, from loads that are still in cache. A device's *dialect*, a subclass, says how rows and columns
map to threads. Axis n is the variable `i<n>`, and buffer n is the pointer `b<n>`, followed in a report by its name.

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.schedule import schedule
>>> g = Builder()
>>> (kernel,) = schedule(g.graph(g.call("mul", g.input(8, dtype=dtypes.bfloat16), 0.5))).kernels
>>> printer = Printer(kernel.program, row_rank=0)
>>> for i in printer.needed(printer.stores, known=set()):
...     print(printer.statement(i))
const float x_0 = mg_unpack_bfloat16(b0[i0]);
const float mul_2 = mg_round_bfloat16(x_0 * 0.5f);
b1[i0] = mg_pack_bfloat16(mul_2);
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minigrad.base import CompileError, DType, dtypes
from minigrad.compiler.expr import constant, expression_of, widest
from minigrad.compiler.program import Instruction, Program

MAX_COPIES = 6  # of a loop body, made to get rid of masks
_FORMULAS = {"in_range": "({0} >= {1}) & ({0} < {2})", "select": "{0} ? {1} : {2}"}
_FLOATS = {dtypes.float32: "float", dtypes.float64: "double"}


def value_type(dtype: DType) -> str:
    """The C type of a variable. A 16-bit float lives in a float, and is rounded wherever eager mode would round it."""
    return "bool" if dtype is dtypes.bool_ else _FLOATS.get(dtypes.widened(dtype), f"{dtype}_t")


def memory_type(dtype: DType) -> str:
    """The C type of an element in a buffer."""
    return "uint16_t" if dtype in dtypes.FLOATS16 else "uint8_t" if dtype is dtypes.bool_ else value_type(dtype)


def literal(value: Any, dtype: DType) -> str:
    """C for a constant."""
    if not dtype.is_floating_point:
        text = f"{int(value)}" if abs(int(value)) < 2**31 else f"(int64_t){int(value) % 2**64}ULL"
    elif math.isfinite(value):
        text = str(value) if dtype is dtypes.float64 else f"{value!s}f"
    else:
        text = "MG_NAN" if math.isnan(value) else "MG_INFINITY" if value > 0 else "-MG_INFINITY"
        text = f"(double){text}" if dtype is dtypes.float64 else text  # CUDA's math functions are overloaded
    return f"({text})" if text[0] in "-(" else text


def block(head: str, body: Iterable[str]) -> list[str]:
    """The lines of `head { body }`."""
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in body), "}"]


def can_take_any_size(program: Program) -> bool:
    """Is the first axis one along which nothing is combined?"""
    return program.row_rank != 0 and program.combined_rows == 1


def unravel(flat: str, sizes: Sequence[int]) -> list[str]:
    """C for each coordinate of the row-major position `flat`."""
    inner = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    quotients = [f"{flat} / {count}" if count > 1 else flat for count in inner]
    return [f"{quotient} % {sizes[axis]}" if axis else quotient for axis, quotient in enumerate(quotients)]


class Printer:
    """Methods take instructions by their numbers, and return C. The first `row_rank` axes number the rows."""

    def __init__(self, program: Program, row_rank: int, any_size: bool = False) -> None:
        """With `any_size`, the size of the first axis is the variable `size`, so that all sizes share the code."""
        self.program, self.instructions, self.axes = program, program.instructions, program.axes
        self.row_rank, self.last, self.any_size = row_rank, len(self.axes) - 1, any_size
        self.rows, self.columns = math.prod(self.axes[:row_rank]), math.prod(self.axes[row_rank:])
        self.per_element: list[bool] = []
        self.round: list[int] = []  # how many rounds of reductions come before it is known
        reach = self.rows * self.columns  # no position is further from 0
        for each in self.instructions:
            reach = max(reach, sum(map(operator.mul, map(abs, each.strides), self.axes)) + abs(each.offset))
            varies = any(each.strides[row_rank:]) or any(self.per_element[arg] for arg in each.args)
            self.per_element.append(varies and each.kind != "reduce")
            self.round.append(max((self.round[arg] for arg in each.args), default=0) + (each.kind == "reduce"))
        self.reduces, self.stores, self.column_reduces = map(self._of_kind, ("reduce", "store", "column_reduce"))
        self.pointers = {each.slot: f"b{each.slot}_{each.label}".rstrip("_") for each in self.instructions}  # by slot
        self.index_type = "int32_t" if reach < 2**31 - 2**16 else "int64_t"

    def _of_kind(self, kind: str) -> list[int]:
        return [i for i, each in enumerate(self.instructions) if each.kind == kind]

    # What a dialect provides

    def reduce_loop(self, reduces: list[int], body: list[int]) -> list[str]:
        """Run the instructions `body` for each column, and define each of `reduces` for the row."""
        raise NotImplementedError

    def store_loop(self, body: list[int]) -> list[str]:
        """Run the instructions `body`, which end in stores, for each column."""
        raise NotImplementedError

    def once_a_row(self, stores: list[str]) -> list[str]:
        """Run these stores of a row's own values in only one of the threads that share the row."""
        return stores

    def running(self, i: int) -> str:
        """Where a column reduction keeps this column's result so far."""
        return self.element(i)

    # What it builds on

    @property
    def runs_across_rows(self) -> bool:
        """Is it neighbouring rows, not columns, that are adjacent in memory? So it is in a bias's gradient."""
        if not (self.reduces and self.row_rank) or self.column_reduces:
            return False
        loads = [self.instructions[i].strides for i in self._of_kind("load") if self.per_element[i]]
        return sum(strides[self.row_rank - 1] == 1 for strides in loads) > sum(strides[-1] == 1 for strides in loads)

    def count(self, first: int, end: int, per: int = 1) -> str:
        """C for the number of positions along these axes, in groups of `per`. The last group may be short."""
        if first or not self.any_size:
            return str(-(-math.prod(self.axes[first:end]) // per))
        inner = math.prod(self.axes[1:end])
        if inner % per:
            return f"(size * {inner} + {per - 1}) / {per}"
        return "size" if inner == per else f"size * {inner // per}"

    def pointer_types(self) -> list[str]:
        """The C type of each slot."""
        types = {each.slot: memory_type(each.dtype) for each in self.instructions if each.slot >= 0}
        written = {self.instructions[i].slot for i in self.stores + self.column_reduces}
        written.update(loaded for _, loaded in self.program.overwrites)
        return [f"{'' if slot in written else 'const '}{types[slot]}*" for slot in range(len(types))]

    def pointer_of(self, i: int) -> str:
        """A store over an input goes through that input's pointer, so that no two pointers alias."""
        slot = self.instructions[i].slot
        return self.pointers[dict(self.program.overwrites).get(slot, slot)]

    def seams(self, axis: int) -> list[int]:
        """The ends of an axis, and the points where a cat changes piece.

        With a copy of the code for each stretch between them, the masks are constant and the compiler drops them.
        """
        seams = {0, self.axes[axis]}
        for each in self.instructions:
            if each.kind == "in_range":
                position, *bounds = (self.instructions[arg] for arg in each.args)
                if position.strides[axis] == max(position.strides) > 0:
                    steps = ((int(bound.value) - position.offset) / position.strides[axis] for bound in bounds)
                    seams.update(int(step) for step in steps if step.is_integer() and 0 < step < self.axes[axis])
        return sorted(seams)

    def define_axes(self, first: int, coordinates: Iterable[str]) -> list[str]:
        """Define the variables of the axes from `first` on."""
        return [f"const {self.index_type} i{axis} = {text};" for axis, text in enumerate(coordinates, first)]

    def loop(self, variable: str, start: object, end: object, body: list[str]) -> list[str]:
        """A `for` loop that counts from `start` up to `end`."""
        return block(f"for ({self.index_type} {variable} = {start}; {variable} < {end}; {variable}++)", body)

    def sweeps(self) -> Iterator[tuple[list[int], list[int], list[int]]]:
        """For each walk along a row: what comes before it, its body, and the reductions or stores that it is for."""
        known: set[int] = set()
        rounds = [[i for i in self.reduces if self.round[i] == n] for n in range(max(self.round) + 1)]
        for ends in [*filter(None, rounds), self.stores + self.column_reduces]:
            needed = self.needed((self.instructions[i].args[0] for i in ends), known)
            before = [i for i in needed if not self.per_element[i]]
            known.update(before, ends)
            yield before, [i for i in needed if self.per_element[i]], ends

    def row(self) -> list[str]:
        """All the work of one row."""
        lines: list[str] = []
        for before, body, ends in self.sweeps():
            lines += map(self.statement, before)
            if any(i in self.reduces for i in ends):
                lines += self.reduce_loop(ends, body)
            elif stores := [i for i in ends if self.per_element[i]]:
                lines += self.store_loop(body + stores)
        return lines + self.once_a_row([self.statement(i) for i in self.stores if not self.per_element[i]])

    def needed(self, targets: Iterable[int], known: set[int]) -> list[int]:
        """The instructions to print, in order, to have `targets`."""
        found, stack = set(), list(targets)
        while stack:
            i = stack.pop()
            if i not in found and i not in known and self.instructions[i].kind != "constant":
                found.add(i)
                stack += self.instructions[i].args
        return sorted(found)

    def name(self, i: int) -> str:
        """An instruction's variable, or a constant's literal."""
        each = self.instructions[i]
        return literal(each.value, each.dtype) if each.kind == "constant" else f"{each.label or each.name}_{i}"

    def statement(self, i: int) -> str:
        """The line for any instruction but a constant or a reduction of a row."""
        each = self.instructions[i]
        args, half = [self.name(arg) for arg in each.args], each.dtype in dtypes.FLOATS16
        if each.kind == "column_reduce":
            return self.combine(i, self.running(i))
        element = self.element(i) if each.slot >= 0 else ""
        if each.kind == "store":
            return f"{element} = {f'mg_pack_{each.dtype}({args[0]})' if half else args[0]};"
        if each.kind == "load":
            element = f"{' & '.join(args)} ? {element} : 0" if args else element
            value = f"mg_unpack_{each.dtype}({element})" if half else element
            return f"const {value_type(each.dtype)} {self.name(i)} = {value};"
        return self.define(i, self.position(each) if each.kind == "index" else self.formula(each, args))

    def formula(self, each: Instruction, operands: Sequence[str]) -> str:
        """C for what an instruction computes from these operands."""
        if each.op is None:
            return _FORMULAS[each.kind].format(*operands)
        dtype = widest(each.dtype, (self.instructions[arg] for arg in each.args))
        floats, suffix = (dtypes.float64, "") if dtype is dtypes.float64 else (dtypes.float32, "f")
        text, attrs = expression_of(each.op, dtype), {}
        for name, value, _ in each.numbers:
            number = constant(value, floats if isinstance(value, float) else dtypes.int64)
            attrs[name] = literal(number.numbers[0].value, number.dtype)
        try:
            return text.format(*operands, f=suffix, **attrs)
        except (LookupError, ValueError) as error:
            raise CompileError(f"{each.op.name}: no input or number fits {error} in the expression {text!r}") from None

    def element(self, i: int) -> str:
        """What a load or store refers to."""
        return f"{self.pointer_of(i)}[{self.position(self.instructions[i])}]"

    def define(self, i: int, text: str) -> str:
        """Define an instruction's variable as `text`, rounded to its dtype."""
        each, dtype = self.instructions[i], self.instructions[i].dtype
        selects = each.op.is_select if each.op else each.kind == "select"
        is_exact = selects and all(self.instructions[arg].dtype is dtype for arg in each.args[1:])
        value = f"mg_round_{dtype}({text})" if dtype in dtypes.FLOATS16 and not is_exact else text
        return f"const {value_type(dtype)} {self.name(i)} = {value};"

    def start(self, i: int) -> tuple[str, str]:
        """The type of a reduction's accumulator, and its first value."""
        each = self.instructions[i]
        return ("int" if each.dtype is dtypes.bool_ else value_type(each.dtype)), self.name(each.args[1])

    def combine(self, i: int, accumulator: str, value: str | None = None) -> str:
        """Update a reduction's accumulator with `value`, or else with its operand."""
        each = self.instructions[i]
        return f"{accumulator} = {self.formula(each, [accumulator, value or self.name(each.args[0])])};"

    def position(self, each: Instruction) -> str:
        """The element that a load, store or index is at."""
        terms = [f"i{axis}" if step == 1 else f"i{axis} * {step}" for axis, step in enumerate(each.strides) if step]
        return " + ".join([*terms, str(each.offset)] if each.offset or not terms else terms)

"""What lowering produces: buffers, expression trees over them, and the loops and calls that fill them.

An expression describes one element. Only its leaves know about position: each load and index carries a
Layout. So a view of an expression is the same tree with new layouts, and costs nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.base.dtypes import DType
from minigrad.base.layout import Layout
from minigrad.base.meta import Meta, Shape, contiguous_strides
from minigrad.compiler.graph import Node, Origin, Var

SELECT = "{0} ? {1} : {2}"
Numbers = tuple[tuple[str, Any], ...]  # a constant's value, or an op's attributes


@dataclass(eq=False)
class Buffer:
    """Contiguous memory for one value."""

    meta: Meta
    why: str = ""  # why it exists, instead of staying in registers; {} stands for the value
    constant: np.ndarray | None = None
    is_input: bool = False
    #: Set when this is the new value of some state, written over the old one.
    replaces: Buffer | None = None
    #: Set when this is written over a temporary that its kernel is the last to read.
    reuses: Buffer | None = None
    # For reports:
    var: Var | None = None
    apart: tuple[Loop, str] | None = None  # a reader that could not join its writer's kernel, and the obstacle

    @property
    def memory(self) -> Buffer:
        return self.replaces or self


class Expr(NamedTuple):
    kind: Literal["load", "index", "constant", "apply", "reduce", "fold"]
    dtype: DType
    #: The operands. A load's are masks: where one is false, the load does not happen and gives 0.
    #: A reduce or a fold has what it reduces, then its identity.
    args: tuple[Expr, ...] = ()
    name: str = ""
    text: str = ""  # C: a constant's literal, or an expression over {0}, {1}, ...
    buffer: Buffer | None = None
    layout: Layout | None = None
    cost: int = 0  # of one element, in simple operations; shared parts count each time, so it bounds the tree
    numbers: Numbers = ()  # what is written into the text, for a device that interprets instead of compiling it
    label: str = ""  # the name of the Var that it computes

    def leaves(self) -> list[Expr]:
        """The loads and indices. Hashing a tree walks all of it, so this makes no set of trees."""
        found, pending = [], [self]
        for part in pending:  # which grows
            pending += part.args
            if part.layout:
                found.append(part)
        return found

    def loads(self) -> set[tuple[Buffer, Layout]]:
        return {(leaf.buffer, leaf.layout) for leaf in self.leaves() if leaf.buffer and leaf.layout}

    def cuts(self) -> set[int]:
        return {cut for layout in {leaf.layout for leaf in self.leaves()} if layout for cut in layout.cuts()}

    def relaid(self, change: Callable[[Layout], Layout]) -> Expr:
        args = tuple(arg.relaid(change) for arg in self.args)
        return self._replace(args=args, layout=self.layout and change(self.layout))

    def masked(self, mask: Expr) -> Expr:
        if self.kind == "load":
            return self._replace(args=(*self.args, mask))
        return self._replace(args=tuple(arg.masked(mask) for arg in self.args))


def load(buffer: Buffer) -> Expr:
    return Expr("load", buffer.meta.dtype, name="x", buffer=buffer, layout=Layout.contiguous(buffer.meta.numel))


def index(layout: Layout, dtype: DType) -> Expr:
    return Expr("index", dtype, name="index", layout=layout)


def constant(number: Any, dtype: DType) -> Expr:
    carrier = dtypes.widened(dtype)
    value = dtypes.scalar(dtypes.scalar(dtypes.scalar(number, carrier), dtype), carrier)
    if not dtype.is_floating_point:
        text = f"{int(value)}" if abs(int(value)) < 2**31 else f"(int64_t){int(value) % 2**64}ULL"
    elif np.isfinite(value):
        text = str(value) + ("f" if carrier is dtypes.float32 else "")
    else:
        text = "MG_NAN" if np.isnan(value) else "MG_INFINITY" if value > 0 else "-MG_INFINITY"
        text = f"(double){text}" if carrier is dtypes.float64 else text  # CUDA's math functions are overloaded
    numbers = (("value", value if value == value else math.nan),)  # this one NaN equals itself in a tuple
    return Expr("constant", dtype, text=f"({text})" if text[0] in "-(" else text, numbers=numbers)


def apply(name: str, text: str, dtype: DType, *args: Expr, numbers: Numbers = ()) -> Expr:
    own = 4 if re.search(r"\w\(|/", text) else 1  # a function call or a division
    return Expr("apply", dtype, args, name, text, cost=own + sum(arg.cost for arg in args), numbers=numbers)


def checks_index(text: str) -> bool:
    """Does this C take the `fault` flag, through which a kernel reports a bad index?"""
    return text.endswith(", fault)")


def nests(cuts: Iterable[int]) -> bool:
    """Can one nest of loops start over at all these counts? Only if each divides the next."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(cuts)))


@dataclass(eq=False)
class Loop:
    """For each of `numel` elements: target[store] = expr.

    With `columns`, the elements form rows of that length, and `expr` is a reduce that gives one value a row, or a
    fold, which combines each run of neighbouring rows into one row.
    """

    expr: Expr
    numel: int
    columns: int | None
    target: Buffer
    store: Layout
    origins: frozenset[Origin]

    @functools.cached_property
    def loads(self) -> set[tuple[Buffer, Layout]]:
        return self.expr.loads()

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for buffer, _ in self.loads}

    @property
    def writes(self) -> list[Buffer]:
        return [self.target]

    @property
    def can_fault(self) -> bool:
        return checks_index(self.expr.text)


class Operand(NamedTuple):
    """A strided window on a buffer, in elements."""

    buffer: Buffer
    meta: Meta
    strides: Shape
    offset: int

    @property
    def layout(self) -> Layout:
        return Layout.of(zip(self.meta.shape, self.strides, strict=True), self.offset)

    @property
    def is_contiguous(self) -> bool:
        return not self.meta.numel or self.layout.runs == Layout.contiguous(self.meta.numel).runs


@dataclass(eq=False)
class Call:
    """An op that is not fused. A native one is a routine of the backend; any other runs as in eager mode."""

    node: Node
    inputs: list[Any]  # Operands, numbers and Nones
    results: list[Operand]
    native: bool
    absorbed: frozenset[Origin] = frozenset()  # the ops of a matmul's epilogue, whose addend is a third input
    updates: bool = False  # see Backend

    @property
    def writes(self) -> list[Buffer]:
        return [x.buffer for x in self.results]

    @property
    def reads(self) -> set[Buffer]:
        return {x.buffer for x in self.inputs if isinstance(x, Operand)}

    @property
    def origins(self) -> frozenset[Origin]:
        return self.absorbed | {self.node.origin}

    @property
    def is_in_place(self) -> bool:
        return self.updates and self.writes[0].replaces is not None

    @property
    def can_fault(self) -> bool:
        return not self.native or self.node.origin.checks


def repeated(layout: Layout, times: int) -> Layout:
    """A layout over rows, as one over rows of `times` columns."""
    return layout if times == 1 else Layout.of([*layout.runs, (times, 0)], layout.offset)


def pitched(shape: Shape, pitch: int) -> Shape:
    """Row-major strides, with rows that start `pitch` elements apart."""
    return contiguous_strides((*shape[:-1], pitch))

"""What lowering produces: buffers, expression trees over them, and the loops and calls that fill them.

An expression describes one element. Only its leaves know about position: each load and index carries a
Layout. So a view of an expression is the same tree with new layouts, and costs nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.base.dtypes import DType
from minigrad.base.layout import Layout
from minigrad.base.meta import Meta
from minigrad.compiler.graph import Var
from minigrad.core.op import Op


@dataclass(eq=False)
class GraphBuffer:
    """Contiguous memory for one value."""

    meta: Meta
    why: str = ""  # why it exists, instead of staying in registers; {} stands for the value
    constant: np.ndarray | None = None
    is_input: bool = False
    #: Set when this is the new value of some state, written over the old one.
    replaces: GraphBuffer | None = None
    #: Set when this is written over a temporary that its kernel is the last to read.
    reuses: GraphBuffer | None = None
    # For reports:
    var: Var | None = None

    @property
    def memory(self) -> GraphBuffer:
        return self.replaces or self


class Number(NamedTuple):
    """A constant's value, or an attribute of an op."""

    name: str
    value: Any
    spelling: str  # tells apart what Python finds equal: 0.0 and -0.0, or 1 and 1.0

    @staticmethod
    def of(name: str, value: Any) -> Number:
        """Every NaN becomes `math.nan`, so that two of them are equal inside a tuple."""
        return Number(name, value if value == value else math.nan, str(value))


class Expr(NamedTuple):
    kind: Literal["load", "index", "constant", "apply", "in_range", "select", "reduce", "column_reduce"]
    dtype: DType
    #: The operands. A load's are masks: where one is false, the load does not happen and gives 0.
    #: A reduce or a fold has what it reduces, then its identity.
    args: tuple[Expr, ...] = ()
    name: str = ""
    op: Op | None = None
    numbers: tuple[Number, ...] = ()
    buffer: GraphBuffer | None = None
    layout: Layout | None = None
    cost: int = 0  # of one element, in simple operations; shared parts count each time, so it bounds the tree
    label: str = ""  # the name of the Var that it computes

    @property
    def checks_indices(self) -> bool:
        """Is its last step a check that can fail?"""
        return self.op is not None and self.op.checks_indices

    def leaves(self) -> list[Expr]:
        """The loads and indices. Hashing a tree walks all of it, so this makes no set of trees."""
        found, pending = [], [self]
        for part in pending:  # which grows
            pending += part.args
            if part.layout:
                found.append(part)
        return found

    def loads(self) -> set[tuple[GraphBuffer, Layout]]:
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


def load(buffer: GraphBuffer) -> Expr:
    return Expr("load", buffer.meta.dtype, name="x", buffer=buffer, layout=Layout.contiguous(buffer.meta.numel))


def index(layout: Layout, dtype: DType) -> Expr:
    return Expr("index", dtype, name="index", layout=layout)


def constant(number: Any, dtype: DType) -> Expr:
    """The number, rounded to `dtype`. A 16-bit float is held as a float32."""
    carrier = dtypes.widened(dtype)
    value = dtypes.scalar(dtypes.scalar(dtypes.scalar(number, carrier), dtype), carrier)
    return Expr("constant", dtype, numbers=(Number.of("value", value),))


def apply(op: Op, attrs: dict[str, Any], dtype: DType, args: tuple[Expr, ...]) -> Expr:
    """An elementwise op, with a result of `dtype`."""
    cost = op.cost(widest(dtype, args)) + sum(arg.cost for arg in args)
    return Expr("apply", dtype, args, op.name, op, numbers_in(attrs), cost=cost)


def numbers_in(attrs: dict[str, Any]) -> tuple[Number, ...]:
    """The attributes that an op's formula can use."""
    plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in attrs.items()}
    return tuple(Number.of(name, x) for name, x in plain.items() if isinstance(x, (int, float)))


def widest(dtype: DType, args: Iterable[Any]) -> DType:
    """The dtype in which an op computes a result of `dtype` from these operands."""
    for arg in args:
        dtype = dtypes.promote_types(dtype, arg.dtype)
    return dtype


def nests(cuts: Iterable[int]) -> bool:
    """Can one nest of loops start over at all these counts? Only if each divides the next."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(cuts)))

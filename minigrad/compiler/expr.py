"""An expression computes one element, as a tree of ops over loads from buffers. A loop stores it for all elements.

Only the leaves know which element that is: each load has a Layout, a nest of (size, stride) loops that visits memory in
the order of the result's elements. So a view of an expression is the same tree with other layouts, and costs nothing.

>>> from minigrad.core.device import DEVICES
>>> from minigrad.core.op import OPS
>>> x = GraphBuffer(Meta((2, 3), dtypes.float32, DEVICES["cpu"]))
>>> doubled = apply(OPS["mul"], {}, dtypes.float32, (load(x), constant(2, dtypes.float32)))
>>> transposed = doubled.relaid(lambda layout: layout.permute((2, 3), (1, 0)))
>>> transposed.text(lambda buffer: "x"), transposed.args[0].layout.runs
('mul(x, 2.0)', ((3, 1), (2, 3)))
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.base import DType, Layout, Meta, NotStridedError, Shape, dtypes
from minigrad.compiler.graph import Origin, Var
from minigrad.core.op import Op

Relayout = Callable[[Layout], Layout]


@dataclass(eq=False)
class GraphBuffer:
    """Contiguous memory for one value."""

    meta: Meta
    why: str = ""  # why it exists, instead of staying in registers; {} stands for the value
    constant: np.ndarray | None = None
    is_input: bool = False
    is_partial: bool = False  # does it hold a stage of a sum over many rows?
    replaces: GraphBuffer | None = None  # the old value of some state, if this is written over it
    reuses: GraphBuffer | None = None  # a temporary that its kernel is the last to read, if this is written over it
    var: Var | None = None  # for reports

    @property
    def memory(self) -> GraphBuffer:
        """The buffer whose memory it lies in."""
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
    """A node of the tree."""

    kind: Literal["load", "index", "constant", "apply", "in_range", "select", "reduce", "column_reduce"]
    dtype: DType
    #: The operands. A load's are masks: where one is false, the load does not happen and gives 0. A reduction has what
    #: it reduces, then its identity. "in_range" has an index, a start and an end; "select" a condition and two values.
    args: tuple[Expr, ...] = ()
    name: str = ""  # for printing
    op: Op | None = None
    numbers: tuple[Number, ...] = ()
    buffer: GraphBuffer | None = None
    layout: Layout | None = None
    cost: int = 0  # of one element, in simple operations; shared parts count each time, so it bounds the tree
    label: str = ""  # the name of the Var that it computes
    origins: frozenset[Origin] = frozenset()  # the user's ops that have gone into it

    def leaves(self) -> list[Expr]:
        """The loads and indices. Hashing a tree walks all of it, so this makes no set of trees."""
        found, pending = [], [self]
        for part in pending:  # which grows
            pending += part.args
            if part.layout:
                found.append(part)
        return found

    def loads(self) -> set[tuple[GraphBuffer, Layout]]:
        """Each buffer that it reads, with the layout."""
        return {(leaf.buffer, leaf.layout) for leaf in self.leaves() if leaf.buffer and leaf.layout}

    def cuts(self) -> set[int]:
        """The counts of elements at which one of the loops of a layout starts over."""
        return {cut for layout in {leaf.layout for leaf in self.leaves()} if layout for cut in layout.cuts()}

    def made_by(self, origin: Origin) -> Expr:
        """The same tree, with one more op that has gone into it."""
        return self._replace(origins=self.origins | {origin})

    def relaid(self, change: Relayout) -> Expr:
        """The same tree, with `change` applied to each layout."""
        args = tuple(arg.relaid(change) for arg in self.args)
        return self._replace(args=args, layout=self.layout and change(self.layout))

    def masked(self, mask: Expr) -> Expr:
        """The same tree, with loads that happen only where `mask` is true."""
        if self.kind == "load":
            return self._replace(args=(*self.args, mask))
        return self._replace(args=tuple(arg.masked(mask) for arg in self.args))

    def text(self, name: Callable[[GraphBuffer], str]) -> str:
        """The tree for people, without its layouts."""
        if self.buffer is not None:
            return name(self.buffer)
        if not self.args:
            return self.name or self.numbers[0].spelling
        along = {"reduce": "row ", "column_reduce": "column "}.get(self.kind, "")
        return f"{along}{self.name}({', '.join(arg.text(name) for arg in (self.args[:1] if along else self.args))})"


class Loop:
    """For each element that the layout `store` visits: target[store] = expr.

    With `columns`, the elements form rows of that length, and `expr` is a reduction: either of each row to one
    value, or of each run of neighbouring rows to one row.
    """

    def __init__(self, target: GraphBuffer, expr: Expr, store: Layout, columns: int | None = None) -> None:
        self.target, self.expr, self.store, self.columns = target, expr, store, columns
        self.numel = math.prod(size for size, _ in store.runs)
        self.loads = expr.loads()
        self.reads, self.writes = {buffer for buffer, _ in self.loads}, [target]
        self.origins, self.can_fault = expr.origins, expr.op is not None and expr.op.checks_indices

    def text(self, name: Callable[[GraphBuffer], str]) -> str:
        """The loop for people."""
        return f"{name(self.target)}: {self.target.meta} = {self.expr.text(name)}"

    def __repr__(self) -> str:
        return self.text(lambda buffer: str(buffer.var))


def load(buffer: GraphBuffer) -> Expr:
    """A whole buffer, in its own order."""
    return Expr("load", buffer.meta.dtype, name="x", buffer=buffer, layout=Layout.contiguous(buffer.meta.numel))


def index(layout: Layout, dtype: DType) -> Expr:
    """The position that `layout` gives an element, as a number."""
    return Expr("index", dtype, name="index", layout=layout)


def constant(number: Any, dtype: DType) -> Expr:
    """The number, rounded to `dtype`. A 16-bit float is held as a float32."""
    carrier = dtypes.widened(dtype)
    value = dtypes.scalar(dtypes.scalar(dtypes.scalar(number, carrier), dtype), carrier)
    return Expr("constant", dtype, numbers=(Number.of("value", value),))


def apply(op: Op, attrs: dict[str, Any], dtype: DType, args: tuple[Expr, ...]) -> Expr:
    """An elementwise op, with a result of `dtype`."""
    calls_or_divides = re.search(r"[\w}]\(|/", expression_of(op, widest(dtype, args)))
    cost = (4 if calls_or_divides else 1) + sum(arg.cost for arg in args)
    return Expr("apply", dtype, args, op.name, op, numbers_in(attrs), cost=cost, origins=origins_of(args))


def expression_of(op: Op, dtype: DType) -> str:
    """The op's scalar C for operands of `dtype`."""
    return (None if dtype.is_floating_point else op.integer_expression) or op.expression or ""


def joined(pieces: list[tuple[Expr, Shape, int]], dim: int, shape: Shape) -> Expr:
    """One expression that picks among (expr, shape, start) pieces by the position along `dim`.

    The loads of each piece are masked, because outside the piece their positions may lie outside their buffers.
    """
    runs = [(size, int(d == dim)) for d, size in enumerate(shape)]
    position = index(Layout.of(runs), dtypes.int32 if shape[dim] < 2**31 else dtypes.int64)
    result = None
    for expr, piece, start in sorted(pieces, key=lambda piece: piece[0].kind != "constant"):
        bounds = (constant(bound, position.dtype) for bound in (start, start + piece[dim]))
        inside = Expr("in_range", dtypes.bool_, (position, *bounds), "inside", cost=1)
        stretched = operator.methodcaller("slice", piece, dim, -start, shape[dim])  # beyond both ends of the piece
        shifted = expr.relaid(stretched).masked(inside)
        if result is None or (expr.kind == "constant" and (expr.dtype, expr.numbers) == (result.dtype, result.numbers)):
            result = shifted
        else:
            result = Expr("select", expr.dtype, (inside, shifted, result), "cat", cost=2 + shifted.cost + result.cost)
    if result is None or not nests(result.cuts()):
        raise NotStridedError
    return result._replace(origins=origins_of(expr for expr, _, _ in pieces))


def origins_of(parts: Iterable[Any]) -> frozenset[Origin]:
    """The user's ops that have gone into any of these expressions or kernels."""
    return frozenset().union(*(part.origins for part in parts))


def numbers_in(attrs: dict[str, Any]) -> tuple[Number, ...]:
    """The attributes that an op's formula can use."""
    plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in attrs.items()}
    return tuple(Number.of(name, x) for name, x in plain.items() if isinstance(x, (int, float)))


def widest(dtype: DType, args: Iterable[Any]) -> DType:
    """The dtype in which an op computes a result of `dtype` from these operands."""
    return functools.reduce(dtypes.promote_types, (arg.dtype for arg in args), dtype)


def repeated(layout: Layout, times: int) -> Layout:
    """A layout over rows, as one over rows of `times` columns."""
    return layout if times == 1 else Layout.of([*layout.runs, (times, 0)], layout.offset)


def nests(cuts: Iterable[int]) -> bool:
    """Can one nest of loops start over at all these counts? Only if each divides the next."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(cuts)))

"""What lowering produces: loops that fill buffers, and calls of the ops that are not fused.

Both say which buffers they read and write, and that is all that the order of the launches depends on.

>>> from minigrad.compiler.builder import Builder
>>> from minigrad.compiler.lower import lower
>>> g = Builder()
>>> x = g.input(4, 4)
>>> for step in lower(g.graph(g.call("matmul", g.call("exp", x), x))).work:
...     print(type(step).__name__, step)
Loop %1: float32[4, 4] = exp(%0)
ExternCall %2: float32[4, 4] = call matmul(%1, %0)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minigrad.base.layout import Layout
from minigrad.base.window import Window
from minigrad.compiler.expr import Expr, GraphBuffer
from minigrad.compiler.graph import Node, Origin
from minigrad.compiler.native import NativeKernel


@dataclass(eq=False)
class Loop:
    """For each of `numel` elements: target[store] = expr.

    With `columns`, the elements form rows of that length, and `expr` is a reduction: either of each row to one
    value, or of each run of neighbouring rows to one row.
    """

    expr: Expr
    numel: int
    columns: int | None
    target: GraphBuffer
    store: Layout
    origins: frozenset[Origin]

    @functools.cached_property
    def loads(self) -> set[tuple[GraphBuffer, Layout]]:
        """Each buffer that it reads, with the layout."""
        return self.expr.loads()

    @property
    def reads(self) -> set[GraphBuffer]:
        """The buffers that it reads."""
        return {buffer for buffer, _ in self.loads}

    @property
    def writes(self) -> list[GraphBuffer]:
        """Its target, in a list as a call has them."""
        return [self.target]

    @property
    def can_fault(self) -> bool:
        """Can it meet a bad index?"""
        return self.expr.checks_indices

    def text(self, name: Callable[[GraphBuffer], str]) -> str:
        """The loop for people."""
        return f"{name(self.target)}: {self.target.meta} = {self.expr.text(name)}"

    def __repr__(self) -> str:
        return self.text(lambda buffer: str(buffer.var))


@dataclass(eq=False)
class ExternCall:
    """An op that is not fused. A native kernel runs inside the step; without one, the op runs as in eager mode."""

    node: Node
    inputs: list[Any]  # Windows, numbers and Nones
    results: list[Window]
    kernel: NativeKernel | None
    absorbed: frozenset[Origin] = frozenset()  # the ops of a matmul's epilogue, whose addend is a third input

    @property
    def native(self) -> bool:
        """Does it run without returning to Python?"""
        return self.kernel is not None

    @property
    def updates(self) -> bool:
        """Is the result its first input with a few changes, which could be made in place?"""
        return self.kernel is not None and self.kernel.updates

    @property
    def writes(self) -> list[GraphBuffer]:
        """The buffers of its results."""
        return [x.buffer for x in self.results]

    @property
    def reads(self) -> set[GraphBuffer]:
        """The buffers of its inputs."""
        return {x.buffer for x in self.inputs if isinstance(x, Window)}

    @property
    def origins(self) -> frozenset[Origin]:
        """The user's ops that it computes."""
        return self.absorbed | {self.node.origin}

    @property
    def is_in_place(self) -> bool:
        """Does it make its changes in place?"""
        return self.updates and self.writes[0].replaces is not None

    @property
    def can_fault(self) -> bool:
        """Can it raise an error? Any Python can."""
        return not self.native or self.node.origin.checks

    def text(self, name: Callable[[GraphBuffer], str]) -> str:
        """The call for people."""
        targets = ", ".join(f"{name(buffer)}: {buffer.meta}" for buffer in self.writes)
        inputs = ", ".join(name(x.buffer) if isinstance(x, Window) else str(x) for x in self.inputs)
        return f"{targets} = call {self.node.op.name}({inputs})"

    __repr__ = Loop.__repr__


def repeated(layout: Layout, times: int) -> Layout:
    """A layout over rows, as one over rows of `times` columns."""
    return layout if times == 1 else Layout.of([*layout.runs, (times, 0)], layout.offset)

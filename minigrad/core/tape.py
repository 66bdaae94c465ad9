"""The tape is plain data: a Node for each op that a gradient may pass through.

A tensor points at its Node, and a Node at the Nodes of its inputs. Nothing points the other way, so
there are no reference cycles, and dropping the last tensor frees its graph at once.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from minigrad.base.meta import Meta
from minigrad.core.modes import Scope, Source, modes, user_line
from minigrad.core.op import Op
from minigrad.core.value import Value

if TYPE_CHECKING:
    from minigrad.core.hooks import Hook
    from minigrad.core.tensor import Tensor

clock = itertools.count()
# The most bytes of an input that a Node keeps alive. A leaf is likely to be a weight, which each step replaces.
KEPT_BYTES, KEPT_LEAF_BYTES = 4096, 64


class Edge(NamedTuple):
    """Where a tensor's gradient goes: to one output of a Node."""

    node: Node
    output: int = 0


Saved = tuple[Sequence[Any], Sequence[Value]]  # a Node's saved inputs and outputs


class Region(Protocol):
    """A run of a checkpointed function. It is shown each Node that saves something, and all that is read."""

    def takes(self, node: Node) -> None: ...
    def uses(self, inputs: Sequence[Any]) -> None: ...
    def memo(self) -> dict[str, Any]:
        """A new dict in the first run, and at the same point of the second run that dict again."""


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: Op | None = None  # None for a leaf
    attrs: dict[str, Any] = field(default_factory=dict)
    edges: tuple[Edge | None, ...] = ()  # for each input; None where no gradient is wanted
    input_metas: tuple[Meta | None, ...] = ()
    output_metas: tuple[Meta, ...] = ()
    saved_inputs: Sequence[Any] = ()  # None where backward does not read it
    saved_outputs: Sequence[Value] = ()
    #: For pictures: the inputs that no taped op made, by position. From them the rest can be computed again, even
    #: after `release`. Only small ones are kept alive.
    outside: dict[int, Value | weakref.ref[Value]] = field(default_factory=dict)
    source: Source | None = None
    scope: tuple[Scope, ...] = ()
    leaf: weakref.ref[Tensor] | None = None
    released: bool = False
    hooks: dict[int, Hook] | None = None
    #: In a checkpoint: a function that computes again what its Nodes saved, and this one's number among them.
    dropped: tuple[Callable[[], dict[int, Saved]], int] | None = None
    #: A Node is always younger than the Nodes of its inputs.
    time: int = field(default_factory=clock.__next__)

    @staticmethod
    def of_call(
        op: Op,
        attrs: dict[str, Any],
        edges: tuple[Edge | None, ...],
        inputs: list[Any],
        outputs: list[Value],
        metas: tuple[Meta, ...],
    ) -> Node:
        kept: Container[int] = range(len(inputs)) if op.saves in ("inputs", "both") else ()
        if callable(op.saves):
            kept = op.saves(tuple(map(bool, edges)))
        input_metas, saved = [], []
        for i, x in enumerate(inputs):
            input_metas.append(x.meta if type(x) is Value else None)
            saved.append(x if i in kept or type(x) is not Value else None)
        saved_outputs = outputs if op.saves in ("outputs", "both") else ()
        node = Node(op, attrs, edges, tuple(input_metas), metas, saved, saved_outputs, {}, user_line(), modes.scope)
        if modes.region is not None and op.saves != "nothing":
            modes.region.takes(node)
        return node

    def note_outside(self, position: int, x: Tensor) -> None:
        if modes.trace is not None:  # which would have to compute whatever is kept alive
            return
        value = x._cell.value
        holds = x._view.value if x._view else value
        limit = KEPT_BYTES if x._edge is None else KEPT_LEAF_BYTES
        self.outside[position] = value if holds.meta.nbytes <= limit else weakref.ref(value)

    def drop_saved(self) -> None:
        if self.op is not None and self.op.saves != "nothing":
            self.saved_inputs, self.saved_outputs = [None if type(x) is Value else x for x in self.saved_inputs], ()

    def release(self) -> None:
        """Free the saved values. The op, Metas, source and edges last as long as the output does."""
        self.drop_saved()
        self.dropped, self.released = None, True

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'leaf'}>"


class CustomNode(Node):
    """Stands for more than one op, and brings its own rule: an `autograd.Function`, or a compiled function."""

    __slots__ = ()

    def stand_for(self, op: Op, inputs: Sequence[Tensor | None], metas: tuple[Meta, ...]) -> None:
        self.op, self.output_metas, self.source, self.scope = op, metas, user_line(), modes.scope
        self.edges = tuple(None if x is None else x._edge for x in inputs)
        self.input_metas = tuple(None if x is None else x.meta for x in inputs)
        self.saved_inputs = [None] * len(inputs)
        for position, x in enumerate(inputs):
            if x is not None and (x._edge is None or x._edge.node.op is None):
                self.note_outside(position, x)
        if modes.region is not None and self.saved_outputs:
            modes.region.takes(self)

    def gradients(self, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> Sequence[Any]:
        """One for each input, or None. `sums` has those of the outputs that got any."""
        raise NotImplementedError

    def check_watched(self, output: int, sums: dict[int, Tensor]) -> None:
        """The user is about to see this output's gradient. Raise if a part of it does not pass here."""


def _not_an_op(*args: Any, **attrs: Any) -> NoReturn:
    raise NotImplementedError("this is only the name of a Node on the tape")


@functools.lru_cache(256)
def label(name: str, saves: bool) -> Op:
    """What a CustomNode has for an op. It is not registered, and cannot be called."""
    return Op(name, _not_an_op, _not_an_op, lambda *args: (), saves="both" if saves else "nothing")


def dead_end(name: str, meta: Meta, error: type[Exception], message: str) -> Edge:
    """Stands for a graph that backward cannot enter, so that nothing is silently detached."""

    def refuse(*args: Any) -> NoReturn:
        raise error(message)

    op = Op(name, _not_an_op, _not_an_op, refuse, saves="nothing")
    return Edge(Node(op, output_metas=(meta,), source=user_line()))

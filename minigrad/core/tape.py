"""The tape is plain data: a Node for each op that a gradient may pass through.

A tensor that requires grad has an Edge, which says where its gradient goes: to one output of a Node. That Node has an
Edge for each of its inputs, and so on back to the *leaves*, the tensors that the user made with `requires_grad=True`.
A leaf has a Node too. No strong reference points the other way, so dropping the last tensor frees its tape at once.

>>> import minigrad as mg
>>> x = mg.tensor(2.0, requires_grad=True)
>>> node = (x.sin() * x).grad_fn
>>> node, [edge.node for edge in node.edges]
(<mul>, [<sin>, <leaf>])
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad.base.meta import Meta
from minigrad.base.source import Scope, Source
from minigrad.core.op import Op
from minigrad.core.value import Value

if TYPE_CHECKING:
    from minigrad.autograd.hooks import Hooks
    from minigrad.core.tensor import Tensor

clock = itertools.count()


class Edge(NamedTuple):
    """Where a tensor's gradient goes: to one output of a Node."""

    node: Node
    output: int = 0


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One call of an op, with all that its backward rule needs."""

    op: Op | None = None  # None for a leaf. A Node with an op but no edges is a *dead end*, whose graph is lost.
    attrs: dict[str, Any] = field(default_factory=dict)
    edges: tuple[Edge | None, ...] = ()  # for each input; None where no gradient is wanted
    input_metas: tuple[Meta | None, ...] = ()
    output_metas: tuple[Meta, ...] = ()
    saved_inputs: Sequence[Any] = ()  # Values and numbers; None where the rule does not read it
    saved_outputs: Sequence[Value] = ()
    source: Source | None = None
    scope: tuple[Scope, ...] = ()
    #: For pictures: the inputs that no taped op made, by position. Only small ones are kept alive.
    outside: dict[int, Value | weakref.ref[Value]] = field(default_factory=dict)
    leaf: weakref.ref[Tensor] | None = None  # the tensor whose `.grad` gets the gradient
    released: bool = False
    hooks: Hooks | None = None  # the user's functions that see the gradients of its outputs
    wrapper: Callable[..., Any] | None = None  # is called in place of its rule, and given that rule
    #: A Node is always younger than the Nodes of its inputs.
    time: int = field(default_factory=clock.__next__)

    def drop_saved(self) -> None:
        """Let go of the Values that the rule needs."""
        if self.op is not None and self.op.saves != "nothing":
            self.saved_inputs, self.saved_outputs = [None if type(x) is Value else x for x in self.saved_inputs], ()

    def release(self) -> None:
        """The backward pass is done with it. The op, Metas, source and edges last as long as its output does."""
        self.drop_saved()
        self.wrapper, self.released = None, True

    def check_watched(self, output: int, sums: dict[int, Tensor]) -> None:
        """The user is about to see this output's gradient. A subclass raises if a part of it does not pass here."""

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'leaf'}>"

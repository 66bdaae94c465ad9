"""Writing a graph by hand, with no tensors. Tests do that, and so does a rewrite that makes new nodes.

`call` takes an op's name, inputs and attributes, and the op's `infer_meta` gives the shapes. Unlike a call on tensors,
it promotes nothing, so a cast has to be written out.

>>> g = Builder()
>>> x, bias = g.input(4, 8, name="x"), g.input(8, name="bias")
>>> print(g.graph(g.call("sum", g.call("add", x, bias), dims=(1,))))
%x.0: float32[4, 8] = input
%bias.1: float32[8] = input
%2: float32[4, 8] = add(%x.0, %bias.1)
%3: float32[4, 1] = sum(%2, dims=(1,))
return %3
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.compiler.graph import Graph, Node, Origin, Update, Var
from minigrad.core.device import DEVICES
from minigrad.core.modes import user_line
from minigrad.core.op import OPS

#: Gives the ops that a composite's node is made of. Its code works on tensors, so only a tracer can tell.
Decompose = Callable[[Node], Graph]


class Builder:
    """Collects inputs and nodes. Without `decompose`, each composite has to be given its body."""

    def __init__(self, decompose: Decompose | None = None) -> None:
        self.inputs: list[Var] = []
        self.nodes: list[Node] = []
        self.outputs: list[Var] = []
        self.updates: dict[Var, Update] = {}  # by input
        self.origin: Origin | None = None  # of the next nodes. By default, each has its own.
        self._decompose, self._count = decompose, 0

    def new_var(self, meta: Meta, name: str = "") -> Var:
        """A Var with the next free number."""
        self._count += 1
        return Var(self._count - 1, meta, name=name)

    def input(self, *shape: int, dtype: dtypes.DType = dtypes.float32, device: str = "cpu", name: str = "") -> Var:
        """Add an input of this shape."""
        self.inputs.append(var := self.new_var(Meta(shape, dtype, DEVICES[device]), name))
        return var

    def add(self, node: Node) -> None:
        """Add a node that has been made elsewhere."""
        self.nodes.append(node)

    def call(self, name: str, /, *inputs: Any, body: Callable[..., Any] | None = None, **attrs: Any) -> Any:
        """Add a call of an op, and return its Var or Vars. `body(*inputs)` makes a composite's parts with `call`."""
        op, metas = OPS[name], [x.meta if type(x) is Var else x for x in inputs]
        results = _several(op.infer_meta(*metas, **attrs))
        kernel = results[0].device.find_kernel(name, metas, attrs)
        origin = self.origin or Origin(self._count, name, user_line())
        node = Node(op, inputs, attrs, (), origin._replace(checks=op.checks_indices), kernel)
        is_called = kernel is not None and kernel.in_compiled == "always"
        if is_called or not op.composite:
            node = node._replace(op=op.as_opaque if is_called else op, outputs=tuple(map(self.new_var, results)))
            self.add(node)
            return _one_or_several(node.outputs)
        first = len(self.nodes)
        blank = node._replace(outputs=tuple(Var(-1, meta) for meta in results))
        outputs = _several((body or functools.partial(self._replay, blank))(*inputs))
        parts = tuple(self.nodes[first:])
        if defines_all(parts, outputs):  # or else the parts stay as they are, as for a dropout that returns its input
            del self.nodes[first:]
            self.add(node._replace(outputs=outputs, body=parts))
        return _one_or_several(outputs)

    def _replay(self, composite: Node, *inputs: Any) -> tuple[Var, ...]:
        """Call the ops that the composite is made of."""
        if self._decompose is None:
            raise ValueError(f"{composite.op.name} is a composite, so the builder needs its body")
        graph = self._decompose(composite)
        new = dict(zip(graph.inputs, (x for x in inputs if type(x) is Var), strict=True))
        for node in (part for each in graph.nodes for part in each.body or [each]):
            outputs = self.call(node.op.name, *node.reading(new).inputs, **node.attrs)
            new.update(zip(node.outputs, _several(outputs), strict=True))
        return tuple(new[var] for var in graph.outputs)

    def update(self, state: Var, new: Var, rounds: Var | None = None) -> None:
        """Let the input `state` have the value `new` after a run."""
        self.updates[state] = Update(state, len(self.outputs), rounds)
        self.outputs.append(new)

    def graph(self, *results: Var) -> Graph:
        """The graph so far, which returns these values."""
        return Graph([*self.inputs], [*self.nodes], [*self.outputs, *results], tuple(self.updates.values()))


def defines_all(body: tuple[Node, ...], outputs: tuple[Var, ...]) -> bool:
    """Does the body make each of the outputs, and none twice? Only then can one node stand for it."""
    return len({var for node in body for var in node.outputs}.intersection(outputs)) == len(outputs)


def _several(x: Any) -> tuple[Any, ...]:
    return tuple(x) if type(x) in (tuple, list) else (x,)


def _one_or_several(outputs: tuple[Var, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs

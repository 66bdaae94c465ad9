"""What the compiler is given: a list of ops, in an order in which they can run.

A `Var` stands for a tensor, of which only the shape, dtype and device are known. A `Node` applies one op to some Vars
and makes new ones. Nothing is ever overwritten: to update a weight, a graph says which of its outputs is to replace
which input after the run.

A composite op, such as softmax, is one node. It carries a *body*: the simpler ops that compute the same results.
Graphs come from tracing. A `Builder` writes one by hand, with no tensors, for a test or for a rewrite's new nodes:

>>> g = Builder()
>>> x = g.input(8)
>>> y = g.call("silu", x, body=lambda x: g.call("mul", x, g.call("sigmoid", x)))
>>> g.update(x, g.call("add", x, y))
>>> print(g.graph(y))  # it returns the updates first
%0: float32[8] = input
%2: float32[8] = silu(%0)
    %1: float32[8] = sigmoid(%0)
    %2: float32[8] = mul(%0, %1)
%3: float32[8] = add(%0, %2)
return %3, %2
then %0 = %3
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minigrad.base import Layout, Meta, Source, dtypes
from minigrad.core.device import DEVICES
from minigrad.core.execute import as_tuple
from minigrad.core.op import OPS, Op
from minigrad.core.switches import user_line
from minigrad.core.value import Placeholder, Value
from minigrad.plugins.kernel import Kernel

Step = TypeVar("Step")
_NODE_SIDES = operator.attrgetter("inputs", "outputs")  # what a step reads and what it writes, if it is a Node


@dataclass(eq=False, slots=True)
class Var(Placeholder):
    """One value of a graph. In a trace, it also stands in for a tensor's data."""

    number: int
    meta: Meta
    owner: Any = None  # in a trace: the pending ops that can compute it
    name: str = ""  # for reports

    def fill(self, value: Value) -> None:
        """Have the trace compute the data now."""
        self.owner.fill(value)

    def __repr__(self) -> str:
        return f"%{self.name}.{self.number}" if self.name else f"%{self.number}"


class Origin(NamedTuple):
    """The op as the user knows it (`softmax`, not its `exp`), and the line that called it."""

    position: int  # the node's place in the trace, as `walk` counts
    name: str
    source: Source
    checks: bool = False  # can it fail on a bad index?
    merged: tuple[Origin, ...] = ()  # the other ops whose work a rewrite has given to the same node


class Node(NamedTuple):
    """One call of an op."""

    op: Op
    inputs: tuple[Any, ...]  # Vars, numbers and Nones
    attrs: dict[str, Any]
    outputs: tuple[Var, ...]
    origin: Origin
    kernel: Kernel | None = None  # the one that eager mode would run
    body: tuple[Node, ...] = ()  # reads this node's inputs and makes its outputs, so it can take the node's place

    @property
    def operands(self) -> list[Var]:
        """The inputs that are tensors."""
        return [x for x in self.inputs if type(x) is Var]

    @property
    def metas(self) -> list[Any]:
        """The inputs, as `infer_meta` and a kernel's `accepts` see them."""
        return [x.meta if type(x) is Var else x for x in self.inputs]

    @property
    def only_reshapes(self) -> bool:
        """Is this a view that leaves every element where it is?"""
        if self.op.kind != "view" or self.op.relayout is None:
            return False
        count = self.inputs[0].meta.numel
        return not count or self.relayout(whole := Layout.contiguous(count)) == whole

    def relayout(self, layout: Layout) -> Layout:
        """The layout of the result, given the operand's. Only a view changes it."""
        return self.op.relayout(layout, self.inputs[0].meta.shape, **self.attrs) if self.op.relayout else layout

    def must_open(self) -> bool:
        """Has it a body, and no kernel that a compiled step may call instead?"""
        return bool(self.body) and (self.kernel is None or self.kernel.in_compiled == "never")

    def reading(self, others: Mapping[Var, Var]) -> Node:
        """The same node, with some of its operands replaced by others. Its body follows."""
        if others.keys().isdisjoint(self.inputs):
            return self
        inputs = tuple([others.get(x, x) for x in self.inputs])
        changed = {x: others[x] for x in self.inputs if x in others}  # inside the body, its outputs stay as they are
        return self._replace(inputs=inputs, body=tuple([part.reading(changed) for part in self.body]))

    def lines(self) -> list[str]:
        """The node as text, followed by its body."""
        shown = {name: value for name, value in self.attrs.items() if not isinstance(value, (Meta, np.ndarray))}
        arguments = [*map(str, self.inputs), *(f"{name}={value!r}" for name, value in shown.items())]
        head = f"{', '.join(f'{var}: {var.meta}' for var in self.outputs)} = {self.op.name}({', '.join(arguments)})"
        return [head, *(f"    {line}" for part in self.body for line in part.lines())]


class Update(NamedTuple):
    """After a run, the output at this place in `Graph.outputs` is the input's new value."""

    input: Var
    output: int
    rounds: tuple[Var, ...] = ()  # the weights of which the input is a 16-bit copy; see `keep_half_weights`


class Graph(NamedTuple):
    """A program. Print it."""

    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Var]
    updates: tuple[Update, ...] = ()
    notes: tuple[str, ...] = ()  # what the passes so far have to tell the user
    #: If it is to be split into a forward and a backward plan: the inputs that are the gradients of the results. They
    #: arrive after the forward has run, and some may not arrive at all.
    seeds: tuple[Var, ...] = ()

    def lines(self) -> list[str]:
        """A line for each input, node and update."""
        lines = [f"{var}: {var.meta} = input" for var in self.inputs]
        lines += [line for node in self.nodes for line in node.lines()]
        lines.append(f"return {', '.join(map(str, self.outputs))}")
        return lines + [f"then {update.input} = {self.outputs[update.output]}" for update in self.updates]

    def __str__(self) -> str:
        return "\n".join(self.lines())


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

    def add(self, *nodes: Node) -> None:
        """Add nodes that have been made elsewhere."""
        self.nodes += nodes

    def call(self, name: str, /, *inputs: Any, body: Callable[..., Any] | None = None, **attrs: Any) -> Any:
        """Add a call of an op, and return its Var or Vars. `body(*inputs)` makes a composite's parts with `call`.

        Unlike a call on tensors, this promotes nothing, so a cast has to be written out.
        """
        op, metas, first = OPS[name], [x.meta if type(x) is Var else x for x in inputs], len(self.nodes)
        results = as_tuple(op.infer_meta(*metas, **attrs))
        kernel = results[0].device.find_kernel(name, metas, attrs)
        origin = (self.origin or Origin(self._count, name, user_line()))._replace(checks=op.checks_indices)
        node = Node(op, inputs, attrs, tuple(Var(-1, meta) for meta in results), origin, kernel)
        is_called = kernel is not None and kernel.in_compiled == "always"
        if is_called or not op.composite:
            outputs = tuple(map(self.new_var, results))
            self.add(node._replace(op=op.as_opaque if is_called else op, outputs=outputs))
        else:
            outputs = as_tuple(body(*inputs) if body else self._replay(node))
            if defines_all(parts := tuple(self.nodes[first:]), outputs):  # not so for a dropout that returns its input
                del self.nodes[first:]
                self.add(node._replace(outputs=outputs, body=parts))
        return outputs[0] if len(outputs) == 1 else outputs

    def _replay(self, composite: Node) -> tuple[Var, ...]:
        """Call the ops that the composite is made of."""
        if self._decompose is None:
            raise ValueError(f"{composite.op.name} is a composite, so the builder needs its body")
        graph = self._decompose(composite)
        new = dict(zip(graph.inputs, composite.operands, strict=True))
        for node in (part for each in graph.nodes for part in each.body or [each]):
            outputs = self.call(node.op.name, *node.reading(new).inputs, **node.attrs)
            new.update(zip(node.outputs, as_tuple(outputs), strict=True))
        return tuple(new[var] for var in graph.outputs)

    def update(self, state: Var, new: Var, rounds: tuple[Var, ...] = ()) -> None:
        """Let the input `state` have the value `new` after a run."""
        self.updates[state] = Update(state, len(self.outputs), rounds)
        self.outputs.append(new)

    def graph(self, *results: Var) -> Graph:
        """The graph so far, which returns these values."""
        return Graph([*self.inputs], [*self.nodes], [*self.outputs, *results], tuple(self.updates.values()))


def defines_all(body: tuple[Node, ...], outputs: tuple[Var, ...]) -> bool:
    """Does the body make each of the outputs, and none twice? Only then can one node stand for it."""
    return len({var for node in body for var in node.outputs}.intersection(outputs)) == len(outputs)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes and all that is in their bodies. A node comes after its body."""
    for node in nodes:
        if node.body:
            yield from walk(node.body)
        yield node


def opened(nodes: Iterable[Node], which: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """The nodes, with bodies in place of all composites, or of those `which` picks. That goes on inside the bodies."""
    for node in nodes:
        if node.body and (which is None or which(node)):
            yield from opened(node.body, which)
        else:
            yield node


def without_dead_code(
    steps: Sequence[Step], wanted: Iterable[Any], known: Container[Any] = (), sides: Callable[[Any], Any] = _NODE_SIDES
) -> list[Step]:
    """The steps that it takes to get the `wanted` values, if the `known` ones need not be computed."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        reads, writes = sides(step)
        for value in writes:
            if value in live and value not in known:
                live.update(reads)
                kept.append(step)
                break
    return kept[::-1]

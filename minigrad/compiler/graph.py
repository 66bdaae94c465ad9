"""What the compiler is given: a list of ops, in an order in which they can run.

A `Var` stands for a tensor, of which only the shape, dtype and device are known. A `Node` applies one op to some Vars
and makes new ones. Nothing is ever overwritten: to update a weight, a graph says which of its outputs is to replace
which input after the run.

A composite op, such as softmax, is one node. It carries a *body*: the simpler ops that compute the same results.

>>> from minigrad.compiler.builder import Builder
>>> g = Builder()
>>> x = g.input(8)
>>> y = g.call("silu", x, body=lambda x: g.call("mul", x, g.call("sigmoid", x)))
>>> g.update(x, g.call("add", x, y))
>>> print(g.graph(y))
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
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minigrad.base.fingerprint import fingerprint
from minigrad.base.layout import Layout
from minigrad.base.meta import Meta
from minigrad.base.source import Source
from minigrad.core.device import Device
from minigrad.core.op import Op
from minigrad.core.value import Placeholder, Value
from minigrad.plugins.kernel import Kernel

Step = TypeVar("Step")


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
        meta = self.inputs[0].meta
        whole = Layout.contiguous(meta.numel)
        return not meta.numel or self.op.relayout(whole, meta.shape, **self.attrs) == whole

    def must_open(self) -> bool:
        """Has it a body, and no kernel that a compiled step may call instead?"""
        return bool(self.body) and (self.kernel is None or self.kernel.in_compiled == "never")

    def kernel_on(self, device: Device) -> Kernel | None:
        """The kernel that takes this call on a device. A report may ask about another one than the node's."""
        if device is self.outputs[0].meta.device:
            return self.kernel
        return device.find_kernel(self.op.name, self.metas, self.attrs)

    def reading(self, others: Mapping[Var, Var]) -> Node:
        """The same node, with some of its operands replaced by others. Its body follows."""
        if others.keys().isdisjoint(self.inputs):
            return self
        inputs = tuple([others.get(x, x) for x in self.inputs])
        changed = {x: others[x] for x in self.inputs if x in others}  # inside the body, its outputs stay as they are
        return self._replace(inputs=inputs, body=tuple([part.reading(changed) for part in self.body]))

    def key(self) -> Hashable:
        """Equal for two nodes that compute the same thing."""
        inputs = tuple([x if type(x) is Var else fingerprint(x) for x in self.inputs])
        return self.op, self.kernel, inputs, fingerprint(self.attrs)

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
    rounds: Var | None = None  # the weight of which the input is a 16-bit copy; see half_weights.py


class Graph(NamedTuple):
    """A program. Print it."""

    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Var]
    updates: tuple[Update, ...] = ()

    def lines(self) -> list[str]:
        """A line for each input, node and update."""
        lines = [f"{var}: {var.meta} = input" for var in self.inputs]
        lines += [line for node in self.nodes for line in node.lines()]
        lines.append(f"return {', '.join(map(str, self.outputs))}")
        return lines + [f"then {update.input} = {self.outputs[update.output]}" for update in self.updates]

    def __str__(self) -> str:
        return "\n".join(self.lines())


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
    steps: Sequence[Step],
    wanted: Iterable[Any],
    known: Container[Any] = (),
    reads_and_writes: Callable[[Step], Any] = operator.attrgetter("inputs", "outputs"),
) -> list[Step]:
    """The steps that it takes to get the `wanted` values, if the `known` ones need not be computed.

    The steps are Nodes, unless `reads_and_writes` says how to look at another kind.
    """
    live, kept = set(wanted), []
    for step in reversed(steps):
        reads, writes = reads_and_writes(step)
        for value in writes:
            if value in live and value not in known:
                live.update(reads)
                kept.append(step)
                break
    return kept[::-1]

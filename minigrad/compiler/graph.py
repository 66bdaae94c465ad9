"""The traced program: a flat list of primitive ops over typed variables."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minigrad.base.layout import Layout
from minigrad.base.meta import Meta
from minigrad.base.source import Source
from minigrad.core.device import Device
from minigrad.core.kernel import Kernel
from minigrad.core.op import Op
from minigrad.core.value import Placeholder, Value


@dataclass(eq=False, slots=True)
class Var(Placeholder):
    number: int
    meta: Meta
    owner: Any  # the pending ops that can compute it
    name: str = ""  # only in a trace for a report

    def fill(self, value: Value) -> None:
        self.owner.fill(value)

    def __repr__(self) -> str:
        return f"%{self.name}.{self.number}" if self.name else f"%{self.number}"


class Origin(NamedTuple):
    """The op as the user knows it (`softmax`, not its `exp`), and the line that called it."""

    position: int
    name: str
    source: Source
    checks: bool = False  # can it fail on a bad index?


class Node(NamedTuple):
    op: Op
    inputs: tuple[Any, ...]  # Vars, numbers and Nones
    attrs: dict[str, Any]
    outputs: tuple[Var, ...]
    origin: Origin
    kernel: Kernel | None = None  # the one that eager mode would run
    #: The same results from the op's decomposition, if that may be fused in place of this call of its kernel.
    decomposed: tuple[Var, ...] = ()

    @property
    def operands(self) -> list[Var]:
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

    def kernel_on(self, device: Device) -> Kernel | None:
        """A report may ask how another device would run the node."""
        if device is self.outputs[0].meta.device:
            return self.kernel
        return device.find_kernel(self.op.name, self.metas, self.attrs)

    def key(self) -> Hashable:
        """Equal for two nodes that compute the same thing."""
        inputs = tuple(x.number if type(x) is Var else fingerprint(x) for x in self.inputs)
        return self.op, self.kernel, inputs, fingerprint(self.attrs)

    def __str__(self) -> str:
        shown = {name: value for name, value in self.attrs.items() if not isinstance(value, (Meta, np.ndarray))}
        arguments = [*map(str, self.inputs), *(f"{name}={value!r}" for name, value in shown.items())]
        return f"{', '.join(f'{var}: {var.meta}' for var in self.outputs)} = {self.op.name}({', '.join(arguments)})"


class Graph(NamedTuple):
    inputs: list[Var]
    nodes: list[Node]
    outputs: list[Var]

    def lines(self) -> list[str]:
        inputs = [f"{var}: {var.meta} = input" for var in self.inputs]
        return [*inputs, *map(str, self.nodes), f"return {', '.join(map(str, self.outputs))}"]


class State(NamedTuple):
    """An input that stays in the plan's memory, such as a weight. With `after`, it is updated there."""

    before: Var
    after: Var | None = None


@dataclass(eq=False)
class Capture:
    """What the compiler is given: a graph, and what becomes of its inputs and outputs."""

    graph: Graph
    feeds: list[Var]  # the inputs that are other tensors at each run
    states: list[State]  # the rest of them
    results: list[Var]  # the outputs that a run hands out
    #: Results that are handed out where they lie, without a copy. That pays if they are gone before the next run.
    housed: list[Var] = field(default_factory=list)
    eager_launches: dict[int, int] = field(default_factory=dict)  # by position: the bytes moved without compiling


def fingerprint(value: Any) -> tuple[Any, ...]:
    """A key that tells 1 from 1.0 from True and 0.0 from -0.0, and finds NaN equal to itself."""
    if isinstance(value, (float, complex, np.generic)):
        return type(value), repr(value)
    if isinstance(value, (tuple, list)):
        return tuple(map(fingerprint, value))
    if isinstance(value, dict):
        return tuple((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, slice):
        return slice, fingerprint((value.start, value.stop, value.step))
    return type(value), (value if isinstance(value, Hashable) else repr(value))

"""What pictures are drawn from: the ops that a function called, the values between them, and the backward pass."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from minigrad.base import Meta, Scope, Source
from minigrad.compiler import Node, Var
from minigrad.core import Device, Op
from minigrad.explain.dry_run import Outline
from minigrad.explain.report import Report


class Summary(NamedTuple):
    """All that is kept of a tensor's data."""

    text: str  # the elements, if they are few
    norm: float
    non_finite: tuple[str, ...]


@dataclass(eq=False)
class Wire:
    """A value. It has a maker, or came from outside, or is bookkeeping that pictures leave out."""

    number: int
    var: Var
    role: Literal["computed", "input", "parameter", "hidden"]
    maker: OpCall | None = None
    name: str = ""
    readers: list[OpCall] = field(default_factory=list)
    received: list[Sent] = field(default_factory=list)  # in the last backward pass that reached it
    is_result: bool = False
    is_member: bool = False  # of a module

    @property
    def meta(self) -> Meta:
        return self.var.meta


@dataclass(eq=False)
class OpCall:
    """An op as the user called it. The one without an op stands for a whole `backward()`."""

    number: int
    op: Op | None
    attrs: dict[str, Any]
    inputs: list[Any]  # Wires, numbers and Nones
    source: Source
    scope: tuple[Scope, ...]
    outputs: list[Wire] = field(default_factory=list)
    taped: bool = False
    in_rule: bool = False  # is it part of a backward rule, under create_graph?
    saved: list[Wire] = field(default_factory=list)
    step: Step | None = None  # its latest

    @property
    def name(self) -> str:
        return self.op.name if self.op else "backward"

    @property
    def wires(self) -> list[Wire]:
        return [x for x in self.inputs if type(x) is Wire]


class Sent(NamedTuple):
    """A gradient on its way to a value, and the value's gradient with it added."""

    wire: Wire
    gradient: Var
    total: Var
    before: Var | None  # None for the first to arrive


@dataclass(eq=False)
class Step:
    """One backward rule being applied. The one without a call starts the pass."""

    call: OpCall | None
    incoming: list[tuple[Wire, Var]]
    sent: list[Sent] = field(default_factory=list)


class Anomaly(NamedTuple):
    """The first value that is not finite."""

    call: OpCall
    kind: str
    in_backward: bool
    inherited: Wire | None = None  # the input that already held one


@dataclass(eq=False)
class Recording:
    title: str
    nodes: list[Node]
    outline: Outline
    calls: list[OpCall] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)
    events: list[OpCall | Step] = field(default_factory=list)  # in order of time
    owners: list[tuple[OpCall | None, bool]] = field(default_factory=list)  # by traced node: whose, and is it backward?
    scope_names: dict[Scope, str] = field(default_factory=dict)
    summaries: dict[Var, Summary] = field(default_factory=dict)
    stored_gradients: dict[Wire, Summary] = field(default_factory=dict)  # `.grad`, where nothing could be computed
    anomaly: Anomaly | None = None
    notes: dict[str, list[str]] = field(default_factory=lambda: {"forward": [], "backward": [], "fusion": []})
    is_cut: bool = False
    has_closed_box: bool = False  # a Function or a compiled call, which is not run again
    target: Device | None = None  # stands in for the meta device

    @property
    def steps(self) -> list[Step]:
        return [event for event in self.events if type(event) is Step]

    @functools.cached_property
    def report(self) -> Report:
        return Report(self.outline, self.target)

    def path(self, scope: tuple[Scope, ...]) -> str:
        return ".".join(self.scope_names[each] for each in scope)

    def elements(self, var: Var) -> str:
        """As text, if they are known and few."""
        return self.summaries[var].text if var in self.summaries else ""

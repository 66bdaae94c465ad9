"""The program after each pass, as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from minigrad.base.text import printable
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.schedule import Schedule
from minigrad.explain.reasons import Reasons
from minigrad.jit.plans.costs import describe
from minigrad.jit.tracing.capture import Capture


class Listing:
    """A buffer is written as its value's name and a number: `h@3`."""

    def __init__(self, capture: Capture, schedule: Schedule, reasons: Reasons) -> None:
        self._capture, self._schedule, self._reasons = capture, schedule, reasons
        buffers = [*schedule.inputs.values(), *(buffer for item in schedule.work for buffer in item.writes)]
        self._numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffers))}

    def after(self, name: str) -> str:
        """The text for a stage, which `Report.graph` describes."""
        graphs = {"trace": self._capture.graph, **self._schedule.graphs, "simplify": self._schedule.graph}
        stages: dict[str, Callable[[], Iterable[str]]] = {name: graph.lines for name, graph in graphs.items()}
        stages |= {"lower": self._work, "fuse": self._groups, "schedule": self._launches}
        if name not in stages:
            raise ValueError(f"graph: after must be one of {', '.join(stages)}, got {name!r}")
        return "\n".join(map(printable, stages[name]()))

    def _work(self) -> Iterator[str]:
        return (item.text(self._name) for item in self._schedule.work)

    def _groups(self) -> Iterator[str]:
        for group in self._schedule.fusion.groups:
            if not group.loops:
                yield group.work[0].text(self._name)
                continue
            shape = f"{group.numel // group.columns} rows of {group.columns}" if group.columns else group.numel
            yield f"kernel over {shape}:"
            yield from (f"    {loop.text(self._name)}" for loop in group.loops)

    def _launches(self) -> Iterator[str]:
        for number, launch in enumerate(self._schedule.launches, self._reasons.first):
            writes = {buffer.memory for buffer in launch.writes}
            reads = {buffer.memory for buffer in launch.reads if buffer.is_input or buffer not in writes}
            yield f"{number}. {self._names(writes)} = {describe(launch)} of {self._names(reads) or 'nothing'}"

    def _name(self, buffer: GraphBuffer) -> str:
        return f"{self._reasons.name(buffer)}@{self._numbers.setdefault(buffer, len(self._numbers))}"

    def _names(self, buffers: set[GraphBuffer]) -> str:
        return ", ".join(sorted(map(self._name, buffers)))

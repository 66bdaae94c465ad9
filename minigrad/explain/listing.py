"""The program after each pass, as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from minigrad.base.text import printable
from minigrad.base.window import Window
from minigrad.compiler.backend import describe
from minigrad.compiler.expr import Expr, GraphBuffer
from minigrad.compiler.graph import Capture
from minigrad.compiler.loops import ExternCall, Loop
from minigrad.compiler.schedule import Schedule
from minigrad.explain.reasons import Reasons

PASSES = ("trace", "simplify", "lower", "fuse", "schedule")


class Listing:
    def __init__(self, capture: Capture, schedule: Schedule, reasons: Reasons) -> None:
        self._capture, self._schedule, self._reasons = capture, schedule, reasons
        buffers = [*schedule.inputs.values(), *(buffer for item in schedule.work for buffer in item.writes)]
        self._numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffers))}

    def after(self, name: str) -> str:
        if name not in PASSES:
            raise ValueError(f"graph: after must be one of {', '.join(PASSES)}, got {name!r}")
        if name in ("trace", "simplify"):
            lines: Iterable[str] = (self._capture if name == "trace" else self._schedule).graph.lines()
        elif name == "lower":
            lines = map(self._work, self._schedule.work)
        else:
            lines = self._groups() if name == "fuse" else self._launches()
        return "\n".join(map(printable, lines))

    def _groups(self) -> Iterator[str]:
        for group in self._schedule.fusion.groups:
            if not group.loops:
                yield self._work(group.work[0])
                continue
            shape = f"{group.numel // group.columns} rows of {group.columns}" if group.columns else group.numel
            yield f"kernel over {shape}:"
            yield from (f"    {self._work(loop)}" for loop in group.loops)

    def _launches(self) -> Iterator[str]:
        for number, launch in enumerate(self._schedule.launches, self._reasons.first):
            writes = {buffer.memory for buffer in launch.writes}
            reads = {buffer.memory for buffer in launch.reads if buffer.is_input or buffer not in writes}
            yield f"{number}. {self._names(writes)} = {describe(launch)} of {self._names(reads) or 'nothing'}"

    def _name(self, buffer: GraphBuffer) -> str:
        return f"{self._reasons.name(buffer)}@{self._numbers.setdefault(buffer, len(self._numbers))}"

    def _names(self, buffers: set[GraphBuffer]) -> str:
        return ", ".join(sorted(map(self._name, buffers)))

    def _work(self, item: Loop | ExternCall) -> str:
        targets = ", ".join(f"{self._name(buffer)}: {buffer.meta}" for buffer in item.writes)
        if isinstance(item, Loop):
            return f"{targets} = {self._expr(item.expr)}"
        inputs = (self._name(x.buffer) if isinstance(x, Window) else str(x) for x in item.inputs)
        return f"{targets} = call {item.node.op.name}({', '.join(inputs)})"

    def _expr(self, expr: Expr) -> str:
        if expr.buffer is not None:
            return self._name(expr.buffer)
        if not expr.args:
            return expr.name or expr.numbers[0].spelling
        along = {"reduce": "row ", "column_reduce": "column "}.get(expr.kind, "")
        return f"{along}{expr.name}({', '.join(map(self._expr, expr.args[:1] if along else expr.args))})"

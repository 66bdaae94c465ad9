"""Why each launch ends where it does, in words: a sentence for each value that it leaves in memory."""

from __future__ import annotations

import os
from collections import defaultdict

from minigrad.base.text import printable
from minigrad.compiler.backend import Launch
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.graph import Node, Origin, Var, opened
from minigrad.compiler.loops import ExternCall
from minigrad.compiler.lower import RESULT
from minigrad.compiler.schedule import Schedule


class Reasons:
    def __init__(self, schedule: Schedule, first: int, pause: str) -> None:
        """Its launches are numbered from `first`. `pause` is where they end, unless they end the call."""
        self._launches, self.first, self._pause = schedule.launches, first, pause
        self._makers = {var: node for node in opened(schedule.graph.nodes) for var in node.outputs}
        self._results, self._apart = set(schedule.results.values()), schedule.fusion.apart
        self.readers: dict[GraphBuffer, list[int]] = defaultdict(list)  # the launches' numbers
        for number, launch in enumerate(schedule.launches, first):
            for buffer in launch.reads - set(launch.writes):
                self.readers[buffer].append(number)

    def _behind(self, buffer: GraphBuffer) -> tuple[str, Node | None]:
        """The value's name and the op that made it, both looking through views."""
        var: Var | None = buffer.var
        name = var.name if var else ""
        while var in self._makers and self._makers[var].op.kind == "view":
            var = self._makers[var].operands[0]
            name = name or var.name
        return printable(name), self._makers.get(var) if var else None

    def origin(self, buffer: GraphBuffer) -> Origin | None:
        return self._makers[buffer.var].origin if buffer.var in self._makers else None

    def origins(self, launch: Launch) -> set[Origin]:
        """A copy has no op of its own. It is put down to the view that needs it, or the op whose result it is."""
        own = {origin for origin in launch.origins if origin.position >= 0}
        return (
            own or {*filter(None, map(self.origin, launch.writes))} or {*filter(None, map(self.origin, launch.reads))}
        )

    def name(self, buffer: GraphBuffer) -> str:
        """The user's name for the value, or its op's."""
        name, maker = self._behind(buffer)
        return name or (maker.op.name if maker else "input")

    def _phrase(self, buffer: GraphBuffer) -> str:
        name, maker = self._behind(buffer)
        if name or maker is None:
            return f"`{name}`" if name else "a tensor from outside"
        if buffer in self._results:
            return f"the result of {maker.origin.name}"
        return f"the result of {maker.op.name}" + f" in {maker.origin.name}" * (maker.origin.name != maker.op.name)

    def of(self, launch: Launch) -> list[str]:
        """Values that stay in memory for the same reason share a sentence."""
        groups: dict[tuple[Origin | None, str], list[GraphBuffer]] = {}
        for buffer in dict.fromkeys(launch.writes):
            origin, why = self._why(launch, buffer)
            groups.setdefault((origin and origin._replace(position=0), why), []).append(buffer)
        files = {origin.source.file for origin in self.origins(launch)}
        sentences = []
        for (origin, why), buffers in groups.items():
            sentence = why.replace("{}", self._phrase(buffers[0].memory))
            if origin is not None and origin.position >= 0:  # a copy that the compiler added has no line
                file = "" if files <= {origin.source.file} else f" of {os.path.basename(origin.source.file)}"
                sentence = f"line {origin.source.line}{printable(file)}: {sentence}"
            sentences.append(sentence + f" (and {len(buffers) - 1} more)" * (len(buffers) > 1))
        return sentences

    def _why(self, launch: Launch, buffer: GraphBuffer) -> tuple[Origin | None, str]:
        """The op to blame, and the reason."""
        if isinstance(launch, ExternCall):
            how = "is a kernel of its own" if launch.native else "runs from Python"
            return launch.node.origin, f"the {launch.node.op.name} {how}, so {{}} goes to memory"
        for reader in (self._launches[number - self.first] for number in self.readers[buffer]):
            if isinstance(reader, ExternCall):
                return reader.node.origin, f"the {reader.node.op.name} needs all of {{}} first"
        if buffer.memory.is_input:
            return self.origin(buffer) or max(
                self.origins(launch), default=None
            ), "{} is state, which is updated in place"
        if buffer in self._results:
            return self.origin(buffer), f"{{}} is wanted after the pause at {self._pause}" if self._pause else RESULT
        if buffer not in self._apart:
            return self.origin(buffer), buffer.why
        loop, obstacle = self._apart[buffer]
        reader_name = f"its reader, {max(loop.origins).name}," if loop.origins else "its reader"
        return self.origin(buffer), f"{buffer.why}; {reader_name} {obstacle}"

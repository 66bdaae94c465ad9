"""Why each launch ends where it does, in words: a sentence for each value that it leaves in memory."""

import os
from collections import defaultdict

from minigrad.base import printable
from minigrad.compiler import ExternCall, GraphBuffer, Launch, Node, Origin, Var
from minigrad.compiler.graph import opened
from minigrad.compiler.lower import RESULT
from minigrad.compiler.schedule import Schedule


class Reasons:
    """The names and origins of the buffers in one schedule, and the sentences about its launches."""

    def __init__(self, schedule: Schedule, first: int, pause: str) -> None:
        """Its launches are numbered from `first`. `pause` is where they end, unless they end the call."""
        self._launches, self.first, self._pause = schedule.launches, first, pause
        self._producers = {var: node for node in opened(schedule.graph.nodes) for var in node.outputs}
        self._results, self._apart = set(schedule.results.values()), schedule.fusion.apart
        self.readers: dict[GraphBuffer, list[int]] = defaultdict(list)  # the launches' numbers
        for number, launch in enumerate(schedule.launches, first):
            for buffer in launch.reads - set(launch.writes):
                self.readers[buffer].append(number)

    def _behind(self, buffer: GraphBuffer) -> tuple[str, Node | None]:
        """The value's name and the op that made it, both looking through views."""
        var: Var | None = buffer.var
        name = var.name if var else ""
        while var in self._producers and self._producers[var].op.kind == "view":
            var = self._producers[var].operands[0]
            name = name or var.name
        return printable(name), self._producers.get(var) if var else None

    def origin(self, buffer: GraphBuffer) -> Origin | None:
        """The op that makes the buffer's value. An input has none."""
        return self._producers[buffer.var].origin if buffer.var in self._producers else None

    def origins(self, launch: Launch) -> set[Origin]:
        """A copy has no op of its own. It is put down to the view that needs it, or the op whose result it is."""
        own = {origin for origin in launch.origins if origin.position >= 0}
        written, read = ({*filter(None, map(self.origin, buffers))} for buffers in (launch.writes, launch.reads))
        return own or written or read

    def name(self, buffer: GraphBuffer) -> str:
        """The user's name for the value, or its op's."""
        name, producer = self._behind(buffer)
        return name or (producer.op.name if producer else "input")

    def _phrase(self, buffer: GraphBuffer) -> str:
        name, producer = self._behind(buffer)
        if name or producer is None:
            return f"`{name}`" if name else "a tensor from outside"
        if buffer in self._results or producer.origin.name == producer.op.name:
            return f"the result of {producer.origin.name}"
        return f"the result of {producer.op.name} in {producer.origin.name}"

    def of(self, launch: Launch) -> list[str]:
        """The sentences about a launch. Values that stay in memory for the same reason share one."""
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
            sentences.append(f"{sentence} (and {len(buffers) - 1} more)" if len(buffers) > 1 else sentence)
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
            origin = self.origin(buffer) or max(self.origins(launch), default=None)
            return origin, "{} is state, which is updated in place"
        if buffer in self._results:
            return self.origin(buffer), f"{{}} is wanted after the pause at {self._pause}" if self._pause else RESULT
        if buffer not in self._apart:
            return self.origin(buffer), buffer.why
        loop, obstacle = self._apart[buffer]
        reader_name = f"its reader, {max(loop.origins).name}," if loop.origins else "its reader"
        return self.origin(buffer), f"{buffer.why}; {reader_name} {obstacle}"

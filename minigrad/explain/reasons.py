"""Why each launch ends where it does, in words: a sentence for each value that it leaves in memory."""

import os
from collections import defaultdict

from minigrad.base import Window, printable
from minigrad.compiler import ExternCall, GraphBuffer, Launch, Node, Origin, Var
from minigrad.compiler.expr import origins_of
from minigrad.compiler.graph import opened
from minigrad.compiler.lower import RESULT
from minigrad.compiler.schedule import Schedule
from minigrad.jit.plans.costs import op_names


class Reasons:
    """The names and origins of the buffers in one schedule, and the sentences about its launches."""

    def __init__(self, schedule: Schedule, first: int, pause: str) -> None:
        """Its launches are numbered from `first`. `pause` is where they end, unless they end the call."""
        self._launches, self.first, self._pause = schedule.launches, first, pause
        self._producers = {var: node for node in opened(schedule.graph.nodes) for var in node.outputs}
        self._results, self._apart = set(schedule.results.values()), schedule.fusion.apart
        self.tables = {buffer for launch in schedule.tables for buffer in launch.writes}
        self.readers: dict[GraphBuffer, list[int]] = defaultdict(list)  # the launches' numbers
        for number, launch in enumerate(schedule.launches, first):
            for buffer in launch.reads - set(launch.writes):
                self.readers[buffer].append(number)

    def _behind(self, buffer: GraphBuffer) -> tuple[str, Node | None]:
        """The value's name and the op that made it, both looking through views."""
        var: Var | None = buffer.var
        name = var.name if var else ""
        while var in self._producers and _only_moves(self._producers[var]):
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

    def inside(self, launch: Launch) -> list[str]:
        """What a call does beside its own op: the addend that it takes, and what runs on the tiles of each result."""
        if not isinstance(launch, ExternCall):
            return []
        call, lines = launch.node, []
        if launch.absorbed and not launch.parts:
            lines.append(f"addend: the {call.op.name} adds {self._phrase(launch.inputs[-1].buffer)} to its product")
        for product, kernels, _, kept in launch.epilogues:
            names = op_names(origins_of(kernels))
            ops = ", ".join(f"the rest of {x}" if x == call.origin.name else x for x in names) or "a copy"
            users = [f"launch {number}" for number in self.readers[product.buffer]]
            users += ["the caller"] if product.buffer in self._results or not users else []
            which = f"whose {columns}" if (columns := stored_by(launch).get(product.buffer)) else "which"
            fate = f"must still reach memory, for {' and '.join(users)}" if kept else "never reaches memory"
            result = self._phrase(product.buffer)
            if len(launch.results) > 1:
                result = f"result {launch.writes.index(product.buffer) + 1} of {call.op.name}"
            lines.append(f"epilogue: {ops}, on each tile of {result}, {which} {fate}")
        return lines

    def of(self, launch: Launch) -> list[str]:
        """The sentences about a launch. Values that stay in memory for the same reason share one."""
        groups: dict[tuple[Origin | None, str], list[GraphBuffer]] = {}
        for buffer, columns in stored_by(launch).items():
            origin, why = self._why(launch, buffer)
            why = why.replace("{}", f"{columns} of {{}}") if columns else why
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
        if buffer in self.tables:
            return self.origin(buffer), "{} is the same in every run, so it is kept as a table"
        call = launch if isinstance(launch, ExternCall) and any(x.buffer is buffer for x in launch.results) else None
        how = "is a kernel of its own" if call and call.native else "runs from Python"
        alone = f"the {call.node.op.name} {how}, so {{}} goes to memory" if call else buffer.why
        if call and not (call.kernel and call.kernel.carries):
            return call.node.origin, alone
        readers = {number: self._launches[number - self.first] for number in self.readers[buffer]}
        calls = {number: reader for number, reader in readers.items() if isinstance(reader, ExternCall)}
        for reader in calls.values():
            if places := [i for i, x in enumerate(reader.inputs) if isinstance(x, Window) and x.buffer is buffer]:
                is_addend = reader.absorbed and not reader.parts and places == [2]
                need = "takes {} as its addend" if is_addend else "needs all of {} first"
                also = f"; {self._not_an_epilogue(call, buffer)}" if call and self._is_refused(call, buffer) else ""
                return reader.node.origin, f"the {reader.node.op.name} {need}{also}"
        if buffer.memory.is_input:
            origin = self.origin(buffer) or max(self.origins(launch), default=None)
            return origin, "{} is state, which is updated in place"
        if buffer in self._results:
            return self.origin(buffer), f"{{}} is wanted after the pause at {self._pause}" if self._pause else RESULT
        if buffer not in self._apart:
            later = f"the epilogue of launch {min(calls)} reads {{}} from memory" if call and calls else ""
            return call.node.origin if call else self.origin(buffer), later or alone
        if call:
            return call.node.origin, f"{{}} goes to memory; {self._not_an_epilogue(call, buffer)}"
        return self.origin(buffer), f"{buffer.why}; its {self._refused_reader(buffer)} {self._apart[buffer][1]}"

    def _is_refused(self, call: ExternCall, buffer: GraphBuffer) -> bool:
        """Has a kernel tried to become an epilogue on this result of the call, and has none succeeded?"""
        return buffer in self._apart and all(x.product.buffer is not buffer for x in call.epilogues)

    def _not_an_epilogue(self, call: ExternCall, buffer: GraphBuffer) -> str:
        whose = "its" if self._is_refused(call, buffer) else "another"
        return f"{whose} {self._refused_reader(buffer)} is not an epilogue here, since it {self._apart[buffer][1]}"

    def _refused_reader(self, buffer: GraphBuffer) -> str:
        origins = self._apart[buffer][0].origins
        return f"reader, {max(origins).name}," if origins else "reader"


def _only_moves(node: Node) -> bool:
    """Is it a view, or the `* 1` with which the compiler stores a view in another order?"""
    is_added = node.op.name == "mul" and node.origin.name != "mul"
    return node.op.kind == "view" or (is_added and len(node.operands) == 1 and node.inputs[1] == 1)


def stored_by(launch: Launch) -> dict[GraphBuffer, str]:
    """What it leaves in memory, each with its columns unless those are all. A product may stay out of it."""
    partly = {x.product.buffer: x.kept for x in getattr(launch, "epilogues", ()) if len(x.kept) < x.product.shape[1]}
    columns = {buffer: f"columns {kept.start}:{kept.stop}" for buffer, kept in partly.items()}
    return {buffer: columns.get(buffer, "") for buffer in launch.writes if partly.get(buffer, True)}

"""The program after each pass, as text."""

from collections.abc import Callable, Iterable, Iterator

from minigrad.base import printable
from minigrad.compiler import GraphBuffer
from minigrad.compiler.fuse import Group
from minigrad.compiler.schedule import Schedule
from minigrad.explain.reasons import Reasons, stored_by
from minigrad.jit.plans.costs import describe
from minigrad.jit.tracing.capture import Capture


def listing(capture: Capture, schedule: Schedule, reasons: Reasons, after: str) -> str:
    """The text for a stage that `Report.graph` describes. A buffer is its value's name and a number: `h@3`."""
    buffers = [*schedule.inputs.values(), *(buffer for item in schedule.work for buffer in item.writes)]
    numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffers))}

    def name(buffer: GraphBuffer) -> str:
        return f"{reasons.name(buffer)}@{numbers.setdefault(buffer, len(numbers))}"

    def kernel(group: Group, title: str, indent: str = "") -> Iterator[str]:
        shape = f"{group.numel // group.columns} rows of {group.columns}" if group.columns else group.numel
        yield f"{indent}{title} over {shape}:"
        yield from (f"{indent}    {loop.text(name)}" for loop in group.loops)

    def groups() -> Iterator[str]:
        for group in schedule.fusion.groups:
            if group.loops:
                yield from kernel(group, "table" if any(x.target in reasons.tables for x in group.loops) else "kernel")
            else:
                yield group.work[0].text(name)
            for buffer, (_, epilogues, _) in group.epilogues.items():
                yield from (line for x in epilogues for line in kernel(x, f"epilogue of {name(buffer)}", "    "))

    def launches() -> Iterator[str]:
        numbered = [(f"{number}.", launch) for number, launch in enumerate(schedule.launches, reasons.first)]
        for label, launch in [("once:", table) for table in schedule.tables] + numbered:
            writes, stored = ({buffer.memory for buffer in each} for each in (launch.writes, stored_by(launch)))
            reads = {buffer.memory for buffer in launch.reads if buffer.is_input or buffer not in writes}
            written, read = (", ".join(sorted(map(name, each))) for each in (stored, reads))
            yield f"{label} {written} = {describe(launch)} of {read or 'nothing'}"

    graphs = {"trace": capture.graph, **schedule.graphs, "simplify": schedule.graph}
    stages: dict[str, Callable[[], Iterable[str]]] = {stage: graph.lines for stage, graph in graphs.items()}
    stages |= {"lower": lambda: (item.text(name) for item in schedule.work), "fuse": groups, "schedule": launches}
    if after not in stages:
        raise ValueError(f"graph: after must be one of {', '.join(stages)}, got {after!r}")
    return "\n".join(map(printable, stages[after]()))

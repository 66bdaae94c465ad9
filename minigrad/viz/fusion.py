"""The fusion view: a card for each launch of the compiled function, with the user's ops that landed in it.

A few launches are drawn as a graph of the values that pass through memory. Many are listed in the order in which they
run, in a column for each phase of the step, because their arrows would hide them.
"""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from minigrad.base import Scope, amount, plural
from minigrad.compiler import ExternCall, GraphBuffer, Var
from minigrad.compiler.expr import origins_of
from minigrad.compiler.graph import walk
from minigrad.explain.report import KernelReport
from minigrad.viz.fold import Box, BoxTree, Feed, Item
from minigrad.viz.forward import is_passage
from minigrad.viz.model import OpCall, Recording
from minigrad.viz.scene import Arrow, Card, Row, Scene, Span, View, listed, shortened

FEW_LAUNCHES = 10
Part = tuple[OpCall, bool]  # an op, or its backward rule


@dataclass(eq=False)
class DrawnLaunch:
    kernel: KernelReport
    parts: dict[Part, list[str]]  # with the primitives of each that run here
    replaces: list[int] = field(default_factory=list)  # the bytes of each eager launch
    sources: list[tuple[DrawnLaunch, GraphBuffer]] = field(default_factory=list)  # what it reads, and who wrote that
    phase: str = "forward"
    is_table: bool = False
    own: set[Part] = field(default_factory=set)  # the parts that are not in an epilogue

    @property
    def main_parts(self) -> list[Part]:
        """Views and casts are named only where there is nothing else."""
        return [(call, back) for call, back in self.parts if call.op and not is_passage(call)] or [*self.parts]


def launches_of(recording: Recording) -> list[DrawnLaunch]:
    report, nodes = recording.report, [*walk(recording.nodes)]
    launches, first = [], dict[int, DrawnLaunch]()
    eager = {at: moved for capture in recording.outline.captures for at, moved in capture.eager_launches.items()}
    generated: dict[int, DrawnLaunch] = {}  # of `first`, what a generated kernel runs in every step
    for kernel in (*report.kernels, *report.tables):
        launches.append(launch := DrawnLaunch(kernel, defaultdict(list), is_table=kernel.number > report.launches))
        is_call = isinstance(kernel._launch, ExternCall)
        carried = origins_of(kernel._launch.kernels if is_call else ())
        for origin in sorted(kernel._origins, key=lambda origin: (origin in carried, origin)):
            call, backward = recording.owners[origin.position]
            is_generated = origin in carried or not (is_call or launch.is_table)
            if first.setdefault(origin.position, launch) is launch and is_generated:
                generated[origin.position] = launch
            if call is not None:
                launch.parts[call, backward].append(nodes[origin.position].op.name)
                launch.own.update([] if origin in carried else [(call, backward)])
    # An eager launch counts where its op first runs, which for a composite such as `linear` is the call in its body.
    # One that was simplified away counts with a generated kernel of the same op, or else with the one before it.
    of_owner = {recording.owners[at]: generated[at] for at in sorted(generated, reverse=True)}
    for at in eager.keys() - first.keys():
        calls = [x.origin.position for x in walk(nodes[at].body) if x.op.multiplies_matrices]
        if calls and calls[0] in first:
            first[at] = first[calls[0]]
    latest = next(iter(generated.values() or launches), None)
    for at, owner in enumerate(recording.owners):
        if at in generated:
            latest = of_owner[owner] = generated[at]
        if at in eager and (found := first.get(at) or of_owner.get(owner, latest)):
            found.replaces.append(eager[at])
    launches.sort(key=lambda launch: not launch.is_table)
    _set_phases(
        launches[len(report.tables) :],
        next((call.number for call in recording.calls if call.op is None), len(recording.calls)),
    )
    return launches


def _set_phases(launches: list[DrawnLaunch], first_backward: int) -> None:
    """A kernel at a seam holds ops of two phases, and is not counted as backward."""

    def updates(launch: DrawnLaunch) -> bool:
        return any(call.number > first_backward and not call.taped and not back for call, back in launch.parts)

    def is_put_off(launch: DrawnLaunch) -> bool:  # as the last stage of a column sum is, until the update needs it
        return {x.is_partial for x in launch.kernel._launch.reads - {*launch.kernel._launch.writes}} == {True}

    with_rules = [(i, x) for i, x in enumerate(launches) if any(back for _, back in x.parts)]
    going_back = [i for i, x in with_rules if not (updates(x) or (is_put_off(x) and any(map(updates, launches[:i]))))]
    if going_back:
        start = next((i for i in going_back if all(back for _, back in launches[i].own)), going_back[0])
        for i, launch in enumerate(launches[start:], start):
            launch.phase = "backward" if i <= going_back[-1] else "update"


class Fusion(View):
    budget = 56

    def __init__(self, recording: Recording, fold: bool) -> None:
        self.recording, self.report, self.cards = recording, recording.report, {}
        self.launches = launches_of(recording)
        self._few = self.report.launches <= FEW_LAUNCHES >= len(self.report.tables)
        self._sizes = Counter(scope for call in recording.calls if not is_passage(call) for scope in call.scope)
        self._roots = {call.scope[0] for call in recording.calls if call.scope and call.scope[0].module}
        phases = {name: Scope(name) for name in dict.fromkeys(launch.phase for launch in self.launches)}
        items: dict[DrawnLaunch, Item] = {}
        writers: dict[GraphBuffer, list[DrawnLaunch]] = defaultdict(list)
        frames: dict[Scope, Scope] = {}
        names: dict[Scope, str] = {}
        # What one stretch leaves in memory at a pause, a later one reads as an input.
        left = {var: buffer for _, scheduled, _ in self.report._parts for var, buffer in scheduled.results.items()}
        for launch in self.launches:
            kernel, parts = launch.kernel, launch.main_parts
            placed = [] if launch.is_table else [part for part in parts if part in launch.own]
            own = [self._frames(call) for call, back in placed if back == (launch.phase == "backward")]
            is_batch = len(getattr(kernel._launch, "parts", kernel._launch.kernels)) > 1
            if len(set(own)) == 1 or (own and not is_batch and any(x.meta.numel > 1 for x in kernel._launch.writes)):
                # A batch or a few numbers for many layers stay with the launch before. To keep the order, a module
                # that was left and is entered again gets a new frame.
                frames = {scope: frames.get(scope) or Scope(scope.name, scope.module) for scope in own[-1]}
                names.update((frame, recording.scope_names[scope]) for scope, frame in frames.items())
            scope = () if self._few else (phases[launch.phase], *frames.values())
            signature = kernel.name, kernel.bytes_moved, kernel.flops, tuple(call.source for call, _ in parts)
            for buffer in sorted(kernel._launch.reads, key=lambda buffer: buffer.var.number if buffer.var else -1):
                stored = left.get(buffer.var, buffer) if buffer.is_input and buffer.var else buffer
                launch.sources += [(source, stored) for source in writers[stored]]
            feeds = [Feed(items[source]) for source, _ in launch.sources if source.phase == launch.phase]
            items[launch] = Item(f"k{kernel.number}", launch, scope, signature, feeds)
            for buffer in dict.fromkeys(kernel._launch.writes):
                writers[buffer].append(launch)
        self.tree = BoxTree(list(items.values()), names, fold and not self._few, phases.values())

    def _frames(self, call: OpCall) -> tuple[Scope, ...]:
        """The modules around it, down to a numbered layer. Smaller ones are named on the card instead."""
        frames = []
        for scope in call.scope[len(self._roots) == 1 :]:
            if scope.module is None or self._sizes[scope] < 3:
                break
            frames.append(scope)
            if self.recording.scope_names[scope][-1].isdigit():
                break
        return tuple(frames)

    def part_name(self, part: Part) -> str:
        call, backward = part
        name = next((scope.name for scope in call.scope if scope.module is None), call.name)
        if call.scope and call.scope[-1].module and self._sizes[call.scope[-1]] == 1 and not is_passage(call):
            module = self.recording.scope_names[call.scope[-1]]
            name = f"{name} {module}" if module.isdigit() else module or name
        return f"∇{name}" if backward and call.op is not None else name

    def item_card(self, item: Item, name: str) -> Card:
        launch: DrawnLaunch = item.subject
        kernel, before, primitives = launch.kernel, launch.replaces, defaultdict[str, list[str]](list)
        for part in launch.parts if self._few else launch.main_parts:
            primitives[("" if part in launch.own else "+ ") + self.part_name(part)] += launch.parts[part]
        library = kernel._launch if isinstance(kernel._launch, ExternCall) else None
        style = "kernel" if library is None else "call" if library.native else "python"
        style = "table" if launch.is_table else "epilogue" if library and library.kernels else style
        if not self._few:
            names = [x for x in primitives if x[0] != "+"] or ["copy"]
            op = library.node.op.name if library else names[0]
            op = plural(len(library.parts), op) if library and library.parts else op
            ops = [
                Span(_fitted(names, 34 - len(op) if library else 36), "strong"),
                Span("" if op == names[0] else op, "muted"),
            ]
            if style == "epilogue":  # its ops take the place of the call's name
                carried = [x[2:] for x in primitives if x[0] == "+"] or [kernel.name.partition(" + ")[2]]
                ops[1] = Span(f"+ {_fitted(carried, 36 - len(ops[0].text))}")
            ops += [Span("after a pause", "value")] if kernel.after_pause else []
            number, bound = (
                Span(kernel.label, "muted"),
                Span("once" if launch.is_table else kernel.bound.split()[0], "muted"),
            )
            return Card(item.id, style, [[number], ops, *self._costs([item]), [bound]], is_table_row=True)
        plain = {k: k.replace(x[0], _counted(x)) for k, x in primitives.items() if {*x} == {k.removeprefix("+ ")}}
        chips = [(plain[title], "") if title in plain else (title, _counted(x)) for title, x in primitives.items()]
        if len(primitives) > 12:
            chips[12:] = [(f"and {len(primitives) - 12:,} more", "")]
        cost = f"{amount(kernel.bytes_moved)}, {amount(kernel.flops, 'FLOP')}"
        note = "only when the plan is built" if launch.is_table else f"bound by {kernel.bound}"
        rows = [[Span(f"launch {kernel.label}", "strong"), Span(cost, "value"), Span(note)]]
        if kernel.after_pause:
            rows.append([Span(f"after the pause at {kernel.after_pause}", "value")])
        if len(before) > 1:
            rows.append([Span(f"in place of {plural(len(before), 'launch')} and {amount(sum(before))}")])
        rows += [[Span(line)] for text in kernel.inside for line in textwrap.wrap(text, 78)]
        rows += [[Span(line, "muted")] for why in kernel.reasons[:3] for line in textwrap.wrap(why, 70)]
        return Card(item.id, style, rows, chips)

    def _costs(self, items: list[Item]) -> list[Row]:
        """Launches and bytes, eager and compiled. A library call is the same either way, and says it once."""
        before = [size for item in items for size in item.subject.replaces]
        after = [item.subject.kernel.bytes_moved for item in items if not item.subject.is_table]
        if not (before or after):
            return [[], []]
        eager = Span("" if before == after else f"{amount(sum(before))} →", "muted")
        moved = [eager, Span(amount(sum(after)), "value")]
        return [[Span(f"{len(before):,} → {len(after):,}" if before != after or len(after) > 1 else "")], moved]

    def box_title(self, box: Box) -> Row:
        if box.kind != "phase":
            return super().box_title(box)
        launches, moved = self._costs(box.items)
        count = f"{launches[0].text} launches" if launches[0].text else "1 launch"
        return [Span(box.name, "strong"), Span(count), *moved]

    def box_card(self, box: Box) -> Card:
        cells = [[], super().box_title(box), *self._costs(self.tree.instance(box)), []]
        return Card(box.id, "module", cells, is_table_row=True)

    def scene(self, opened: frozenset[Box]) -> Scene:
        report, recording = self.report, self.recording
        devices = listed([str(x.kernel._launch.writes[0].meta.device) for x in self.launches])
        devices = "cpu" if devices == "meta" else devices  # whose backend stands in
        eager = f"eager: {plural(report.eager_launches, 'launch')}, {amount(report.eager_bytes_moved)} moved"
        facts = [f"{eager}  →  compiled: {plural(report.launches, 'launch')}, {amount(report.bytes_moved)} moved"]
        title = f"{recording.title}: fusion" + (f" on {recording.target or devices}" if devices else "")
        scene = Scene(title, facts, recording.notes["fusion"], children=[*self.parts(self.tree.root, opened)])
        if self._few:
            scene.keys = ["an arrow is a value in memory"]
            self._add_arrows(scene)
        else:
            scene.in_columns = True
            scene.keys = ["a row: number, ops, launches and bytes (eager → compiled), and what bounds it"]
            if not all(launch.replaces or launch.is_table for launch in self.launches):
                scene.keys.append("0 → 1: a copy or a second stage")
        if any(len(launch.own) < len(launch.parts) for launch in self.launches):
            scene.keys.append("+: runs on each tile of the result")
        scene.keys += report.caveats()
        if any(backward for launch in self.launches for _, backward in launch.parts):
            scene.keys.append("∇: backward rule")
        return scene

    def _add_arrows(self, scene: Scene) -> None:
        for launch in self.launches:
            labels: dict[KernelReport, list[str]] = defaultdict(list)
            for source, buffer in launch.sources:
                labels[source.kernel].append(f"{source.kernel._reasons.name(buffer)} {buffer.meta}")
            scene.arrows += [Arrow(f"k{x.number}", f"k{launch.kernel.number}", listed(labels[x], 2)) for x in labels]
        readers: dict[Var, list[int]] = defaultdict(list)
        for _, scheduled, reasons in self.report._parts:
            for var, buffer in scheduled.inputs.items():
                readers[var] += reasons.readers[buffer]
        inputs = [wire for wire in self.recording.wires if readers[wire.var] and not wire.maker]
        for wire in reversed(inputs[:FEW_LAUNCHES]):
            if wire.role != "hidden":
                row = [Span(shortened(wire.name or wire.role, 60), "strong"), Span(str(wire.meta), "muted")]
                scene.children.insert(0, Card(f"w{wire.number}", wire.role, [row]))
                style = "parameter" if wire.role == "parameter" else "data"
                scene.arrows += [Arrow(f"w{wire.number}", f"k{n}", "", style) for n in readers[wire.var]]
        if len(inputs) > FEW_LAUNCHES:
            scene.notes = [*scene.notes, f"Not drawn: {plural(len(inputs) - FEW_LAUNCHES, 'more input')}."]


def _fitted(names: list[str], room: int) -> str:
    """The first and the last stay."""
    while len(", ".join(names)) > room and names[1:-1] not in ([], ["…"]):
        names = [*names[: -3 if names[-2] == "…" else -2], "…", names[-1]]
    return ", ".join(names)


def _counted(names: list[str]) -> str:
    return listed([f"{name} ×{count}" if count > 1 else name for name, count in Counter(names).items()], 6)

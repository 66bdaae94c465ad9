"""What the page's side panel says about an op, a value, a box, a launch or a step of the backward pass.

Each is a title and sections of plain data. The page puts all of it in as text.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minigrad.base import Meta, Source, amount, place, plural, printable
from minigrad.base.text import code_at
from minigrad.compiler import ExternCall, Var
from minigrad.core import Op
from minigrad.viz.backward import Backward, describe_value
from minigrad.viz.fold import Box, Item
from minigrad.viz.forward import Forward, anomaly_text
from minigrad.viz.fusion import DrawnLaunch, Fusion, Part
from minigrad.viz.model import OpCall, Step, Wire
from minigrad.viz.scene import View, listed, plain, shortened

MAX_ROWS = 24  # of a section
Data = dict[str, Any]


def _source(function: Any) -> str:
    """A lambda is cut out of its line, which may hold the whole definition of the op."""
    if getattr(function, "__name__", "") == "<lambda>":
        code = function.__code__
        wanted = code.co_firstlineno, code.co_varnames[: code.co_argcount]
        for node in ast.walk(ast.parse("".join(inspect.findsource(function)[0]))):
            if isinstance(node, ast.Lambda) and (node.lineno, tuple(x.arg for x in node.args.args)) == wanted:
                return ast.unparse(node)
    return textwrap.dedent(inspect.getsource(function)).strip()


@functools.cache
def rule_of(op: Op) -> str:
    """The source of an op's backward rule."""
    if op.backward is None:
        return ""
    rule = inspect.unwrap(op.backward)
    try:
        text = _source(getattr(rule, "func", rule))
    except (OSError, SyntaxError, TypeError):
        return "# The source of this rule is not to be had."
    if found := re.search(r'(?s)\n *"""(.*?)"""', text):  # which gives the formula, and so comes first
        text = textwrap.indent(inspect.cleandoc(found[1]), "# ") + "\n" + text.replace(found[0], "")
    return "\n".join(map(printable, text.expandtabs(4).splitlines()))


def _cut(rows: list[Any], rest: Any) -> list[Any]:
    return rows if len(rows) <= MAX_ROWS else [*rows[: MAX_ROWS - 1], rest(f"and {len(rows) - MAX_ROWS + 1:,} more")]


def rows(title: str, pairs: Iterable[tuple[str, str]]) -> Data:
    return {"title": title, "rows": _cut([[*map(printable, pair)] for pair in pairs], lambda more: ["", more])}


def links(title: str, targets: Iterable[tuple[str, str | None]]) -> Data:
    return {"title": title, "links": _cut([[printable(text), to] for text, to in targets], lambda more: [more, None])}


def entry(title: str, subtitle: str, find: str, sections: list[Data]) -> Data:
    filled = [each for each in sections if each.get("rows") or each.get("links") or "code" in each]
    return {"title": shortened(title), "subtitle": printable(subtitle), "find": printable(find), "sections": filled}


class Details:
    def __init__(self, forward: Forward, backward: Backward, fusion: Fusion | None) -> None:
        self.forward, self.backward, self.fusion, self.recording = forward, backward, fusion, forward.recording
        self.code: dict[str, int] = {}  # each text once; sections hold its number
        self._launches: dict[Part, list[int]] = defaultdict(list)  # by their numbers
        self._kernels = {launch.kernel.number: launch.kernel for launch in fusion.launches} if fusion else {}
        for launch in fusion.launches if fusion else ():
            for part in launch.parts:
                self._launches[part].append(launch.kernel.number)

    def _code(self, title: str, text: str) -> Data:
        return {"title": title, "code": self.code.setdefault(text, len(self.code))} if text else {}

    def _lines(self, sources: Iterable[Source]) -> Data:
        shown = [f"# {place(source)}\n{code_at(source)}".strip() for source in list(dict.fromkeys(sources))[:MAX_ROWS]]
        return self._code("Source", "\n".join(shown))

    def _not_finite(self, call: OpCall) -> Data:
        return rows("Not finite", [("", anomaly_text(self.recording))]) if call is self.forward.culprit else {}

    def _tensor(self, var: Var, name: str) -> str:
        return describe_value(self.recording.summaries.get(var), name) or f"{name} {var.meta}"

    def name_of(self, wire: Wire) -> str:
        origin = self.forward.origin(wire)
        role = origin.role.replace("hidden", "key or count")
        unnamed = f"result of {self.forward.call_name(origin.maker)}" if origin.maker else role
        name = wire.name or origin.name or unnamed
        return shortened(".".join(name.split(".")[-2:]) if origin.role == "parameter" else name)

    def _describe(self, x: Any) -> tuple[str, str]:
        if type(x) is not Wire:
            return "number", str(x)
        summary = self.recording.summaries.get(x.var)
        value = "" if summary is None else f", = {summary.text}" if summary.text else f", norm {summary.norm:.4g}"
        return self.name_of(x), f"{self.forward.meta_text(x)}{value}"

    def _launch_links(self, title: str, numbers: Iterable[int]) -> Data:
        kernels = (self._kernels[number] for number in sorted({*numbers}))
        return links(title, [(f"{kernel.label}. {kernel.name}", f"k{kernel.number}") for kernel in kernels])

    def _landings(self, calls: list[OpCall]) -> list[Data]:
        forward, backward = ([n for call in calls for n in self._launches[call, back]] for back in (False, True))
        own = self._launch_links("Lands in", forward)
        if self.fusion and not forward:
            own = links("Lands in", [("None: its result is not used, or is shared with an equal op.", None)])
        return [own, self._launch_links("Its backward lands in", backward)]

    def op(self, item: Item) -> Data:
        call: OpCall = item.subject
        path = self.recording.path(call.scope)
        public = {name: x for name, x in call.attrs.items() if not name.startswith("_")}
        attrs = [(name, f"{x!r:.80}") for name, x in public.items() if not isinstance(x, (Meta, np.ndarray))]
        outputs = [*map(self.forward.as_seen, call.outputs)]
        gradients = [*outputs, *self.forward.outside_of([call])]
        rule = rule_of(call.op) or "# This op has no gradient." if call.op else ""
        is_unused = not call.taped and call.op and call.op.backward
        find = " ".join([call.name, path, place(call.source), *(x.name for x in gradients if x.name)])
        lands, backward_lands = self._landings([call])
        sections = [
            self._not_finite(call),
            rows("Inputs", [self._describe(x) for x in call.inputs if x is not None] + attrs),
            rows("Outputs", map(self._describe, outputs)),
            self._lines([call.source]),
            self._code("Backward rule (not used here)" if is_unused else "Backward rule", rule),
            rows("Saved for it", [(self.name_of(x), f"{x.meta}, {amount(x.meta.nbytes)}") for x in call.saved]),
            rows("Gradients", [(self.name_of(x), text) for x in gradients if (text := self.backward.gradient([x]))]),
            lands if call.op else {},
            backward_lands,
            self._repeats(item, lambda copy: self.recording.path(copy.subject.scope)),
        ]
        return entry(call.name, path, find, sections)

    def _repeats(self, item: Item, name_of: Callable[[Item], str]) -> Data:
        copies = item.drawn_as.copies
        targets = [(name_of(copy) or f"repeat {i}", copy.id) for i, copy in enumerate(copies[:MAX_ROWS], 1)]
        return links(f"Drawn once for {len(copies):,} repeats", targets) if len(copies) > 1 else {}

    def value(self, wire: Wire) -> Data:
        sections = [
            rows("Value", [self._describe(wire), ("size", amount(wire.meta.nbytes))]),
            rows("Gradient", [(self.name_of(wire), text)] if (text := self.backward.gradient([wire])) else []),
            links("Read by", (self._op_link(item.subject) for item in self.forward.readers(wire))),
        ]
        return entry(wire.name or wire.role, wire.role, wire.name, sections)

    def _op_link(self, call: OpCall) -> tuple[str, str | None]:
        item = self.forward.items.get(call)
        return f"{call.name}  {self.recording.path(call.scope)}".strip(), item.id if item else None

    def box(self, view: View, box: Box) -> Data:
        title, items, find = plain(view.box_title(box)), view.tree.instance(box), f"{box.name} {box.type}"
        if not isinstance(view, Forward):
            launches = self._launch_links("Launches", (item.subject.kernel.number for item in box.shown))
            return entry(title, plural(len(items), "launch"), find, [launches])
        calls = [item.subject for item in items]
        inside = set(calls)
        wires = [wire for call in calls for wire in call.wires if view.origin(wire).maker not in inside]
        counts = [(name, f"{count:,}") for name, count in Counter(call.name for call in calls).most_common()]
        rule = "# It has no rule of its own: each of its ops is on the tape."
        is_taped = box.kind == "function" and any(call.taped for call in calls)
        sections = [
            rows("Inputs", map(self._describe, dict.fromkeys(map(view.origin, wires)))),
            rows("Outputs", map(self._describe, map(view.as_seen, view.box_outputs(box)))),
            self._lines(call.source for call in calls),
            self._code("Backward rule", rule if is_taped else ""),
            links("Ops", (self._op_link(x.subject) for x in box.shown)) if box.can_open else rows("Ops", counts),
            *self._landings(calls),
        ]
        return entry(title, plural(len(items), "op"), find, sections)

    def launch(self, item: Item) -> Data:
        launch: DrawnLaunch = item.subject
        kernel, title = launch.kernel, f"{launch.kernel.label}. {launch.kernel.name}"
        ops: dict[str, str | None] = {}
        for call, backward in launch.main_parts:
            text, target = self._op_link(call)
            drawn = self.forward.items.get(call)
            if drawn and isinstance(box := self.forward.tree.smallest_part(drawn), Box):
                text, target = box.name or text, f"forward:{box.id}"
            text = f"backward of {text}" if backward else text
            ops.setdefault(text if (call, backward) in launch.own else f"+ {text}", target)
        cost = [("bytes", amount(kernel.bytes_moved)), ("arithmetic", amount(kernel.flops, "FLOP"))]
        eager = f"{plural(len(launch.replaces), 'launch')}, {amount(sum(launch.replaces))}"
        source = kernel.source()
        if isinstance(library := kernel._launch, ExternCall) and not source:
            way = f"the kernel {library.node.kernel.name!r}" if library.node.kernel else "the device's library"
            source = f"// No code is generated: {library.node.op.name} runs in {way if library.native else 'Python'}."
        sections = [
            rows("Cost", [*cost, ("bound by", kernel.bound), ("in eager mode", eager)]),
            rows("Fused into it", [(kind, text) for kind, _, text in (x.partition(": ") for x in kernel.inside)]),
            rows("Why it ends here", [("", reason) for reason in kernel.reasons]),
            links("Ops", ops.items()),
            self._code("Kernel", re.sub(r"(?m)^// Launch T?\d+\n", "", source)),
            self._launch_links("Reads the results of", (writer.kernel.number for writer, _ in launch.sources)),
            self._launch_links("Is read by", (n for x in kernel._launch.writes for n in kernel._reasons.readers[x])),
            self._repeats(item, lambda copy: f"launch {copy.subject.kernel.label}"),
        ]
        return entry(title, "runs once" if launch.is_table else launch.phase, f"{title} {listed([*ops], 8)}", sections)

    def _card(self, wire: Wire) -> str:
        origin = self.backward.origin(wire)
        item = self.backward.items.get(origin.maker) if origin.maker else None
        return self.backward.tree.smallest_part(item).id if item else f"w{origin.number}"

    def _where(self, call: OpCall) -> str:
        runs = self.backward.tree.runs[self.backward.items[call]] if call in self.backward.items else []
        repeats = [f"repeat {repeat + 1:,} of {run.repeats:,}" for run, repeat in reversed(runs) if run.kind == "run"]
        return ", ".join(filter(None, [self.recording.path(call.scope), *repeats]))

    def is_worth_a_step(self, step: Step) -> bool:
        """A view only hands its gradient on, unless that is where several meet."""
        return step.call is None or step.call in self.backward.items or any(len(x.wire.received) > 1 for x in step.sent)

    def step(self, step: Step) -> Data:
        call, sent = step.call, []
        for each in step.sent:
            received, text = each.wire.received, self._tensor(each.gradient, "grad")
            if len(received) > 1 and each in received:
                text += f"\npart {received.index(each) + 1:,} of {len(received):,}"
                if each.before is not None and each.total in self.recording.summaries:
                    text += f", added to {self._tensor(each.before, 'sum')}\nnow {self._tensor(each.total, 'sum')}"
            sent.append([self.name_of(each.wire), text])
        sends = {"title": "Sends, and accumulates", "rows": _cut(sent, lambda more: ["", more])}
        at = call.outputs[0] if call in self.backward.items else step.sent[0].wire
        cards = {"at": self._card(at), "to": [self._card(each.wire) for each in step.sent[:MAX_ROWS]]}
        if call is None or call.op is None:
            return entry("Start", "The result's own gradient starts the pass.", "", [sends]) | cards
        sections = [
            self._not_finite(call),
            rows("Incoming gradient", [(self.name_of(x), self._tensor(var, "grad")) for x, var in step.incoming]),
            self._code("Rule", rule_of(call.op)),
            rows("Uses what it saved", map(self._describe, call.saved)),
            sends,
            self._lines([call.source]),
        ]
        return entry(f"backward of {call.name}", self._where(call), "", sections) | cards

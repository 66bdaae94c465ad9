"""What the page's side panel says about an op, a value, a box, a launch or a step of the backward pass.

Each is a title and sections of plain data. The page puts all of it in as text.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minigrad.base.meta import Meta
from minigrad.base.source import Source
from minigrad.base.text import amount, code_at, place, plural, printable
from minigrad.compiler.graph import Var
from minigrad.compiler.loops import ExternCall
from minigrad.core.op import Op
from minigrad.viz.backward import Backward, describe_value
from minigrad.viz.fold import Box, Item
from minigrad.viz.forward import Forward, anomaly_text
from minigrad.viz.fusion import DrawnLaunch, Fusion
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
    rule: Any = op.backward
    if rule is None:
        return ""
    rule = inspect.unwrap(rule)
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


class Details:
    def __init__(self, forward: Forward, backward: Backward, fusion: Fusion | None) -> None:
        self.forward, self.backward, self.fusion, self.recording = forward, backward, fusion, forward.recording
        self.code: dict[str, int] = {}  # each text once; sections hold its number
        self._launches: dict[tuple[OpCall, bool], list[DrawnLaunch]] = defaultdict(list)
        self._writers: dict[Item, set[int]] = defaultdict(set)
        for source, item, _ in fusion.wires if fusion else ():
            self._writers[item].add(source.subject.kernel.number)
        for launch in fusion.launches if fusion else ():
            for part in launch.parts:
                self._launches[part].append(launch)

    def _code(self, title: str, text: str) -> Data:
        return {"title": title, "code": self.code.setdefault(text, len(self.code))} if text else {}

    def _lines(self, sources: Iterable[Source]) -> Data:
        shown = [f"# {place(source)}\n{code_at(source)}".strip() for source in list(dict.fromkeys(sources))[:MAX_ROWS]]
        return self._code("Source", "\n".join(shown))

    def _entry(self, title: str, subtitle: str, find: str, *sections: Data) -> Data:
        filled = [each for each in sections if each.get("rows") or each.get("links") or "code" in each]
        return {"title": shortened(title), "subtitle": printable(subtitle), "find": printable(find), "sections": filled}

    def _not_finite(self, call: OpCall) -> Data:
        return rows("Not finite", [("", anomaly_text(self.recording))]) if call is self.forward.culprit else {}

    def _tensor(self, var: Var, name: str) -> str:
        return describe_value(self.recording.summaries.get(var), name)

    def name_of(self, wire: Wire) -> str:
        origin = self.forward.origin(wire)
        role = origin.role.replace("hidden", "key or count")
        unnamed = f"result of {self.forward.call_name(origin.maker)}" if origin.maker else role
        name = wire.name or origin.name or unnamed
        name = ".".join(name.split(".")[-2:]) if origin.role == "parameter" else name
        return shortened(name)

    def _describe(self, x: Any) -> tuple[str, str]:
        if type(x) is not Wire:
            return "number", str(x)
        summary = self.recording.summaries.get(x.var)
        value = "" if summary is None else f", = {summary.text}" if summary.text else f", norm {summary.norm:.4g}"
        return self.name_of(x), f"{self.forward.meta_text(x)}{value}"

    def _kernels(self, title: str, calls: list[OpCall], backward: bool) -> Data:
        found = {x.kernel.number: x.kernel for call in calls for x in self._launches.get((call, backward), ())}
        targets: list[tuple[str, str | None]] = [(f"{n}. {found[n].name}", f"k{n}") for n in sorted(found)]
        if self.fusion and not targets and not backward:
            targets = [("None: its result is not used, or is shared with an equal op.", None)]
        return links(title, targets)

    def op(self, item: Item) -> Data:
        call: OpCall = item.subject
        path = self.recording.path(call.scope)
        public = {name: x for name, x in call.attrs.items() if not name.startswith("_")}
        attrs = [(name, f"{x!r:.80}") for name, x in public.items() if not isinstance(x, (Meta, np.ndarray))]
        outputs = [*map(self.forward.as_seen, call.outputs)]
        gradients = [*outputs, *self.forward.outside_of([call])]
        rule = rule_of(call.op) or "# This op has no gradient." if call.op else ""
        is_unused = not call.taped and call.op and call.op.backward
        return self._entry(
            call.name,
            path,
            " ".join([call.name, path, place(call.source), *(x.name for x in gradients if x.name)]),
            self._not_finite(call),
            rows("Inputs", [self._describe(x) for x in call.inputs if x is not None] + attrs),
            rows("Outputs", map(self._describe, outputs)),
            self._lines([call.source]),
            self._code("Backward rule (not used here)" if is_unused else "Backward rule", rule),
            rows("Saved for it", [(self.name_of(x), f"{x.meta}, {amount(x.meta.nbytes)}") for x in call.saved]),
            rows("Gradients", [(self.name_of(x), text) for x in gradients if (text := self.backward.gradient([x]))]),
            self._kernels("Lands in", [call], backward=False) if call.op else {},
            self._kernels("Its backward lands in", [call], backward=True),
            self._repeats(item, lambda copy: self.recording.path(copy.subject.scope)),
        )

    def _repeats(self, item: Item, name_of: Callable[[Item], str]) -> Data:
        copies = (item.drawn_as or item).copies
        targets = [(name_of(copy) or f"repeat {i}", copy.id) for i, copy in enumerate(copies[:MAX_ROWS], 1)]
        return links(f"Drawn once for {len(copies):,} repeats", targets) if len(copies) > 1 else {}

    def value(self, wire: Wire) -> Data:
        readers = [item.subject for item in self.forward.readers(wire)]
        return self._entry(
            wire.name or wire.role,
            wire.role,
            wire.name,
            rows("Value", [self._describe(wire), ("size", amount(wire.meta.nbytes))]),
            rows("Gradient", [(self.name_of(wire), text)] if (text := self.backward.gradient([wire])) else []),
            links("Read by", map(self._op_link, readers)),
        )

    def _op_link(self, call: OpCall) -> tuple[str, str | None]:
        item = self.forward.items.get(call)
        return f"{call.name}  {self.recording.path(call.scope)}".strip(), item.id if item else None

    def box(self, view: View, box: Box) -> Data:
        title, items, find = plain(view.box_title(box)), view.tree.instance(box), f"{box.name} {box.type}"
        if isinstance(view, Fusion):
            targets = [(f"{x.subject.kernel.number}. {x.subject.kernel.name}", x.id) for x in box.shown]
            return self._entry(title, plural(len(items), "launch"), find, links("Launches", targets))
        assert isinstance(view, Forward)
        calls = [item.subject for item in items]
        inside = set(calls)
        wires = [wire for call in calls for wire in call.wires if view.origin(wire).maker not in inside]
        counts = Counter(call.name for call in calls).most_common()
        rule = "# It has no rule of its own: each of its ops is on the tape."
        is_taped = box.kind == "function" and any(call.taped for call in calls)
        return self._entry(
            title,
            plural(len(items), "op"),
            find,
            rows("Inputs", map(self._describe, dict.fromkeys(map(view.origin, wires)))),
            rows("Outputs", map(self._describe, map(view.as_seen, view.box_outputs(box)))),
            self._lines(call.source for call in calls),
            self._code("Backward rule", rule if is_taped else ""),
            links("Ops", (self._op_link(x.subject) for x in box.shown))
            if box.can_open
            else rows("Ops", [(name, f"{count:,}") for name, count in counts]),
            self._kernels("Lands in", calls, backward=False),
            self._kernels("Its backward lands in", calls, backward=True),
        )

    def launch(self, item: Item) -> Data:
        launch: DrawnLaunch = item.subject
        kernel, fusion = launch.kernel, self.fusion
        assert fusion is not None
        ops: dict[str, str | None] = {}
        for call, backward in fusion.main_parts(launch):
            text, target = self._op_link(call)
            drawn = self.forward.items.get(call)
            if drawn and isinstance(box := self.forward.tree.smallest_part(drawn), Box):
                text, target = box.name or text, f"forward:{box.id}"
            ops.setdefault(f"backward of {text}" if backward else text, target)
        cost = [("bytes", amount(kernel.bytes_moved)), ("arithmetic", amount(kernel.flops, "FLOP"))]
        cost += [("bound by", kernel.bound)]
        cost += [("in eager mode", f"{plural(len(launch.replaces), 'launch')}, {amount(sum(launch.replaces))}")]
        source = kernel.source()
        if isinstance(library := kernel._launch, ExternCall):
            way = f"the kernel {library.node.kernel.name!r}" if library.node.kernel else "the device's library"
            source = f"// No code is generated: {library.node.op.name} runs in {way if library.native else 'Python'}."
        reasons, writes = kernel._reasons, kernel._launch.writes
        readers = sorted({number for buffer in writes for number in reasons.readers[buffer]})
        return self._entry(
            f"{kernel.number}. {kernel.name}",
            launch.phase,
            f"{kernel.number}. {kernel.name} {listed([*ops], 8)}",
            rows("Cost", cost),
            rows("Why it ends here", [("", reason) for reason in kernel.reasons]),
            links("Ops", ops.items()),
            self._code("Kernel", re.sub(r"(?m)^// Launch \d+\n", "", source)),
            links("Reads the results of", map(self._launch_link, sorted(self._writers[item]))),
            links("Is read by", map(self._launch_link, readers)),
            self._repeats(item, lambda copy: f"launch {copy.subject.kernel.number}"),
        )

    def _launch_link(self, number: int) -> tuple[str, str]:
        return f"{number}. {self.recording.report.kernels[number - 1].name}", f"k{number}"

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
            received, text = each.wire.received, self._tensor(each.gradient, "grad") or f"grad {each.gradient.meta}"
            if len(received) > 1 and each in received:
                text += f"\npart {received.index(each) + 1:,} of {len(received):,}"
                if each.before is not None and each.total in self.recording.summaries:
                    text += f", added to {self._tensor(each.before, 'sum')}\nnow {self._tensor(each.total, 'sum')}"
            sent.append([self.name_of(each.wire), text])
        arriving = [(self.name_of(x), self._tensor(var, "grad") or f"grad {var.meta}") for x, var in step.incoming]
        sends = {"title": "Sends, and accumulates", "rows": _cut(sent, lambda more: ["", more])}
        if call is None or call.op is None:
            entry = self._entry("Start", "The result's own gradient starts the pass.", "", sends)
        else:
            entry = self._entry(
                f"backward of {call.name}",
                self._where(call),
                "",
                self._not_finite(call),
                rows("Incoming gradient", arriving),
                self._code("Rule", rule_of(call.op)),
                rows("Uses what it saved", map(self._describe, call.saved)),
                sends,
                self._lines([call.source]),
            )
        at = call.outputs[0] if call in self.backward.items else step.sent[0].wire
        return entry | {"at": self._card(at), "to": [self._card(each.wire) for each in step.sent[:MAX_ROWS]]}

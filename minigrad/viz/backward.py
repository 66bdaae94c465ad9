"""The backward view. It has the forward view's shape, so that a reader finds each op at the same place."""

import math
from collections import defaultdict
from collections.abc import Iterable

from minigrad.base import amount, plural
from minigrad.viz.fold import Box, Item
from minigrad.viz.forward import Forward, Link
from minigrad.viz.model import OpCall, Summary, Wire
from minigrad.viz.scene import Card, Row, Span, listed, shortened
from minigrad.viz.values import number


def describe_value(summary: Summary | None, name: str) -> str:
    if summary is None:
        return ""
    return f"{name} = {summary.text}" if summary.text else f"‖{name}‖ = {number(summary.norm)}"


def _sum_of(wire: Wire) -> Span:
    return Span(f"(sum of {len(wire.received):,})" if len(wire.received) > 1 else "", "muted")


class Backward(Forward):
    name = "backward"

    def includes(self, call: OpCall) -> bool:
        return call.step is not None or call is self.culprit or any(wire.received for wire in call.outputs)

    def carries(self, call: OpCall, wire: Wire) -> bool:
        return call.step is not None and any(sent.wire is wire for sent in call.step.sent)

    def _has_card(self, wire: Wire) -> bool:
        return bool(wire.received) and super()._has_card(wire)

    def gradient(self, wires: list[Wire]) -> str:
        """The text for one value's gradient, or for the range of their norms over the repeats of a layer."""
        summaries, stored = self.recording.summaries, self.recording.stored_gradients
        totals = [wire.received[-1].total for wire in wires if wire.received]
        name, found = "grad", [summaries[total] for total in totals if total in summaries]
        if not found:
            name, found = ".grad", [stored[wire] for wire in wires if wire in stored]
        if len(found) <= 1:
            return describe_value(found[0] if found else None, name)
        norms = [summary.norm for summary in found if not math.isnan(summary.norm)]
        spread = " to ".join(dict.fromkeys(f"{end(norms):.3g}" for end in (min, max) if norms))
        if len(norms) < len(found):
            spread = f"{spread} or NaN" if norms else "NaN"
        return f"‖{name}‖ = {spread}"

    def _arriving(self, outputs: list[list[Wire]]) -> Row:
        """`outputs` has, for each output, that of each repeat."""
        row: Row = []
        for wires in [wires for wires in outputs if any(wire.received for wire in wires)][:3]:
            wire, *_ = wires = [*map(self.as_seen, wires)]
            value = self.recording.elements(wire.var) if len(wires) == 1 else ""
            if shown := " = ".join(filter(None, [shortened(wire.name, 60), value])):
                row += [Span("" if row else "→", "muted"), Span(shown, "value")]
            row += [Span(self.gradient(wires) or f"grad {wire.meta}", "gradient"), _sum_of(wire)]
        return row

    def saved_bytes(self, calls: Iterable[OpCall]) -> int:
        """A value counts once, however many ops saved it or views of it."""
        sizes: dict[Wire, dict[Wire, int]] = defaultdict(dict)
        for wire in {wire for call in calls for wire in call.saved}:
            base = wire
            while base.maker is not None and base.maker.op is not None and base.maker.op.kind == "view":
                base = base.maker.wires[0]
            sizes[base][wire] = wire.meta.nbytes
        return sum(min(base.meta.nbytes, sum(parts.values())) for base, parts in sizes.items())

    def saved_name(self, wire: Wire, call: OpCall) -> str:
        origin = self.origin(wire)
        if origin.role == "parameter":
            return self.short_name(origin, call)
        if origin.role == "hidden":
            return "count" if origin.meta.dtype.is_floating_point else "key"
        names = (each.name for _, each in reversed(self.passages(wire)))
        unnamed = f"result of {self.call_name(origin.maker)}" if origin.maker else "input"
        return wire.name or next(filter(None, names), origin.name) or ("result" if wire in call.outputs else unnamed)

    def item_rows(self, item: Item) -> list[Row]:
        call, calls = item.subject, [copy.subject for copy in item.copies]
        first = self._arriving([list(wires) for wires in zip(*(each.outputs for each in calls), strict=False)])
        saver = max(calls, key=lambda each: len(each.saved))
        names = listed([self.saved_name(wire, saver) for wire in saver.saved], 5)
        second = [Span(f"saved {names}: {amount(self.saved_bytes([saver]))}" if names else "saved nothing", "muted")]
        written = set(self.outside_of(calls))
        operands = zip(*(map(self.origin, each.wires) for each in calls), strict=False)  # each, in every repeat
        for wires in [*dict.fromkeys(wires for wires in operands if wires[0] in written and wires[0].received)][:3]:
            if text := self.gradient([wire for wire in dict.fromkeys(wires) if wire in written]):
                name = self.short_name(wires[0], call)
                second += [Span("·", "muted"), Span(name, "parameter"), Span(text, "gradient")]
        return [first, second]

    def box_rows(self, box: Box) -> list[Row]:
        calls = [item.subject for item in self.tree.instance(box)]
        saved = amount(size) if (size := self.saved_bytes(calls)) else "nothing"
        second = [Span(f"saved {saved} in all" if box.repeats > 1 else f"saved {saved}", "muted")]
        parameters = [wire for wire in self.outside_of(calls) if wire.received]
        if text := self.gradient([wire for wire in self.outside_of(x.subject for x in box.items) if wire.received]):
            name = self.short_name(parameters[0], calls[0]) if len(parameters) == 1 else "parameters"
            second += [Span("·", "muted"), Span(name, "parameter"), Span(text, "gradient")]
        outputs = [[wire] if box.repeats > 1 else self._repeats_of(wire) for wire in self.box_outputs(box)]
        return [self._arriving(outputs), second]

    def _repeats_of(self, wire: Wire) -> list[Wire]:
        assert wire.maker is not None
        at = wire.maker.outputs.index(wire)
        return [copy.subject.outputs[at] for copy in self.items[wire.maker].copies]

    def input_card(self, wire: Wire) -> Card:
        card = super().input_card(wire)
        card.rows.append([Span(self.gradient([wire]), "gradient"), _sum_of(wire)])
        return card

    def arrow(self, links: list[Link]) -> tuple[str, str]:
        sent = [each for item, wire in links for each in item.subject.step.sent if each.wire is wire]
        texts = [self.recording.elements(each.gradient) for each in sent]
        return " and ".join(texts) if all(texts) and len(texts) <= 2 else "", "gradient"

    def facts(self) -> list[str]:
        if not self.recording.steps:
            return ["No gradient flows here: nothing that the result depends on requires grad."]
        saved = amount(self.saved_bytes(self.items))
        return [f"{plural(len(self.items), 'op')} with a gradient, and {saved} saved for it"]

    def keys(self) -> list[str]:
        keys = ["gradients flow upward", "grad is that of the op's result", "‖ ‖ is the 2-norm"]
        return [*keys, "a range spans the repeats"] if any(box.repeats > 1 for box in self.tree.root.boxes()) else keys

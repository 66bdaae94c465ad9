"""The forward view: a card for each op, with its result and its parameters. Views and casts are on the arrows."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from minigrad.base import place, plural
from minigrad.base.fingerprint import fingerprint
from minigrad.base.text import code_at
from minigrad.core import OPS
from minigrad.viz.fold import Box, BoxTree, Feed, Item
from minigrad.viz.model import OpCall, Recording, Wire
from minigrad.viz.scene import Arrow, Card, Row, Scene, Span, View, listed, shortened
from minigrad.viz.values import number

MAX_INPUT_CARDS = 30
_PLAIN_ATTRIBUTES = ("dim", "dims", "k", "p", "value", "exponent")  # worth a place on a card
Link = tuple[Item, Wire]  # an op, and one of its inputs


def is_passage(call: OpCall) -> bool:
    """Is this op drawn on an arrow?"""
    return call.op is not None and (call.op.kind == "view" or call.op.is_cast) and len(call.wires) == 1


def _finishes(call: OpCall) -> bool:
    """Is it the reshape with which `sum` or `mean` drops its axes, or `@` puts the batch axes back?"""
    maker = call.wires[0].maker if call.name == "reshape" else None
    if maker is None or maker.source != call.source or call.wires[0].readers != [call] or call.wires[0].is_result:
        return False
    ends_composite = len(maker.scope) > len(call.scope) and maker.scope[len(call.scope)].module is None
    return maker.name == "matmul" or (not is_passage(maker) and ("dims" in maker.attrs or ends_composite))


def _moves(call: OpCall) -> bool:
    """Is it a view that changes something?"""
    order = list(call.attrs["dims"]) if call.name == "permute" else []
    reshapes = call.wires[0].meta.shape != call.outputs[0].meta.shape and not _finishes(call)
    return call.name == "flip" or order != sorted(order) or reshapes


def anomaly_text(recording: Recording) -> str:
    if recording.anomaly is None:
        return ""
    call, kind, in_backward, inherited = recording.anomaly
    where = f" in {path}" if (path := recording.path(call.scope)) else ""
    text = f"First {kind}: {'the backward of ' if in_backward else ''}{call.name}{where}, at {place(call.source)}"
    return text + (f"; its input {inherited.name or inherited.meta} already held one" if inherited else "")


class Forward(View):
    budget, name = 32, "forward"

    def __init__(self, recording: Recording, fold: bool) -> None:
        self.recording, self.cards = recording, {}
        self.culprit = recording.anomaly.call if recording.anomaly else None
        self._passed: dict[Wire, Wire] = {}  # a passage's result, and its origin
        self._finished: dict[Wire, Wire] = {}  # an op's result, and the shape in which the user got it
        calls = []
        for call in recording.calls:
            if _finishes(call):
                self._finished[call.wires[0]] = call.outputs[0]
            ends_here = any(wire.is_result and not wire.readers for wire in call.outputs)
            if is_passage(call) and call is not self.culprit and (_finishes(call) or not ends_here):
                self._passed.update(dict.fromkeys(call.outputs, self.origin(call.wires[0])))
            elif self.includes(call):
                calls.append(call)
        self.items = {call: Item(f"c{call.number}", call, call.scope, self._signature(call)) for call in calls}
        self._users: dict[Wire, list[Item]] = defaultdict(list)
        for call, item in self.items.items():
            for wire in dict.fromkeys(map(self.origin, call.wires)):
                self._users[wire].append(item)
        shared = {wire for wire in self._users if len(self.readers(wire, taped=True)) > 1}
        for call, item in self.items.items():
            item.feeds = [self._feed(wire, shared) for wire in call.wires]
        self._results = {self.origin(wire) for wire in recording.wires if wire.is_result}
        self.tree = BoxTree(list(self.items.values()), recording.scope_names, fold)
        self.reveal = self.items.get(self.culprit) if self.culprit else None
        self.inputs = sorted(filter(self._has_card, recording.wires), key=lambda wire: not wire.name)[:MAX_INPUT_CARDS]

    def includes(self, call: OpCall) -> bool:
        return True

    def origin(self, wire: Wire) -> Wire:
        return self._passed.get(wire, wire)

    def as_seen(self, wire: Wire) -> Wire:
        return self._finished.get(wire, wire)

    def passages(self, wire: Wire) -> list[tuple[OpCall, Wire]]:
        """The last views and casts on the way from its origin, each with its result."""
        found: list[tuple[OpCall, Wire]] = []
        while wire in self._passed and len(found) < 12 and (call := wire.maker):
            found.insert(0, (call, wire))
            wire = call.wires[0]
        return found

    def _feed(self, wire: Wire, shared: set[Wire]) -> Feed:
        origin, views = self.origin(wire), tuple((call.name, call.attrs.get("dims")) for call, _ in self.passages(wire))
        if origin.maker in self.items:
            return Feed(self.items[origin.maker], (origin.maker.outputs.index(origin) if origin.maker.op else 0, views))
        return Feed(origin if origin in shared else None, (views, bool(origin.received)))

    def _signature(self, call: OpCall) -> Any:
        inputs = tuple(x.meta if type(x) is Wire else fingerprint(x) for x in call.inputs)
        attrs = {name: None if name == "array" else x for name, x in call.attrs.items()}
        return call.name, call.source, inputs, fingerprint(attrs)

    def readers(self, wire: Wire, taped: bool = False) -> list[Item]:
        """An optimizer reads every parameter; drawing that would add nothing. With `taped`, nor does any update."""
        users = self._users.get(wire, [])

        def counts(call: OpCall) -> bool:
            return call.taped or not (taped or any(scope.module is None for scope in call.scope))

        return [item for item in users if counts(item.subject)] or users

    def _has_card(self, wire: Wire) -> bool:
        """An outside value has one, unless it is a parameter of one op, or the state of a library function."""
        if wire.role not in ("input", "parameter"):
            return False
        readers = self.readers(wire)
        if (wire.role == "parameter" or wire.is_member) and readers:
            return len({item.drawn_as for item in self.readers(wire, taped=True)}) > 1
        if all(isinstance(part := self.tree.smallest_part(x), Box) and part.kind == "function" for x in readers):
            return not readers and (wire.is_result or not self.items)
        return any(item.drawn_as is item for item in readers) or len(readers) > 1

    # Cards

    def meta_text(self, wire: Wire) -> str:
        device, target = wire.meta.device, self.recording.target
        return f"{wire.meta} {device if device.holds_data or target is None else target}"

    def outside_of(self, calls: Iterable[OpCall]) -> list[Wire]:
        """The outside values that are written on these ops' card."""
        origins = dict.fromkeys(self.origin(wire) for call in calls for wire in call.wires)
        return [wire for wire in origins if wire.role in ("input", "parameter") and wire not in self.inputs]

    def short_name(self, wire: Wire, call: OpCall) -> str:
        """Without the path of the module that uses it."""
        modules = tuple(scope for scope in call.scope if scope.module)
        for depth in range(len(modules)):
            path = self.recording.path(modules[depth:])
            if f".{path}." in f".{wire.name}":
                return f".{wire.name}".split(f".{path}.", 1)[1]
        return wire.name or wire.role

    def call_name(self, call: OpCall) -> str:
        box = self.items[call].parent if call in self.items else None
        return box.name if box and box.is_one_node and not box.name.isdigit() else call.name

    def _value(self, wire: Wire) -> Span:
        return Span(f"= {text}" if (text := self.recording.elements(wire.var)) else "", "value")

    def _outputs(self, wires: list[Wire], alone: bool) -> Row:
        wires = [*map(self.as_seen, wires)]
        metas = [self.meta_text(wire) for wire in wires]
        text = f"{len(metas):,} × {metas[0]}" if len(metas) > 1 == len(set(metas)) else listed(metas, 2)
        names = shortened(listed([wire.name for wire in wires if wire.name], 3), 60)
        row = [Span("→", "muted"), Span(names, "value"), Span(text, "muted")]
        return [*row, self._value(wires[0])] if len(wires) == 1 and alone else row

    def heading(self, call: OpCall, name: str) -> Row:
        operands = [number(x) if not isinstance(x, Wire) else "·" for x in call.inputs if x is not None]
        attrs = {key: x for key, x in call.attrs.items() if key in _PLAIN_ATTRIBUTES}
        if type(dims := attrs.get("dims")) is tuple and call.wires and not is_passage(call):
            del attrs["dims"]
            attrs |= {} if len(dims) == call.wires[0].meta.ndim else {"dim": dims[0] if len(dims) == 1 else dims}
        shown = [f"{key}={number(x)}" for key, x in attrs.items()]
        shown = [*(operands if set(operands) - {"·"} else ()), *(shown if call.op and not name else ())]
        op = f"{call.name}({shortened(', '.join(shown), 40)})" if shown or call.op is None else call.name
        return [Span(name, "strong"), Span(op, "plain")] if name not in ("", op) else [Span(op, "strong")]

    def style(self, call: OpCall) -> str:
        if call.op is None:
            return "function"
        if call.op.autocast == "lower":
            return "product"
        return "fused" if call.op.composite else "other" if call.op.expression is None else "primitive"

    def item_card(self, item: Item, name: str) -> Card:
        first, second = self.item_rows(item)
        card = Card(item.id, self.style(item.subject), [self.heading(item.subject, name) + first, second])
        return self.marked(card, item.copies)

    def item_rows(self, item: Item) -> list[Row]:
        call = item.subject
        used = [wire for wire in call.outputs if wire.readers or wire.is_result] or call.outputs
        first = self._outputs(used, len(item.copies) == 1) if call.op else []
        if call.op is None and used:
            first = [Span(f"→ {plural(len(used), 'gradient')}", "muted")]
        outside = [f"{self.short_name(wire, call)} {wire.meta}" for wire in self.outside_of([call])]
        return [first, [Span(listed(outside, 3), "parameter")]]

    def box_card(self, box: Box) -> Card:
        rows = self.box_rows(box)
        rows[0] = self.box_title(box) + rows[0]
        if not box.name:
            rows.insert(1, [Span(listed([item.subject.name for item in box.shown[:50]]))])
        style = "module" if box.kind != "function" else "fused" if box.name in OPS else "function"
        return self.marked(Card(box.id, style, rows), box.items)

    def box_outputs(self, box: Box) -> list[Wire]:
        inside = dict.fromkeys(self.tree.instance(box))
        wires = (wire for item in inside for wire in item.subject.outputs)
        return [x for x in wires if x in self._results or any(user not in inside for user in self._users.get(x, ()))]

    def box_rows(self, box: Box) -> list[Row]:
        outputs, calls = self.box_outputs(box), [item.subject for item in self.tree.instance(box)]
        first = self._outputs(outputs, True) if 0 < len(outputs) <= 3 else []
        parameters = [wire for wire in self.outside_of(calls) if wire.role == "parameter"]
        if box.kind == "function" and not box.can_open:
            return [first, [Span(plural(len(calls), "op"), "muted")]]
        text = plural(sum(wire.meta.numel for wire in parameters), "parameter") if parameters else ""
        if len(parameters) == 1:
            text = f"{self.short_name(parameters[0], calls[0])} {parameters[0].meta}"
        return [first, [Span(text, "parameter")]]

    def input_card(self, wire: Wire) -> Card:
        name = Span(shortened(wire.name or wire.role, 60), "strong")
        return Card(f"w{wire.number}", wire.role, [[name, Span(self.meta_text(wire), "muted"), self._value(wire)]])

    def marked(self, card: Card, items: list[Item]) -> Card:
        if self.reveal is not None and self.reveal in items and (anomaly := self.recording.anomaly):
            call, card.alarm = anomaly.call, True
            path = f" in {self.recording.path(call.scope)}" if len(items) > 1 and call.scope else ""
            what = f"{anomaly.kind} in backward" if anomaly.in_backward else anomaly.kind
            card.rows.append([Span(f"first {what}{path}", "alarm")])
            card.rows.append([Span(f"{place(call.source)}  {code_at(call.source)}", "alarm")])
        return card

    # Arrows

    def carries(self, call: OpCall, wire: Wire) -> bool:
        return True

    def label(self, links: list[Link]) -> str:
        """The views and casts between two cards."""
        wires = [wire for item, wire in links if item.drawn_as is item] or [wire for _, wire in links]
        if all(origin.maker and not origin.maker.op for origin in map(self.origin, wires)):  # from backward()
            return self.origin(wires[0]).name if len(wires) == 1 else ""
        changed = [wire for wire in wires if wire in self._passed]
        passages = [each for wire in changed for each in self.passages(wire)]
        views = [call.name for call, _ in passages if _moves(call)]
        views = [name for name in views if name != "reshape" or not {"slice", "split"} & {*views}]  # it drops an axis
        names = [wire.name for _, wire in passages if wire.name != self.origin(wire).name]
        shapes = [str(list(wire.meta.shape)) for wire in changed] if views else []
        casts = [f"to {wire.meta.dtype}" for wire in changed if wire.meta.dtype is not self.origin(wire).meta.dtype]
        words = " ".join(filter(None, [listed(views, 3), listed(shapes, 2), listed(casts, 2)]))
        return f"{named}: {words}" if (named := listed([*filter(None, names)], 3)) and words else words

    def arrow(self, links: list[Link]) -> tuple[str, str]:
        """Its label and its style."""
        is_parameter = all(self.origin(wire).role == "parameter" for _, wire in links)
        return self.label(links), "parameter" if is_parameter else "data"

    @functools.cached_property
    def _connections(self) -> dict[tuple[Box | Item | Wire, Box | Item, bool], list[Link]]:
        """By their ends, as those are drawn with every box open, and by whether they lead to the next repeat."""
        ends = {item: self.tree.smallest_part(item) for item in self.items.values()}
        inputs = {wire: set(self.readers(wire)) for wire in self.inputs}
        found: dict[Any, list[Link]] = defaultdict(list)
        for call, item in self.items.items():
            for wire in dict.fromkeys(wire for wire in call.wires if self.carries(call, wire)):
                if (maker := (origin := self.origin(wire)).maker) in self.items:
                    source = self.items[maker]
                    run = self.tree.run_between(source, item)  # a module's title says it all; a loop gets an arrow
                    if ends[source] is not ends[item] and (run is None or run.kind == "run"):
                        found[ends[source], ends[item], run is not None].append((item, wire))
                elif item in inputs.get(origin, ()):
                    found[origin, ends[item], False].append((item, wire))
        return found

    def _arrows(self, opened: frozenset[Box]) -> Iterator[Arrow]:
        def card_of(part: Box | Item) -> str:
            return next((box.id for box in part.around if box not in opened), part.id)

        bundles: dict[tuple[str, str, bool], list[Link]] = defaultdict(list)
        for (source, target, loops), links in self._connections.items():
            tail = f"w{source.number}" if isinstance(source, Wire) else card_of(source)
            if tail != (head := card_of(target)):
                bundles[tail, head, loops] += links
        said = set()
        for (tail, head, loops), links in bundles.items():
            label, style = self.arrow(links)
            if style != "gradient" and (tail, label) in said and "[" in label:  # once is enough
                label = label.rpartition(":")[0]
            said.add((tail, label))
            pairs = [(self.items[x], item) for item, wire in links if (x := self.origin(wire).maker) in self.items]
            label = "between repeats" if loops else "; ".join(filter(None, [self.tree.repeats_behind(pairs), label]))
            yield Arrow(tail, head, label, style, loops)

    def scene(self, opened: frozenset[Box]) -> Scene:
        scene = Scene(f"{self.recording.title}: {self.name}", self.facts(), self.recording.notes[self.name])
        scene.alarm, scene.keys = anomaly_text(self.recording), self.keys()
        scene.children = [*map(self.input_card, self.inputs), *self.parts(self.tree.root, opened)]
        scene.arrows, scene.abreast = [*self._arrows(opened)], self._last_row(opened)
        return scene

    def _last_row(self, opened: frozenset[Box]) -> list[str]:
        """`backward()` and the library functions after it, such as clipping and the optimizer."""
        last = self.tree.root.children[-4:]
        for at, part in enumerate(last):
            if isinstance(part, Item) and part.subject.op is None:
                closed = all(isinstance(x, Box) and x.kind == "function" and x not in opened for x in last[at + 1 :])
                return [x.id for x in last[at:]] if closed else []
        return []

    def facts(self) -> list[str]:
        sizes = [wire.meta.numel for wire in self._users if wire.role == "parameter"]
        return [plural(len(self.items), "op") + (f", {sum(sizes):,} parameters" if sizes else "")]

    def keys(self) -> list[str]:
        return ["views and casts are on the arrows"]

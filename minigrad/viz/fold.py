"""Folding: from a flat list of ops or launches to a tree of boxes that fits on a screen.

Items of one module call share a Box. A run of neighbours that are alike, inside and in their wiring, becomes one Box
that shows the first and counts the rest. What is still too long is cut in the middle.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from minigrad.base import Scope

MAX_PERIOD = 32  # of a run, in children
LONG_RUN = 24  # plain ops are folded only from this many on
MAX_CHILDREN = 120


class Feed(NamedTuple):
    """One of an item's inputs."""

    source: Hashable  # an Item; a value from outside that several read; or None for one of its own, like its weight
    how: Hashable = None  # whatever else repeats must agree in


@dataclass(eq=False)
class Item:
    id: str
    subject: Any  # an OpCall or a launch
    scope: tuple[Scope, ...]
    signature: Hashable
    feeds: list[Feed] = field(default_factory=list)
    parent: Box | None = None
    around: list[Box] = field(default_factory=list)  # outermost first; not the root, and no module that is one node
    copies: list[Item] = field(init=False)  # in the repeats that it is drawn for, with itself first
    drawn_as: Item = field(init=False)

    @property
    def shown(self) -> list[Item]:
        return [self]


@dataclass(eq=False)
class Box:
    name: str
    kind: Literal["module", "function", "phase", "run", "cut"]
    type: str = ""  # a module's class
    children: list[Box | Item] = field(default_factory=list)
    repeats: int = 1
    in_a_row: bool = False  # does each repeat feed the next?
    id: str = ""
    around: list[Box] = field(default_factory=list)
    signature: Hashable = None
    shown: list[Item] = field(default_factory=list)  # the items below it, without their copies

    @property
    def items(self) -> list[Item]:
        return [copy for item in self.shown for copy in item.copies]

    @property
    def is_one_node(self) -> bool:
        """A module such as Linear is drawn as its only op."""
        if self.kind != "module" or self.repeats > 1 or len(self.children) > 1:
            return False
        return isinstance(only := self.children[0], Item) or only.kind == "function" or only.is_one_node

    @property
    def can_open(self) -> bool:
        return self.kind != "cut" and not self.is_one_node and (self.kind != "function" or len(self.shown) <= 40)

    def boxes(self) -> list[Box]:
        """Those below it, outer ones first."""
        pending = [self]
        for box in pending:
            pending += [child for child in box.children if isinstance(child, Box)]
        return pending[1:]


class BoxTree:
    def __init__(self, items: list[Item], names: dict[Scope, str], fold: bool, phases: Collection[Scope] = ()) -> None:
        self.root, self._fold = Box("", "phase"), fold
        self._numbers: dict[Hashable, int] = {}
        self.runs: dict[Item, list[tuple[Box, int]]] = {item: [] for item in items}  # which repeat of which run?
        boxes: dict[tuple[Scope, ...], Box] = {(): self.root}
        for item in items:
            item.copies, item.drawn_as = [item], item
            for depth, scope in enumerate(item.scope if item.scope not in boxes else (), 1):
                if item.scope[:depth] not in boxes:
                    kind: Any = "module" if scope.module else "phase" if scope in phases else "function"
                    box = boxes[item.scope[:depth]] = Box(names.get(scope, scope.name), kind, scope.name)
                    boxes[item.scope[: depth - 1]].children.append(box)
            boxes[item.scope].children.append(item)
        for box in reversed(boxes.values()):  # inner ones first
            self._finish(box)
        for number, box in enumerate([self.root, *self.root.boxes()]):
            box.id = f"b{number}"
            for child in box.children:
                child.around = box.around if box is self.root or box.is_one_node else [*box.around, box]
                if isinstance(child, Item):
                    child.parent = box

    def _number(self, parts: Sequence[Box | Item], *more: Hashable) -> int:
        return self._numbers.setdefault((tuple(part.signature for part in parts), more), len(self._numbers))

    def _finish(self, box: Box) -> None:
        if self._fold:
            box.children = list(self._folded(box.children))
        if len(box.children) > MAX_CHILDREN:
            end = MAX_CHILDREN // 4
            middle = box.children[end:-end]
            box.children[end:-end] = [Box("", "cut", children=middle, shown=_shown(middle))]
        box.shown = _shown(box.children)
        box.signature = self._number(box.children, re.sub(r"\d+", "#", box.name), box.type)

    def _folded(self, children: list[Box | Item]) -> Iterator[Box | Item]:
        kinds, at = [self._number([child]) for child in children], 0
        while at < len(children):
            best = [children[at : at + 1]]
            for period in range(1, min(MAX_PERIOD, (len(children) - at) // 2) + 1):
                if kinds[at] == kinds[at + period] and len(best) * len(best[0]) < len(children) - at:
                    units = self._run(children, kinds, at, period)
                    if len(units) * period > len(best) * len(best[0]) and _worth_folding(units):
                        best = units
            yield self._merged(best) if len(best) > 1 else children[at]
            at += len(best) * len(best[0])

    def _run(self, children: list[Box | Item], kinds: list[int], at: int, period: int) -> list[list[Box | Item]]:
        """The first repeat may take from anywhere what the others take from the repeat before."""
        units, model = [children[at : at + period]], None
        for start in range(at + period, len(children), period):
            if kinds[start : start + period] != kinds[at : at + period]:
                break
            wiring = [*_wiring(unit := children[start : start + period], units[-1])]
            if model is None:
                pairs = itertools.zip_longest(_wiring(units[0], []), wiring)
                if all(a == b or (a and b and (a[1], b[1]) == ("outside", "before")) for a, b in pairs):
                    model = wiring
            if wiring != model:
                break
            units.append(unit)
        return units

    def _merged(self, units: list[list[Box | Item]]) -> Box:
        first, last = units[0][0], units[-1][-1]
        if len(units[0]) == 1 and isinstance(first, Box) and not first.is_one_node:
            box = first
        else:
            box = Box("", "run", children=units[0], shown=_shown(units[0]))
        if isinstance(first, Box) and isinstance(last, Box):
            box.name = _span(first.name, last.name, sum(map(len, units)) if len(units[0]) == 1 else None)
        chained = tuple(entry for entry in _wiring(units[1], units[0]) if entry[1] == "before")
        box.signature = self._number(units[0], len(units), chained)
        box.repeats, box.in_a_row = len(units), bool(chained)
        for repeat, unit in enumerate(units):
            for model, item in zip(box.shown, _shown(unit), strict=True):
                for copy in item.copies:
                    copy.drawn_as = model
                    self.runs[copy].append((box, repeat))
                if repeat:
                    model.copies += item.copies
        return box

    def smallest_part(self, item: Item) -> Box | Item:
        """What the item is drawn as with every box open that can be."""
        return next((box for box in item.drawn_as.around if not box.can_open), item.drawn_as)

    def instance(self, box: Box) -> list[Item]:
        """The box's items, but of a run around it only those of the first repeat."""
        return [item for item in box.items if not any(repeat and run in box.around for run, repeat in self.runs[item])]

    def run_between(self, source: Item, target: Item) -> Box | None:
        """The outermost run of which the two are in different repeats."""
        mine = dict(self.runs[source])
        return next((box for box, repeat in reversed(self.runs[target]) if mine.get(box, repeat) != repeat), None)

    def repeats_behind(self, pairs: list[tuple[Item, Item]]) -> str:
        """Words for an arrow out of a run, if it is not just the last repeat's, or that of each of several abreast."""
        leaving: dict[Box, set[int]] = {}
        for source, target in pairs:
            for run, repeat in self.runs[source]:
                if run not in dict(self.runs[target]):
                    leaving.setdefault(run, set()).add(repeat + 1)
        for run, repeats in leaving.items():
            if len(repeats) == run.repeats and run.in_a_row:
                return "from each repeat"
            if len(repeats) < run.repeats and not (run.in_a_row and repeats == {run.repeats}):
                numbers = ", ".join(map(str, sorted(repeats)[:4]))
                return f"from repeat {numbers}{', …' if len(repeats) > 4 else ''} of {run.repeats:,}"
        return ""

    def opened(self, budget: int, depth: int | None, expand: Collection[str], reveal: Item | None) -> frozenset[Box]:
        """Modules open, those that hold most first, as long as the picture has at most `budget` nodes."""
        chosen, count = set[Box](), len(self.root.children)
        wanted = {box for box in self.root.boxes() if box.name in expand or box.type in expand}
        wanted.update(reveal.drawn_as.around if reveal and depth is None else ())
        wanted.update([above for box in wanted for above in box.around])
        sizes = {box: len(box.items) for box in self.root.boxes()}
        for box in sorted(sizes, key=lambda box: (box not in wanted, -sizes[box], len(box.around))):
            if not box.can_open or not chosen.issuperset(box.around):
                continue
            if depth is None:
                fits = count + len(box.children) - 1 <= budget or 1 in (count, len(box.children))
            else:
                fits = sum(each.kind == "module" for each in (*box.around, box)) <= depth
            if box in wanted or box.kind == "phase" or (fits and box.kind != "function"):
                chosen.add(box)
                count += len(box.children) - 1
        return frozenset(chosen)


def _shown(parts: Sequence[Box | Item]) -> list[Item]:
    return [item for part in parts for item in part.shown]


def _wiring(unit: Sequence[Box | Item], before: Sequence[Box | Item]) -> Iterator[tuple[Hashable, ...]]:
    """For each input of each item: the item's place, and where the input comes from."""
    places = {item: ("before", place) for place, item in enumerate(_shown(before))}
    places |= {item: ("inside", place) for place, item in enumerate(_shown(unit))}
    for place, item in enumerate(_shown(unit)):
        for source, how in item.feeds:
            near = isinstance(source, Item) and places.get(source.drawn_as)
            yield place, *(near or ("outside", source)), how


def _worth_folding(units: list[list[Box | Item]]) -> bool:
    modules = [part for part in units[0] if isinstance(part, Box) and part.kind == "module"]
    if any(not module.is_one_node for module in modules):
        return len(units) > 1
    return len(units) > 2 and (bool(modules) or len(units) * len(units[0]) >= LONG_RUN)


def _span(first: str, last: str, count: int | None) -> str:
    """blocks.0 and blocks.11 give blocks.0–11, if there are 12."""
    if first == last:
        return first
    stem = first.rstrip("0123456789")
    ends = first[len(stem) :], last.removeprefix(stem)
    if count is not None and all(map(str.isdecimal, ends)) and abs(int(ends[0]) - int(ends[1])) + 1 != count:
        return f"{first}, …, {ends[1]}" if count > 2 else f"{first}, {ends[1]}"
    return f"{first}–{ends[1]}"

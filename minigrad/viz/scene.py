"""A scene is a picture before layout: cards of text, frames around them, and arrows. It also prints as text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from minigrad.base import printable
from minigrad.viz.fold import Box, BoxTree, Item

MAX_CHARACTERS = 110  # of one span


class Span(NamedTuple):
    text: str
    style: str = "plain"  # or strong, muted, value, gradient, parameter, alarm


Row = list[Span]


@dataclass
class Card:
    id: str
    style: str  # a key of the legend
    rows: list[Row]
    chips: list[tuple[str, str]] = field(default_factory=list)  # boxes inside it: a title and a second line
    alarm: bool = False
    is_table_row: bool = False  # then its rows are the cells


@dataclass
class Frame:
    id: str
    style: str
    title: Row
    children: list[Card | Frame]


class Arrow(NamedTuple):
    tail: str
    head: str
    label: str = ""
    style: str = "data"  # or parameter, gradient; a gradient flows from the head to the tail
    loops: bool = False  # does it lead from one repeat to the next?


@dataclass
class Scene:
    title: str
    facts: list[str]
    notes: list[str]
    alarm: str = ""
    children: list[Card | Frame] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    abreast: list[str] = field(default_factory=list)  # cards that stand in one row
    in_columns: bool = False  # is each outermost frame a list, without arrows?
    keys: list[str] = field(default_factory=list)  # what the legend says beside the colours

    def cards(self) -> list[Card]:
        return [part for _, part in walk(self.children) if isinstance(part, Card)]

    def __str__(self) -> str:
        numbers = {card.id: number for number, card in enumerate(self.cards(), 1)}
        links: dict[str, str] = {}
        for tail, head, label, style, _ in self.arrows:
            start = f"{links[head]}, " if head in links else "to " if style == "gradient" else "from "
            links[head] = f"{start}#{numbers[tail]}" + (f" ({label})" if label else "")
        lines = [self.title, *self.facts, *filter(None, [self.alarm]), *self.notes, ""]
        for depth, part in walk(self.children):
            if isinstance(part, Frame):
                lines.append(f"{'':5}{'  ' * depth}{plain(part.title)}:")
                continue
            chips = [f"{title} [{more}]" if more else title for title, more in part.chips]
            cells = [plain(part.rows[0]), ", ".join(chips), *map(plain, part.rows[1:]), links.get(part.id)]
            number = "" if self.in_columns else f"#{numbers[part.id]}"
            lines.append(f"{number:5}{'  ' * depth}{' | '.join(filter(None, cells))}")
        return "\n".join(map(printable, lines))


def walk(parts: list[Card | Frame], depth: int = 0) -> Iterator[tuple[int, Card | Frame]]:
    for part in parts:
        yield depth, part
        if isinstance(part, Frame):
            yield from walk(part.children, depth + 1)


def plain(row: Row) -> str:
    return " ".join(span.text for span in row if span.text)


def shortened(text: str, limit: int = MAX_CHARACTERS) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def listed(words: list[str], limit: int = 4) -> str:
    words = list(dict.fromkeys(words))
    return ", ".join(words if len(words) <= limit else [*words[: limit - 1], f"and {len(words) - limit + 1:,} more"])


class View:
    """What the three views share: a tree of items, of which any set of boxes may be open."""

    tree: BoxTree
    cards: dict[Box | Item, Card]  # those made so far: the page asks for each in many scenes
    budget: int  # of cards, in the default picture
    reveal: Item | None = None  # is visible in it

    def scene(self, opened: frozenset[Box]) -> Scene:
        raise NotImplementedError

    def item_card(self, item: Item, name: str) -> Card:
        """`name` is that of the module whose only op this is."""
        raise NotImplementedError

    def box_card(self, box: Box) -> Card:
        raise NotImplementedError

    def parts(self, box: Box, opened: frozenset[Box], name: str = "") -> Iterator[Card | Frame]:
        for child in box.children:
            if isinstance(child, Box) and child.is_one_node:
                yield from self.parts(child, opened, f"{name}.{child.name}" if name else child.name)
            elif isinstance(child, Box) and child in opened:
                title = [Span("" if name == child.name else name, "strong"), *self.box_title(child)]
                yield Frame(child.id, "run" if child.repeats > 1 else child.kind, title, [*self.parts(child, opened)])
            elif child in self.cards:
                yield self.cards[child]
            else:
                card = self.item_card(child, name) if isinstance(child, Item) else self.box_card(child)
                if isinstance(child, Box) and name not in ("", child.name):
                    card.rows[0] = [Span(name, "strong"), Span(child.name), *card.rows[0][1:]]
                yield self.cards.setdefault(child, card)

    def box_title(self, box: Box) -> Row:
        if box.kind == "cut":
            return [Span(f"{len(box.items):,} more are not drawn", "strong")]
        row = [Span(box.name, "strong"), Span(box.type if box.type != box.name else "", "muted")]
        if box.repeats > 1:
            row += [Span(f"× {box.repeats:,}", "strong"), Span("in a row" if box.in_a_row else "side by side", "muted")]
        return row

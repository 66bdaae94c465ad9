"""Colours, each with its counterpart for a dark page, and what the legend calls them."""

from typing import NamedTuple


class Colour(NamedTuple):
    light: str
    dark: str


class Look(NamedTuple):
    fill: Colour
    line: Colour
    meaning: str = ""


PAPER, ALARM = Colour("#ffffff", "#14171c"), Colour("#c91c1c", "#ff8080")
_GREY = Colour("#f1f3f5", "#262b33"), Colour("#868e96", "#7d8794")
_BLUE = Colour("#dcebff", "#1a3050"), Colour("#3b7ddd", "#5b9bf3")
_VIOLET = Colour("#ece3fd", "#302450"), Colour("#8256d0", "#a885ee")
_ORANGE = Colour("#ffe9d7", "#432a17"), Colour("#dd7a2a", "#e8944f")
_GREEN = Colour("#def5e4", "#17361f"), Colour("#2f9e57", "#4cbb74")
_SLATE = Colour("#e4e9f1", "#2a3343"), Colour("#51607a", "#9aa9c4")

CARDS = {
    "input": Look(*_GREY, "input"),
    "parameter": Look(Colour("#fff4c7", "#3a3212"), Colour("#c99a06", "#d4ac2b"), "parameter"),
    "product": Look(*_BLUE, "matrix product"),
    "fused": Look(*_VIOLET, "fused op"),
    "primitive": Look(*_GREEN, "elementwise or reduction"),
    "other": Look(*_ORANGE, "other op"),
    "function": Look(Colour("#d9f3f4", "#143638"), Colour("#1b8f96", "#45b9c0"), "library function"),
    "kernel": Look(*_VIOLET, "generated kernel, with its ops"),
    "call": Look(*_BLUE, "library or hand-written kernel"),
    "epilogue": Look(*_GREEN, "kernel + its epilogue"),
    "table": Look(Colour("#fbe4f0", "#43202f"), Colour("#c2558d", "#e07fb0"), "table, computed once"),
    "python": Look(*_ORANGE, "runs from Python"),
    "module": Look(*_SLATE, "closed box"),
}
FRAMES = {
    "module": Look(Colour("#fafbfc", "#1b1f26"), Colour("#b4bdc9", "#4a5463")),
    "function": Look(Colour("#f4fbfb", "#162224"), CARDS["function"].line),
    "run": Look(Colour("#f2f5fa", "#1e2531"), _SLATE[1]),
    "phase": Look(PAPER, Colour("#d3d9e0", "#39414d")),
}
TEXT = {
    "plain": Colour("#1d232b", "#e4e8ee"),
    "strong": Colour("#1d232b", "#e4e8ee"),
    "muted": Colour("#56606d", "#a6b0bd"),
    "value": Colour("#0a5aa8", "#8cc4ff"),
    "gradient": Colour("#b02a72", "#ff9ccd"),
    "parameter": Colour("#7d5d00", "#e6c757"),
    "alarm": ALARM,
}
ARROWS = {"data": Colour("#66707d", "#8d98a7"), "parameter": CARDS["parameter"].line, "gradient": TEXT["gradient"]}

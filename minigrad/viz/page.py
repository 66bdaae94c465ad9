"""The page: one HTML file with all three views, which needs no network and no other script than its own.

A browser cannot run Graphviz, so each view is laid out in advance: as it opens, with each box opened or closed, and in
some combinations. Opening a box shows the nearest of those layouts.
"""

import base64
import hashlib
import html
import json
import re
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from minigrad.base import printable
from minigrad.viz import dot
from minigrad.viz.details import MAX_ROWS, Details
from minigrad.viz.fold import Box, Item
from minigrad.viz.model import Recording
from minigrad.viz.palette import ARROWS, CARDS, FRAMES, TEXT
from minigrad.viz.scene import Scene, View, shortened

VERSION = 1  # of the page's data
MAX_BOXES, COMBINED_LAYOUTS = 40, 12  # in a view: boxes that open and close; layouts up to which they combine
MAX_CARDS = 2000  # in all the layouts of a view
MAX_STEPS, MAX_ENTRIES = 1500, 2500
MAX_FUSED_NODES = 15_000
Layout = frozenset[Box]


def _toggled(opened: Layout, box: Box) -> Layout:
    return opened - {box, *box.boxes()} if box in opened else opened | {box, *box.around}


def _layouts(view: View, default: Layout) -> list[Layout]:
    boxes = [box for box in view.tree.root.boxes() if box.can_open and box.kind != "phase"][:MAX_BOXES]
    boxes.sort(key=lambda box: (box not in default, -len(box.around)))  # what a reader is likeliest to combine
    layouts = list(dict.fromkeys([default, *(_toggled(default, box) for box in boxes)]))
    for layout in layouts:  # which grows
        for box in boxes if len(layouts) < COMBINED_LAYOUTS else ():
            other = _toggled(layout, box)
            if other not in layouts and len(layouts) < COMBINED_LAYOUTS and layout.issuperset(box.around):
                layouts.append(other)
    return layouts


def _tidied(svg: str) -> str:
    """Without what the page's style sheet says once, and without Graphviz's tooltips, which are only ids."""
    svg = re.sub(r"<!--.*?-->|<title>.*?</title>|\n", "", svg, flags=re.DOTALL)
    noise = r' (?:xmlns(?::xlink)?|font-family|xml:space)="[^"]*"| text-anchor="start"'
    return re.sub(r"<[^>]*>", lambda tag: re.sub(noise, "", tag[0]), svg)


def _described(view: View) -> list[Item]:
    """The items that get an entry in the panel: not those in a box that cannot open, and not every last repeat."""
    shown = [item for item in view.tree.root.shown if all(box.can_open for box in item.around)]
    repeats = [copy for item in shown for copy in item.copies[1 : 4 * MAX_ROWS]]
    return [*shown, *repeats][:MAX_ENTRIES]


class _Drawing:
    """A view's layouts, which Graphviz makes in the background."""

    def __init__(self, view: Any, default: Layout, pool: Executor) -> None:
        self.view, self._layouts, self._scenes, cards = view, _layouts(view, default), list[Scene](), 0
        for layout in self._layouts:
            if cards < MAX_CARDS:
                self._scenes.append(view.scene(layout))
                cards += len(self._scenes[-1].cards())
        self._svgs = pool.submit(dot.render_svgs, [dot.to_dot(scene, for_page=True) for scene in self._scenes])

    def data(self, details: Details) -> dict[str, Any]:
        scene, items = self._scenes[0], _described(self.view)
        boxes = [box for box in self.view.tree.root.boxes() if not box.is_one_node]
        boxes = [box for box in boxes if all(above.can_open for above in box.around)][:MAX_ENTRIES]
        parts: list[Box | Item] = [*boxes, *(item for item in items if item.drawn_as is item)]
        styles = dict.fromkeys(style for each in self._scenes for style in dot.legend(each))
        title = scene.title.removeprefix(f"{details.recording.title}: ")
        layouts = zip(self._layouts, self._svgs.result(), strict=False)
        return {
            "facts": [*map(printable, [title, *scene.facts, *scene.notes])],
            "alarm": printable(scene.alarm),
            "keys": "; ".join(scene.keys),
            "legend": [[style, CARDS[style].meaning] for style in styles],
            "boxes": {box.id: details.box(self.view, box) for box in boxes},
            "paths": {part.id: [box.id for box in part.around] for part in parts},
            "drawnAs": {item.id: item.drawn_as.id for item in items if item.drawn_as is not item},
            "layouts": [{"open": sorted(box.id for box in layout), "svg": _tidied(svg)} for layout, svg in layouts],
        }


def _data(recording: Recording, view_named: Callable[[str], tuple[View, Layout]], first: str) -> dict[str, Any]:
    fuses = len(recording.owners) <= MAX_FUSED_NODES
    missing = f"There is no fusion view: it has more than {MAX_FUSED_NODES:,} ops and views; save that view by itself"
    with ThreadPoolExecutor(1) as pool:
        names = ("forward", "backward", "fusion") if fuses else ("forward", "backward")
        drawings = {name: _Drawing(*view_named(name), pool) for name in names}
        forward, backward = drawings["forward"].view, drawings["backward"].view
        details = Details(forward, backward, fusion := drawings["fusion"].view if fuses else None)
        entries = {item.id: details.op(item) for item in _described(forward)}
        entries |= {f"w{wire.number}": details.value(wire) for wire in (*forward.inputs, *backward.inputs)}
        entries |= {item.id: details.launch(item) for item in (_described(fusion) if fusion else ())}
        steps = [step for step in recording.steps if details.is_worth_a_step(step)]
        return {
            "version": VERSION,
            "first": first if first in drawings else "forward",
            "missing": "" if fuses else missing,
            "entries": entries,
            "steps": [*map(details.step, steps[:MAX_STEPS])],
            "allSteps": len(steps),
            "views": {name: drawing.data(details) for name, drawing in drawings.items()},
            "code": list(details.code),  # last, since the others add to it
        }


def _colours() -> str:
    """Graphviz writes the light colours into the SVG; for a dark page, each is matched by value and replaced."""
    looks = [*CARDS.values(), *FRAMES.values()]
    colours = sorted({*TEXT.values(), *ARROWS.values(), *(x.fill for x in looks), *(x.line for x in looks)})
    rules = [f'.dark [{kind}="{light}"]{{{kind}:{dark}}}' for light, dark in colours for kind in ("fill", "stroke")]
    rules.append(f':is(.pending, .waiting) text[fill="{TEXT["gradient"].light}"]{{visibility:hidden}}')
    for style, look in CARDS.items():
        rules.append(f".key-{style}{{background:{look.fill.light};border-color:{look.line.light}}}")
        rules.append(f".dark .key-{style}{{background:{look.fill.dark};border-color:{look.line.dark}}}")
    return "\n".join(rules)


def build(recording: Recording, view_named: Callable[[str], tuple[View, Layout]], first: str) -> str:
    template, style, script = (Path(__file__).with_suffix(x).read_text("utf-8") for x in (".html", ".css", ".js"))
    data = json.dumps(_data(recording, view_named, first), ensure_ascii=False, separators=(",", ":"))
    parts = {
        "title": html.escape(shortened(recording.title, 60)),
        "style": style + _colours(),
        "script": script,
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Only these two can end the element that holds the data, or change how it is read.
        "data": re.sub(r"<(?=/?script|!--)", r"\\u003c", data, flags=re.IGNORECASE),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], template)

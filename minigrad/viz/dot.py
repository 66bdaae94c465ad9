"""From a scene to Graphviz's DOT, and from there to SVG, PNG or PDF."""

from __future__ import annotations

import html
import itertools
import re
import shutil
import textwrap
import threading
from typing import Any

import graphviz

from minigrad.viz.palette import ALARM, ARROWS, CARDS, FRAMES, PAPER, TEXT
from minigrad.viz.scene import Card, Frame, Row, Scene, Span, shortened, walk

FONT, SIZE = "Arial,Helvetica,sans-serif", 13  # at 12, Graphviz measures punctuation narrower than a browser draws it
PNG_DPI = 144
CHIPS_IN_A_ROW = 4
FEW_CARDS = 12  # get more room between them, and a narrower heading
_CELLS = ((26, "left"), (216, "left"), (56, "right"), (122, "right"), (62, "right"))
_TABLE = '<table border="0" cellborder="0" cellspacing="{}" cellpadding="{}">'
_bundled = threading.Lock()  # Graphviz as a library keeps global state


class NoLayoutError(RuntimeError):
    """Graphviz's layout engine is not installed."""


def _text(text: str) -> str:
    """Graphviz reads backslash escapes such as \\N even in an HTML-like label."""
    return html.escape(shortened(text)).replace("\\", "\\\\")


def _line(row: Row, size: float = SIZE) -> str:
    spans = [span for span in row if span.text.strip()]
    cells = []
    for i, (text, style) in enumerate(spans):
        words = _text(text) if i == len(spans) - 1 else f"{_text(text)}&#160;&#160;"
        words = f"<b>{words}</b>" if style in ("strong", "alarm") else words
        cells.append(f'<font point-size="{size}" color="{TEXT[style].light}">{words}</font>')
    return "".join(cells)


def _table(cells: list[str], align: str = "center", spacing: int = 0, padding: int = 1) -> str:
    rows = "".join(f'<tr><td align="{align}">{cell}</td></tr>' for cell in cells if cell)
    return f"{_TABLE.format(spacing, padding)}{rows}</table>"


def _chip(content: str, fill: str, line: str) -> str:
    return f'<td border="1" cellpadding="2" bgcolor="{fill}" color="{line}">{content}</td>'


def _grid(cells: list[str], width: int) -> list[str]:
    rows = ("".join(cells[at : at + width]) for at in range(0, len(cells), width))
    return [f"{_TABLE.format(2, 0)}<tr>{row}</tr></table>" for row in rows]


def _table_row(card: Card) -> str:
    """Cells of the same widths in every card, so that a column of cards reads as a table."""
    cells = (
        f'<td width="{width}" align="{align}">{_line(row, SIZE - 2)}</td>'
        for row, (width, align) in zip(card.rows, _CELLS, strict=True)
    )
    return f"{_TABLE.format(0, 2)}<tr>{''.join(cells)}</tr></table>"


def _add(graph: graphviz.Digraph, part: Card | Frame) -> None:
    if isinstance(part, Frame):
        look, width = FRAMES[part.style], "2" if part.style == "run" else "1"
        with graph.subgraph(name=f"cluster_{part.id}") as inner:
            inner.attr(id=part.id, label=f"<{_line(part.title) or ' '}>", labeljust="l", style="rounded,filled")
            inner.attr(fillcolor=look.fill.light, color=look.line.light, penwidth=width, margin="6")
            for child in part.children:
                _add(inner, child)
        return
    look = CARDS[part.style]
    if part.is_table_row:
        label, colours = f"<{_table_row(part)}>", {"fillcolor": look.fill.light, "color": look.line.light}
        graph.node(part.id, label, id=part.id, style="filled", margin="0.04,0", height="0.2", **colours)
        return
    chips = []
    for title, more in part.chips:
        second_line = f"<br/>{_line([Span(more, 'muted')], SIZE - 1)}" if more else ""
        chips.append(_chip(_line([Span(title, "strong")]) + second_line, PAPER.light, look.line.light))
    graph.node(
        part.id,
        f"<{_table([*_grid(chips, CHIPS_IN_A_ROW), *map(_line, part.rows)])}>",
        id=part.id,
        fillcolor=look.fill.light,
        color=(ALARM if part.alarm else look.line).light,
        penwidth="3" if part.alarm else "2" if part.style == "module" else "1",
    )


def legend(scene: Scene) -> list[str]:
    used = {card.style for card in scene.cards()}
    return [style for style in CARDS if style in used]


def _heading(scene: Scene) -> str:
    wide = len(scene.cards()) > FEW_CARDS

    def wrapped(text: str, style: str) -> list[str]:
        return [_line([Span(line, style)]) for line in textwrap.wrap(text, 108 if wide else 80)]

    looks = [CARDS[style] for style in legend(scene)]
    chips = [_chip(_line([Span(look.meaning)], SIZE - 1), look.fill.light, look.line.light) for look in looks]
    lines = [_line([Span(scene.title, "strong")], SIZE + 3)]
    lines += [line for fact in scene.facts for line in wrapped(fact, "plain")]
    lines += wrapped(scene.alarm, "alarm")
    lines += [line for note in scene.notes for line in wrapped(note, "muted")]
    return _table([*lines, *_grid(chips, 8 if wide else 5), *wrapped("; ".join(scene.keys), "muted"), " "])


def to_dot(scene: Scene, for_page: bool = False) -> str:
    """The page has its own heading, and room for only two columns."""
    graph = graphviz.Digraph("minigrad")
    apart = "0.4" if len(scene.cards()) <= FEW_CARDS else "0.22"
    graph.attr(fontname=FONT, bgcolor=PAPER.light, ranksep=apart, nodesep="0.2", pad="0.12")
    graph.attr("node", fontname=FONT, shape="box", style="rounded,filled", margin="0.09,0.02", height="0.3")
    graph.attr("edge", fontname=FONT, arrowsize="0.6")
    for part in scene.children:
        _add(graph, part)
    for tail, head, label, style, loops in scene.arrows:
        text = _line([Span(f"  {label}", "gradient" if style == "gradient" else "muted")], SIZE - 1)
        graph.edge(
            tail,
            head,
            f"<{text}>" if text else None,
            id=f"{tail}-{head}",
            color=ARROWS[style].light,
            dir="back" if style == "gradient" else "forward",
            style="dashed" if style == "parameter" or loops else "solid",
            constraint="false" if loops else None,
        )
    if scene.in_columns:
        columns = [[part.id for _, part in walk([column]) if isinstance(part, Card)] for column in scene.children]
        graph.attr(ranksep="0.04", nodesep="0.1")
        if for_page and len(columns) > 2:
            columns = [columns[0] + columns[2], columns[1]]
        elif not for_page and len(columns) > 1:  # Graphviz 2.43 crashes if it packs a second graph in one run
            graph.attr(pack="6", packmode="array_it3")
        for above, below in itertools.chain(*map(itertools.pairwise, columns)):
            graph.edge(above, below, style="invis", weight="100")
    if scene.abreast:
        with graph.subgraph() as row:
            row.attr(rank="same")
            for card in scene.abreast:
                row.node(card)
    if not for_page:  # last, so that frames do not inherit it
        graph.attr(label=f"<{_heading(scene)}>", labelloc="t")
    return graph.source


def render(source: str, format: str) -> bytes:
    """With the `dot` program if there is one, and else with the engine inside pygraphviz."""
    if format == "png":
        source = source.replace("{", f"{{ dpi={PNG_DPI}", 1)
    data = _run_dot(source, format) if shutil.which("dot") else _run_bundled(source, format)
    if format == "svg":  # a point becomes a pixel, as the sizes here intend
        data = re.sub(rb'<svg width="(\d+)pt" height="(\d+)pt"', rb'<svg width="\1" height="\2"', data)
    return data


def render_svgs(sources: list[str]) -> list[str]:
    """Many at once. Starting `dot` costs more than most layouts do."""
    if shutil.which("dot"):
        data = _run_dot("\n".join(sources), "svg")
    else:
        data = b"".join(_run_bundled(source, "svg") for source in sources)
    return re.findall(r"<svg .*?</svg>", data.decode(), re.DOTALL)


def _run_dot(source: str, format: str) -> bytes:
    try:
        return graphviz.pipe("dot", format, source.encode(), quiet=True)
    except graphviz.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()
        raise RuntimeError(f"Graphviz's dot failed with status {error.returncode}. {said}".strip()) from None


def _run_bundled(source: str, format: str) -> bytes:
    with _bundled:
        return _pygraphviz().AGraph(string=source).draw(format=format, prog="dot")


def _pygraphviz() -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        cure = "Run `pip install pygraphviz` (it is in the `viz` extra)"
        if not isinstance(error, ModuleNotFoundError):
            cure = f"pygraphviz is installed, but does not load ({error}). Install that system library"
        raise NoLayoutError(
            f"laying out a graph needs Graphviz. {cure}, or install the `dot` program from your system's graphviz "
            "package. A .dot file and print() need neither."
        ) from None
    return pygraphviz

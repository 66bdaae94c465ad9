"""From a scene to Graphviz's DOT, and from there to SVG, PNG or PDF."""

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


def _table(cells: list[str]) -> str:
    rows = "".join(f'<tr><td align="center">{cell}</td></tr>' for cell in cells if cell)
    return f"{_TABLE.format(0, 1)}{rows}</table>"


def _chip(content: str, fill: str, line: str) -> str:
    return f'<td border="1" cellpadding="2" bgcolor="{fill}" color="{line}">{content}</td>'


def _grid(cells: list[str], width: int) -> list[str]:
    rows = ("".join(cells[at : at + width]) for at in range(0, len(cells), width))
    return [f"{_TABLE.format(2, 0)}<tr>{row}</tr></table>" for row in rows]


def _table_row(card: Card) -> str:
    """Cells of the same widths in every card, so that a column of cards reads as a table."""
    columns = zip(card.rows, _CELLS, strict=True)
    cells = (f'<td width="{width}" align="{align}">{_line(row, SIZE - 2)}</td>' for row, (width, align) in columns)
    return f"{_TABLE.format(0, 2)}<tr>{''.join(cells)}</tr></table>"


def _add(graph: graphviz.Digraph, part: Card | Frame) -> None:
    look = (FRAMES if isinstance(part, Frame) else CARDS)[part.style]
    attrs = {"fillcolor": look.fill.light, "color": look.line.light}
    if isinstance(part, Frame):
        with graph.subgraph(name=f"cluster_{part.id}") as inner:
            inner.attr(id=part.id, label=f"<{_line(part.title) or ' '}>", labeljust="l", style="rounded,filled")
            inner.attr(**attrs, penwidth="2" if part.style == "run" else "1", margin="6")
            for child in part.children:
                _add(inner, child)
    elif part.is_table_row:
        graph.node(part.id, f"<{_table_row(part)}>", id=part.id, style="filled", margin="0.04,0", height="0.2", **attrs)
    else:
        chips = []
        for title, more in part.chips:
            second_line = f"<br/>{_line([Span(more, 'muted')], SIZE - 1)}" if more else ""
            chips.append(_chip(_line([Span(title, "strong")]) + second_line, PAPER.light, look.line.light))
        attrs["penwidth"] = "2" if part.style == "module" else "1"
        if part.alarm:
            attrs.update(color=ALARM.light, penwidth="3")
        graph.node(part.id, f"<{_table([*_grid(chips, CHIPS_IN_A_ROW), *map(_line, part.rows)])}>", id=part.id, **attrs)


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
        attrs = {"id": f"{tail}-{head}", "color": ARROWS[style].light, "constraint": "false" if loops else None}
        attrs["dir"] = "back" if style == "gradient" else "forward"
        attrs["style"] = "dashed" if style == "parameter" or loops else "solid"
        graph.edge(tail, head, f"<{text}>" if text else None, **attrs)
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
    if format == "png":
        source = source.replace("{", f"{{ dpi={PNG_DPI}", 1)
    data = _lay_out([source], format)
    if format == "svg":  # a point becomes a pixel, as the sizes here intend
        data = re.sub(rb'<svg width="(\d+)pt" height="(\d+)pt"', rb'<svg width="\1" height="\2"', data)
    return data


def render_svgs(sources: list[str]) -> list[str]:
    """Many at once. Starting `dot` costs more than most layouts do."""
    return re.findall(r"<svg .*?</svg>", _lay_out(sources, "svg").decode(), re.DOTALL)


def _lay_out(sources: list[str], format: str) -> bytes:
    """With the `dot` program if there is one, and else with the engine inside pygraphviz."""
    if not shutil.which("dot"):
        with _bundled:
            return b"".join(_pygraphviz().AGraph(string=source).draw(format=format, prog="dot") for source in sources)
    try:
        return graphviz.pipe("dot", format, "\n".join(sources).encode(), quiet=True)
    except graphviz.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()
        raise RuntimeError(f"Graphviz's dot failed with status {error.returncode}. {said}".strip()) from None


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

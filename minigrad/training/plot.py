"""The loss plot, as SVG, so that training needs no plotting library."""

import math
from collections.abc import Sequence

import numpy as np

from minigrad.training.history import History

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 440, 64, 28, 64, 52
MAX_POINTS = 400
BLUE, ORANGE, INK, GRID = "#2b6cb0", "#d9640d", "#333", "#e6e6e6"


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """Round numbers that cover the range."""
    rough = max((high - low) / 6, smallest)
    step = next(s for s in (m * 10 ** math.floor(math.log10(rough)) for m in (1, 2, 5, 10)) if s >= rough)
    first = math.floor(low / step)
    return [step * i for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def loss_plot(history: History, unit: str) -> str:
    """A long run's training loss is averaged over a few steps."""
    rows = np.stack([np.arange(1, history.steps + 1), np.array(history.losses)], 1)
    span = -(-len(rows) // MAX_POINTS)
    training = [tuple(rows[start : start + span].mean(0)) for start in range(0, len(rows), span)]
    validation = [(found.step, found.loss) for found in history.validations.values()]
    losses = [loss for _, loss in training + validation]
    xs, ys = _ticks(0, rows[-1, 0], 1), _ticks(min(losses), max(losses), 0.001)

    def at(step: float, loss: float) -> tuple[float, float]:
        across, up = step / xs[-1], (loss - ys[0]) / (ys[-1] - ys[0])
        x, y = LEFT + across * (WIDTH - LEFT - RIGHT), HEIGHT - BOTTOM - up * (HEIGHT - TOP - BOTTOM)
        return round(x, 1), round(y, 1)

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = INK, extra: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}" {extra}>{words}</text>'

    def line(points: Sequence[tuple[float, ...]], colour: str, width: float, dotted: bool = False) -> str:
        places = [at(*point) for point in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        stroke = f'stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        dots = [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in places if dotted]
        return "\n".join([f'<polyline points="{path}" fill="none" {stroke}/>', *dots])

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for y in ys:
        parts += [line([(0, y), (xs[-1], y)], GRID, 1), text(LEFT - 8, at(0, y)[1] + 4, f"{y:.5g}", "end")]
    parts += [text(at(x, 0)[0], HEIGHT - BOTTOM + 20, f"{x:,.0f}") for x in xs]
    parts += [
        line(training, BLUE, 1.3, dotted=len(training) < 30),
        line(validation, ORANGE, 2, dotted=True),
        text((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 12, "step"),
        text(LEFT, 26, f"Loss, in nats a {unit}", "start", extra='font-size="17" font-weight="bold"'),
        text(LEFT, 48, "― training" + (f" (mean of {span} steps)" if span > 1 else ""), "start", BLUE),
    ]
    if validation:
        parts.append(text(WIDTH - RIGHT, 48, f"● validation, ending at {validation[-1][1]:.3f}", "end", ORANGE))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])

"""The roofline plot: each kernel's speed against its arithmetic for each byte, under what the device can do."""

import functools
import io
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigrad.base import amount, dtypes, plural
from minigrad.core import Observer, intercepting
from minigrad.nn.compiled_function import Compiled
from minigrad.ops.functions import arange, ones
from minigrad.plugins import Profiler, get_device
from minigrad.plugins.profile import Profile, Row
from minigrad.viz.palette import CARDS, TEXT
from minigrad.viz.picture import save
from minigrad.viz.scene import shortened

LABELLED = 10  # the kernels that take most time
LEAST_DRAWN = 0.005  # of the time. A tiny kernel lies so far below the roof that it would squeeze the rest together.


@functools.cache
def measured_roofs(name: str) -> tuple[float, float]:
    """Bytes and FLOPs a second: a pass over a tensor too large for the caches, and a large product. No random number
    is drawn. On a GPU the product is of bfloat16, its fastest kind.
    """
    device, gpu = get_device(name), name == "cuda"
    side = 8192 if gpu else 1024
    with intercepting({Profiler: None, Observer: None}, grad=False, autocast=()), device:
        large = ones(1 << (28 if gpu else 25))
        square = arange(side * side).float().sin().reshape(side, side).to(dtypes.bfloat16 if gpu else dtypes.float32)

        def scale() -> None:
            large.mul_(-1)

        def fastest(function: Any) -> Row:
            runs = [Profile() for _ in range(5)]
            for profile in runs:
                with profile:
                    function()
            return min(runs, key=lambda profile: profile.seconds)

        moving = fastest(Compiled(scale, check=False))
        products = fastest(lambda: square @ square), fastest(Compiled(lambda: square @ square, check=False))
    return moving.bytes_moved / moving.seconds, max(row.flops / row.seconds for row in products)


def _number(axes: Any, points: list[tuple[float, float]]) -> None:
    """Write each point's number on the side where there is most room."""
    taken = [complex(*axes.transData.transform(point)) for point in points]
    for number, (point, at) in enumerate(zip(points, list(taken), strict=True), 1):
        others = [x for x in taken if x is not at] or [at]
        sides = [20 * 1j ** (turn / 2) for turn in range(8)]
        side = max(sides, key=lambda side: min(40, *(abs(at + side - x) for x in others)))
        taken.append(at + side)
        shift = side.real * 72 / axes.figure.dpi, side.imag * 72 / axes.figure.dpi
        axes.annotate(str(number), point, shift, textcoords="offset points", ha="center", va="center", fontsize=9)


@dataclass(repr=False)
class Roofline:
    """`save` it, `print` it, or let a notebook show it."""

    _rows: dict[str, Row]
    _about: str  # the device, and where the roofs come from
    bytes_a_second: float
    flops_a_second: float

    def _points(self) -> list[tuple[str, float, float, float]]:
        """Name, FLOPs a byte, FLOPs a second and share of the time; the slowest first."""
        times = {name: row.modelled_seconds or row.seconds for name, row in self._rows.items()}
        return [
            (name, row.flops / row.bytes_moved, row.flops / times[name], times[name] / sum(times.values()))
            for name, row in sorted(self._rows.items(), key=lambda item: -times[item[0]])
            if row.flops and row.bytes_moved and times[name]
        ]

    def _roof(self, intensity: float) -> float:
        return min(self.flops_a_second, intensity * self.bytes_a_second)

    def _left_out(self) -> str:
        points = self._points()
        count, share = len(self._rows) - len(points), 1 - sum(share for *_, share in points)
        text = f"Left out: {plural(count, 'kernel')} with no arithmetic, {max(share, 0):.0%} of the time."
        return text if count else ""

    def __str__(self) -> str:
        peak = amount(self.flops_a_second, "FLOP/s") if self.flops_a_second < math.inf else "no limit to arithmetic"
        lines = [f"{self._about}: {amount(self.bytes_a_second, 'B/s')}, {peak}"]
        lines.append(f"{'time':>6}{'FLOP/byte':>11}{'speed':>15}{'of the roof':>13}  kernel")
        for name, intensity, speed, share in self._points():
            cells = f"{share:6.0%}{intensity:11.3g}{amount(speed, 'FLOP/s'):>15}{speed / self._roof(intensity):13.0%}"
            lines.append(f"{cells}  {shortened(name)}")
        return "\n".join(filter(None, [*lines, self._left_out()]))

    __repr__ = __str__

    def _render(self, format: str) -> bytes:
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import NullFormatter
        except ImportError:
            cure = "Run `pip install matplotlib` (it is in the `viz` extra). print() gives the figures without it."
            raise RuntimeError(f"the roofline plot needs matplotlib. {cure}") from None
        points = [point for i, point in enumerate(self._points()) if i < LABELLED or point[-1] >= LEAST_DRAWN]
        ridge = self.flops_a_second / self.bytes_a_second
        across = [intensity for _, intensity, _, _ in points] + ([ridge] if ridge < math.inf else [])
        ends = sorted([min(across) / 3, max(across) * 3, *across])
        figure = Figure((10.5, 5.2), dpi=130, layout="constrained")
        axes, ink = figure.add_subplot(xscale="log", yscale="log", xlim=(ends[0], ends[-1])), TEXT["plain"].light
        axes.plot(ends, [*map(self._roof, ends)], color=ink, linewidth=2)
        roofs = [f"sloping roof, memory: {amount(self.bytes_a_second, 'B/s')}"]
        roofs += [f"flat roof, arithmetic: {amount(self.flops_a_second, 'FLOP/s')}"] if ridge < math.inf else []
        axes.text(0.02, 0.98, "\n".join(roofs), transform=axes.transAxes, va="top", color=ink)
        for number, (name, intensity, speed, share) in enumerate(points, 1):
            look = CARDS["kernel" if intensity < ridge else "call"]
            name = re.sub(r"(\w+)_backward", r"∇\1", name)
            label = f"{number}. {shortened(name, 46)}, {share:.0%}".replace("$", r"\$") if number <= LABELLED else None
            fill = (look.line if label else look.fill).light
            axes.scatter(intensity, speed, 18 + 300 * share, fill, edgecolors=look.line.light, label=label, zorder=3)
        axes.margins(y=0.15)
        axes.set(xlabel="FLOPs for each byte moved", title=f"Roofline on {self._about}")
        axes.xaxis.set(major_formatter=lambda x, _: f"{x:g}", minor_formatter=NullFormatter())
        axes.yaxis.set(major_formatter=lambda y, _: amount(y, "FLOP/s"), minor_formatter=NullFormatter())
        axes.grid(color="#e6e9ed")
        axes.set_axisbelow(True)
        title = "Kernels, and their share of the time\n" + self._left_out().replace(", ", ",\n")
        legend: Any = axes.legend(
            loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, alignment="left", labelspacing=0.7
        )
        legend.set_title(title.strip(), {"size": 9})
        for handle in legend.legend_handles:
            handle.set_sizes([50])
        figure.draw_without_rendering()
        _number(axes, [(intensity, speed) for _, intensity, speed, _ in points[:LABELLED]])
        figure.savefig(output := io.BytesIO(), format=format)
        return output.getvalue()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write .svg, .png or .pdf."""
        return save(path, ("svg", "png", "pdf"), self._render)

    def _repr_svg_(self) -> str:
        return self._render("svg").decode()


def roofline(profile: Profile, *, bytes_a_second: float | None = None, flops_a_second: float | None = None) -> Roofline:
    """Plot the kernels of an `mg.profile()`. A roof that is not given is measured on the profile's device."""
    if not isinstance(profile, Profile):
        raise TypeError(f"roofline: expected what `with mg.profile() as p` gives, got {type(profile).__name__}")
    for roof in (bytes_a_second, flops_a_second):
        if roof is not None and not roof > 0:
            raise ValueError(f"roofline: a roof must be positive, got {roof}")
    devices = sorted({event.device for event in profile.events if event.row.flops})
    if len(devices) != 1:
        found = f"on {' and '.join(devices)}" if devices else "none"
        raise ValueError(f"roofline: the profile must hold floating-point work on one device, but holds {found}")
    rows: dict[str, Row] = {}
    for event in profile.events:
        if event.device == devices[0]:
            rows.setdefault(event.name, Row()).add(event.row)
    if bytes_a_second and flops_a_second:
        roofs, how = (bytes_a_second, flops_a_second), "roofs as given"
    elif (device := get_device(devices[0])).counts_itself:
        limits = device.backend().limits
        roofs, how = (limits.bytes_a_second, limits.flops_a_second), "by its cost model"
    else:
        roofs, how = measured_roofs(device.type), "roofs as measured"
    return Roofline(rows, f"{devices[0]}, {how}", bytes_a_second or roofs[0], flops_a_second or roofs[1])

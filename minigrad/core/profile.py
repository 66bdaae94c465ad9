"""`mg.profile()`: what ran, how often, for how long, and how many bytes it had to move."""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.core.modes import modes


@dataclass
class Row:
    launches: int = 0
    bytes_moved: int = 0
    seconds: float = 0.0


class Profile:
    """Counts this thread's kernels inside a `with` block. Printing it gives a table by kernel.

    An eager op is one launch and a view is none. Bytes are each operand read once and each result written
    once. To time a kernel the device is waited for, so code runs slower under a profile.
    """

    def __init__(self) -> None:
        self.kernels: dict[str, Row] = {}
        self.fallbacks = 0

    @property
    def launches(self) -> int:
        return sum(row.launches for row in self.kernels.values())

    @property
    def bytes_moved(self) -> int:
        return sum(row.bytes_moved for row in self.kernels.values())

    def __enter__(self) -> Profile:
        modes.profiles += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        modes.profiles = tuple(other for other in modes.profiles if other is not self)

    def __str__(self) -> str:
        rows = sorted(self.kernels.items(), key=lambda item: -item[1].seconds)
        total = Row(self.launches, self.bytes_moved, sum(row.seconds for _, row in rows))
        lines = [f"{'ms':>9} {'launches':>9} {'bytes':>15}  kernel"]
        for name, row in [*rows, (f"total ({self.fallbacks} fallbacks)", total)]:
            lines.append(f"{row.seconds * 1e3:9.3f} {row.launches:9,} {row.bytes_moved:15,}  {name}")
        return "\n".join(lines)


def count_launch(name: str, bytes_moved: int, seconds: float) -> None:
    for profile in modes.profiles:
        row = profile.kernels.setdefault(name, Row())
        row.launches += 1
        row.bytes_moved += bytes_moved
        row.seconds += seconds

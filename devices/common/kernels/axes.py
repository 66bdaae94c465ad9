"""The struct of axes.h, with which a kernel walks strided operands of any rank."""

from __future__ import annotations

from typing import NamedTuple

from minigrad.base.meta import Shape


class Axis(NamedTuple):
    size: int
    strides: Shape  # one for each operand


class Axes:
    """The axes of `shape`, innermost first. Neighbours are joined where they form one run in every operand."""

    def __init__(self, shape: Shape, *strides: Shape) -> None:
        self.at: list[Axis] = []
        for size, *steps in reversed([axis for axis in zip(shape, *strides, strict=True) if axis[0] > 1]):
            if self.at and steps == [self.at[-1].size * step for step in self.at[-1].strides]:
                self.at[-1] = Axis(self.at[-1].size * size, self.at[-1].strides)
            else:
                self.at.append(Axis(size, tuple(steps)))
        self.at = self.at or [Axis(1, (0,) * len(strides))]
        self.rank = len(self.at)

"""The struct of axes.h, with which a kernel walks strided operands of any rank, and when it may take wide pieces."""

from collections.abc import Sequence
from typing import NamedTuple

from minigrad.base import Shape, Window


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


def is_aligned(x: Window, strides: Sequence[int], vector: int) -> bool:
    """Does every run of `vector` along the last of `strides` start on a multiple of its size?"""
    *outer, inner = strides
    return inner == 1 and all(n % vector == 0 for n in (*outer, x.offset))


def has_aligned_rows(x: Window, piece_bytes: int) -> bool:
    """Is each row contiguous, and does it start on a multiple of `piece_bytes`?"""
    starts = (n * x.dtype.itemsize for n in (*x.strides[:-1], x.offset))
    return (x.strides[-1] == 1 or x.shape[-1] == 1) and all(n % piece_bytes == 0 for n in starts)

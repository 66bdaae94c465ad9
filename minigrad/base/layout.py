"""Layout: where in memory each element of a view lies.

A layout is a nest of loops, each a (size, stride) pair, that visits the elements in row-major order. It
does not know the tensor's shape, so a reshape leaves it as it is. Other views first `split` the loops
among the axes. Adjacent loops that form one run are always joined, so equal layouts compare equal.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from minigrad.base.meta import Shape

Run = tuple[int, int]
_remembered = functools.lru_cache(4096)  # a model has few layouts, and asks about them again and again


class NotStridedError(Exception):
    """No strides describe this view: the elements must be copied first."""


class Layout(NamedTuple):
    runs: tuple[Run, ...]
    offset: int = 0

    @staticmethod
    def of(runs: Iterable[Run], offset: int = 0) -> Layout:
        joined: list[Run] = []
        for size, stride in runs:
            if joined and joined[-1][1] == size * stride and size != 1:
                joined[-1] = (joined[-1][0] * size, stride)
            elif size != 1:
                joined.append((size, stride))
        return Layout(tuple(joined), offset)

    @staticmethod
    @_remembered
    def contiguous(numel: int) -> Layout:
        return Layout.of([(numel, 1)])

    @staticmethod
    @_remembered
    def row_major(shape: Shape) -> Layout:
        return Layout.contiguous(math.prod(shape))

    @staticmethod
    @_remembered
    def ordered_as(given: tuple[tuple[Layout | None, Shape], ...], shape: Shape) -> Layout | None:
        """With no gaps, and the axes in the order of the strides of the given operands. None stands for row-major.

        Of two axes, the first operand that is broadcast along neither says which is the inner one.
        """
        if 0 in shape:
            return None
        operands = []
        for layout, own in given:
            with contextlib.suppress(NotStridedError):
                operands.append((0,) * (len(shape) - len(own)) + (layout or Layout.row_major(own)).strides(own))
        order = [*range(len(shape))]
        for moving in reversed(range(len(shape))):  # an insertion sort, from the innermost axis outwards
            for other in range(moving + 1, len(shape)):
                a, b = order[moving], order[other]
                gap = next((strides[a] - strides[b] for strides in operands if strides[a] and strides[b]), 0)
                if gap > 0:
                    break
                if gap < 0:
                    order[moving], order[other], moving = b, a, other
        packed = {dim: math.prod(shape[inner] for inner in order[i + 1 :]) for i, dim in enumerate(order)}
        return Layout.of((size, packed[dim]) for dim, size in enumerate(shape)).unless_plain(math.prod(shape))

    @property
    def distinct(self) -> int:
        """How many different elements it visits."""
        return math.prod(size for size, stride in self.runs if stride)

    @property
    def end(self) -> int:
        """The position after its last element."""
        return self.offset + sum((size - 1) * stride for size, stride in self.runs) + 1

    def is_one_to_one(self) -> bool:
        """Does it surely step forwards, and visit no element twice?"""
        reach = 0
        for size, stride in sorted(self.runs, key=operator.itemgetter(1)):
            if stride <= reach:
                return False
            reach += (size - 1) * stride
        return True

    @_remembered
    def unless_plain(self, numel: int) -> Layout | None:
        """What a tensor remembers of it. None stands for row-major."""
        return self._replace(offset=0) if self.runs != Layout.contiguous(numel).runs else None

    def cuts(self) -> set[int]:
        """The element counts after which one of the loops starts over."""
        return set(itertools.accumulate([size for size, _ in reversed(self.runs)], operator.mul))

    def split(self, shape: Shape) -> list[list[Run]]:
        """The loops of each axis."""
        pending, axes = list(reversed(self.runs)), []
        for needed in shape:
            axis = []
            while needed > 1:
                size, stride = pending.pop()
                if size > needed and size % needed == 0:
                    pending.append((size // needed, stride))
                    size, stride = needed, stride * (size // needed)
                elif needed % size:
                    raise NotStridedError
                axis.append((size, stride))
                needed //= size
            axes.append(axis)
        return axes

    @_remembered
    def strides(self, shape: Shape) -> Shape:
        """One stride for each axis; 0 for an axis of size 1."""
        axes = self.split(shape)
        if any(len(axis) > 1 for axis in axes):
            raise NotStridedError
        return tuple(axis[0][1] if axis else 0 for axis in axes)

    @_remembered
    def full_strides(self, shape: Shape) -> Shape:
        """The same as PyTorch and NumPy show them. Where any stride would do, it is the row-major one."""
        strides, after = [0] * len(shape) if 0 in shape else [*self.strides(shape)], 1
        for d in reversed(range(len(shape))):
            if shape[d] == 1 or 0 in shape:
                strides[d] = after
            after = strides[d] * max(shape[d], 1)
        return tuple(strides)

    @_remembered
    def permute(self, shape: Shape, /, dims: Shape) -> Layout:
        axes = self.split(shape)
        return Layout.of((run for dim in dims for run in axes[dim]), self.offset)

    @_remembered
    def expand(self, old: Shape, /, shape: Shape) -> Layout:
        axes = self.split((1,) * (len(shape) - len(old)) + old)
        runs = (run for axis, size in zip(axes, shape, strict=True) for run in axis or [(size, 0)])
        return Layout.of(runs, self.offset)

    @_remembered
    def slice(self, shape: Shape, /, dim: int, start: int, length: int, step: int = 1) -> Layout:
        """The window may reach outside the axis; whoever loads through it must then mask."""
        axes = self.split(shape)
        (size, stride), *inner = axes[dim] or [(1, 0)]
        block = shape[dim] // size
        if len(inner) == 1 and (start, length, step, block) == (0, size, size + 1, size):  # a diagonal
            axes[dim] = [(size, stride + inner[0][1])]
            return Layout.of((run for axis in axes for run in axis), self.offset)
        if inner and (step != 1 or start % block or length % block):
            raise NotStridedError
        axes[dim] = [(length // block, stride * step), *inner]
        return Layout.of((run for axis in axes for run in axis), self.offset + start // block * stride)

    def flip(self, shape: Shape, /, dims: Shape) -> Layout:
        axes, offset = self.split(shape), self.offset
        for dim in dims:
            offset += sum((size - 1) * stride for size, stride in axes[dim])
            axes[dim] = [(size, -stride) for size, stride in axes[dim]]
        return Layout.of((run for axis in axes for run in axis), offset)


def inverse(order: Shape) -> Shape:
    """The order of axes that undoes a permute by this one."""
    return tuple(map(order.index, range(len(order))))

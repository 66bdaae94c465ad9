"""Cutting a nest of loops into tiles, and dealing the tiles to the cores, round by round."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from minigrad.base import Shape


class Span(NamedTuple):
    """One axis of a round: `cores` tiles of `size`, the first at `start` and each `pitch` after the one before."""

    start: int
    cores: int
    pitch: int
    size: int


Round = tuple[Span, ...]


def fit(shape: Shape, room: int) -> Shape:
    """The largest tile of at most `room` elements that takes whole inner axes first."""
    tile = []
    for size in reversed(shape):
        tile.append(max(1, min(size, room)))
        room = room // tile[-1] if size <= room else 1
    return tuple(reversed(tile))


@functools.lru_cache(1024)
def rounds(shape: Shape, tile: Shape, cores: int) -> list[Round]:
    """The tiles of one round have one shape, so the ragged edges get rounds of their own."""
    pieces = [
        [span for span in (Span(0, n // size, size, size), Span(n - n % size, 1, size, n % size)) if span.size]
        for n, size in zip(shape, tile, strict=True)
    ]
    rounds: list[Round] = []
    for box in itertools.product(*pieces):
        at_once = fit(tuple(span.cores for span in box), cores)
        axes = [
            [
                span._replace(start=span.start + first * span.pitch, cores=min(count, span.cores - first))
                for first in range(0, span.cores, count)
            ]
            for span, count in zip(box, at_once, strict=True)
        ]
        rounds += itertools.product(*axes)
    return rounds


def steps(spans: Round, step: Shape) -> Iterator[Round]:
    """The same cores walk through their tiles in smaller ones."""
    axes = [
        [Span(start + at, cores, pitch, min(length, size - at)) for at in range(0, size, length)]
        for (start, cores, pitch, size), length in zip(spans, step, strict=True)
    ]
    return itertools.product(*axes)

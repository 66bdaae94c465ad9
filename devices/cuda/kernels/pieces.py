"""When a kernel may use the wide loads and stores of pieces.cuh."""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.base.window import Window


def is_aligned(x: Window, strides: Sequence[int], vector: int) -> bool:
    """Does every run of `vector` along the last of `strides` start on a multiple of its size?"""
    *outer, inner = strides
    return inner == 1 and all(n % vector == 0 for n in (*outer, x.offset))

"""Composites that CuPy computes in one go, which spares eager mode's host the dispatch of their parts."""

import itertools
from typing import Any

import numpy as np

from minigrad.base import Meta, Shape
from minigrad.devices.cuda.driver import cupy
from minigrad.devices.kernels import parts
from minigrad.plugins import register_kernel


def _accepts(x: Meta, *others: Meta, **attrs: Any) -> bool | str:
    return parts.can_replace(x.device, frozenset(["add", "mul", "cast", "slice"]))


def _split(x: Any, *, dim: int, sizes: Shape) -> list[Any]:
    before, ends = (slice(None),) * dim, itertools.accumulate(sizes, initial=0)
    return [x[(*before, slice(start, stop))] for start, stop in itertools.pairwise(ends)]


_facts: dict[str, Any] = {"accepts": _accepts, "in_compiled": "never", "name": "CuPy"}
register_kernel("split", "cuda", _split, **_facts)
register_kernel("mixed_add", "cuda", lambda a, b: cupy().add(a, b, dtype=np.float32), **_facts)
register_kernel("mixed_mul", "cuda", lambda a, b: cupy().multiply(a, b, dtype=np.float32), **_facts)

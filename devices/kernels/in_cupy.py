"""Small eager kernels in CuPy. Each spares the host the dispatch of a composite's parts, or several launches."""

import itertools
from typing import Any

import numpy as np

from minigrad.base import Meta, Shape
from minigrad.core import OPS
from minigrad.devices.cuda.driver import cupy
from minigrad.devices.kernels import parts
from minigrad.methods.bounds import MOST_COPIED
from minigrad.plugins import register_kernel


def _accepts(x: Meta, *others: Meta, **attrs: Any) -> bool | str:
    return parts.can_replace(x.device, frozenset(["add", "mul", "cast", "slice"]))


def _split(x: Any, *, dim: int, sizes: Shape) -> list[Any]:
    before, ends = (slice(None),) * dim, itertools.accumulate(sizes, initial=0)
    return [x[(*before, slice(start, stop))] for start, stop in itertools.pairwise(ends)]


def _are_few(ids: Meta, **attrs: int) -> bool | str:
    return 0 < ids.numel <= MOST_COPIED or f"it takes 1 to {MOST_COPIED} indices"


def _check_on_host(ids: Any, **attrs: int) -> Any:
    """The check waits for the GPU anyway. There it would be four kernels, which CuPy takes seconds to compile."""
    OPS["check_index"].forward(np, ids.get(), **attrs)
    return ids


_facts: dict[str, Any] = {"accepts": _accepts, "in_compiled": "never", "name": "CuPy"}
register_kernel("split", "cuda", _split, **_facts)
register_kernel("mixed_add", "cuda", lambda a, b: cupy().add(a, b, dtype=np.float32), **_facts)
register_kernel("mixed_mul", "cuda", lambda a, b: cupy().multiply(a, b, dtype=np.float32), **_facts)
register_kernel("check_index", "cuda", _check_on_host, accepts=_are_few, in_compiled="never", name="on the host")

"""The calls that `check_device` makes: the ops' samples. Together with their gradients, they reach every op."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.base import DType, dtypes
from minigrad.core import OPS, apply


def _drawn(shape: tuple[int, ...], dtype: DType, positive: bool, random: np.random.Generator) -> np.ndarray:
    """Floats are distinct, and stay clear of whole numbers and of each other, where functions have corners."""
    count = int(np.prod(shape))
    if dtype.category < dtypes.FLOATING:
        signs = 1 if positive or dtype is dtypes.uint8 else random.choice([-1, 1], count)
        values = random.integers(0, 2, count) if dtype is dtypes.bool_ else random.integers(1, 5, count) * signs
    else:
        grid = (np.arange(0 if positive else -32, 32) + random.uniform(0.25, 0.75)) / 16 + 0.25 * positive
        values = random.choice(grid, count, replace=False) * (1 + 0.5j if dtype.is_complex else 1)
    return np.asarray(values).reshape(shape).astype(dtype.numpy)


def calls(dtype: DType) -> Iterator[tuple[str, Callable[..., Any], list[np.ndarray]]]:
    """Each op that computes in `dtype`, a function that calls it, and its arguments.

    The simplest ops come first, so that a wrong one is blamed before any op that is made of it.
    """
    random = np.random.default_rng(0)
    for op in sorted(OPS.values(), key=lambda op: (op.composite, op.kind != "elementwise")):
        for sample in op.samples if dtype in op.dtypes else ():
            given = [*sample.tensors.values()]
            if dtype.is_floating_point or list not in map(type, given):
                arrays = [_drawn(x, dtype, sample.positive, random) if type(x) is tuple else x for x in given]
                function = sample.bound(sample.call or functools.partial(apply, op.name))
                yield op.name, function, [np.array(x, dtype.numpy) if type(x) is list else x for x in arrays]

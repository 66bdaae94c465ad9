"""When do two results agree? And does a gradient agree with finite differences?

A fixed tolerance would pass any result that is tiny. So the tolerance is a fraction of the result's largest value.
Where terms cancel, rounding can exceed that. A result may then differ about as much as the inputs' last bits move it.
"""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from minigrad.base import dtypes
from minigrad.checks.case import Case, is_float, readable

Arrays = Sequence[np.ndarray]
Compute = Callable[[Case], Arrays]

# By the least precise dtype in the call, as a part of the largest value in the result.
TOLERANCE = {dtypes.bfloat16: 3e-2, dtypes.float16: 4e-3, dtypes.float32: 5e-5, dtypes.complex64: 5e-5}
PROBED_ELEMENTS = 8  # of each input, by finite differences; one more probe moves them all


class Mismatch(Exception):
    pass


def upstream(shape: tuple[int, ...], output: int) -> np.ndarray:
    """A gradient for an output. All ones would hide a rule that ignores it. 16-bit floats hold these exactly."""
    return (np.random.default_rng(output).integers(-8, 8, shape) + 0.5) / 4


def _epsilon(a: np.ndarray) -> float:
    return float(ml_dtypes.finfo(a.dtype).eps)


def _noise(case: Case, compute: Compute, number: int) -> float:
    """How far result `number` typically moves when the last bits of the inputs change."""
    random, runs = np.random.default_rng(0), []
    for _ in range(4):
        nudged = [a * (1 + _epsilon(a) * random.uniform(-2, 2, a.shape)) if is_float(a) else a for a in case.arrays]
        arrays = [np.asarray(new).astype(old.dtype) for new, old in zip(nudged, case.arrays, strict=True)]
        runs.append(readable(compute(case._replace(arrays=arrays))[number]))
    moves = np.abs(np.diff(runs, axis=0))
    return float(np.median(moves[np.isfinite(moves)])) if np.isfinite(moves).any() else 0.0


def first_difference(
    case: Case, got: Arrays, wanted: Arrays, tolerance: float | None, compute: Compute | None
) -> tuple[int, tuple[int, ...]] | None:
    """Which result differs, and where. `compute` gives such results for other inputs."""
    if tolerance is None:
        tolerance = max(TOLERANCE.get(dtypes.from_numpy(a.dtype), 1e-9) for a in (*case.arrays, *got))
    for number, (a, b) in enumerate(zip(got, wanted, strict=True)):
        a, b = readable(a), readable(b)
        with np.errstate(all="ignore"):
            if a.dtype.kind in "fc":
                size = float(np.abs(b[np.isfinite(b)]).max(initial=0))
                size = size if size > 1e-14 else 1e-3  # zeros, even with float64's rounding, have no size of their own
                gap = float(ml_dtypes.finfo(got[number].dtype).smallest_subnormal)  # between the smallest numbers
                close = np.isclose(a, b, 0, tolerance * size + gap, equal_nan=True)
                if compute is not None and not close.all():
                    close |= np.abs(a - b) <= 16 * _noise(case, compute, number)
            else:
                close = a == b
        if not close.all():
            return number, tuple(map(int, np.unravel_index(np.argmin(close), a.shape)))
    return None


def check_gradient(case: Case, i: int, gradient: np.ndarray, compute: Compute) -> None:
    """Compare `gradient`, that of Σ output · upstream by input `i`, with finite differences in a few directions.

    A long step crosses corners and curves, and a short one drowns in rounding. So it is enough that one step agrees.
    """
    x, gradient, random = case.arrays[i], gradient.astype(np.float64), np.random.default_rng(0)
    ladder, limit = ((1e-6, 1e-3, 1e-8, 1e-2), 1e-3) if x.dtype == np.float64 else ((2**-7, 2**-10, 2**-4), 2e-2)
    steps = [step for step in ladder if step >= 4 * _epsilon(x)]
    wide = x.astype(np.float64)
    directions = {}
    for flat in np.sort(random.permutation(x.size)[:PROBED_ELEMENTS]):
        directions[f"{[*map(int, np.unravel_index(flat, x.shape))]}"] = (np.arange(x.size) == flat).reshape(x.shape)
    directions[", along a random direction,"] = random.choice([-1, 1], x.shape)

    def disagreement(direction: np.ndarray, step: float) -> tuple[float, float] | None:
        """The slope by backward and by differences, unless they agree."""
        offset = np.where(np.isfinite(wide), direction * step * np.where(wide == 0, 1, np.abs(wide)), 0)
        ends = [np.asarray(wide + sign * offset).astype(x.dtype) for sign in (1, -1)]
        moved = np.where(offset != 0, ends[0].astype(float) - ends[1].astype(float), 0)
        results = (compute(case._replace(arrays=[*case.arrays[:i], end, *case.arrays[i + 1 :]])) for end in ends)
        numeric = squares = rounding = 0.0
        for number, (up, down) in enumerate(zip(*results, strict=True)):
            if is_float(up):
                g, high, low = upstream(up.shape, number), up.astype(float), down.astype(float)
                change = np.where(high == low, 0, high - low) * g
                numeric, squares = numeric + change.sum(), squares + np.square(change).sum()
                blurred = np.isfinite(high) & ((change != 0) | ~change.any())
                rounding += 2 * _epsilon(up) * float(np.linalg.norm((high * g)[blurred]))
        analytic = float(gradient[moved != 0] @ moved[moved != 0])
        curving = np.sum(np.abs(moved[wide == 0]) ** 3)  # at zero, the slope of x³ is all error
        if step == max(steps):  # terms that cancel inside the op leave rounding of the inputs' size
            rounding += 4 * _epsilon(x) * float(np.linalg.norm(wide[np.isfinite(wide)]))
        if not np.isfinite(numeric) or abs(analytic - numeric) <= limit * squares**0.5 + rounding + curving:
            return None
        length = float(np.linalg.norm(moved))
        return analytic / length, numeric / length

    for where, direction in directions.items():
        with np.errstate(all="ignore"):
            if (slopes := disagreement(direction, steps[0])) and all(disagreement(direction, s) for s in steps[1:]):
                found = f"{slopes[0]:.6g} by backward, but {slopes[1]:.6g} by finite differences"
                raise Mismatch(f"the gradient of input tensor {i}{where} is {found}")

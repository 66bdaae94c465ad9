"""`mg.gradcheck`: compare a function's gradients with finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.autograd import gradients
from minigrad.autograd.grad_mode import enable_grad
from minigrad.base import dtypes
from minigrad.core import Tensor, as_tuple
from minigrad.memory.copying import from_data


class GradcheckError(RuntimeError):
    """A gradient differs from its finite difference."""


@enable_grad
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Check the whole Jacobian of `func(*inputs)`, for every input that requires grad. Use float64 inputs."""
    inputs = as_tuple(inputs)
    checked = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
    if not checked:
        raise ValueError("gradcheck: no input requires grad")
    for i in checked:
        if inputs[i].dtype is not dtypes.float64:
            raise TypeError(f"gradcheck: finite differences need float64, but input {i} is {inputs[i].dtype}")

    def evaluate(i: int, point: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        x = from_data(point, dtypes.float64, inputs[i].device).requires_grad_()
        results = func(*inputs[:i], x, *inputs[i + 1 :])
        results = results if isinstance(results, (tuple, list)) else [results]
        parts = [part for y in results for part in ((y.real, y.imag) if y.dtype.is_complex else (y,))]
        return x, [part for part in parts if part.dtype.is_floating_point]

    def values(i: int, point: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(y.numpy().ravel() for y in evaluate(i, point)[1])])

    for i in checked:
        point = inputs[i]._host("gradcheck")
        analytic = _jacobian(*evaluate(i, point))
        for column, position in enumerate(np.ndindex(point.shape)):
            step = np.zeros_like(point)
            step[position] = eps
            numeric = (values(i, point + step) - values(i, point - step)) / (2 * eps)
            wrong = np.flatnonzero(~np.isclose(analytic[:, column], numeric, rtol=rtol, atol=atol))
            if wrong.size and raise_exception:
                raise GradcheckError(
                    f"gradcheck: d output[{wrong[0]}] / d input {i}{list(position)} is "
                    f"{analytic[wrong[0], column]:.6g} by backward, but {numeric[wrong[0]]:.6g} by finite differences"
                )
            if wrong.size:
                return False
    return True


def _jacobian(x: Tensor, outputs: list[Tensor]) -> np.ndarray:
    """A row for each output element. Seeds are -2.5 and not 1, which would hide a rule that ignores them."""
    rows = []
    for y in outputs:
        for position in np.ndindex(y.shape):
            seed, gradient = np.zeros(y.shape), None
            seed[position] = -2.5
            if y.requires_grad:
                (gradient,) = gradients.grad(y, x, from_data(seed, y.dtype, y.device), True, allow_unused=True)
            rows.append(np.zeros(x.numel()) if gradient is None else gradient.numpy().ravel() / -2.5)
    return np.array(rows).reshape(len(rows), x.numel())

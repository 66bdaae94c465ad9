"""Filling a parameter in place. Nothing here is recorded on the tape.

A weight is [out, in, ...]. Xavier's scale keeps the variance of the signal and of its gradient about level through
a layer; Kaiming's keeps one of the two exactly level, allowing for what the activation takes away.
"""

import math

import numpy as np

from minigrad.autograd.grad_mode import no_grad
from minigrad.core import Tensor
from minigrad.ops import functions
from minigrad.ops.common import require_floating, where
from minigrad.ops.random import Generator

__all__ = [
    "calculate_gain", "constant_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_", "orthogonal_",
    "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

Rng = Generator | None  # None is the default generator


@no_grad
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with 1."""
    return constant_(tensor, 1)


@no_grad
def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with ones on its diagonal and zeros elsewhere."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got shape {tensor.shape}")
    return tensor.copy_(functions.eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


@no_grad
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Rng = None) -> Tensor:
    """Fill with numbers drawn uniformly from [a, b)."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Rng = None) -> Tensor:
    """Fill with numbers drawn from a normal distribution."""
    return tensor.normal_(mean, std, generator=generator)


def _inverse_erf(y: Tensor) -> Tensor:
    """Winitzki's approximation, and one step of Newton's method."""
    log = (-y * y).log1p()
    b, c = 2 / (math.pi * 0.147) + log / 2, log / -0.147
    size = (c / ((b * b + c).sqrt() + b)).sqrt()
    x = where(y < 0, -size, size)
    return x - (x.erf() - y) * (x * x).exp() * (math.sqrt(math.pi) / 2)


def _in_tail(tensor: Tensor, near: float, far: float, generator: Rng) -> Tensor:
    """A standard normal between two positive bounds. float32 cannot hold its chances, so the host inverts them."""
    import statistics  # here, because it is slow to import and seldom needed

    most, least = (math.erfc(bound / math.sqrt(2)) / 2 for bound in (near, far))
    chances = most - functions.rand(tensor.shape, device="cpu", generator=generator).double().numpy() * (most - least)
    return functions.tensor(-np.vectorize(statistics.NormalDist().inv_cdf, [float])(chances), device="cpu")


@no_grad
def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Rng = None
) -> Tensor:
    """A normal distribution cut to [a, b]. The bounds are values, and not multiples of `std`."""
    require_floating("trunc_normal_", tensor=tensor.meta)
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_: need std > 0 and a <= b, got std={std}, a={a} and b={b}")
    near, far = sorted(abs(bound - mean) / std for bound in (a, b))
    if near > 2 and not a < mean < b and tensor.device.holds_data:
        if near > 37:  # where the chances leave float64
            raise ValueError(f"trunc_normal_: [{a}, {b}] lies more than 37 deviations of {std} from the mean, {mean}")
        values = _in_tail(tensor, near, far, generator) * (std if a > mean else -std) + mean
        return tensor.copy_(values.clip(a, b))
    scale, limit = std * math.sqrt(2), 1 - 2**-24  # the last float32 below 1, where the inverse is still finite
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    shares = functions.rand(tensor.shape, device=tensor.device, generator=generator) * (high - low) + low
    return tensor.copy_((_inverse_erf(shares.clip(-limit, limit)) * scale + mean).clip(a, b))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for an activation. `param` is leaky_relu's slope."""
    slope = 0.01 if param is None else param
    gains = dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2)), "selu": 3 / 4}
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain: nonlinearity must be one of {', '.join(gains)}, got {nonlinearity!r}")
    return gains[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """A weight's inputs and outputs. It has PyTorch's name, because hand-written layers call it."""
    if tensor.ndim < 2:
        raise ValueError(f"init: a weight needs at least two axes, got shape {tensor.shape}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / (sum(_calculate_fan_in_and_fan_out(tensor)) or 1))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Rng = None) -> Tensor:
    """Fill uniformly, with a standard deviation of gain * sqrt(2 / (inputs + outputs))."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Rng = None) -> Tensor:
    """Fill from a normal distribution with a standard deviation of gain * sqrt(2 / (inputs + outputs))."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"init: mode must be 'fan_in' or 'fan_out', got {mode!r}")
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor)
    return calculate_gain(nonlinearity, a) / math.sqrt((fan_in if mode == "fan_in" else fan_out) or 1)


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Rng = None
) -> Tensor:
    """Fill uniformly, with a standard deviation of gain / sqrt(inputs), or of outputs for mode="fan_out"."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Rng = None
) -> Tensor:
    """Fill from a normal distribution with `kaiming_uniform_`'s standard deviation. `a` is leaky_relu's slope."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


@no_grad
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Rng = None) -> Tensor:
    """Orthonormal rows, or columns if those are fewer. The factorisation runs on the host."""
    require_floating("orthogonal_", tensor=tensor.meta)
    columns, _ = _calculate_fan_in_and_fan_out(tensor)
    if not (tensor.numel() and tensor.device.holds_data):
        return tensor
    sizes = sorted((len(tensor), columns), reverse=True)
    q, r = np.linalg.qr(functions.randn(sizes, device="cpu", generator=generator).double().numpy())
    q = q * np.copysign(gain, np.diag(r) * gain)  # the signs that make every such matrix as likely as another
    matrix = q if len(tensor) >= columns else q.T
    return tensor.copy_(functions.tensor(matrix.reshape(tensor.shape), dtype=tensor.dtype, device=tensor.device))

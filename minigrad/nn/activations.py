"""Activations, as functions and then as modules.

relu, silu, gelu and softmax are ops. The others are Tensor code around `where`. At a kink, such as x = 0 in
`where(x > 0, x, x * slope)`, the gradient is that of the branch that the comparison picks. The other branch must stay
finite too, or its gradient would be 0 times infinity, which is NaN.
"""

from minigrad.autograd.nodes import scoped
from minigrad.base import DType, accepts_axis
from minigrad.core import Tensor, apply
from minigrad.memory.layouts import row_major
from minigrad.nn import init
from minigrad.nn.common import by_channel, floats, precise_type, returned
from minigrad.nn.module import Module
from minigrad.nn.parameter import Parameter
from minigrad.ops.common import require_tensors, where
from minigrad.ops.functions import Where, zeros
from minigrad.plugins import warn


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    result = apply("relu", input)
    return input.copy_(result) if inplace else result


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x), which is also called swish."""
    result = apply("silu", input)
    return input.copy_(result) if inplace else result


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the chance that a standard normal number is below x. `approximate="tanh"` uses GPT-2's formula."""
    return apply("gelu", input, approximate=approximate)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + e^-x), which lies between 0 and 1."""
    return apply("sigmoid", input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent, which lies between -1 and 1."""
    return apply("tanh", input)


def _softmax_axis(op: str, input: Tensor, dim: int | None) -> int:
    require_tensors(op, input=input)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warn(f"{op}: no dim was given, so it is {dim}, as in PyTorch", stacklevel=4)
    return dim


@accepts_axis
def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """Probabilities from scores: e^x / sum(e^x) along `dim`. `dtype` casts the input first."""
    return Tensor.softmax(input, _softmax_axis("softmax", input, dim), dtype)


@accepts_axis
def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`. It stays accurate where a probability would round to 0."""
    return Tensor.log_softmax(input, _softmax_axis("log_softmax", input, dim), dtype)


@scoped
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where x > 0, and x * negative_slope elsewhere."""
    x = floats("leaky_relu", input)
    return returned(input, where(x > 0, x, x * negative_slope), inplace)


@scoped
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one in all, or one for each channel (axis 1)."""
    x, channels = floats("prelu", input), input.shape[1] if input.ndim > 1 else 1
    if weight.shape not in ((), (1,), (channels,)):
        raise ValueError(f"prelu: weight must hold 1 or {channels} slopes, got shape {weight.shape}")
    slope = weight.reshape(()) if channels == 1 else by_channel(weight, x)
    return returned(input, where(positive := x > 0, x, where(positive, 0, x) * slope))


def _elu(x: Tensor, alpha: float) -> Tensor:
    return where(positive := x > 0, x, where(positive, 0, x).expm1() * alpha)


@scoped
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where x > 0, and alpha * (e^x - 1) elsewhere."""
    return returned(input, _elu(floats("elu", input), alpha), inplace)


@scoped
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, with the two constants that keep a mean of 0 and a variance of 1."""
    return returned(input, _elu(floats("selu", input), 1.6732632423543772) * 1.0507009873554805, inplace)


def log1p_exp(x: Tensor) -> Tensor:
    """log(1 + e^x) = max(x, 0) + log(1 + e^-|x|), which cannot overflow."""
    return where(positive := x > 0, x, 0) + where(positive, -x, x).exp().log1p()


@scoped
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + e^(beta x)) / beta, a smooth `relu`. It is x itself where beta x is above `threshold`."""
    x = floats("softplus", input)
    return where((scaled := x * beta) > threshold, x, log1p_exp(scaled) / beta).to(precise_type(input))


@scoped
def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), computed without overflow."""
    return row_major(returned(input, -log1p_exp(-floats("logsigmoid", input))))


@scoped
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    x = floats("mish", input)
    return returned(input, x * log1p_exp(x).tanh(), inplace)


def _between(x: Tensor, low: float, high: float) -> Tensor:
    """`clip`, but with no gradient on the bounds themselves."""
    return where((x > low) & (x < high), x, x.detach().clip(low, high))


@scoped
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x, clipped to [min_val, max_val]."""
    require_tensors("hardtanh", input=input)
    if not min_val <= max_val:
        raise ValueError(f"hardtanh: min_val must not exceed max_val, got {min_val} and {max_val}")
    return returned(input, _between(input, min_val, max_val), inplace)


@scoped
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x, clipped to [0, 6]."""
    require_tensors("relu6", input=input)
    return returned(input, _between(input, 0, 6), inplace)


@scoped
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6, which is a sigmoid made of straight lines."""
    return returned(input, (_between(floats("hardsigmoid", input), -3, 3) + 3) / 6, inplace)


@scoped
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    x = floats("hardswish", input)
    return returned(input, x * ((_between(x, -3, 3) + 3) / 6), inplace)


@scoped
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    x = floats("glu", input)
    if not x.ndim or x.size(dim) % 2:
        raise ValueError(f"glu: axis {dim} must have an even size, got shape {x.shape}")
    value, gate = x.chunk(2, dim)
    return returned(input, value * gate.sigmoid())


class _InPlace(Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_InPlace):
    """`relu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class SiLU(_InPlace):
    """`silu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


class SELU(_InPlace):
    """`selu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return selu(input, self.inplace)


class Mish(_InPlace):
    """`mish` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return mish(input, self.inplace)


class ReLU6(_InPlace):
    """`relu6` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return relu6(input, self.inplace)


class Hardsigmoid(_InPlace):
    """`hardsigmoid` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return hardsigmoid(input, self.inplace)


class Hardswish(_InPlace):
    """`hardswish` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return hardswish(input, self.inplace)


class LeakyReLU(_InPlace):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


class ELU(_InPlace):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return elu(input, self.alpha, self.inplace)


class Hardtanh(_InPlace):
    """`hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Tensor) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


class PReLU(Module):
    """`prelu` as a layer. It learns `num_parameters` slopes, which start at `init`."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Where = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(zeros(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta, self.threshold)


class Tanh(Module):
    """`tanh` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return tanh(input)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


class LogSigmoid(Module):
    """`logsigmoid` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return logsigmoid(input)


class GLU(Module):
    """`glu` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return glu(input, self.dim)


class Softmax(Module):
    """`softmax` as a layer."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(Module):
    """`log_softmax` as a layer."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)

"""Normalisation, as functions and then as modules: of a row, of a group of channels, and of a channel in a batch."""

import math
from collections.abc import Sequence

import numpy as np

from minigrad.autograd.grad_mode import no_grad
from minigrad.autograd.nodes import scoped
from minigrad.base import Dims, DType, Shape, broadcast_shapes, dtypes, integers
from minigrad.core import Tensor, apply
from minigrad.memory.layouts import row_major
from minigrad.nn import init
from minigrad.nn.common import by_channel, floats, precise_type, returned
from minigrad.nn.module import Module
from minigrad.nn.parameter import Parameter
from minigrad.ops.common import wide
from minigrad.ops.functions import Where, ones, zeros

Affine = Tensor | None  # a norm's weight or bias, which it may lack


def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Affine = None, eps: float | None = None) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight over the last axes. `eps` defaults to float32's or float64's epsilon."""
    if eps is None:
        eps = float(np.finfo(np.float64 if input.dtype is dtypes.float64 else np.float32).eps)
    return apply("rms_norm", input, weight, shape=integers("rms_norm", [normalized_shape]), eps=eps)


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Affine = None, bias: Affine = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes, which have `normalized_shape`."""
    return apply("layer_norm", input, weight, bias, shape=integers("layer_norm", [normalized_shape]), eps=eps)


def fused_layer_norm(
    x: Tensor,
    weight: Affine,
    norm_bias: Affine,
    eps: float = 1e-5,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_alpha: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """With h = x + bias + residual_alpha * residual: layer_norm(h) over the last axis, and h."""
    if isinstance(eps, Tensor) or isinstance(residual_alpha, Tensor):
        raise TypeError("fused_layer_norm: eps and residual_alpha must be numbers")
    return apply("fused_layer_norm", x, weight, norm_bias, bias, residual, eps=float(eps), alpha=float(residual_alpha))


def _check_channels(op: str, x: Tensor, **vectors: Tensor | None) -> None:
    if x.ndim < 2:
        raise ValueError(f"{op}: input must be [N, C, ...], got shape {x.shape}")
    for name, vector in vectors.items():
        if vector is not None and (vector.shape != x.shape[1:2] or vector.device != x.device):
            got = f"{vector.meta} on {vector.device} for {x.meta} on {x.device}"
            raise ValueError(f"{op}: {name} must have a number for each channel of the input, got {got}")


def _affine(y: Tensor, weight: Affine, bias: Affine) -> Tensor:
    y = y if weight is None else y * by_channel(weight, y)
    return y if bias is None else y + by_channel(bias, y)


@scoped
def group_norm(input: Tensor, num_groups: int, weight: Affine = None, bias: Affine = None, eps: float = 1e-5) -> Tensor:
    """Normalise each group of channels in each sample of [N, C, ...], then scale and shift each channel."""
    x = floats("group_norm", input)
    _check_channels("group_norm", x, weight=weight, bias=bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm: num_groups must divide the {x.shape[1]} channels, got {num_groups}")
    size = math.prod(x.shape[1:]) // num_groups
    y = layer_norm(x.reshape(len(x), num_groups, size), (size,), eps=eps).reshape(x.shape)
    return _affine(y, weight, bias).to(precise_type(input))


@scoped
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Affine = None,
    bias: Affine = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel over the batch. Training uses the batch's statistics, and updates the running ones."""
    x = floats("batch_norm", input)
    _check_channels("batch_norm", x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if eps < 0:
        raise ValueError(f"batch_norm: eps must not be negative, got {eps}")
    if training:
        dims, count = (0, *range(2, x.ndim)), len(x) * math.prod(x.shape[2:])
        if count == 1:
            raise ValueError(f"batch_norm: training needs more than one value for each channel, got shape {x.shape}")
        mean = x.mean(dims, True)
        centred = x - mean
        variance = (centred * centred).mean(dims, True)
        with no_grad():
            for running, seen in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
                if running is not None and count:
                    running.copy_(wide(running) * (1 - momentum) + seen.flatten() * momentum)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm: running_mean and running_var are needed unless training=True")
    else:
        centred, variance = x - by_channel(running_mean, x), by_channel(wide(running_var), x)
    return row_major(returned(input, _affine(centred * (variance + eps).rsqrt(), weight, bias)))


@scoped
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Scale to a p-norm of 1 along `dim`."""
    x = floats("normalize", input)
    return (x / x.norm(p, dim, keepdim=True).clip(eps)).to(precise_type(input))


@scoped
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`."""
    pair = floats("cosine_similarity", x1), floats("cosine_similarity", x2)
    shape = broadcast_shapes("cosine_similarity", x1.shape, x2.shape)
    a, b = (normalize(x.expand(shape), 2.0, dim, eps) for x in pair)
    return (a * b).sum(dim).to(precise_type(x1, x2))


class _Affine(Module):
    """A norm's weight, which starts at 1, and its bias, which starts at 0."""

    def __init__(self, shape: int | Shape, device: Where, dtype: DType | None, **wanted: bool) -> None:
        super().__init__()
        for name, is_wanted in wanted.items():
            self.register_parameter(name, Parameter(zeros(shape, device=device, dtype=dtype)) if is_wanted else None)

    def reset_parameters(self) -> None:
        """Set the weight to 1, and the bias to 0."""
        for name, value in (("weight", 1), ("bias", 0)):
            if (parameter := getattr(self, name, None)) is not None:
                init.constant_(parameter, value)


class RMSNorm(_Affine):
    """`rms_norm` with a learned weight."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        shape = integers("RMSNorm", [normalized_shape])
        super().__init__(shape, device, dtype, weight=elementwise_affine)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(_Affine):
    """`layer_norm` with a learned weight and bias."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        shape = integers("LayerNorm", [normalized_shape])
        super().__init__(shape, device, dtype, weight=elementwise_affine, bias=elementwise_affine and bias)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(_Affine):
    """`group_norm` with a learned weight and bias for each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Where = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: num_groups must divide the {num_channels} channels, got {num_groups}")
        super().__init__(num_channels, device, dtype, weight=affine, bias=affine and bias)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm1d(_Affine):
    """For [N, C] or [N, C, L]. With `momentum=None` the running statistics are plain averages over the batches."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Where = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, device, dtype, weight=affine, bias=affine and bias)
        self.num_features, self.eps, self.momentum, self.affine = num_features, eps, momentum, affine
        self.track_running_stats = track_running_stats
        statistics = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=dtypes.int64),
        }
        for name, start in statistics.items():
            self.register_buffer(name, start if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (2, 3):
            raise ValueError(f"BatchNorm1d: input must be [N, C] or [N, C, L], got shape {input.shape}")
        mean, variance = self.running_mean, self.running_var
        if not self.training and mean is not None:
            return batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)
        if not self.track_running_stats or mean is None:
            return batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        batches = self.num_batches_tracked + 1
        momentum = 1 / batches.to(dtypes.widened(mean.dtype)) if self.momentum is None else self.momentum
        result = batch_norm(input, mean, variance, self.weight, self.bias, True, momentum, self.eps)
        self.num_batches_tracked.copy_(batches)
        return result


class CosineSimilarity(Module):
    """`cosine_similarity` as a module."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)

"""Helpers for a model's parameters taken together: clipping their gradients, and joining them in one vector."""

from collections.abc import Iterable

from minigrad.autograd.grad_mode import no_grad
from minigrad.autograd.nodes import scoped
from minigrad.core import Tensor, apply
from minigrad.devices.kernels.multi_tensor import for_each
from minigrad.nn.utils import rnn
from minigrad.ops.common import wide
from minigrad.ops.functions import cat, zeros

__all__ = ["clip_grad_norm_", "clip_grad_value_", "parameters_to_vector", "rnn", "vector_to_parameters"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    distinct = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    return [gradient for p in distinct if (gradient := p.grad) is not None and 0 not in p.meta.shape]


def scale_gradient(gradient: Tensor, factor: Tensor) -> None:
    """A 16-bit gradient is rounded once, after the product."""
    gradient.copy_(wide(gradient) * factor)


def _clip_gradient(gradient: Tensor, low: Tensor | float, high: Tensor | float) -> None:
    gradient.copy_(gradient.clip(low, high))


@scoped
@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return that norm as it was."""
    norm_type = float(norm_type)
    if not norm_type > 0 or (not isinstance(max_norm, Tensor) and not max_norm >= 0):
        raise ValueError(f"clip_grad_norm_: need max_norm >= 0 and norm_type > 0, got {max_norm} and {norm_type}")
    if not (gradients := _gradients(parameters)):
        return zeros(())
    norm = apply("total_norm", *gradients, order=norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the gradients' norm is {norm.item()}")
    for_each(scale_gradient, gradients, factor=(max_norm / (norm + 1e-6)).minimum(1.0))
    return norm


@scoped
@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clip each element of each gradient to [-clip_value, clip_value]."""
    if not isinstance(clip_value, Tensor) and not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: clip_value must not be negative, got {clip_value}")
    high = clip_value if isinstance(clip_value, Tensor) else float(clip_value)
    for_each(_clip_gradient, _gradients(parameters), low=-high, high=high)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of all the parameters, joined in one vector."""
    return cat([p.flatten() for p in parameters])


@no_grad
def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make the pieces of `vec` the parameters' data. They share its memory."""
    parameters = list(parameters)
    sizes = [p.numel() for p in parameters]
    if vec.shape != (sum(sizes),):
        raise ValueError(f"vector_to_parameters: expected a vector of {sum(sizes)} numbers, got shape {vec.shape}")
    for p, piece in zip(parameters, vec.split(sizes), strict=True):
        p.data = piece.reshape(p.shape).to(p)

"""Filling a parameter in place. Nothing here is recorded on the tape."""

from __future__ import annotations

from minigrad.core.modes import no_grad
from minigrad.core.tensor import Tensor
from minigrad.functions import rand, randn

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zeros_"]


@no_grad
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    if std < 0:
        raise ValueError(f"normal_: std must not be negative, got {std}")
    return tensor.copy_(randn(tensor.shape, device=tensor.device) * std + mean)


@no_grad
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    if a > b:
        raise ValueError(f"uniform_: a must not exceed b, got {a} and {b}")
    return tensor.copy_(rand(tensor.shape, device=tensor.device) * (b - a) + a)


@no_grad
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)

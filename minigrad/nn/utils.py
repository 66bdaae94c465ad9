"""Gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable

from minigrad.core.modes import no_grad, scoped
from minigrad.core.tensor import Tensor
from minigrad.functions import stack, zeros
from minigrad.ops.common import wide

__all__ = ["clip_grad_norm_"]


@scoped
@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return that norm as it was."""
    norm_type = float(norm_type)
    if not norm_type > 0 or (not isinstance(max_norm, Tensor) and not max_norm >= 0):
        raise ValueError(f"clip_grad_norm_: need max_norm >= 0 and norm_type > 0, got {max_norm} and {norm_type}")
    parameters = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    gradients = [p.grad for p in parameters if p.grad is not None and p.numel()]
    if not gradients:
        return zeros(())
    if norm_type == math.inf:
        norm = stack([wide(g).abs().amax() for g in gradients]).amax()
    else:
        sizes = [wide(g) if norm_type == 2 else wide(g).abs() for g in gradients]
        norm = stack([(size**norm_type).sum() for size in sizes]).sum() ** (1 / norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the gradients' norm is {norm.item()}")
    scale = (max_norm / (norm + 1e-6)).minimum(1.0)
    for gradient in gradients:
        gradient.copy_(wide(gradient) * scale)
    return norm

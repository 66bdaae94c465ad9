"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable

from minigrad.core.dispatch import apply
from minigrad.core.modes import no_grad, scoped
from minigrad.core.tensor import Tensor
from minigrad.functions import zeros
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
    gradients = [gradient for p in parameters if (gradient := p.grad) is not None and p.numel()]
    if not gradients:
        return zeros(())
    norm = apply("total_norm", *gradients, order=norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the gradients' norm is {norm.item()}")
    scale = (max_norm / (norm + 1e-6)).minimum(1.0)
    for gradient in gradients:
        gradient.copy_(wide(gradient) * scale)
    return norm

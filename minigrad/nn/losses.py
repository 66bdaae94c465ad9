"""Losses, as functions and then as modules. Under autocast they give float32.

PyTorch's deprecated `size_average` and `reduce` are left out, so the arguments that follow them are keyword-only.
"""

from typing import Any

from minigrad.autograd.nodes import scoped
from minigrad.base import DType, broadcast_shapes
from minigrad.core import Tensor, apply
from minigrad.memory.layouts import row_major
from minigrad.nn.activations import log1p_exp
from minigrad.nn.common import floats, precise_type
from minigrad.nn.module import Module
from minigrad.ops.common import require_all, require_ids, require_tensors, where, wide
from minigrad.plugins import warn

Weight = Tensor | None  # None weighs all alike


def _reduce(op: str, losses: Tensor, reduction: str, dtype: DType | None = None, count: Any = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    result = losses if reduction == "none" else wide(losses).sum()
    if reduction == "mean":
        result = result / (losses.numel() if count is None else count)
    return result.to(dtype or losses.dtype)


# Regression


def _errors(op: str, input: Tensor, target: Tensor) -> tuple[Tensor, DType]:
    require_tensors(op, input=input, target=target)
    if not (dtype := precise_type(input, target)).is_floating_point:
        raise TypeError(f"{op}: input or target must be floating-point, got {input.dtype} and {target.dtype}")
    errors = wide(input) - wide(target)
    if input.shape != target.shape:
        warn(f"{op}: input {input.shape} and target {target.shape} differ in shape, and broadcast", stacklevel=4)
    return errors, dtype


@scoped
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error, (input - target)^2. `reduction` is "mean", "sum" or "none", as in every loss."""
    errors, dtype = _errors("mse_loss", input, target)
    return _reduce("mse_loss", errors**2, reduction, dtype)


@scoped
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error, |input - target|."""
    errors, dtype = _errors("l1_loss", input, target)
    return _reduce("l1_loss", errors.abs(), reduction, dtype)


def _smooth_abs(errors: Tensor, width: float) -> Tensor:
    """A parabola within `width` of zero, and beyond it the lines of slope ±1 that continue it."""
    near = where(inside := (size := errors.abs()) < width, errors, 0)
    return where(inside, near * near * (0.5 / width), size - 0.5 * width)


@scoped
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, with a parabola in place of its kink where the error is below `beta`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    errors, dtype = _errors("smooth_l1_loss", input, target)
    return _reduce("smooth_l1_loss", _smooth_abs(errors, beta) if beta else errors.abs(), reduction, dtype)


@scoped
def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and beyond that the straight line that continues it."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, got {delta}")
    errors, dtype = _errors("huber_loss", input, target)
    return _reduce("huber_loss", _smooth_abs(errors, delta) * delta, reduction, dtype)


# Two classes


def _binary_operands(op: str, input: Tensor, target: Tensor, **weights: Weight) -> tuple[Tensor, Tensor]:
    x = floats(op, input)
    require_tensors(op, target=target)
    if target.shape != x.shape:
        raise ValueError(f"{op}: input and target must have the same shape, got {x.shape} and {target.shape}")
    if not target.dtype.is_floating_point:
        raise TypeError(f"{op}: target must be floating-point, got {target.dtype}; float() converts it")
    for name, weight in weights.items():
        if weight is not None:
            require_tensors(op, **{name: weight})
            if broadcast_shapes(op, weight.shape, x.shape) != x.shape:
                raise ValueError(f"{op}: {name} of shape {weight.shape} does not fit input of shape {x.shape}")
    return x, wide(target)


@scoped
def binary_cross_entropy(input: Tensor, target: Tensor, weight: Weight = None, *, reduction: str = "mean") -> Tensor:
    """For probabilities p. A logarithm stops at -100, and the gradient is (p - target) / max(p (1 - p), 1e-12)."""
    op = "binary_cross_entropy"
    p, t = _binary_operands(op, input, target, weight=weight)
    complaint = f"{op}: input must be between 0 and 1; {op}_with_logits takes logits"
    fixed = require_all((p >= 0) & (p <= 1), p.detach(), complaint)
    at_end = fixed * (1 - fixed) < 1e-12
    inner = where(at_end, fixed, p)
    losses = (t - 1) * (-inner).log1p().maximum(-100) - t * inner.log().maximum(-100)
    losses = losses + where(at_end, p - fixed, 0) * ((fixed - t) * 1e12)  # adds 0, with the ends' gradient
    return _reduce(op, losses if weight is None else losses * weight, reduction, precise_type(input, target))


@scoped
def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Weight = None, *, reduction: str = "mean", pos_weight: Weight = None
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(input), without overflow. `pos_weight` weighs the positive examples."""
    op = "binary_cross_entropy_with_logits"
    x, t = _binary_operands(op, input, target, weight=weight, pos_weight=pos_weight)
    losses = (t if pos_weight is None else t * pos_weight) * log1p_exp(-x) + (1 - t) * log1p_exp(x)
    return _reduce(op, losses if weight is None else losses * weight, reduction, precise_type(input, target))


# Many classes


@scoped
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`input` holds log-probabilities. The divergence proper is "batchmean": the sum over the length of axis 0."""
    x, t = floats("kl_div", input), floats("kl_div", target)
    losses = t.exp() * (t - x) if log_target else t * (where(t == 0, 1, t).log() - x)
    if reduction == "batchmean":
        return _reduce("kl_div", losses, "mean", precise_type(input, target), len(x) if x.ndim else 1)
    return _reduce("kl_div", losses, reduction, precise_type(input, target))


@scoped
def nll_loss(
    input: Tensor, target: Tensor, weight: Weight = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Log-probabilities are [C], [N, C] or [N, C, ...]. Targets are class numbers."""
    x = floats("nll_loss", input)
    require_ids("nll_loss", target=target)
    axis = min(1, x.ndim - 1)
    if not x.ndim or target.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        raise ValueError(f"nll_loss: input [N, C, ...] needs targets [N, ...], got {x.shape} and {target.shape}")
    if weight is not None and weight.shape != (x.shape[axis],):
        raise ValueError(f"nll_loss: weight must have shape ({x.shape[axis]},), got {weight.shape}")
    share = counts = target.long() != ignore_index
    classes = where(counts, target.long(), 0)
    losses = where(counts, -x.gather(axis, classes.unsqueeze(axis)).squeeze(axis), 0)
    if weight is not None:
        share = where(counts, weight[classes], 0)
        losses = losses * share
    return _reduce("nll_loss", row_major(losses), reduction, precise_type(input), wide(share).sum())


@scoped
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Weight = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Logits are [C], [N, C] or [N, C, ...]. Targets are class numbers, or probabilities of the logits' shape."""
    op = "cross_entropy"
    if not (isinstance(input, Tensor) and isinstance(target, Tensor) and input.ndim):
        raise TypeError(f"{op}: logits must be a tensor with at least one axis, and targets a tensor")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be between 0 and 1, got {label_smoothing}")
    class_axis = min(1, input.ndim - 1)
    order = [*(dim for dim in range(input.ndim) if dim != class_axis), class_axis]
    logits = input.permute(order)
    shape, classes = logits.shape[:-1], logits.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"{op}: weight must have shape ({classes},), got {weight.shape}")

    def spread_loss(probabilities: Any) -> Tensor:
        return -(logits.log_softmax(-1) * probabilities * (1 if weight is None else weight)).sum(-1)

    if target.dtype.is_floating_point and target.shape == input.shape:
        if ignore_index >= 0:
            raise ValueError(f"{op}: ignore_index={ignore_index} needs class numbers, not probabilities")
        losses = spread_loss(target.permute(order) * (1 - label_smoothing) + label_smoothing / classes)
        return _reduce(op, losses, reduction)
    if target.shape != shape:
        raise ValueError(f"{op}: logits of shape {input.shape} need targets of shape {shape}, got {target.shape}")
    rows = logits.reshape(target.numel(), classes)
    losses = apply("cross_entropy", rows, target.flatten(), ignore_index=ignore_index).reshape(shape)
    share = counts = target.long() != ignore_index
    if weight is not None:
        share = where(counts, weight[where(counts, target, 0)], 0)
        losses = losses * share
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + where(counts, spread_loss(label_smoothing / classes), 0)
    return _reduce(op, losses, reduction, count=wide(share).sum())


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class MSELoss(_Loss):
    """`mse_loss` as a module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`l1_loss` as a module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    """`smooth_l1_loss` as a module."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    """`huber_loss` as a module."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(_Loss):
    """`kl_div` as a module."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class _WeightedLoss(_Loss):
    def __init__(self, weight: Weight = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class BCELoss(_WeightedLoss):
    """`binary_cross_entropy` as a module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """`binary_cross_entropy_with_logits` as a module."""

    def __init__(self, weight: Weight = None, *, reduction: str = "mean", pos_weight: Weight = None) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        weights = {"weight": self.weight, "pos_weight": self.pos_weight}
        return binary_cross_entropy_with_logits(input, target, reduction=self.reduction, **weights)


class NLLLoss(_WeightedLoss):
    """`nll_loss` as a module."""

    def __init__(self, weight: Weight = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class CrossEntropyLoss(_WeightedLoss):
    """`cross_entropy` as a module."""

    def __init__(
        self, weight: Weight = None, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        options: dict[str, Any] = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        return cross_entropy(input, target, self.weight, reduction=self.reduction, **options)

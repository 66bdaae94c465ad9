"""Ops that normalise a row: softmax, log_softmax, rms_norm, layer_norm and fused_layer_norm.

The norms' backward rules compute the row statistics again. That keeps them differentiable, and a compiled
step finds the same expressions in the forward pass and shares them.
"""

import functools
import itertools
import math
from typing import Any

from minigrad.base import promote_types
from minigrad.base.dtypes import widened
from minigrad.core import modes
from minigrad.ops.common import like_its_input, require_floating, wide
from minigrad.ops.define import Context, Meta, Sample, Shape, Tensor, apply, composite
from minigrad.plugins import is_tracing

_ROWS = [Sample((3, 2), dim=0), Sample((2, 3), dim=1), Sample([200, 199, -math.inf], dim=0)]


def _shifted(x: Tensor, dim: int) -> Tensor:
    """The row minus its maximum, so that exp cannot overflow."""
    x = wide(x)
    return x - x.amax(dim, True) if x.numel() else x


@composite("softmax", infer_meta=like_its_input("softmax"), saves="outputs", autocast="float32", samples=_ROWS)
class Softmax:
    def forward(x: Tensor, *, dim: int) -> Tensor:
        e = _shifted(x, dim).exp()
        return (e * (1 / e.sum(dim, True))).to(x.dtype)

    def backward(ctx: Context, g: Tensor) -> Tensor:
        """dx = y (g - Σ g y)"""
        y = wide(ctx.outputs[0])
        return y * (g - (g * y).sum(ctx.attrs["dim"], True))


@composite("log_softmax", infer_meta=like_its_input("log_softmax"), saves="outputs", autocast="float32", samples=_ROWS)
class LogSoftmax:
    def forward(x: Tensor, *, dim: int) -> Tensor:
        shifted = _shifted(x, dim)
        return (shifted - shifted.exp().sum(dim, True).log()).to(x.dtype)

    def backward(ctx: Context, g: Tensor) -> Tensor:
        """dx = g - softmax(x) Σ g"""
        return g - wide(ctx.outputs[0]).exp() * wide(g).sum(ctx.attrs["dim"], True)


# rms_norm:   y = x / sqrt(mean(x²) + eps) * weight
# layer_norm: the same on x - mean(x), plus bias


def _norm_meta(op: str, x: Meta, *affine: Meta | None, shape: Shape, eps: float) -> Meta:
    require_floating(op, x=x)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{op}: x must end in the normalized shape {shape}, got {x.shape}")
    for name, given in zip(("weight", "bias"), affine, strict=False):
        if given is not None:
            require_floating(op, **{name: given})
            if given.shape != shape:
                raise ValueError(f"{op}: {name} must have shape {shape}, got {given.shape}")
    return x


def _row_mean(x: Tensor, shape: Shape) -> Tensor:
    """Over the last axes, which have this shape. It is `mean`, without the cost of opening a composite."""
    return apply("sum", x, dims=tuple(range(x.ndim)[-len(shape) :])) / math.prod(shape)


def _normalized(x: Tensor, centre: bool, shape: Shape, eps: float) -> tuple[Tensor, Tensor]:
    x = wide(x)
    if centre:
        x = x - _row_mean(x, shape)
    scale = (_row_mean(x * x, shape) + eps).rsqrt()
    return x * scale, scale


def _norm(centre: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None = None, **attrs: Any) -> Tensor:
    y, _ = _normalized(x, centre, **attrs)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _norm_backward(centre: bool, ctx: Context, g: Tensor) -> tuple[Any, ...]:
    """With y = x scale and dy = g weight: dx = scale (dy - y mean(dy y)), less mean(dy) if centred; dweight = Σ g y"""
    needs = ctx.needs[:2]
    found = [*apply("norm_grad", g, *ctx.inputs[:2], centre=centre, needs=needs, **ctx.attrs)] if any(needs) else []
    dx, dweight = (found.pop(0) if needed else None for needed in needs)
    has_bias, shape = any(ctx.needs[2:]), ctx.attrs["shape"]
    if dweight is not None and has_bias and g.ndim > len(shape) and not (modes.grad or is_tracing()):
        return dx, *apply("sum_rows", dweight, g, shape=shape)
    return dx, dweight, (wide(g) if has_bias else None)  # which the tape sums over the rows


@composite("norm_grad")
class NormGrad:
    def infer_meta(
        g: Meta, x: Meta, weight: Meta | None, *, centre: bool, needs: tuple[bool, ...], **attrs: Any
    ) -> tuple[Meta, ...]:
        if g != _norm_meta("norm_grad", x, weight, **attrs):
            raise ValueError(f"norm_grad: g must be like x, got {g} and {x}")
        return tuple(itertools.compress((x, x.with_dtype(widened(x.dtype))), needs))

    def forward(
        g: Tensor, x: Tensor, weight: Tensor | None, *, centre: bool, needs: tuple[bool, ...], shape: Shape, eps: float
    ) -> list[Tensor]:
        """dx and g y, or only the one that is needed. The tape sums g y over the rows, which gives dweight."""
        (y, scale), g, found = _normalized(x, centre, shape, eps), wide(g), []
        if needs[0]:
            dy = g if weight is None else g * weight
            dx = dy - y * _row_mean(dy * y, shape)
            dx = scale * (dx - _row_mean(dy, shape) if centre else dx)
            found.append(dx.to(x.dtype))
        return [*found, g * y] if needs[1] else found


for _name, _centre, _affine in (("rms_norm", False, [(4,)]), ("layer_norm", True, [(4,), (4,)])):

    @composite(_name, autocast="float32", samples=[Sample((2, 4), *_affine, shape=(4,), eps=1e-3)])
    class Norm:
        infer_meta = functools.partial(_norm_meta, _name)
        forward = functools.partial(_norm, _centre)
        backward = functools.partial(_norm_backward, _centre)


# h = x + bias + alpha residual; it returns layer_norm(h) and h
@composite("fused_layer_norm", saves="both", skips_unused=True, autocast="float32")
class FusedLayerNorm:
    def infer_meta(x: Meta, weight: Any, norm_bias: Any, bias: Any, residual: Any, *, eps: float, alpha: float) -> Any:
        require_floating("fused_layer_norm", x=x)
        if not x.ndim:
            raise ValueError("fused_layer_norm: x needs at least one axis")
        for name, given in {"weight": weight, "norm_bias": norm_bias, "bias": bias, "residual": residual}.items():
            if given is not None:
                require_floating("fused_layer_norm", **{name: given})
                if given.shape != (shape := x.shape if name == "residual" else x.shape[-1:]):
                    raise ValueError(f"fused_layer_norm: {name} must have shape {shape}, got {given.shape}")
        h = x if residual is None else x.with_dtype(promote_types(x.dtype, residual.dtype))
        return h, h

    def forward(x: Tensor, weight: Any, norm_bias: Any, bias: Any, residual: Any, *, eps: float, alpha: float) -> Any:
        """The norm is that of h as it is returned, rounded, so backward can start from there."""
        h = wide(x) if bias is None else wide(x) + bias
        h = h if residual is None else h + alpha * wide(residual)
        h = h.to(x.dtype if residual is None else promote_types(x.dtype, residual.dtype))
        return _norm(True, h, weight, norm_bias, shape=x.shape[-1:], eps=eps), h

    def backward(ctx: Context, g: Tensor | None, g_h: Tensor | None) -> tuple[Any, ...]:
        """dh = g_h + layer_norm's dx; dx = dbias = dh; dresidual = alpha dh"""
        h, needs = ctx.outputs[1], ctx.needs
        dh = dweight = dnorm_bias = None
        if g is not None:
            attrs = {"shape": h.shape[-1:], "eps": ctx.attrs["eps"]}
            norm = ctx._replace(inputs=[h, ctx.inputs[1]], attrs=attrs, needs=(needs[0] or any(needs[3:]), *needs[1:3]))
            dh, dweight, dnorm_bias = _norm_backward(True, norm, g)
        dh = g_h if dh is None else dh if g_h is None else dh + g_h
        return dh, dweight, dnorm_bias, dh, (ctx.attrs["alpha"] * dh if dh is not None and needs[4] else None)

    samples = [Sample((2, 4), (4,), (4,), (4,), (2, 4), eps=1e-3, alpha=0.5)]

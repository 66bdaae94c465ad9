"""relu, silu and gelu. Backward saves only the input and computes the rest again.

A gradient that is an op of its own can run as one kernel in eager mode.
"""

from __future__ import annotations

import math

from minigrad.base.dtypes import FLOATS, REALS
from minigrad.base.meta import Meta
from minigrad.core.backward import Context
from minigrad.core.dispatch import apply
from minigrad.core.tensor import Tensor
from minigrad.methods.publish import publish, unary_method
from minigrad.ops.common import register_gradient, require_floating, require_real, where, wide
from minigrad.plugins.ops import register_op


def _relu_meta(x: Meta) -> Meta:
    require_real("relu", x)
    return x


register_op(
    "relu",
    pointwise=True,
    composite=True,
    infer_meta=_relu_meta,
    forward=lambda x: x.maximum(0),
    backward=lambda ctx, g: where(ctx.outputs[0] <= 0, 0, g),
    saves="outputs",
    dtypes=REALS,
)
relu = publish(unary_method("relu", "max(x, 0) for each element."), in_place=True)

# silu(x) = x sigmoid(x)


def _silu_meta(x: Meta) -> Meta:
    require_floating("silu", x=x)
    return x


def _silu(x: Tensor) -> Tensor:
    h = wide(x)
    return (h * h.sigmoid()).to(x.dtype)


def _silu_grad(g: Tensor, x: Tensor) -> Tensor:
    h = wide(x)
    s = h.sigmoid()
    return (g * (s * (1 + h * (1 - s)))).to(x.dtype)


def _silu_backward(ctx: Context, g: Tensor) -> Tensor:
    """dx = g s (1 + x (1 - s)), where s = sigmoid(x)"""
    return apply("silu_grad", g, ctx.inputs[0])


register_op(
    "silu", pointwise=True, composite=True, infer_meta=_silu_meta, forward=_silu, backward=_silu_backward, dtypes=FLOATS
)
register_gradient("silu_grad", _silu_grad)

# gelu(x) = x Φ(x), where Φ is the normal distribution function or its approximation by tanh

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_meta(x: Meta, *, approximate: str) -> Meta:
    require_floating("gelu", x=x)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return x


def _phi(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return (2 * _SLOPE * (x + _CUBIC * x**3)).sigmoid()  # (1 + tanh(u)) / 2 = sigmoid(2u)
    return 0.5 * (1 + (x * math.sqrt(0.5)).erf())


def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    h = wide(x)
    return (h * _phi(h, approximate)).to(x.dtype)


def _gelu_grad(g: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    h = wide(x)
    phi = _phi(h, approximate)
    if approximate == "tanh":
        density = phi * (1 - phi) * (2 * _SLOPE) * (1 + 3 * _CUBIC * h * h)
    else:
        density = (-0.5 * h * h).exp() * (1 / math.sqrt(2 * math.pi))
    return (g * (phi + h * density)).to(x.dtype)


def _gelu_backward(ctx: Context, g: Tensor) -> Tensor:
    """dx = g (Φ(x) + x Φ'(x))"""
    return apply("gelu_grad", g, ctx.inputs[0], **ctx.attrs)


register_op(
    "gelu", pointwise=True, composite=True, infer_meta=_gelu_meta, forward=_gelu, backward=_gelu_backward, dtypes=FLOATS
)
register_gradient("gelu_grad", _gelu_grad)

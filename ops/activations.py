"""relu, silu and gelu. Each saves one tensor for its backward rule, which computes the rest again.

The gradients of silu and gelu are ops of their own, so that eager mode can run each as one kernel.
"""

import functools
import math
from typing import Any

from minigrad.base.dtypes import FLOATS16, REALS
from minigrad.methods.publish import publish, unary_method
from minigrad.ops.common import like_its_input, require_floating, require_real, where, wide
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite


def _like_x(op: str, g: Meta, x: Meta, **attrs: Any) -> Meta:
    """The `infer_meta` of a gradient op. Such an op has no rule, and differentiates op by op."""
    require_floating(op, g=g, x=x)
    if g != x:
        raise ValueError(f"{op}: g must be like x, got {g} and {x}")
    return x


def _has_16_bits(x: Meta, *others: Meta) -> bool:
    return x.dtype in FLOATS16


@composite("relu", pointwise=True, saves="outputs", dtypes=REALS)
class Relu:
    infer_meta = lambda x: require_real("relu", x)
    forward = lambda x: x.maximum(0)
    backward = lambda ctx, g: where(ctx.outputs[0] <= 0, 0, g)
    samples = [Sample((2, 3)), Sample([1, math.nan, math.inf])]


relu = publish(unary_method("relu", "max(x, 0) for each element."), in_place=True)


# silu(x) = x sigmoid(x)
@composite("silu", infer_meta=like_its_input("silu"), pointwise=True, short_exp=_has_16_bits, samples=[Sample((2, 3))])
class Silu:
    def forward(x: Tensor) -> Tensor:
        h = wide(x)
        return (h * h.sigmoid()).to(x.dtype)

    def backward(ctx: Context, g: Tensor) -> Tensor:
        """dx = g s (1 + x (1 - s)), where s = sigmoid(x)"""
        return apply("silu_grad", g, ctx.inputs[0])


@composite("silu_grad", infer_meta=functools.partial(_like_x, "silu_grad"), short_exp=_has_16_bits)
class SiluGrad:
    def forward(g: Tensor, x: Tensor) -> Tensor:
        h = wide(x)
        s = h.sigmoid()
        return (g * (s * (1 + h * (1 - s)))).to(x.dtype)


# gelu(x) = x Φ(x), where Φ is the normal distribution function or its approximation by tanh
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _phi(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return (2 * _SLOPE * (x + _CUBIC * x**3)).sigmoid()  # (1 + tanh(u)) / 2 = sigmoid(2u)
    return 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@composite("gelu", pointwise=True, samples=[Sample((2, 3), approximate="none"), Sample((5,), approximate="tanh")])
class Gelu:
    short_exp = _has_16_bits

    def infer_meta(x: Meta, *, approximate: str) -> Meta:
        require_floating("gelu", x=x)
        if approximate not in ("none", "tanh"):
            raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
        return x

    def forward(x: Tensor, *, approximate: str) -> Tensor:
        h = wide(x)
        return (h * _phi(h, approximate)).to(x.dtype)

    def backward(ctx: Context, g: Tensor) -> Tensor:
        """dx = g (Φ(x) + x Φ'(x))"""
        return apply("gelu_grad", g, ctx.inputs[0], **ctx.attrs)


@composite("gelu_grad", infer_meta=functools.partial(_like_x, "gelu_grad"), short_exp=_has_16_bits)
class GeluGrad:
    def forward(g: Tensor, x: Tensor, *, approximate: str) -> Tensor:
        h = wide(x)
        phi = _phi(h, approximate)
        if approximate == "tanh":
            density = phi * (1 - phi) * (2 * _SLOPE) * (1 + 3 * _CUBIC * h * h)
        else:
            density = (-0.5 * h * h).exp() * (1 / math.sqrt(2 * math.pi))
        return (g * (phi + h * density)).to(x.dtype)

"""Matrix products: `matmul`, a primitive, and `linear`, a composite with a backward rule of its own.

Products of 16-bit floats add up in float32. `wide=True` returns that sum, and does not round it back.
"""

import math
from collections.abc import Sequence
from typing import Any

from minigrad.base import broadcast_shapes, dtypes
from minigrad.core import modes
from minigrad.ops.common import other_factor, require_floating, require_real, require_same_dtype, reshaped, transposed
from minigrad.ops.define import Context, Meta, Sample, Shape, Tensor, apply, composite, primitive
from minigrad.plugins import is_tracing

Wanted = tuple[dtypes.DType | None, ...]  # for each input of a Linear: its gradient's dtype, or None if it needs none


def matmul(a: Tensor, b: Tensor, *, wide: bool = False) -> Tensor:
    return apply("matmul", a, b, wide=wide)


@primitive("matmul", dtypes=dtypes.REALS, saves=other_factor, autocast="lower", multiplies_matrices=True)
class Matmul:
    def infer_meta(a: Meta, b: Meta, *, wide: bool = False) -> Meta:
        require_real("matmul", a)
        require_same_dtype("matmul", a, b)
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"matmul: cannot multiply shapes {a.shape} and {b.shape}")
        batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        return Meta((*batch, a.shape[-2], b.shape[-1]), dtypes.widened(a.dtype) if wide else a.dtype, a.device)

    forward = lambda xp, a, b, *, wide=False: xp.matmul(a, b)

    def backward(ctx: Context, g: Tensor) -> tuple[Any, Any]:
        """da = g bᵀ; db = aᵀ g"""
        (a, b), g = ctx.inputs, g.to(ctx.metas[0].dtype)
        da = matmul(g, transposed(b)) if ctx.needs[0] else None
        return da, (matmul(transposed(a), g) if ctx.needs[1] else None)

    flops = lambda a, b, *, wide=False: 2 * Matmul.infer_meta(a, b).numel * a.shape[-1]
    samples = [Sample((2, 1, 2, 3), (2, 3, 2)), Sample((2, 0), (0, 3))]


def _as_matrix(x: Tensor) -> Tensor:
    *rows, width = x.meta.shape
    return reshaped(x, (math.prod(rows), width))


@composite("linear", saves=other_factor, autocast="lower", multiplies_matrices=True)
class Linear:
    def infer_meta(x: Meta, weight: Meta, bias: Meta | None) -> Meta:
        require_floating("linear", x=x, weight=weight)
        require_same_dtype("linear", x, weight, bias)
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
            got = f"{weight.shape} and {x.shape}"
            raise ValueError(f"linear: weight must be [out, in] for x of shape [..., in], got {got}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"linear: bias must have shape {weight.shape[:1]}, got {bias.shape}")
        return x.with_shape((*x.shape[:-1], weight.shape[0]))

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = matmul(_as_matrix(x), transposed(weight), wide=bias is not None)
        return reshaped(y if bias is None else (y + bias).to(x.dtype), (*x.meta.shape[:-1], len(weight)))

    def backward(ctx: Context, g: Tensor) -> Sequence[Any]:
        """dx = g W; dW = gᵀ x; db = g, summed over the rows"""
        return _linear_grads(ctx, g, *ctx.inputs[:2])

    flops = lambda x, weight, bias: (2 * x.shape[-1] + (bias is not None)) * math.prod(x.shape[:-1]) * weight.shape[0]
    samples = [Sample((2, 2, 3), (2, 3), (2,))]


def _linear_grads(ctx: Context, g: Tensor, x: Any, weight: Any) -> Sequence[Any]:
    wanted = tuple([meta.dtype if needed else None for meta, needed in zip(ctx.metas, ctx.needs, strict=True)])
    if modes.grad or is_tracing():  # the tape or the compiler wants the parts anyway, and the tape sums db
        g = _as_matrix(g)
        return *_factors_grads(g, x, weight, wanted, ctx.metas[0].shape[:-1]), wanted[2] and g.to(wanted[2])
    found = iter(apply("linear_grad", g, x, weight, wanted=wanted))
    return [dtype and next(found) for dtype in wanted]


def _factors_grads(g: Tensor, x: Any, weight: Any, wanted: Wanted, rows: Shape) -> tuple[Any, Any]:
    # The rules of the parts would give dW as (xᵀ g)ᵀ, which is column-major. This one is row-major, like W.
    dx = wanted[0] and reshaped(matmul(g, weight, wide=wanted[0] is not g.dtype), (*rows, weight.shape[1]))
    return dx, wanted[1] and matmul(transposed(g), _as_matrix(x), wide=wanted[1] is not g.dtype)


# Those of dx, dW and db that are wanted, as one op for eager mode. `x` is there only for dW, and `weight` for dx.
@composite("linear_grad", multiplies_matrices=True)
class LinearGrad:
    def infer_meta(g: Meta, x: Meta | None, weight: Meta | None, *, wanted: Wanted) -> tuple[Meta, ...]:
        require_floating("linear_grad", g=g)
        require_same_dtype("linear_grad", g, x, weight)
        rows, width = g.shape[:-1], g.shape[-1:]
        shapes = (
            rows + weight.shape[1:] if weight and weight.shape[:-1] == width else None,
            width + x.shape[-1:] if x and x.shape[:-1] == rows else None,
            width,
        )
        found = [(shape, dtype) for shape, dtype in zip(shapes, wanted, strict=True) if dtype]
        if not all(shape and dtype in (g.dtype, dtypes.widened(g.dtype)) for shape, dtype in found):
            raise ValueError(f"linear_grad: g {g} is not the gradient of a Linear of x {x} and weight {weight}")
        return tuple([Meta(shape or (), dtype, g.device) for shape, dtype in found])

    def forward(g: Tensor, x: Tensor | None, weight: Tensor | None, *, wanted: Wanted) -> list[Tensor]:
        rows, g = g.meta.shape[:-1], _as_matrix(g)
        found = *_factors_grads(g, x, weight, wanted, rows), wanted[2] and g.to(wanted[2]).sum(0)
        return [each for each in found if each is not None]

    def flops(g: Meta, x: Meta | None, weight: Meta | None, *, wanted: Wanted) -> int:
        depths = [each.shape[-1] for each, dtype in zip((weight, x), wanted, strict=False) if each and dtype]
        return g.numel * (2 * sum(depths) + bool(wanted[2]))


# `linear` and the casts to bfloat16 before it. It returns the cast input and weight, for backward, and then the result.
@composite("autocast_linear", saves="outputs", skips_unused=True, multiplies_matrices=True, dtypes=[dtypes.float32])
class AutocastLinear:
    def infer_meta(x: Meta, weight: Meta, bias: Meta | None) -> tuple[Meta, ...]:
        inputs: Any = [each and each.with_dtype(dtypes.bfloat16) for each in (x, weight, bias)]
        if not _are_wide(x, weight, bias):
            raise TypeError(f"autocast_linear: expected float32 tensors, or a bfloat16 x, got {x}, {weight} and {bias}")
        return *inputs[:2], Linear.infer_meta(*inputs)

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        x, weight = x.bfloat16(), weight.bfloat16()
        return x, weight, apply("linear", x, weight, None if bias is None else bias.bfloat16())

    def backward(ctx: Context, gx: Tensor | None, gw: Tensor | None, g: Tensor | None) -> Sequence[Any]:
        """Only a second derivative sends gradients to the first two results."""
        dx, dw, db = (None, None, None) if g is None else _linear_grads(ctx, g, *ctx.outputs[:2])
        return *(a if b is None else b if a is None else a + b for a, b in ((dx, gx), (dw, gw))), db

    flops = Linear.flops
    samples = [Sample((2, 3), (2, 3), (2,))]


def _are_wide(x: Any, weight: Any, bias: Any) -> bool:
    are_weights_wide = weight.dtype is dtypes.float32 and (bias is None or bias.dtype is dtypes.float32)
    return are_weights_wide and x.dtype in (dtypes.float32, dtypes.bfloat16)


def linear(x: Any, weight: Any, bias: Any) -> Tensor:
    """The host bounds eager mode on a GPU, so there a Linear under autocast is one op in place of four.

    Not in float16, whose gradients must overflow where PyTorch's do, and not for a frozen weight, which saves no `x`.
    """
    is_fused = ("cuda", dtypes.bfloat16) in modes.autocast and not modes.interceptors
    is_fused = is_fused and isinstance(x, Tensor) and isinstance(weight, Tensor) and isinstance(bias, Tensor | None)
    if not (is_fused and x.is_cuda and _are_wide(x, weight, bias) and (not modes.grad or weight.requires_grad)):
        return apply("linear", x, weight, bias)
    y = apply("autocast_linear", x, weight, bias)[2]
    if y._edge is not None:  # the rule does not read y
        y._edge.node.saved_outputs = y._edge.node.saved_outputs[:2]
    return y

"""Matrix products: `matmul`, a primitive, and `linear`, a composite with a backward rule of its own.

Products of 16-bit floats add up in float32. `wide=True` returns that sum, and does not round it back.
"""

import math
from typing import Any

from minigrad.base import broadcast_shapes, dtypes
from minigrad.ops.common import other_factor, require_floating, require_real, require_same_dtype, reshaped, transposed
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite, primitive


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

    def backward(ctx: Context, g: Tensor) -> tuple[Any, ...]:
        """dx = g W; dW = gᵀ x; db = g, summed over the rows"""
        # The rules of the parts would give dW as (xᵀ g)ᵀ, which is column-major. This one is row-major, like W.
        (x, weight, _), g = ctx.inputs, _as_matrix(g)
        dx = reshaped(matmul(g, weight), ctx.metas[0].shape) if ctx.needs[0] else None
        dw = matmul(transposed(g), _as_matrix(x)) if ctx.needs[1] else None
        return dx, dw, g

    samples = [Sample((2, 2, 3), (2, 3), (2,))]

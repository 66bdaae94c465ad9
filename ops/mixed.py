"""Eager mode's sum and product of a 16-bit tensor and a float32 one, such as a layer's result and the residual stream.

The host bounds eager mode on a GPU. So there `a + b` and `a * b` come to these ops, which include the cast.
"""

import functools
from typing import Any

from minigrad.base import dtypes
from minigrad.core import OPS, modes
from minigrad.ops.common import other_factor, require_floating
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite
from minigrad.ops.elementwise import broadcast_meta

_mixed = functools.partial(composite, pointwise=True, samples=[Sample((2, 3), (2, 1))])


def _infer_meta(op: str, a: Meta, b: Meta) -> Meta:
    require_floating(op, a=a, b=b)
    return broadcast_meta(op, a, b).with_dtype(dtypes.float32)


@_mixed("mixed_add", saves="nothing", infer_meta=functools.partial(_infer_meta, "add"))
class MixedAdd:
    forward = lambda a, b: apply("add", a.float(), b.float())
    backward = OPS["add"].backward


@_mixed("mixed_mul", saves=other_factor, infer_meta=functools.partial(_infer_meta, "mul"))
class MixedMul:
    forward = lambda a, b: apply("mul", a.float(), b.float())

    def backward(ctx: Context, g: Tensor) -> Any:
        (a, b), (*rows, _) = ctx.inputs, g.meta.shape
        if rows and all(ctx.needs) and not modes.grad:
            for order, x, scale in (1, a, b), (-1, b, a):
                if x.meta.shape == g.meta.shape and scale.meta[:2] == ((*rows, 1), dtypes.float32):
                    return apply("scaled_rows_grad", g, x, scale)[::order]
        return (g * b if ctx.needs[0] else None), (g * a if ctx.needs[1] else None)


# Both gradients of `x * scale`, where `scale` has a float32 number for each row, as a router's weights do.
@composite("scaled_rows_grad", samples=[Sample((2, 3), (2, 3), (2, 1))])
class ScaledRowsGrad:
    def infer_meta(g: Meta, x: Meta, scale: Meta) -> tuple[Meta, Meta]:
        require_floating("scaled_rows_grad", g=g, x=x)
        if g.shape != x.shape or scale != g.with_shape((*g.shape[:-1], 1)):
            raise ValueError(f"scaled_rows_grad: expected g like x and a number for each row, got {g}, {x} and {scale}")
        return x, scale

    forward = lambda g, x, scale: ((g * scale).to(x.dtype), (g * x).sum(-1, True))

"""clip: y = min(max(x, low), high). The gradient passes where low <= x <= high, and is 0 elsewhere."""

import math
import operator
import sys
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.ops.common import require_real, where
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite, inputs_at
from minigrad.ops.elementwise import broadcast_meta


def clip_grad(g: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """The gradient of x, from the gradient `g` of `clip(x, min, max)`."""
    return apply("clip_grad", g, x, min, max)


def _result_type(*operands: Any) -> dtypes.DType:
    return dtypes.result_type(*(operand for operand in operands if operand is not None))


@composite("clip", pointwise=True, dtypes=dtypes.REALS)
class Clip:
    def casts(x: Meta, low: Any, high: Any) -> list[Any]:
        """Promote, and round number bounds to the dtype once, so that forward and backward see the same ones."""
        if type(x) is not Meta:
            raise TypeError(f"clip: x must be a tensor, got {x!r}")
        low, high = (bound.item() if isinstance(bound, np.generic) else bound for bound in (low, high))
        numbers = [bound for bound in (low, high) if isinstance(bound, (int, float))]
        if any(bound != bound for bound in numbers) or (len(numbers) == 2 and low > high):
            raise ValueError(f"clip: bounds must not be NaN, and min must not exceed max, got {low} and {high}")
        dtype = _result_type(x, low, high)

        def cast(bound: Any) -> Any:
            if type(bound) is Meta:  # as in arithmetic, a 0-d tensor on the CPU acts like a number
                follows = bound.device.type == "cpu" and not bound.ndim
                return operator.methodcaller("to", dtype, x.device if follows else None)
            number = rounded(bound)
            return lambda _: number

        def rounded(bound: Any) -> Any:
            if bound is not None and dtype.category == dtypes.INTEGER:
                return int(min(max(bound, np.iinfo(dtype.numpy).min), np.iinfo(dtype.numpy).max))
            if isinstance(bound, int) and abs(bound) > sys.float_info.max:
                bound = math.inf if bound > 0 else -math.inf
            return None if bound is None else dtypes.scalar(bound, dtype).item()

        # Between numbers, integers become floats inside the op, which saves a copy of x.
        as_it_is = x.dtype.category == dtypes.INTEGER and not any(type(bound) is Meta for bound in (low, high))
        return [None if as_it_is or x.dtype is dtype else dtype, cast(low), cast(high)]

    def infer_meta(x: Meta, low: Any, high: Any) -> Meta:
        return require_real("clip", broadcast_meta("clip", x, low, high).with_dtype(_result_type(x, low, high)))

    def forward(x: Tensor, low: Any, high: Any) -> Tensor:
        """Of two equal operands the second is taken, so a zero on a bound keeps its sign."""
        x = x if low is None else apply("maximum", low, x)
        return x if high is None else apply("minimum", high, x)

    def backward(ctx: Context, g: Tensor) -> tuple[Any, ...]:
        x, low, high = ctx.inputs
        crossed: Any = low is not None and high is not None and low > high  # then max wins
        d_low = where((x < low) & (high is None or low < high), g, 0) if ctx.needs[1] else None
        d_high = where((x > high) | crossed, g, 0) if ctx.needs[2] else None
        return (clip_grad(g, x, low, high) if ctx.needs[0] else None), d_low, d_high

    flops = lambda x, low, high: x.numel * x.dtype.is_floating_point * sum(bound is not None for bound in (low, high))
    samples = [Sample((2, 4), 0, 1), Sample((2, 3), (3,), (2, 1)), Sample([math.nan, math.inf, 0, 1], 0, 1)]


@composite("clip_grad", dtypes=dtypes.REALS, saves=inputs_at(1, 2, 3))
class ClipGrad:
    casts = lambda g, *inputs: [None, *Clip.casts(*inputs)]

    def infer_meta(g: Meta, x: Meta, low: Any, high: Any) -> Meta:
        if g != Clip.infer_meta(x, low, high):
            raise ValueError(f"clip_grad: g must be {Clip.infer_meta(x, low, high)}, got {g}")
        return g

    def forward(g: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
        inside = (x == x) if low is None else (x >= low)  # false for NaN
        return where(inside if high is None else inside & (x <= high), g, 0)

    backward = lambda ctx, g: clip_grad(g, *ctx.inputs[1:])

"""Reductions, which combine the elements along the axes `dims`. Those axes stay in the result, with size 1.

A reduction's `expression` combines the total so far, `{0}`, with the next element. `dims` is sorted and not negative.
"""

import functools
import math
from typing import Any

import numpy as np

from minigrad.base import DType, dtypes
from minigrad.ops.common import positions, require_floating, where, wide
from minigrad.ops.define import Context, Meta, Sample, Shape, Tensor, apply, composite, primitive
from minigrad.ops.elementwise import MAXIMUM, MINIMUM

SUMMED = (dtypes.int64, *dtypes.FLOATS, *dtypes.COMPLEXES)  # the dtypes that sums are taken in
_SAMPLES = [Sample((2, 3, 2), dims=dims) for dims in ((0, 1, 2), (0,), (2,))]


@primitive("sum", kind="reduction", dtypes=SUMMED, saves="nothing", autocast="float32")
class Sum:
    casts = lambda x: [dtypes.int64 if x.dtype.category < dtypes.FLOATING and x.dtype is not dtypes.int64 else None]

    def infer_meta(x: Meta, *, dims: Shape) -> Meta:
        return x.with_shape([1 if dim in dims else size for dim, size in enumerate(x.shape)])

    def forward(xp: Any, x: Any, *, dims: Shape) -> Any:
        """NumPy adds pairwise only along contiguous memory. Elsewhere a long float32 sum would stall at 2^24."""
        long = xp is np and x.dtype in (np.float32, np.complex64) and math.prod(x.shape[dim] for dim in dims) > 1024
        carrier = np.promote_types(x.dtype, np.float64) if long else None
        return x.sum(axis=dims, keepdims=True, dtype=carrier).astype(x.dtype, copy=False)

    backward = lambda ctx, g: apply("expand", g, shape=ctx.metas[0].shape)
    expression = "{0} + {1}"
    integer_expression = "(uint64_t){0} + {1}"
    identity = lambda dtype: 0
    samples = [*_SAMPLES, Sample((0, 3), dims=(0,))]


# Each of `xs`, summed over its leading axes down to `shape`. For a norm's weight and bias, that is one op and not four.
@composite("sum_rows", samples=[Sample((2, 3, 2), (4, 2), shape=(2,))])
class SumRows:
    def infer_meta(*xs: Meta, shape: Shape) -> tuple[Meta, ...]:
        for x in xs:
            require_floating("sum_rows", x=x)
            if not 0 < len(shape) < x.ndim or x.shape[-len(shape) :] != shape:
                raise ValueError(f"sum_rows: expected rows of shape {shape}, got {x}")
        return tuple([Meta(shape, dtypes.widened(x.dtype), x.device) for x in xs])

    forward = lambda *xs, shape: [wide(x).sum(tuple(range(x.ndim - len(shape)))) for x in xs]
    flops = lambda *xs, shape: sum(x.numel for x in xs)


@composite("mean", samples=_SAMPLES)
class Mean:
    def infer_meta(x: Meta, *, dims: Shape) -> Meta:
        require_floating("mean", x=x)
        return Sum.infer_meta(x, dims=dims)

    def forward(x: Tensor, *, dims: Shape) -> Tensor:
        return (wide(x).sum(dims, True) / math.prod(x.shape[dim] for dim in dims)).to(x.dtype)


def _extreme_meta(op: str, x: Meta, *, dims: Shape) -> Meta:
    if x.dtype.is_complex:
        raise TypeError(f"{op}: complex numbers have no order, got {x}")
    if any(x.shape[dim] == 0 for dim in dims):
        raise ValueError(f"{op}: cannot reduce an empty axis, got {x}")
    return Sum.infer_meta(x, dims=dims).with_dtype(dtypes.int64 if op.startswith("arg") else x.dtype)


def _holds(x: Tensor, extreme: Tensor) -> Tensor:
    """Where `x` holds its extreme. A NaN beats everything."""
    return (x == extreme) | x.isnan()


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.category == dtypes.INTEGER:
        return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    return (False, True) if dtype is dtypes.bool_ else (-math.inf, math.inf)


def _register_extreme(name: str, expression: str, *, largest: bool) -> None:
    ordered, samples = (dtypes.bool_, *dtypes.REALS), [*_SAMPLES, Sample([1, math.nan, math.inf], dims=(0,))]

    @primitive(f"a{name}", kind="reduction", expression=expression, saves="both", dtypes=ordered, samples=samples)
    class Extreme:
        infer_meta = functools.partial(_extreme_meta, f"a{name}")
        forward = lambda xp, x, *, dims: getattr(x, name)(axis=dims, keepdims=True)
        identity = lambda dtype: _limits(dtype)[0 if largest else 1]

        def backward(ctx: Context, g: Tensor) -> Tensor:
            """Ties share the gradient."""
            winners = _holds(ctx.inputs[0], ctx.outputs[0])
            return where(winners, wide(g) / winners.sum(ctx.attrs["dims"], True), 0)

    @composite(f"arg{name}", infer_meta=functools.partial(_extreme_meta, f"arg{name}"), dtypes=ordered, samples=samples)
    class FirstExtreme:
        def forward(x: Tensor, *, dims: Shape) -> Tensor:
            """The lowest position, counted over the reduced axes, that holds the extreme."""
            position: Any = 0
            for dim in dims:
                position = position * x.shape[dim] + positions(x.shape, dim, x.device)
            extreme = x.amax(dims, True) if largest else x.amin(dims, True)
            return where(_holds(x, extreme), position, x.numel()).amin(dims, True)


_register_extreme("max", MAXIMUM, largest=True)
_register_extreme("min", MINIMUM, largest=False)

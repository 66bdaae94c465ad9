"""topk: the k largest or smallest along an axis, in order, and where they are.

Ties go to the lower index, any NaN is larger than +inf, and -0 equals +0, so all devices agree exactly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.base import dtypes, integers, replaced, wrap_dim
from minigrad.ops.common import require_ids, require_real, zeros
from minigrad.ops.define import Meta, Sample, Shape, Tensor, apply, composite, inputs_at, primitive
from minigrad.ops.indexing import flat_ids, put_rows


def topk_grad(g: Tensor, indices: Tensor, shape: Sequence[int], dim: int = -1) -> Tensor:
    """The gradient of an input of `shape`, from the gradient `g` of the values that `topk` found at `indices`."""
    shape = integers("topk_grad", [shape])
    return apply("topk_grad", g, indices, shape=shape, dim=wrap_dim("topk_grad", dim, len(shape)))


def rank_keys(xp: Any, x: Any) -> Any:
    """Integers that sort as topk orders `x`."""
    if x.dtype.kind in "iu":
        return x
    integer = np.dtype(f"i{x.itemsize}")
    bits = xp.ascontiguousarray(xp.abs(x)).view(integer)  # the bits of positive floats sort like their values
    return xp.where(x != x, integer.type(np.iinfo(integer).max), xp.where(x < 0, -bits, bits))


@primitive("topk", saves="outputs", skips_unused=True, dtypes=dtypes.REALS)
class Topk:
    def infer_meta(x: Meta, *, k: int, dim: int, largest: bool) -> tuple[Meta, Meta]:
        require_real("topk", x)
        low, high = (0, x.shape[dim]) if x.ndim else (1, 1)
        if not low <= k <= high:
            raise ValueError(f"topk: k must be in [{low}, {high}] for axis {dim} of shape {x.shape}, got {k}")
        values = x.with_shape(replaced(x.shape, dim, k) if x.ndim else ())
        return values, values.with_dtype(dtypes.int64)

    def forward(xp: Any, x: Any, *, k: int, dim: int, largest: bool) -> tuple[Any, Any]:
        if not (x.ndim and x.size and k):
            shape = replaced(x.shape, dim, k) if x.ndim else ()
            return (xp.empty(shape, x.dtype) if x.ndim else x), xp.zeros(shape, np.int64)
        keys = rank_keys(xp, x)
        order = xp.argsort(~keys if largest else keys, axis=dim, kind="stable")
        indices = order[(slice(None),) * dim + (slice(k),)].astype(np.int64, order="C")
        return xp.take_along_axis(x, indices, axis=dim), indices

    backward = lambda ctx, g, _: apply("topk_grad", g, ctx.outputs[1], shape=ctx.metas[0].shape, dim=ctx.attrs["dim"])
    samples = [
        Sample((2, 5), k=2, dim=1, largest=True),
        Sample((2, 5), k=1, dim=0, largest=False),
        Sample([2, np.nan, np.inf, 2, -np.nan], k=4, dim=0, largest=True),
    ]


@composite("topk_grad", dtypes=dtypes.REALS, saves=inputs_at(1))
class TopkGrad:
    def infer_meta(g: Meta, indices: Meta, *, shape: Shape, dim: int) -> Meta:
        require_real("topk_grad", g)
        require_ids("topk_grad", indices=indices)
        found = g.shape
        same_rows = len(found) == len(shape) and found[:dim] == shape[:dim] and found[dim + 1 :] == shape[dim + 1 :]
        if found != indices.shape or not same_rows or found > shape:
            raise ValueError(f"topk_grad: g {g.shape} and indices {indices.shape} do not come from shape {shape}")
        return Meta(shape, g.dtype, g.device)

    def forward(g: Tensor, indices: Tensor, *, shape: Shape, dim: int) -> Tensor:
        """g at the indices, inside zeros."""
        return put_rows(zeros(g.meta.with_shape(shape)).flatten(), flat_ids(indices, shape, dim), g).reshape(shape)

    backward = lambda ctx, g: g.gather(ctx.attrs["dim"], ctx.inputs[1])

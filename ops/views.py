"""Views, which move no data, and `cat`, which is what the gradient of a slice is made of.

A view op has two more functions than other ops. `relayout` says where its elements lie, which decides whether a later
`reshape` can be a view too. `write_back` carries a write from the view to its base.
"""

import functools
import itertools
import math
from typing import Any

from minigrad.base import Layout, dtypes, replaced, wrap_dim
from minigrad.base.layout import inverse
from minigrad.core.aliasing import snapshot
from minigrad.ops.common import require_tensors, reshaped, where, zeros
from minigrad.ops.define import Context, Meta, Sample, Shape, Tensor, apply, composite, primitive

_view = functools.partial(primitive, kind="view", saves="nothing")


@_view("reshape")
class Reshape:
    def infer_meta(x: Meta, *, shape: Shape) -> Meta:
        if math.prod(shape) != x.numel or any(size < 0 for size in shape):
            raise ValueError(f"reshape: cannot make shape {shape} from {x.shape}")
        return x.with_shape(shape)

    forward = lambda xp, x, *, shape: x.reshape(shape)
    backward = lambda ctx, g: reshaped(g, ctx.metas[0].shape)
    relayout = lambda layout, old, shape: layout
    write_back = lambda base, new, *, shape: new.reshape(base.shape)
    samples = [Sample((2, 3, 2), shape=(3, 4))]


@_view("permute")
class Permute:
    def infer_meta(x: Meta, *, dims: Shape) -> Meta:
        if sorted(dims) != list(range(x.ndim)):
            raise ValueError(f"permute: dims must name each axis of {x.shape} once, got {dims}")
        return x.with_shape([x.shape[dim] for dim in dims])

    forward = lambda xp, x, *, dims: x.transpose(dims)
    backward = lambda ctx, g: apply("permute", g, dims=inverse(ctx.attrs["dims"]))
    relayout = Layout.permute
    write_back = lambda base, new, *, dims: new.permute(inverse(dims))
    samples = [Sample((2, 3, 2), dims=(1, 2, 0))]


@_view("expand", samples=[Sample((2, 1), shape=(2, 2, 3))])
class Expand:
    def infer_meta(x: Meta, *, shape: Shape) -> Meta:
        fits = all(old in (1, new) for old, new in zip(x.shape[::-1], shape[::-1], strict=False))
        if len(shape) < x.ndim or not fits or any(size < 0 for size in shape):
            raise ValueError(f"expand: shape {x.shape} does not broadcast to {shape}")
        return x.with_shape(shape)

    forward = lambda xp, x, *, shape: xp.broadcast_to(x, shape)
    backward = lambda ctx, g: g  # the tape sums every gradient down to its input's shape
    relayout = Layout.expand

    def write_back(base: Tensor, new: Tensor, *, shape: Shape) -> Tensor:
        if new.numel() != base.numel():
            raise RuntimeError("cannot write through expand(), whose elements share memory; clone() it first")
        return new.reshape(base.shape)


@_view("flip")
class Flip:
    infer_meta = lambda x, *, dims: x
    forward = lambda xp, x, *, dims: x[(*(slice(None, None, -1 if d in dims else 1) for d in range(x.ndim)), ...)]
    backward = lambda ctx, g: g.flip(ctx.attrs["dims"])
    relayout = Layout.flip
    samples = [Sample((2, 3, 2), dims=(0, 2))]


def _splice(base: Tensor, new: Tensor, dim: int, start: int) -> Tensor:
    end = start + new.shape[dim]
    return cat([base.narrow(dim, 0, start), new, base.narrow(dim, end, base.shape[dim] - end)], dim)


def place(part: Tensor, whole: Meta, *, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    """Zeros, with `part` where the slice lies."""
    if step > 1 and length > 1:  # follow each element with step - 1 zeros
        part = part.unsqueeze(dim + 1)
        gaps = zeros(part.meta.with_shape(replaced(part.shape, dim + 1, step - 1)))
        part = cat([part, gaps], dim + 1).flatten(dim, dim + 1).narrow(dim, 0, (length - 1) * step + 1)
    return _splice(zeros(whole), part, dim, start)


@_view("slice")
class Slice:
    def infer_meta(x: Meta, *, dim: int, start: int, length: int, step: int) -> Meta:
        if not x.ndim or min(start, length) < 0 or start + (length - 1) * step >= x.shape[dim]:
            raise IndexError(f"slice: {length} elements from {start} do not fit axis {dim} of shape {x.shape}")
        return x.with_shape(replaced(x.shape, dim, length))

    def forward(xp: Any, x: Any, *, dim: int, start: int, length: int, step: int) -> Any:
        return x[(slice(None),) * dim + (slice(start, start + length * step, step),)]

    backward = lambda ctx, g: place(g, ctx.metas[0], **ctx.attrs)
    relayout = Layout.slice
    samples = [Sample((2, 3), dim=1, start=i, length=n, step=step) for i, n, step in ((1, 2, 1), (0, 2, 2), (3, 0, 1))]

    def write_back(base: Tensor, new: Tensor, **window: int) -> Tensor:
        if window["step"] == 1:
            return _splice(base, new, window["dim"], window["start"])
        written = place(~zeros(new.meta.with_dtype(dtypes.bool_)), base.meta.with_dtype(dtypes.bool_), **window)
        return where(written, place(new, base.meta, **window), base)


# Slices that cover an axis. As one op they have one gradient, and not a sum of several that are mostly zeros.
@composite("split", dtypes=dtypes.ALL, kind="view", saves="nothing", skips_unused=True)
class Split:
    def infer_meta(x: Meta, *, dim: int, sizes: Shape) -> tuple[Meta, ...]:
        if min(sizes) < 0 or sum(sizes) != x.shape[dim]:
            raise ValueError(f"split: sizes {sizes} do not add up to {x.shape[dim]}")
        return tuple(x.with_shape(replaced(x.shape, dim, size)) for size in sizes)

    def forward(x: Tensor, *, dim: int, sizes: Shape) -> list[Tensor]:
        windows = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        x = snapshot(x, taped=False)  # if x shares memory with an array, this reads it once for all the pieces
        return [apply("slice", x, dim=dim, start=start, length=size, step=1) for start, size in windows]

    def backward(ctx: Context, *gs: Tensor | None) -> Tensor:
        """dx is the pieces' gradients side by side, with zeros for the pieces that nobody used"""
        whole, dim = ctx.metas[0], ctx.attrs["dim"]
        parts: list[Any] = []
        for unused, run in itertools.groupby(zip(gs, ctx.attrs["sizes"], strict=True), lambda pair: pair[0] is None):
            given, sizes = zip(*run, strict=True)
            parts += [zeros(whole.with_shape(replaced(whole.shape, dim, sum(sizes))))] if unused else given
        return apply("cat", *parts, dim=dim)

    samples = [Sample((2, 3), dim=1, sizes=(1, 0, 2))]


@primitive("cat", kind="concat", saves="nothing", samples=[Sample((2, 1), (2, 0), (2, 3), dim=1)])
class Cat:
    def casts(*parts: Meta) -> list[Any]:
        dtype = dtypes.result_type(*parts)
        return [None if part.dtype is dtype else dtype for part in parts]

    def infer_meta(*parts: Meta, dim: int) -> Meta:
        first = parts[0]
        for part in parts:
            require_tensors("cat", part=part)
            if not part.ndim or part.ndim != first.ndim or replaced(part.shape, dim) != replaced(first.shape, dim):
                raise ValueError(f"cat: shapes must match except along axis {dim}, got {first.shape} and {part.shape}")
        return first.with_shape(replaced(first.shape, dim, sum(part.shape[dim] for part in parts)))

    forward = lambda xp, *parts, dim: xp.concatenate(parts, axis=dim)

    def backward(ctx: Context, g: Tensor) -> tuple[Tensor, ...]:
        dim = ctx.attrs["dim"]
        return apply("split", g, dim=dim, sizes=tuple([meta.shape[dim] for meta in ctx.metas]))


def cat(tensors: Any, dim: int = 0) -> Tensor:
    """Join tensors along an axis that they already have."""
    parts = tensor_list("cat", tensors)
    if full := [part for part in parts if part.ndim > 1]:  # beside these, `mg.tensor([])` stands for "nothing yet"
        empty = replaced(full[0].shape, wrap_dim("cat", dim, full[0].ndim), 0)
        parts = [part.reshape(empty) if part.shape == (0,) else part for part in parts]
    return apply("cat", *parts, dim=wrap_dim("cat", dim, parts[0].ndim))


def tensor_list(op: str, tensors: Any) -> list[Tensor]:
    if not isinstance(tensors, (list, tuple)) or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"{op}: expected a list of tensors")
    if not tensors:
        raise ValueError(f"{op}: the list of tensors is empty")
    return list(tensors)

"""partial_concat: the same columns of N matrices, side by side. out[b, i*L + j] = xs[i][b, start + j]."""

from collections.abc import Sequence

from minigrad.base import dtypes, integers
from minigrad.methods.publish import public
from minigrad.ops.common import require_tensors, zeros
from minigrad.ops.define import Context, Meta, Sample, Shape, Tensor, apply, composite
from minigrad.ops.views import cat, place, tensor_list

DTYPES = (dtypes.int32, dtypes.int64, *dtypes.FLOATS, *dtypes.COMPLEXES)


@public
def partial_concat(xs: Sequence[Tensor], start_index: int = 0, length: int = -1) -> Tensor:
    """Take `length` columns from `start_index` of each [B, W] tensor, and join them into [B, N * length].

    A negative `start_index` counts from the end. A negative `length` means "to the end".
    """
    start, length = integers("partial_concat", (start_index, length))
    return apply("partial_concat", *tensor_list("partial_concat", xs), start=start, length=length)


def partial_concat_grad(
    g: Tensor, count: int, width: int, start_index: int = 0, length: int = -1
) -> tuple[Tensor, ...]:
    """The gradients of `count` inputs of `width` columns, from the gradient `g` of their `partial_concat`."""
    count, width, start, length = integers("partial_concat_grad", (count, width, start_index, length))
    wanted = tuple(range(count))
    return apply("partial_concat_grad", g, count=count, width=width, start=start, length=length, wanted=wanted)


def window(width: int, start: int, length: int) -> tuple[int, int]:
    """The first column and the number of columns, both from 0."""
    if not -width <= start < width:
        raise ValueError(f"partial_concat: start_index must be in [{-width}, {width}), got {start}")
    start %= width
    if start + length > width:
        raise IndexError(f"partial_concat: {length} columns from {start} pass the width of {width}")
    return start, (width - start if length < 0 else length)


@composite("partial_concat", dtypes=DTYPES, saves="nothing", autocast="promote")
class PartialConcat:
    def infer_meta(*xs: Meta, start: int, length: int) -> Meta:
        first = xs[0]
        for x in xs:
            if x.ndim != 2:
                raise ValueError(f"partial_concat: inputs must be [B, W], got {x}")
            if x != first:
                raise ValueError(f"partial_concat: inputs must have one shape and dtype, got {first} and {x}")
        if first.dtype not in DTYPES:
            raise TypeError(f"partial_concat: {first.dtype} tensors are not supported")
        return first.with_shape((first.shape[0], len(xs) * window(first.shape[1], start, length)[1]))

    def forward(*xs: Tensor, start: int, length: int) -> Tensor:
        return cat([x.narrow(1, *window(x.shape[1], start, length)) for x in xs], 1)

    def backward(ctx: Context, g: Tensor) -> list[Tensor | None]:
        count, width = len(ctx.metas), ctx.metas[0].shape[1]
        wanted = tuple(i for i in range(count) if ctx.needs[i])
        found = iter(apply("partial_concat_grad", g, count=count, width=width, wanted=wanted, **ctx.attrs))
        return [next(found) if need else None for need in ctx.needs]

    samples = [Sample((2, 4), (2, 4), start=1, length=2)]


@composite("partial_concat_grad", skips_unused=True, dtypes=DTYPES, saves="nothing")
class PartialConcatGrad:
    def infer_meta(g: Meta, *, count: int, width: int, start: int, length: int, wanted: Shape) -> tuple[Meta, ...]:
        """There is one result for each `wanted` input."""
        require_tensors("partial_concat_grad", g=g)
        whole = g.with_shape((*g.shape[:1], width))
        if count < 1 or g != PartialConcat.infer_meta(*(whole,) * count, start=start, length=length):
            raise ValueError(f"partial_concat_grad: g of shape {g.shape} does not hold {count} such windows")
        return (whole,) * len(wanted)

    def forward(g: Tensor, *, count: int, width: int, start: int, length: int, wanted: Shape) -> tuple[Tensor, ...]:
        whole, (start, length) = g.meta.with_shape((len(g), width)), window(width, start, length)
        return tuple(place(g.narrow(1, i * length, length), whole, dim=1, start=start, length=length) for i in wanted)

    def backward(ctx: Context, *gs: Tensor | None) -> Tensor:
        given = {i: g for i, g in zip(ctx.attrs["wanted"], gs, strict=True) if g is not None}
        unused = zeros(next(iter(given.values())).meta)
        parts = [given.get(i, unused) for i in range(ctx.attrs["count"])]
        return partial_concat(parts, ctx.attrs["start"], ctx.attrs["length"])

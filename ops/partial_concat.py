"""partial_concat: the same columns of N matrices, side by side. out[b, i*L + j] = xs[i][b, start + j]."""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.core import dtypes
from minigrad.core.autograd import Context
from minigrad.core.dispatch import apply
from minigrad.core.meta import Meta, integers
from minigrad.core.registry import register_op
from minigrad.core.tensor import Tensor
from minigrad.ops.common import zeros
from minigrad.ops.views import cat, place, tensor_list


def partial_concat(xs: Sequence[Tensor], start_index: int = 0, length: int = -1) -> Tensor:
    """Take `length` columns from `start_index` of each [B, W] tensor, and join them into [B, N * length].

    A negative `start_index` counts from the end. A negative `length` means "to the end".
    """
    start, length = integers("partial_concat", (start_index, length))
    return apply("partial_concat", *tensor_list("partial_concat", xs), start=start, length=length)


def _window(width: int, start: int, length: int) -> tuple[int, int]:
    if not -width <= start < width:
        raise ValueError(f"partial_concat: start_index must be in [{-width}, {width}), got {start}")
    start %= width
    if start + length > width:
        raise IndexError(f"partial_concat: {length} columns from {start} pass the width of {width}")
    return start, (width - start if length < 0 else length)


def _infer_meta(*xs: Meta, start: int, length: int) -> Meta:
    first = xs[0]
    for x in xs:
        if x.ndim != 2 or x != first:
            raise ValueError(f"partial_concat: inputs must be [B, W] of one shape and dtype, got {first} and {x}")
    if first.dtype in (dtypes.bool_, dtypes.uint8, dtypes.int8):
        raise TypeError(f"partial_concat: {first.dtype} tensors are not supported")
    return first.with_shape((first.shape[0], len(xs) * _window(first.shape[1], start, length)[1]))


def _forward(*xs: Tensor, start: int, length: int) -> Tensor:
    return cat([x.narrow(1, *_window(x.shape[1], start, length)) for x in xs], 1)


def _backward(ctx: Context, g: Tensor) -> tuple[Tensor, ...]:
    return apply("partial_concat_grad", g, count=len(ctx.metas), width=ctx.metas[0].shape[1], **ctx.attrs)


register_op(
    "partial_concat",
    composite=True,
    infer_meta=_infer_meta,
    forward=_forward,
    backward=_backward,
    saves="nothing",
    autocast="promote",
)


def _grad_meta(g: Meta, *, count: int, width: int, start: int, length: int) -> tuple[Meta, ...]:
    inputs = (g.with_shape((*g.shape[:1], width)),) * count
    if g != _infer_meta(*inputs, start=start, length=length):
        raise ValueError(f"partial_concat_grad: g of shape {g.shape} does not hold {count} such windows")
    return inputs


def _grad(g: Tensor, *, count: int, width: int, start: int, length: int) -> tuple[Tensor, ...]:
    whole, (start, length) = g.meta.with_shape((len(g), width)), _window(width, start, length)
    return tuple(place(part, whole, dim=1, start=start, length=length) for part in g.split([length] * count, 1))


def _grad_backward(ctx: Context, *gs: Tensor | None) -> Tensor:
    unused = zeros(next(g for g in gs if g is not None).meta)
    return partial_concat([unused if g is None else g for g in gs], ctx.attrs["start"], ctx.attrs["length"])


register_op(
    "partial_concat_grad",
    composite=True,
    infer_meta=_grad_meta,
    forward=_grad,
    backward=_grad_backward,
    saves="nothing",
)

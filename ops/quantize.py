"""Weights as small integers: w ≈ q scale, with a scale for each output channel, or for each group of its inputs.

For w of shape [out, in], `scale` is [out] or [out, groups], and `qweight` is
    8 bits: int8 [out, in]
    4 bits: uint8 [out, half], where half = ceil(in / 2). Byte j holds column j in its low four bits and column
            half + j in its high four, in two's complement. So a run of bytes unpacks into two runs of columns.
"""

import math
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.ops.common import require_floating, require_same_dtype, require_tensors, where, wide, zeros
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite
from minigrad.ops.views import cat

BITS = {dtypes.int8: 8, dtypes.uint8: 4}  # by the dtype of qweight


def _bytes_in_a_row(columns: int, bits: int) -> int:
    return -(-columns * bits // 8)


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def _packed(q: Tensor) -> Tensor:
    nibbles = (q & 15).to(dtypes.uint8)
    if q.shape[1] % 2:
        nibbles = cat([nibbles, zeros(nibbles.meta.with_shape((len(q), 1)))], 1)
    low, high = nibbles.chunk(2, 1)
    return low + high * 16


# scale = max |w| / 127 (or 7); q = w / scale, with ties rounded away from zero
@composite("weight_quantize")
class WeightQuantize:
    def infer_meta(w: Meta, *, bits: int, group_size: int | None) -> tuple[Meta, Meta]:
        require_floating("weight_quantize", w=w)
        if w.ndim != 2 or not w.shape[1]:
            raise ValueError(f"weight_quantize: w must be [out, in] with at least one input, got shape {w.shape}")
        if type(bits) is not int or bits not in (4, 8):
            raise ValueError(f"weight_quantize: bits must be 8 or 4, got {bits!r}")
        rows, columns = w.shape
        if group_size is not None and (type(group_size) is not int or group_size < 1 or columns % group_size):
            raise ValueError(f"weight_quantize: group_size must divide the {columns} inputs, got {group_size!r}")
        qweight = Meta((rows, _bytes_in_a_row(columns, bits)), dtypes.int8 if bits == 8 else dtypes.uint8, w.device)
        scale = (rows,) if group_size is None else (rows, columns // group_size)
        return qweight, Meta(scale, dtypes.widened(w.dtype), w.device)

    def forward(w: Tensor, *, bits: int, group_size: int | None) -> tuple[Tensor, Tensor]:
        (rows, columns), top = w.shape, 2 ** (bits - 1) - 1
        groups = _in_groups(wide(w), columns // (group_size or columns))
        scale = groups.abs().amax(-1, True) / top
        size = groups.abs() / scale
        size = where(size < math.inf, size, 0)  # a scale of zero, or one that is not finite, speaks for itself
        whole = size.floor() + (size - size.floor() >= 0.5)  # floor(size + 0.5) would round 0.49999997 up
        whole = whole.minimum(top)
        q = where(groups < 0, -whole, whole).reshape(rows, columns).to(dtypes.int8)
        return (q if bits == 8 else _packed(q)), scale.squeeze((1, 2) if group_size is None else 2)

    samples = [Sample([[2, -0.3, 0.7, 1.9]], bits=bits, group_size=size) for bits, size in ((8, None), (4, 2))]


def _levels(qweight: Tensor, columns: int, dtype: dtypes.DType) -> Tensor:
    if BITS[qweight.dtype] == 8:
        return qweight.to(dtype)
    nibbles = cat([qweight & 15, qweight // 16], -1)[..., :columns].to(dtype)
    return where(nibbles < 8, nibbles, nibbles - 16)


def dequantize(qweight: Tensor, scale: Tensor, columns: int) -> Tensor:
    """The rows of the float matrix. They may be any selection of them, with more leading axes."""
    scale = scale if scale.ndim == qweight.ndim else scale.unsqueeze(-1)
    return (_in_groups(_levels(qweight, columns, scale.dtype), scale.shape[-1]) * scale.unsqueeze(-1)).flatten(-2)


# y = x (q scale)ᵀ + bias. It takes no 16-bit floats: its caller widens them, and rounds once.
@composite("weight_only_linear", dtypes=(dtypes.float32, dtypes.float64))
class WeightOnlyLinear:
    def infer_meta(x: Meta, qweight: Meta, scale: Meta, bias: Meta | None) -> Meta:
        op = "weight_only_linear"
        require_floating(op, x=x, scale=scale, **({} if bias is None else {"bias": bias}))
        require_tensors(op, qweight=qweight)
        require_same_dtype(op, x, scale, bias)
        if x.dtype in dtypes.FLOATS16:
            raise TypeError(f"{op}: the op computes in float32 or float64, got {x}")
        if qweight.dtype not in BITS or qweight.ndim != 2:
            raise TypeError(f"{op}: qweight must be an int8 or uint8 matrix from weight_quantize, got {qweight}")
        (rows, length), bits = qweight.shape, BITS[qweight.dtype]
        if not (x.ndim and length and _bytes_in_a_row(x.shape[-1], bits) == length):
            raise ValueError(f"{op}: x of shape {x.shape} does not fit {bits}-bit weights {qweight}")
        groups = math.prod(scale.shape[1:])
        if scale.shape[:1] != (rows,) or scale.ndim > 2 or not groups or x.shape[-1] % groups:
            expected = f"[{rows}], or [{rows}, groups] that divide {x.shape[-1]}"
            raise ValueError(f"{op}: scale must be {expected}, got {scale}")
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"{op}: bias must have shape ({rows},), got {bias.shape}")
        return x.with_shape((*x.shape[:-1], rows))

    forward = lambda x, qweight, scale, bias: apply("linear", x, dequantize(qweight, scale, x.shape[-1]), bias)

    def backward(ctx: Context, g: Tensor) -> tuple[Any, ...]:
        """dx = g (q scale); dscale = (gᵀ x) q, summed over each group; dbias = g"""
        (x, qweight, scale, _), columns = ctx.inputs, ctx.metas[0].shape[-1]
        dx = dscale = None
        if ctx.needs[0]:
            dx = g @ dequantize(qweight, scale, columns)
        if ctx.needs[2]:
            count = math.prod(x.shape[:-1])
            shares = (g.reshape(count, len(qweight)).T @ x.reshape(count, columns)) * _levels(qweight, columns, g.dtype)
            dscale = _in_groups(shares, math.prod(scale.shape[1:])).sum(-1).reshape(scale.shape)
        return dx, None, dscale, g

    flops = lambda x, qweight, scale, bias: 2 * x.numel * qweight.shape[0]
    saves = lambda needs: (0, 1, 2) if needs[2] else (1, 2)
    samples = [
        Sample((2, 3), np.array([[3, -7, 0], [1, 2, -1]], np.int8), (2,), (2,)),
        Sample((4,), np.array([[0x7F, 0x92]], np.uint8), (1, 2), None),
    ]

"""The arguments of attention.h, which the GPU's kernels share, and the launches of attention.c."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.base import Shape, Window, dtypes
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.kernels.axes import has_aligned_rows
from minigrad.devices.kernels.matmul import tile_types

MAX_WIDTH = 256  # as in attention.c
SURVEY_BYTES = 16  # for each query, in attention_mask.h
MAX_QUERIES = 32  # in a block of attention.c
LINE = 16  # floats in a CPU's cache line, and in its widest vector
MASK_KINDS = (None, dtypes.bool_, dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)  # as in attention.h
FOLLOWS = {"attention": (0,), "attention_grad": (4, 5, 6)}  # the result lies as q does, and each gradient as its input


def accepts(*inputs: Any, scale: float, **_: Any) -> bool | str:
    """The inputs of both ops end with q, k, v, the mask and the random key."""
    q, mask = inputs[-5], inputs[-2]
    if mask is not None and math.prod(mask.shape[:-3]) not in (1, math.prod(q.shape[:-3])):
        return "a mask must have all the batch axes, or none"
    return 1e-30 < scale < 1e30 or "it takes a positive scale"


def can_read(x: Window, metas: Sequence[Any], piece_bytes: int = 1) -> bool:
    """The batch axes must form one. A mask may have any other strides; other rows must be contiguous and aligned."""
    *others, mask, key = metas
    try:
        _strides(x)
    except ValueError:
        return False

    def could_be(meta: Any) -> bool:
        return meta is not None and (meta.shape, meta.dtype) == (x.shape, x.dtype)

    if could_be(mask) and not any(map(could_be, (*others, key))):
        return True
    if x.ndim < metas[0].ndim:  # a number for each row, or the key
        return x.is_contiguous
    return has_aligned_rows(x, piece_bytes)


def _strides(x: Window) -> Shape:
    """Along the batch, the heads, the rows and the columns. It is 0 where `x` is broadcast."""
    if x.ndim > 4:
        x = x.reshape(-1, *x.shape[-3:])
    return (0, 0, 0, 0, *[stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)])[-4:]


def _heads(x: Window | None) -> dict[str, Any] | None:
    if x is None:
        return None
    batch, head, row, _ = _strides(x)
    return {"at": x, "batch": batch, "head": head, "row": row}


def _mask(x: Window | None) -> dict[str, Any] | None:
    if x is None:
        return None
    batch, head, row, column = _strides(x)
    return {"at": x, "kind": MASK_KINDS.index(x.dtype), "batch": batch, "head": head, "row": row, "column": column}


class Attention:
    def __init__(self, job: Job, *, causal: bool, scale: float, dropout: float, mask_grad: bool = False) -> None:
        *saved, q, k, v, mask, self.key = job.inputs
        g, g_log_total, out, log_total = saved or (None, None, *job.outputs)
        self.g_log_total, self.log_total = g_log_total, log_total
        self.q, self.k, self.v, self.out, self.g = map(_heads, (q, k, v, out, g))
        self.dq, self.dk, self.dv = map(_heads, job.outputs[:3] if saved else [None] * 3)
        self.batches, (self.heads, self.queries, self.width) = math.prod(q.shape[:-3]), q.shape[-3:]
        self.key_heads, self.keys, self.value_width = v.shape[-3:]
        self.mask, self.d_scores = _mask(mask), job.outputs[3] if mask_grad else None
        self.causal, self.scale, self.dropout = bool(causal), scale, float(np.float32(dropout))
        self.boost = 1 / (1 - dropout) if dropout < 1 else 0


def _fits_cpu(*inputs: Any, **attrs: Any) -> bool | str:
    q, _, v = inputs[-5:-2]
    if q.dtype is dtypes.float64:
        return "it takes float32 and 16-bit floats, not float64"
    return max(q.shape[-1], v.shape[-1]) <= MAX_WIDTH or f"it takes head sizes up to {MAX_WIDTH}"


def _plan_cpu(job: Job, **attrs: Any) -> list[KernelLaunch]:
    """One launch, after one that surveys the mask."""
    call, dtype = Attention(job, **attrs), job.outputs[0].dtype
    source, functions = KernelSource.of("attention.c", *tile_types(dtype, dtype)), []
    arguments: dict[str, Any] = {"attention": call, "surveys": None, "sums": None, "workers": 0, "room": 0}
    if call.mask is not None:
        masks = (call.batches if call.mask["batch"] else 1) * (call.heads if call.mask["head"] else 1)
        arguments["surveys"] = job.scratch(masks * (call.queries + MAX_QUERIES) * SURVEY_BYTES)
        functions.append("attention_survey")
    if call.g is not None:
        workers = min(runtime.thread_count(), call.batches * call.key_heads)
        room = call.keys * sum(-(-width // LINE) * LINE for width in (call.width, call.value_width)) + LINE
        arguments.update(sums=job.scratch(4 * workers * room), workers=workers, room=room)
    functions.append("attention" if call.g is None else "attention_grad")
    return [source.launch(function, arguments) for function in functions]


for op, follows in FOLLOWS.items():
    CpuKernel.register(op, _plan_cpu, _fits_cpu, accepts, reads=can_read, follows=follows)

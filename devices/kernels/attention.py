"""The launches of attention.c and attention.cu. A compiled step races the latter against cuDNN, if it is installed."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from minigrad.base import Meta, Window, dtypes
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, number_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda import cudnn, driver
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, Race
from minigrad.devices.kernels.axes import has_aligned_rows

MAX_WIDTH = 256  # as in attention.c
LINE = 16  # floats in a CPU's cache line, and in its widest vector
ROWS, BLOCK, WIDTHS = 64, 128, (32, 64, 128)  # as in tiles.cuh
PIECE = 8  # elements in 16 bytes
CACHED_BYTES = 16 << 20  # of keys and values that the GPU's blocks in flight share
_PASSES = ("attention", "attention_dq", "attention_dk_dv")


def _accepts(*inputs: Any, scale: float, mask_grad: bool = False, **_: Any) -> bool | str:
    """The inputs of both ops end with q, k, v, the mask and the random key."""
    if inputs[-2] is not None or mask_grad:
        return "it takes no mask"
    return 1e-30 < scale < 1e30 or "it takes a positive scale"


def _can_read(x: Window, metas: Sequence[Meta], piece_bytes: int = 1) -> bool:
    """Rows must be contiguous and aligned, and the batch axes must form one."""
    if x.ndim < metas[0].ndim:  # a number for each row, or the key
        return x.is_contiguous
    try:
        _heads(x)
    except ValueError:
        return False
    return has_aligned_rows(x, piece_bytes)


def _heads(x: Window | None) -> dict[str, Any] | None:
    if x is None:
        return None
    batch, head, row, _ = x.reshape(-1, *x.shape[-3:]).strides
    return {"at": x, "batch": batch, "head": head, "row": row}


class Attention:
    notes: Window | None  # these two are the GPU's
    section: int

    def __init__(self, job: Job, *, causal: bool, scale: float, dropout: float, **_: Any) -> None:
        *saved, q, k, v, _mask, self.key = job.inputs
        g, g_log_total, out, log_total = saved or (None, None, *job.outputs)
        self.g_log_total, self.log_total = g_log_total, log_total
        self.q, self.k, self.v, self.out, self.g = map(_heads, (q, k, v, out, g))
        self.dq, self.dk, self.dv = map(_heads, job.outputs if saved else [None] * 3)
        self.batches, (self.heads, self.queries, self.width) = math.prod(q.shape[:-3]), q.shape[-3:]
        self.key_heads, self.keys, self.value_width = v.shape[-3:]
        self.causal, self.scale, self.dropout = bool(causal), scale, dropout
        self.boost = 1 / (1 - dropout) if dropout < 1 else 0


def _fits_cpu(*inputs: Any, **attrs: Any) -> bool | str:
    q, _, v = inputs[-5:-2]
    if q.dtype is not dtypes.float32:
        return f"it takes float32, not {q.dtype}"
    return max(q.shape[-1], v.shape[-1]) <= MAX_WIDTH or f"it takes head sizes up to {MAX_WIDTH}"


def _plan_cpu(job: Job, **attrs: Any) -> list[KernelLaunch]:
    call, source = Attention(job, **attrs), KernelSource.of("attention.c", "typedef float T;")
    if call.g is None:
        return [source.launch("attention", call)]
    workers = min(runtime.thread_count(), call.batches * call.key_heads)
    room = call.keys * sum(-(-width // LINE) * LINE for width in (call.width, call.value_width)) + LINE
    backward = {"attention": call, "scratch": job.scratch(4 * workers * room), "workers": workers, "room": room}
    return [source.launch("attention_grad", backward)]


def _fits_cuda(*inputs: Any, **attrs: Any) -> bool | str:
    q, k, v = inputs[-5:-2]
    if q.dtype not in dtypes.FLOATS16:
        return "it takes float16 and bfloat16"
    if any(x.shape[-1] % PIECE or x.shape[-1] > WIDTHS[-1] for x in (q, v)):
        return f"the head size must be a multiple of {PIECE}, up to {WIDTHS[-1]}"
    if max(math.prod(q.shape[:-1]), math.prod(k.shape[:-1])) >= 2**30:
        return "it takes fewer than 2^30 rows"
    return driver.capability() >= 80 or "it needs Ampere or a later GPU"


def plan_cuda(job: Job, **attrs: Any) -> list[Any]:
    """One launch forward, and two backward."""
    call, dtype = Attention(job, **attrs), job.outputs[0].dtype
    width = next(width for width in WIDTHS if width >= max(call.width, call.value_width))
    query_tiles, key_tiles = -(-call.queries // ROWS), -(-call.keys // ROWS)
    backward = call.g is not None
    call.notes = job.scratch(call.batches * call.heads * query_tiles * ROWS * 8) if backward else None
    types = number_type("T", dtype), f'#define HALF "{"bf16" if dtype is dtypes.bfloat16 else "f16"}"'

    def launch(number: int, heads: int, tiles: int, passing_rows: int) -> KernelLaunch:
        flags = {"pass": number, "width": width, "dropout": bool(call.dropout), "warpgroup": driver.capability() == 90}
        source, problems = KernelSource.of("attention.cu", *types, **flags), call.batches * heads
        sections = -(-problems * passing_rows * width * 4 // CACHED_BYTES)
        call.section = -(-problems // sections)
        shared_bytes = (6 if number else 5) * 2 * ROWS * width + (2 * ROWS * 8 if number == 2 else 0)
        return source.launch(_PASSES[number], call, problems * tiles, BLOCK, shared_bytes)

    if backward:
        launches = [launch(1, call.heads, query_tiles, call.keys), launch(2, call.key_heads, key_tiles, call.queries)]
    else:
        launches = [launch(0, call.heads, query_tiles, call.keys)]
    if job.in_step and (problem := cudnn.problem(job, **attrs)):
        return [Race(repr(problem), launches, [functools.partial(cudnn.call, job, problem)])]
    return launches


# The result lies as q does, and each gradient as its input.
for op, follows in ("attention", (0,)), ("attention_grad", (4, 5, 6)):
    CpuKernel.register(op, _plan_cpu, _fits_cpu, _accepts, reads=_can_read, follows=follows)
    reads = functools.partial(_can_read, piece_bytes=PIECE_BYTES)
    CudaKernel.register(op, plan_cuda, _fits_cuda, _accepts, reads=reads, follows=follows)

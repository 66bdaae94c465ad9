"""The launches of attention.cu. A compiled step races them against cuDNN, if it is installed."""

import functools
import math
from typing import Any

from minigrad.base import Window, dtypes
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, number_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda import cudnn, driver
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, Race
from minigrad.devices.kernels.attention import FOLLOWS, Attention, accepts, can_read

ROWS, BLOCK, WIDTHS = 64, 128, (32, 64, 128)  # as in tiles.cuh
PIECE = 8  # elements in 16 bytes
CACHED_BYTES = 16 << 20  # of keys and values that the GPU's blocks in flight share
_PASSES = ("attention", "attention_dq", "attention_dk_dv")


class Arguments(Attention):
    notes: Window | None
    section: int


def _fits_cuda(*inputs: Any, **attrs: Any) -> bool | str:
    q, k, v = inputs[-5:-2]
    if inputs[-2] is not None:
        return "it takes no mask"
    if q.dtype not in dtypes.FLOATS16:
        return "it takes float16 and bfloat16"
    if any(x.shape[-1] % PIECE or x.shape[-1] > WIDTHS[-1] for x in (q, v)):
        return f"the head size must be a multiple of {PIECE}, up to {WIDTHS[-1]}"
    if max(math.prod(q.shape[:-1]), math.prod(k.shape[:-1])) >= 2**30:
        return "it takes fewer than 2^30 rows"
    return driver.capability() >= 80 or "it needs Ampere or a later GPU"


def plan_cuda(job: Job, **attrs: Any) -> list[Any]:
    """One launch forward, and two backward."""
    call, dtype = Arguments(job, **attrs), job.outputs[0].dtype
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


for op, follows in FOLLOWS.items():
    reads = functools.partial(can_read, piece_bytes=PIECE_BYTES)
    CudaKernel.register(op, plan_cuda, _fits_cuda, accepts, reads=reads, follows=follows)

"""The launch of cached_attention.cu."""

from __future__ import annotations

import functools
from typing import Any

from minigrad.base.meta import Meta
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.cached_attention import CachedAttention, accepts, can_read
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel

BLOCK = 512  # threads for one query


def _fits(q: Meta, *others: Meta, **attrs: Any) -> bool | str:
    pieces, rest = divmod(q.shape[3] * q.dtype.itemsize, PIECE_BYTES)
    return (not rest and pieces <= 32) or f"a head must be up to 32 pieces of {PIECE_BYTES} bytes"


def _plan(job: Job, scale: float) -> list[KernelLaunch]:
    call = CachedAttention(job, scale)
    team = 1 << (call.width * call.out.dtype.itemsize // PIECE_BYTES - 1).bit_length()
    source = KernelSource.of("cuda/kernels/cached_attention.cu", call.type, team=team, block=BLOCK)
    return [source.launch("cached_attention", call, call.batches * call.queries * call.heads, BLOCK)]


CudaKernel.register(
    "cached_attention", _plan, _fits, accepts, reads=functools.partial(can_read, piece_bytes=PIECE_BYTES)
)

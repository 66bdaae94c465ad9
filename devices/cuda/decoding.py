"""The launches of weight_only.cu and cached_attention.cu."""

from __future__ import annotations

import functools
from typing import Any

from minigrad.base.meta import Meta
from minigrad.devices.common.decoding import CachedAttention, WeightOnly
from minigrad.devices.common.routine import Job, Launch
from minigrad.devices.cuda.dialect import THREADS

MOST_ROWS = 64  # of x
PIECE_BYTES, ATTENDING_THREADS = 16, 512

can_read = functools.partial(CachedAttention.can_read, piece_bytes=PIECE_BYTES)


def multiplies(x: Meta, *others: Meta | None) -> bool | str:
    if x.numel > MOST_ROWS * x.shape[-1] or x.shape[-1] >= 2**30:
        return f"for more than {MOST_ROWS} rows, unpacking the weights for cuBLAS is faster"
    return WeightOnly.accepts(x, *others)


def weight_only_linear(job: Job) -> list[Launch]:
    call, (x, q, _, _) = WeightOnly(job), job.inputs
    run = 4 if call.comes_in_runs_of(4) and x.alignment >= 16 and q.alignment >= 4 else 1
    rows = 1 if call.m == 1 else 4
    blocks = -(-call.n * 32 // THREADS), -(-call.m // rows)
    return [Launch(call.source(run=run, rows=rows), "weight_only_linear", call.fields, blocks, THREADS)]


def attends(q: Meta, *others: Meta, **attrs: Any) -> bool | str:
    pieces, rest = divmod(q.shape[3] * q.dtype.itemsize, PIECE_BYTES)
    if rest or pieces > 32:
        return f"a head must be up to 32 pieces of {PIECE_BYTES} bytes"
    return CachedAttention.accepts(q, *others, **attrs)


def cached_attention(job: Job, scale: float) -> list[Launch]:
    call = CachedAttention(job, scale)
    team = 1 << (call.width * call.dtype.itemsize // PIECE_BYTES - 1).bit_length()
    source = call.source(team=team, block=ATTENDING_THREADS)
    return [Launch(source, "cached_attention", call.fields, call.queries, ATTENDING_THREADS)]

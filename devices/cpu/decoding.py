"""The launches of weight_only.c and cached_attention.c."""

from __future__ import annotations

from typing import Any

from minigrad.base.meta import Meta
from minigrad.devices.cache import read_source
from minigrad.devices.common.decoding import CachedAttention, WeightOnly
from minigrad.devices.common.routine import Job, Launch
from minigrad.devices.cpu import runtime

RUNS = 32, 16  # bytes of weights that the kernel can take in one go: whole vectors of any width
NR = 64  # at most, as in matmul.c
FEW_ROWS = 4  # of x, for each of which the weights are unpacked again
MAX_WIDTH = 1024  # of a head; two of them lie on a thread's stack


def weight_only_linear(job: Job) -> list[Launch]:
    call = WeightOnly(job)
    run = next(filter(call.comes_in_runs_of, RUNS), 0)
    flags = {"run": run or RUNS[-1], "group": call.group if run and call.groups > 1 else 1}
    source = call.source("typedef float T;", *map(read_source, ("cpu/tile.h", "cpu/matmul.c")), **flags)
    if run and call.m <= FEW_ROWS:
        return [Launch(source, "weight_only_dots", [*call.fields, None, 0])]
    workers = min(runtime.thread_count(), -(-call.n // NR))
    return [Launch(source, "weight_only_panels", [*call.fields, job.scratch(4 * workers * NR * call.k), workers])]


def attends(q: Meta, *others: Meta, **attrs: Any) -> bool | str:
    if q.shape[3] > MAX_WIDTH:
        return f"it takes head sizes up to {MAX_WIDTH}"
    return CachedAttention.accepts(q, *others, **attrs)


def cached_attention(job: Job, scale: float) -> list[Launch]:
    call = CachedAttention(job, scale)
    return [Launch(call.source(width=call.width), "cached_attention", call.fields)]

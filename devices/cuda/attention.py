"""What `attention` and `attention_grad` launch on a GPU: the kernels of attention.cu."""

from __future__ import annotations

import functools
import math
from typing import Any

from minigrad.base import dtypes
from minigrad.devices.common import arguments, attention
from minigrad.devices.common.routine import Job, Launch
from minigrad.devices.cuda import driver

ROWS, BLOCK, WIDTHS = 64, 128, (32, 64, 128)  # as in tiles.cuh
PIECE = 8  # halves in 16 bytes
CACHED_BYTES = 16 << 20  # of keys and values that the blocks in flight share
_FUNCTIONS = ("attention", "attention_dq", "attention_dk_dv")

can_read = functools.partial(attention.can_read, unit=PIECE)


def accepts(*inputs: Any, **attrs: Any) -> bool | str:
    q, k, v = inputs[-5:-2]
    if q.dtype not in dtypes.HALVES:
        return "it takes float16 and bfloat16"
    if any(x.shape[-1] % PIECE or x.shape[-1] > WIDTHS[-1] for x in (q, v)):
        return f"the head size must be a multiple of {PIECE}, up to {WIDTHS[-1]}"
    if max(math.prod(q.shape[:-1]), math.prod(k.shape[:-1])) >= 2**30:
        return "it takes fewer than 2^30 rows"
    if driver.capability() < 80:
        return "it needs Ampere or a later GPU"
    return attention.accepts(*inputs, **attrs)


def plan(job: Job, **attrs: Any) -> list[Launch]:
    call = attention.Attention(job, **attrs)
    width = next(width for width in WIDTHS if width >= max(call.width, call.value_width))
    query_tiles, key_tiles = -(-call.queries // ROWS), -(-call.keys // ROWS)
    backward = len(job.outputs) == 3
    notes = job.scratch(call.batches * call.heads * query_tiles * ROWS * 8) if backward else None

    def launch(number: int, heads: int, tiles: int, passing_rows: int) -> Launch:
        source = arguments.source(
            "attention",
            arguments.number_type("T", call.q.dtype),
            f'#define HALF "{"bf16" if call.q.dtype is dtypes.bfloat16 else "f16"}"',
            **{"pass": number, "width": width, "dropout": call.drops, "warpgroup": driver.capability() == 90},
        )
        problems = call.batches * heads
        sections = -(-problems * passing_rows * width * 4 // CACHED_BYTES)
        shared_bytes = (6 if number else 5) * 2 * ROWS * width + 2 * ROWS * 8 * (number == 2)
        fields = [*call.fields, notes, -(-problems // sections)]
        return Launch(source, _FUNCTIONS[number], fields, problems * tiles, BLOCK, shared_bytes)

    if not backward:
        return [launch(0, call.heads, query_tiles, call.keys)]
    return [launch(1, call.heads, query_tiles, call.keys), launch(2, call.key_heads, key_tiles, call.queries)]

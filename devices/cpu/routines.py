"""The hand-written C kernels: what each call launches, and how a launch is run."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.base.meta import Meta
from minigrad.core.device import Device
from minigrad.devices.common import arguments
from minigrad.devices.common.attention import can_read
from minigrad.devices.common.decoding import CachedAttention, WeightOnly
from minigrad.devices.common.routine import Job, Launch, Routine, Words, is_contiguous
from minigrad.devices.cpu import attention, decoding, matmul, runtime
from minigrad.ops.partial_concat import window
from minigrad.ops.rope import Options

THREADED_BYTES = 1 << 18  # waking a thread costs more than moving fewer bytes than this
TILE_BYTES = 1 << 15
SHORT_N, SHORT_K, STAGED_BYTES = 1024, 64, 1 << 15  # as in topk.c
SHORT_BYTES = 1 << 15  # topk_short's work for a row grows with n k
MAX_PARTS = 1 << 24  # only what is used of the struct exists


def function_of(launch: Launch) -> int:
    return runtime.pointer(runtime.library_of(launch.source), launch.function)


class CpuRoutine(Routine):
    language = "C"
    threaded_bytes = THREADED_BYTES

    def available(self) -> bool | str:
        return runtime.usable() or "there is no C compiler"

    def load(self, job: Job) -> Callable[[list[int]], None]:
        launches = [(function_of(launch), Words(launch)) for launch in job.launches]
        threads = runtime.thread_count() if job.nbytes >= self.threaded_bytes else 1

        def start(addresses: list[int]) -> None:
            tasks, structs = array.array("q"), []
            for phase, (function, words) in enumerate(launches):
                structs.append(words.fill(addresses))
                tasks.extend((function, structs[-1].buffer_info()[0], phase))
            if runtime.run(tasks.buffer_info()[0], len(launches), threads) != runtime.NO_FAULT:
                raise IndexError(job.bad_index)

        return start


def _clip(job: Job, function: str) -> list[Launch]:
    clip = arguments.Clip(job)
    return [Launch(clip.source(), function, clip.fields)]


def _rope(job: Job, options: Options, backward: bool) -> list[Launch]:
    source = arguments.rope_source(job.inputs[3], job.inputs[0])
    return [Launch(source, "rope", arguments.rope_fields(job, options, backward=backward))]


def _rope_tables(job: Job, options: Options) -> list[Launch]:
    return [Launch(arguments.rope_source(job.inputs[0]), "rope_table_grad", arguments.rope_table_fields(job, options))]


def _concat(job: Job, start: int, length: int, wanted: Sequence[int] | None = None, **_: int) -> list[Launch]:
    concat = arguments.Concat(job, start, length, wanted, widest_unit=1)
    function = "partial_concat" if wanted is None else "partial_concat_grad"
    return [Launch(concat.source(MAX_PARTS), function, concat.fields(concat.parts))]


def _topk(job: Job, k: int, dim: int, largest: bool) -> list[Launch]:
    x = job.inputs[0]
    n, itemsize = arguments.along(x, dim)[0], x.meta.dtype.itemsize
    is_short = n <= SHORT_N and k <= SHORT_K and n * k * max(itemsize, 4) <= SHORT_BYTES
    topk = arguments.Topk(job, k, dim, largest, may_group=not is_short)
    if is_short:
        return [Launch(topk.source, "topk_short", topk.fields())]
    maxima = job.scratch(topk.rows * topk.groups * itemsize) if topk.groups else None
    chosen = job.scratch(topk.rows * k * 8) if topk.groups else None
    keys, threads = (k << topk.group_bits if topk.groups else n), runtime.thread_count()
    keeps_keys = keys * itemsize > STAGED_BYTES and keys * threads <= x.meta.numel // 16
    room = [job.scratch(threads * keys * itemsize), keys, threads] if keeps_keys else [None, 0, 0]
    functions = ("topk_maxima", "topk_pick") if topk.groups else ("topk_pick",)
    return [Launch(topk.source, function, [*topk.fields(maxima), chosen, *room]) for function in functions]


def _topk_grad(job: Job, dim: int, **_: Any) -> list[Launch]:
    scatter = arguments.Scatter(job, dim, TILE_BYTES, workers=runtime.thread_count())
    return [Launch(scatter.source(), "topk_grad", scatter.fields)]


def _has_heads_to_share_angles(sin: Any, cos: Any, ids: Any, *xs: Meta, options: Options) -> bool | str:
    shares = options.pairing == "adjacent" and sum(x.shape[2] for x in xs) >= 4
    return shares or "generated code is faster with half pairing or under four heads"


def _has_wide_windows(x: Meta, *others: Meta, start: int, length: int, **attrs: Any) -> bool | str:
    nbytes = window(attrs.get("width", x.shape[1]), start, length)[1] * x.dtype.itemsize
    return nbytes >= 64 or "generated code is faster with windows under 64 bytes"


def register(device: Device) -> None:
    """docs/performance.md has the measurements behind each op's `in_compiled`."""
    routine, partial = functools.partial(CpuRoutine, device), functools.partial
    for kernel, beats_generated_code in (
        (routine("rope", partial(_rope, backward=False)), _has_heads_to_share_angles),
        (routine("rope_grad", partial(_rope, backward=True)), _has_heads_to_share_angles),
        (routine("partial_concat", _concat), _has_wide_windows),
        (routine("partial_concat_grad", _concat), _has_wide_windows),
    ):
        kernel.register("never")
        kernel.register("alone", only=beats_generated_code)
    routine("rope_table_grad", _rope_tables).register("never")
    routine("clip", partial(_clip, function="clip")).register("never")
    routine("clip_grad", partial(_clip, function="clip_grad")).register("never")
    routine("topk", _topk).register("always")
    routine("topk_grad", _topk_grad).register("always")
    routine("attention", attention.forward, can_read).register("always", only=attention.accepts)
    routine("attention_grad", attention.backward, can_read).register("always", only=attention.accepts)
    routine("cached_attention", decoding.cached_attention, CachedAttention.can_read).register(
        "always", decoding.attends
    )
    routine("weight_only_linear", decoding.weight_only_linear, is_contiguous).register("always", WeightOnly.accepts)
    routine("matmul", matmul.plan).register("never", only=matmul.accepts)  # a compiled step has its own way to it

"""The CUDA kernels of rope, clip, partial_concat and topk: what each call launches, and how a launch is queued."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.base.meta import Shape
from minigrad.core.device import Device
from minigrad.devices.common import arguments
from minigrad.devices.common.arguments import Fields
from minigrad.devices.common.routine import Job, Launch, Routine, Source, Window, Words, is_contiguous
from minigrad.devices.cuda import attention, decoding, driver, nvrtc, topk
from minigrad.devices.cuda.dialect import THREADS
from minigrad.ops.rope import Options

PIECE_BYTES = 16  # what a thread moves with one instruction
ROPE_PIECES = 4  # that a thread has on their way at once
CONCAT_ROWS = 4
SCATTER_TILE_BYTES, SCATTER_BLOCKS = 1 << 15, 128
_HELPERS = {"attention": "tiles.cuh", "clip": "pieces.cuh", "rope": "pieces.cuh", "topk": "topk_select.cuh"}
_USUAL_SHARED_BYTES = 48 << 10  # a kernel must ask for more


def files_of(source: Source) -> list[str]:
    return [f"cuda/{name}" for name in (_HELPERS.get(source.name or ""), f"{source.name}.cu") if name]


@functools.cache
def _module(source: Source) -> Any:
    return source.built(nvrtc.load, *files_of(source))


class CudaRoutine(Routine):
    language = "CUDA"

    def load(self, job: Job) -> Callable[[list[int]], None]:
        def loaded(launch: Launch) -> tuple[Any, ...]:
            function = _module(launch.source).get_function(launch.function)
            if launch.shared_bytes > _USUAL_SHARED_BYTES:
                function.max_dynamic_shared_size_bytes = launch.shared_bytes
            kernel = function.kernel
            struct = np.dtype((np.void, 8 * len(launch.words)))  # CuPy passes an array of one of these by value
            grid, block = (x if isinstance(x, tuple) else (x,) for x in (launch.blocks, launch.threads))
            return kernel, grid, block, launch.shared_bytes, Words(launch), struct

        launches = [*map(loaded, job.launches)]

        def start(addresses: list[int]) -> None:
            if job.bad_index:
                driver.fault_flag().suspects[job.bad_index] = None
            for kernel, grid, block, shared_bytes, words, struct in launches:
                kernel(grid, block, (np.frombuffer(words.fill(addresses), struct),), shared_bytes)

        return start


def _over(threads: int, source: Source, function: str, fields: Fields) -> Launch:
    return Launch(source, function, fields, -(-threads // THREADS), THREADS)


def _is_aligned(x: Window, strides: Sequence[int], vector: int) -> bool:
    """Does every run of `vector` along the last of `strides` start on a multiple of its size?"""
    *outer, inner = strides
    return inner == 1 and _multiples(outer, vector) and x.alignment % (vector * x.meta.dtype.itemsize) == 0


def _multiples(numbers: Iterable[int], of: int) -> bool:
    return all(number % of == 0 for number in numbers)


def _clip(job: Job, function: str) -> list[Launch]:
    clip = arguments.Clip(job)
    sizes, *strides = zip(*reversed(clip.axes.at), strict=True)
    tensors = [(x, steps) for x, steps in zip(clip.operands, strides, strict=True) if isinstance(x, Window)]
    vector = PIECE_BYTES // max(x.meta.dtype.itemsize for x, _ in tensors)
    source = clip.source(
        vector=vector,
        aligned=sizes[-1] % vector == 0 and all(_is_aligned(x, steps, vector) for x, steps in tensors),
        tensor_bounds=any(isinstance(bound, Window) for bound in job.inputs[-2:]),
    )
    threads = math.prod(sizes[:-1]) * -(-sizes[-1] // vector)
    return [_over(threads, source, function, [*clip.fields, threads])]


def _rope(job: Job, options: Options, backward: bool) -> list[Launch]:
    sin, cos, _, *xs = job.inputs
    q, width = xs[0], options.sizes(xs[0].meta)[2]
    vector, adjacent = PIECE_BYTES // q.meta.dtype.itemsize, options.pairing == "adjacent"
    entries = 0 if sin is None else 2 * sin.shape[-1] // width
    span = vector if adjacent else 2 * vector  # the features of one head that a thread takes
    heads = ROPE_PIECES * vector // span
    aligned = _multiples((width, q.shape[3]), span) and all(_is_aligned(x, x.strides, vector) for x in xs)
    if entries:
        at_once = vector // 2 if adjacent and entries == 1 else vector
        aligned &= all(_is_aligned(table, arguments.table_strides(table), at_once) for table in (sin, cos))
    source = arguments.rope_source(q, sin, heads=heads, adjacent=adjacent, table_entries=entries, aligned=aligned)
    turning = -(-width // span)
    across = turning + -(-(q.shape[3] - width) // span)
    threads = math.prod(q.shape[:2]) * sum(-(-x.shape[2] // heads) for x in xs) * across
    fields = [*arguments.rope_fields(job, options, backward=backward), threads, across, turning, driver.fault_address()]
    return [_over(threads, source, "rope", fields)]


def _rope_tables(job: Job, options: Options) -> list[Launch]:
    source = arguments.rope_source(job.inputs[0], heads=1, adjacent=0, table_entries=0, aligned=0)
    return [_over(job.outputs[0].meta.numel // 2, source, "rope_table_grad", arguments.rope_table_fields(job, options))]


def _part_limits() -> Shape:
    """A part takes 32 bytes of parameters. A kernel may have 4,096, or 32,764 if NVRTC and the driver have 12.1."""
    compiles = tuple(map(int, nvrtc.version().split("."))) >= (12, 1)
    return (16, 120, 1000) if compiles and driver.version() >= 12010 else (16, 120)


def _concat(job: Job, start: int, length: int, wanted: Sequence[int] | None = None, **_: int) -> list[Launch]:
    concat, limits, launches = arguments.Concat(job, start, length, wanted, PIECE_BYTES), _part_limits(), []
    function, columns = ("partial_concat", concat.length) if wanted is None else ("partial_concat_grad", concat.width)
    for first in range(0, len(concat.parts), limits[-1]):
        parts = concat.parts[first : first + limits[-1]]
        limit = next(limit for limit in limits if limit >= len(parts))
        fields = concat.fields(parts) + [0] * 4 * (limit - len(parts))
        threads = -(-concat.rows // CONCAT_ROWS) * len(parts) * columns
        launches.append(_over(threads, concat.source(limit, rows=CONCAT_ROWS), function, fields))
    return launches


def _topk_grad(job: Job, dim: int, **_: Any) -> list[Launch]:
    scatter = arguments.Scatter(job, dim, SCATTER_TILE_BYTES, SCATTER_BLOCKS)
    nbytes, rows = math.prod(scatter.tile) * job.outputs[0].meta.dtype.itemsize, scatter.tile[0] * scatter.tile[2]
    staged = scatter.is_contiguous and nbytes + PIECE_BYTES <= topk.SHARED_MEMORY
    threads = THREADS if staged or scatter.tiles > 4 * SCATTER_BLOCKS else topk.MOST_THREADS
    fields = [*scatter.fields, max(1, min(scatter.k, threads // rows)), driver.fault_address()]
    shared_bytes = nbytes + PIECE_BYTES if staged else 0
    return [Launch(scatter.source(staged=staged), "topk_grad", fields, scatter.tiles, threads, shared_bytes)]


def register(device: Device) -> None:
    """docs/performance.md has the measurements behind each op's `in_compiled`."""
    routine, partial = functools.partial(CudaRoutine, device), functools.partial
    routine("rope", partial(_rope, backward=False)).register("alone")
    routine("rope_grad", partial(_rope, backward=True)).register("alone")
    routine("rope_table_grad", _rope_tables).register("alone")
    routine("clip", partial(_clip, function="clip")).register("never")
    routine("clip_grad", partial(_clip, function="clip_grad")).register("never")
    routine("partial_concat", _concat).register("alone")
    routine("partial_concat_grad", _concat).register("alone")
    for op in ("attention", "attention_grad"):
        routine(op, attention.plan, attention.can_read).register("always", only=attention.accepts)
    routine("cached_attention", decoding.cached_attention, decoding.can_read).register("always", decoding.attends)
    routine("weight_only_linear", decoding.weight_only_linear, is_contiguous).register("always", decoding.multiplies)
    routine("topk", topk.plan).register("always")
    routine("topk_grad", _topk_grad).register("always")

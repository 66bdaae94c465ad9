"""The launches of attention.cu. A compiled step races them against cuDNN, if it is installed."""

import functools
import math
from typing import Any

from minigrad.base import DType, dtypes
from minigrad.compiler import ExternCall, Tiling
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, number_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda import cudnn, driver
from minigrad.devices.cuda.epilogue import printed
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, Race, zeroing
from minigrad.devices.kernels.attention import FOLLOWS, MASK_KINDS, Attention, accepts, can_read
from minigrad.devices.kernels.axes import is_aligned
from minigrad.devices.precision import is_tf32_allowed

ROWS, BLOCK, WIDTHS = 64, 128, (32, 64, 128)  # as in tiles.cuh
SURVEY_BLOCK, BITS_BYTES = 256, ROWS * ROWS // 8  # as in attention_mask.cuh
THREADS = BLOCK, 168  # a block's threads, and the registers that each has when three blocks share a multiprocessor
CACHED_BYTES = 16 << 20  # of keys and values that the GPU's blocks in flight share
SHORT_POSITIONS = 1 << 32  # up to this many scores, dropout counts them in 32 bits
_PASSES = ("attention", "attention_dq", "attention_dk_dv")


def _tiles(rows: int) -> int:
    return -(-rows // ROWS)


class Arguments(Attention):
    """The struct of attention.cu, with its scratch memory."""

    section: int

    def __init__(self, job: Job, **attrs: Any) -> None:
        super().__init__(job, **attrs)
        self.pointers, self.epilogues = job.pointers, job.epilogues
        backward, padded_queries = self.g is not None, _tiles(self.queries) * ROWS
        self.notes = job.scratch(8 * self.batches * self.heads * padded_queries) if backward else None

        # The survey of attention_mask.cuh grows with the mask, not with the scores: a broadcast axis counts as 1.
        axes = {"batch": self.batches, "head": self.heads, "row": _tiles(self.queries), "column": _tiles(self.keys)}
        sizes = [size if self.mask and self.mask[axis] else 1 for axis, size in axes.items()]
        self.mask_batches, self.mask_heads, self.query_tiles, self.key_tiles = sizes
        self.tile_flags = self.bits = self.shifts = self.shift_flags = None
        self.survey_blocks, self.has_pairs = 0, False
        if self.mask:
            mask, tiles = job.inputs[-2], math.prod(sizes)
            self.survey_blocks = tiles
            self.tile_flags, self.bits = job.scratch(tiles), job.scratch(tiles * BITS_BYTES)
            if mask.dtype.is_floating_point:
                rows = self.mask_batches * self.mask_heads * padded_queries
                self.shifts, self.shift_flags = job.scratch(4 * rows), job.scratch(rows // 8)
                self.survey_blocks += rows // 8
                self.has_pairs = self.keys % 2 == 0 and is_aligned(mask, [self.mask[axis] for axis in axes], 2)


def _fits_cuda(*inputs: Any, **attrs: Any) -> bool | str:
    q, k, v = inputs[-5:-2]
    if q.dtype is dtypes.float64:
        return "it takes float16, bfloat16 and float32"
    has_room = q.dtype in dtypes.FLOATS16 or driver.capability() // 10 in (9, 10)  # 193 kB of shared memory for float32
    piece, widest = PIECE_BYTES // q.dtype.itemsize, WIDTHS[-1] if has_room else WIDTHS[-2]
    if any(x.shape[-1] % piece or x.shape[-1] > widest for x in (q, v)):
        return f"the head size must be a multiple of {piece}, up to {widest}"
    if max(math.prod(q.shape[:-1]), math.prod(k.shape[:-1])) >= 2**30:
        return "it takes fewer than 2^30 rows"
    return driver.capability() >= 80 or "it needs Ampere or a later GPU"


def _source(number: int, call: Arguments, dtype: DType, width: int) -> KernelSource:
    """The source for one of _PASSES."""
    mask, is_half = call.mask["kind"] if call.mask else 0, dtype in dtypes.FLOATS16
    types = number_type("T", dtype), number_type("M", MASK_KINDS[mask] or dtypes.bool_)
    half = f'#define HALF "{"bf16" if dtype is dtypes.bfloat16 else "f16"}"'
    scores = call.batches * call.heads * call.queries * call.keys
    flags = {
        "pass": number,
        "width": width,
        "dropout": bool(call.dropout),
        "long_positions": bool(call.dropout) and scores > SHORT_POSITIONS,
        "mask": mask,
        "mask_pairs": number < 2 and call.has_pairs,
        "mask_grad": number == 1 and call.d_scores is not None,
        "warpgroup": is_half and driver.capability() == 90,
        "tf32_products": 0 if is_half else 1 if is_tf32_allowed() else 3,
    }
    flags["pointers"] = max(1, len(call.pointers))
    flags["unread"] = sum(1 << result for result, epilogue in call.epilogues.items() if not epilogue.kept)
    lines, first_pointer = [KernelSource.of("attention.cu", *types, half, **flags).text], 0
    for result, tokens in enumerate((call.queries, call.keys, call.keys)):
        tile = math.gcd(ROWS, tokens), call.value_width if result == 2 else call.width
        lines += printed(epilogue := call.epilogues.get(result), f"epilogue{result}", first_pointer, tile, *THREADS)[0]
        first_pointer += sum(len(kernel.buffers) for kernel in epilogue.kernels) if epilogue else 0
    return KernelSource("\n".join(lines))


def _carries(call: ExternCall, tiling: Tiling) -> bool | str:
    """A tile of a gradient has some rows of one head. cuDNN takes no epilogue, so there is none where it may run."""
    if len(call.results) > 3 or call.results[0].dtype not in dtypes.FLOATS16 or cudnn.is_wanted():
        return "follows attention in float32, with a learned mask, or where cuDNN may run"
    has_tiles = all(x.shape[-1] % tiling.span == 0 and x.shape[-2] > 1 and x.numel < 2**31 for x in call.results)
    return (has_tiles and tiling.parts == tiling.rows == 1) or "works across heads or tokens"


def plan_cuda(job: Job, **attrs: Any) -> list[Any]:
    """One launch forward, and two backward. A mask adds its survey."""
    call, dtype = Arguments(job, **attrs), job.outputs[0].dtype
    width = next(width for width in WIDTHS if width >= max(call.width, call.value_width))
    row_bytes = width * dtype.itemsize

    def launch(number: int, heads: int, own_rows: int, passing_rows: int) -> KernelLaunch:
        source, problems = _source(number, call, dtype, width), call.batches * heads
        sections = -(-problems * passing_rows * 2 * row_bytes // CACHED_BYTES)
        call.section = -(-problems // sections)
        shared_bytes = (6 if number else 5) * ROWS * row_bytes + (2 * ROWS * 8 if number == 2 else 0)
        shared_bytes += 2 * BITS_BYTES if call.mask else 0
        return source.launch(_PASSES[number], call, problems * _tiles(own_rows), BLOCK, shared_bytes)

    first = launch(0 if call.g is None else 1, call.heads, call.queries, call.keys)
    launches: list[Any] = [first]
    if call.mask:
        launches.insert(0, first.source.launch("attention_survey", call, call.survey_blocks, SURVEY_BLOCK))
    if call.g is not None:
        launches.append(launch(2, call.key_heads, call.keys, call.queries))
    if call.d_scores is not None:
        launches.insert(0, zeroing(call.d_scores))
    job.runs_epilogues = True
    if job.in_step and not job.epilogues and (problem := cudnn.problem(job, **attrs)):
        return [Race(repr(problem), launches, [functools.partial(cudnn.call, job, problem)])]
    return launches


for op, follows in FOLLOWS.items():
    reads = functools.partial(can_read, piece_bytes=PIECE_BYTES)
    carries = _carries if op == "attention_grad" else None
    CudaKernel.register(op, plan_cuda, _fits_cuda, accepts, reads=reads, follows=follows, carries=carries)

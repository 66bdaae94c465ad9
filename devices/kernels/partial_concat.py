"""The launches of partial_concat.c and partial_concat.cu, for the op and its gradient, and for `cat` on the GPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.base import Meta, Shape, Window, replaced
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, bits_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda import driver, nvrtc
from minigrad.devices.cuda.dialect import THREADS
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, loaded, over
from minigrad.ops.partial_concat import window
from minigrad.plugins import register_kernel

ROWS = 4  # that a thread of the GPU copies
FEW_PARTS = 16  # that fit in the smallest of the kernel's structs


class Concat:
    """For the gradient, `wanted` says which inputs the results belong to. T has up to `widest_unit` bytes."""

    def __init__(self, job: Job, start: int, length: int, wanted: Sequence[int] | None, widest_unit: int) -> None:
        self.function = "partial_concat" if wanted is None else "partial_concat_grad"
        parts: list[Window] = job.inputs if wanted is None else job.outputs
        joined: Window = job.outputs[0] if wanted is None else job.inputs[0]
        (self.rows, width), itemsize, matrices = parts[0].shape, joined.dtype.itemsize, (joined, *parts)
        sizes, unit = (width, *window(width, start, length)), itemsize
        if all(x.strides[1] == 1 for x in matrices):
            lengths = (itemsize * n for n in (*sizes, *(x.strides[0] for x in matrices)))
            unit = max(itemsize, math.gcd(*lengths, *(x.alignment(widest_unit) for x in matrices)))
        self.type, items = bits_type("T", unit), unit // itemsize
        self.width, self.start, self.length = (size // items for size in sizes)

        def matrix(x: Window) -> dict[str, Any]:
            return {"at": x, "row_stride": x.strides[0] // items, "column_stride": x.strides[1]}

        numbered = zip(parts, wanted or range(len(parts)), strict=True)
        self.joined, self.parts = matrix(joined), [{"matrix": matrix(x), "place": n * self.length} for x, n in numbered]
        self.count = len(parts)


def _plan_cpu(job: Job, start: int, length: int, wanted: Sequence[int] | None = None, **_: int) -> list[KernelLaunch]:
    concat = Concat(job, start, length, wanted, widest_unit=1)
    source = KernelSource.of("partial_concat.c", concat.type, "#define MAX_PARTS")  # any number of them
    return [source.launch(concat.function, concat)]


def _has_wide_windows(x: Meta, *others: Meta, start: int, length: int, **attrs: Any) -> bool | str:
    nbytes = window(attrs.get("width", x.shape[1]), start, length)[1] * x.dtype.itemsize
    return nbytes >= 64 or "generated code is faster with windows under 64 bytes"


def _part_limits() -> Shape:
    """A part takes 32 bytes of parameters. A kernel may have 4,096, or 32,764 if NVRTC and the driver have 12.1."""
    compiles = tuple(map(int, nvrtc.version().split("."))) >= (12, 1)
    return (FEW_PARTS, 120, 1000) if compiles and driver.version() >= 12010 else (FEW_PARTS, 120)


def _plan_cuda(job: Job, start: int, length: int, wanted: Sequence[int] | None = None, **_: int) -> list[KernelLaunch]:
    concat, limits, launches = Concat(job, start, length, wanted, PIECE_BYTES), _part_limits(), []
    parts, columns = concat.parts, concat.length if wanted is None else concat.width
    for first in range(0, len(parts), limits[-1]):
        concat.parts = parts[first : first + limits[-1]]
        concat.count = len(concat.parts)
        limit = next(limit for limit in limits if limit >= concat.count)
        source = KernelSource.of("partial_concat.cu", concat.type, max_parts=limit, rows=ROWS)
        launches.append(over(-(-concat.rows // ROWS) * concat.count * columns, source, concat.function, concat))
    return launches


def _are_alike(first: Meta, *others: Meta, dim: int) -> bool | str:
    fits = first.numel and len(others) < FEW_PARTS and all(x == first for x in others)
    has_pieces = math.prod(first.shape[dim:]) * first.dtype.itemsize % PIECE_BYTES == 0
    return bool(fits and has_pieces) or f"it takes up to {FEW_PARTS} parts of one shape, whose rows are whole pieces"


@functools.cache
def _joiner(count: int) -> Callable[[list[int], int], None]:
    """It is given the parts' addresses and the result's, the rows, each multiple of a row's length, and the blocks."""
    rows, *multiples, blocks = map(Given, range(count + 1, 2 * count + 4))

    def matrix(i: int, lengths: int) -> dict[str, Any]:
        return {"at": Given(i), "row_stride": multiples[lengths], "column_stride": 1}

    sizes = {"rows": rows, "width": multiples[1], "start": 0, "length": multiples[1], "count": count}
    parts = [{"matrix": matrix(i, 1), "place": multiples[i]} for i in range(count)]
    source = KernelSource.of("partial_concat.cu", bits_type("T", PIECE_BYTES), max_parts=FEW_PARTS, rows=ROWS)
    return loaded(
        source.launch("partial_concat", {"joined": matrix(count, count), "parts": parts} | sizes, blocks, THREADS)
    )


def _cat_in_cuda(*parts: Any, dim: int) -> Any:
    """Join equal parts, such as the gradients of q, k and v, in a third of the host time that CuPy would take."""
    addresses, shape, count = [x.data.ptr for x in parts], parts[0].shape, len(parts)
    if math.gcd(*addresses) % PIECE_BYTES or not all([x.flags.c_contiguous for x in parts]):  # noqa: C419
        return driver.cupy().concatenate(parts, axis=dim)
    out, rows = type(parts[0])(replaced(shape, dim, count * shape[dim]), parts[0].dtype), math.prod(shape[:dim])
    length = parts[0].nbytes // (rows * PIECE_BYTES)
    threads = -(-rows // ROWS) * count * length
    _joiner(count)([*addresses, out.data.ptr, rows, *range(0, count * length + 1, length), -(-threads // THREADS)], 0)
    return out


register_kernel("cat", "cuda", _cat_in_cuda, accepts=_are_alike, in_compiled="never", name="built-in CUDA")
for op in ("partial_concat", "partial_concat_grad"):
    CpuKernel.register(op, _plan_cpu, in_compiled="never")
    CpuKernel.register(op, _plan_cpu, _has_wide_windows, name="built-in C, also in compiled steps", in_compiled="alone")
    CudaKernel.register(op, _plan_cuda, in_compiled="alone")

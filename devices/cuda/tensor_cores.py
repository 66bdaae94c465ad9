"""minigrad's own matmul for Hopper: which tiles suit a call, the source of matmul.cu for them, and its launch.

cuBLASLt takes no code of ours, so a matmul with an epilogue needs this kernel. It is not always the faster way. A step
races it against cuBLASLt and a separate launch of the epilogue, and keeps the winner.
"""

from __future__ import annotations

import itertools
import struct
from typing import NamedTuple

from minigrad.base import Window, dtypes
from minigrad.compiler import Address, Epilogue, ExternCall, Tiling
from minigrad.compiler.printer import block
from minigrad.devices.common.kernel_source import KernelSource, number_type
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.epilogue import TilePrinter
from minigrad.devices.cuda.launch import early, module_of
from minigrad.devices.cuda.tuning import Work

BOX, WARPGROUP = 64, 128  # as in hopper.cuh
ALIGNED = 8  # elements. The copy engine needs lines that start on multiples of 16 bytes.
SHARED_BYTES, BARRIER_BYTES, MOST_STAGES = 227 << 10, 256, 6
MOST_POINTERS = 256  # a kernel's parameters must fit in 4 kB


class Shape(NamedTuple):
    """A tile and the block that works on it. The names are those of matmul.cu."""

    rows: int
    columns: int
    multipliers: int
    finishers: int
    cluster: int = 1
    slots: int = 1
    fetch: int = 0
    bulk: int = 0
    turns: int = 2
    most: int = MOST_STAGES

    @property
    def groups(self) -> int:
        return 1 + self.multipliers + self.finishers

    @property
    def width(self) -> int:
        """Of one wgmma. Its sums and 26 more must fit in the registers that each thread starts with."""
        return max(n for n in (64, 128, 192, 256) if self.columns % n == 0 and n // 2 + 26 <= 64 // self.groups * 8)

    @property
    def stages(self) -> int:
        return min(self.most, (SHARED_BYTES - self.shared_bytes(0)) // (2 * BOX * (self.rows + self.columns)))

    def shared_bytes(self, stages: int) -> int:
        return 2 * (stages * BOX * (self.rows + self.columns) + self.slots * self.rows * self.columns) + BARRIER_BYTES

    def suits(self, tiling: Tiling, columns: int) -> bool:
        """Can an epilogue with this tiling run on it, in a product of that many columns?"""
        own, part = self.columns // tiling.parts, columns // tiling.parts
        has_spans = own % tiling.span == 0 or own >= part
        has_parts = self.columns % (tiling.parts * BOX) == 0 and (tiling.parts == 1 or part % ALIGNED == 0)
        return has_spans and has_parts and self.rows % tiling.rows == 0

    def tiles(self, product: Window, parts: int) -> int:
        """How many tiles cover the product."""
        rows, columns = product.shape
        return -(-rows // (self.rows * self.cluster)) * self.cluster * -(-columns // parts // (self.columns // parts))


def _runs_across(x: Window, summed: int) -> bool:
    return x.strides[summed] != 1


def _is_a_matrix_of_lines(x: Window) -> bool:
    step, pitch = sorted(x.strides)
    length = x.shape[x.strides.index(step)]
    return step == 1 and length <= pitch and pitch % ALIGNED == x.offset % ALIGNED == 0 and max(x.shape) < 2**30


def shapes_for(call: ExternCall, tiling: Tiling) -> list[Shape]:
    """The shapes that are worth a place in the race, the likeliest first. None are, on other GPUs."""
    (a, b, *_), (c,) = call.inputs, call.results
    if driver.capability() != 90 or c.ndim != 2 or not a.dtype is c.dtype in dtypes.FLOATS16:
        return []
    if c.shape[0] < BOX or not all(map(_is_a_matrix_of_lines, (a, b, c))):
        return []
    is_small = c.numel <= 2 * BOX * BOX * driver.multiprocessors()
    if not tiling.firsts:
        if is_small:
            return [Shape(64, 64, 1, 1)] if a.shape[1] <= 2048 else []
        return [] if _runs_across(a, 1) else [Shape(128, 128, 1, 1, 1, 2), Shape(128, 192, 2, 1, 2)]
    if _runs_across(a, 1):
        return []
    if is_small:
        return [x for x in SMALL if x.suits(tiling, c.shape[1])][:1]
    return [x for x in LARGE if x.suits(tiling, c.shape[1])][:4]


SMALL = [Shape(64, 64, 1, 4), Shape(64, 128, 1, 4), Shape(64, 256, 1, 3)]
LARGE = [
    Shape(128, 128, 1, 3, 1, 2),
    Shape(128, 128, 1, 3, 1, 2, fetch=1),
    Shape(128, 128, 1, 4, 1, 2),
    Shape(128, 256, 2, 2, 2),
    Shape(64, 384, 1, 2, 2),
    Shape(64, 384, 1, 2, 2, fetch=1),
    Shape(64, 384, 1, 3, 2, fetch=1),
]


def carries(call: ExternCall, tiling: Tiling) -> bool:
    """Can the call run an epilogue with this tiling?"""
    return bool(shapes_for(call, tiling))


def _epilogue_of(call: ExternCall) -> Epilogue:
    return call.epilogue or Epilogue([], Tiling(1, 1, (), 1), range(call.results[0].shape[1]))


def _add_product(shape: Shape, half: str) -> str:
    """wgmma names each register of its sums, so the instruction has to be spelled out for each width."""
    count = shape.width // 2
    sums, operands = ", ".join(f"%{i}" for i in range(count)), ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    product = f"wgmma.mma_async.sync.aligned.m64n{shape.width}k16.f32.{half}.{half} {{{sums}}}, %{count}, %{count + 1}"
    text = (
        f"{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; {product}, adds, 1, 1, %{count + 3}, %{count + 4}; }}"
    )
    inputs = '"l"(a), "l"(b), "r"(adds), "n"(A_ACROSS), "n"(B_ACROSS)'
    return f'#define ADD_PRODUCT(sums, a, b, adds) asm volatile("{text}" : {operands} : {inputs})'


def source(call: ExternCall, shape: Shape, name: str) -> KernelSource:
    """matmul.cu with the call's sizes, and with its epilogue printed at the end."""
    (a, b, *addend), (c,), (kernels, tiling, kept) = call.inputs, call.results, _epilogue_of(call)
    functions, calls, fetches, numbers = [], [], [], itertools.count()
    for i, (kernel, first) in enumerate(zip(kernels, tiling.firsts, strict=True)):
        width, threads = shape.columns // tiling.parts, WARPGROUP * shape.finishers
        printer = TilePrinter(kernel, c, first, shape.rows, width, threads, shape.turns)
        pointers = [f"({kind})a.pointers[{next(numbers)}]" for kind in printer.pointer_types()]
        functions.append(printer.function(f"epilogue{i}"))
        calls.append(f"epilogue{i}(tile, finisher, {', '.join(pointers)});")
        fetches += printer.fetches(pointers)
    functions += block("MG_INLINE void epilogue(const Arguments& a, Tile tile, int finisher)", calls)
    functions += block("MG_INLINE void fetch_row(const Arguments& a, int row, int left)", fetches)

    half = "bf16" if a.dtype is dtypes.bfloat16 else "f16"
    cluster = f"__cluster_dims__({shape.cluster}, 1, 1)" if shape.cluster > 1 else ""
    macros = f"#define NAME {name}", f'#define HALF "{half}"', f"#define CLUSTER_SIZE {cluster}"
    sizes = {"m": c.shape[0], "n": c.shape[1], "k": a.shape[1], "parts": tiling.parts, "pointers": next(numbers) + 1}
    sizes |= {"a_across": _runs_across(a, 1), "b_across": _runs_across(b, 0)}
    sizes |= {"has_addend": len(addend), "addend_row": addend[0].strides[0] if addend else 0}
    sizes |= {"kept_start": kept.start, "kept_end": kept.stop}
    sizes |= {field: getattr(shape, field) for field in (*shape._fields, "width", "stages")}
    template = KernelSource.of("matmul.cu", number_type("T", a.dtype), *macros, _add_product(shape, half), **sizes)
    return KernelSource("\n".join([template.text, *functions]))


class Rival(NamedTuple):
    """One way to run a call on matmul.cu."""

    call: ExternCall
    shape: Shape
    name: str
    source: KernelSource

    def work(self, address: Address) -> Work:
        """Its launch, once its source has been compiled."""
        (a, b, *addend), (c,), shape = self.call.inputs, self.call.results, self.shape
        kernels, tiling, _ = _epilogue_of(self.call)
        maps = [driver.map_of_boxes(address(x), x.shape, x.strides, BOX) for x in (a, b, c)]
        pointers = [address(*addend) if addend else 0, *(at for kernel in kernels for at in kernel.pointers(address))]
        arguments = b"".join([*maps, struct.pack(f"{len(pointers)}Q", *pointers), bytes(128)])  # the struct is padded
        blocks = min(shape.tiles(c, tiling.parts), driver.multiprocessors() // shape.cluster * shape.cluster)
        function = module_of(self.source).get_function(self.name)
        return early(function, [arguments], blocks, WARPGROUP * shape.groups, shape.shared_bytes(shape.stages))


def rivals(call: ExternCall, name: str) -> list[Rival]:
    """What to race against cuBLASLt for a step's call. `name` is for the kernel."""
    is_built_in = call.kernel is not None and call.kernel.carries is carries
    shapes = shapes_for(call, _epilogue_of(call).tiling) if is_built_in and call.results[0].ndim == 2 else []
    return [Rival(call, shape, name, source(call, shape, name)) for shape in shapes]

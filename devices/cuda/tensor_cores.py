"""minigrad's own matmul for Hopper: which tiles suit a call, the source of matmul.cu for them, and its launch.

cuBLASLt takes no code of ours, so a matmul with an epilogue needs this kernel. It also starts sooner, which counts in a
small product, and it can compute several products in one launch. But it is not always faster. So a step races it
against cuBLASLt, with the epilogue as a separate launch, and keeps the winner.
"""

from __future__ import annotations

import math
import struct
from typing import Any, NamedTuple

from minigrad.base import Window, dtypes
from minigrad.compiler import Address, Epilogue, ExternCall, Tiling
from minigrad.compiler.printer import block
from minigrad.devices.common.kernel_source import KernelSource, number_type
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.epilogue import printed
from minigrad.devices.cuda.launch import early
from minigrad.devices.cuda.tuning import Work
from minigrad.devices.determinism import are_deterministic_algorithms_enabled

BOX, WARPGROUP = 64, 128  # as in hopper.cuh
ALIGNED = 8  # elements. The copy engine needs lines that start on multiples of 16 bytes.
SHARED_BYTES, BARRIER_BYTES, MOST_STAGES = 227 << 10, 256, 6
LARGEST_PLAIN = 5e9  # multiply-adds. Without an epilogue, cuBLASLt is as fast on more.
LONG_SUM = 2048  # terms. With more of them and few tiles, a product is better off with sums that are cut into parts.


class TileShape(NamedTuple):
    """A tile, and the block that works on it. The names are those of matmul.cu."""

    rows: int
    columns: int
    finishers: int  # warpgroups
    slots: int = 1
    cluster: int = 1
    fetches: bool = False  # do the finishers ask for their operands before the tile is there?

    @property
    def groups(self) -> int:
        """How many warpgroups the block has."""
        return 2 + self.finishers

    @property
    def registers(self) -> dict[str, int]:
        """How many each thread has at the start, and then in each of the three roles."""
        start, loading = 64 // self.groups * 8, 24
        multiplying = self.rows * self.columns // WARPGROUP + 32
        finishing = min((self.groups * start - loading - multiplying) // self.finishers // 8 * 8, 232)
        return {"at_start": start, "for_loading": loading, "for_multiplying": multiplying, "for_finishing": finishing}

    @property
    def width(self) -> int:
        """Of one wgmma. The compiler wants its sums and 26 more to fit in the registers that a thread starts with."""
        return max(n for n in (64, 128, 192) if self.columns % n == 0 and n // 2 + 26 <= self.registers["at_start"])

    @property
    def stages(self) -> int:
        """As many as fit."""
        return min(MOST_STAGES, (SHARED_BYTES - self.shared_bytes(0)) // (2 * BOX * (self.rows + self.columns)))

    def shared_bytes(self, stages: int) -> int:
        """What the block needs with that many stages."""
        return 2 * (stages * BOX * (self.rows + self.columns) + self.slots * self.rows * self.columns) + BARRIER_BYTES

    def suits(self, tiling: Tiling, columns: int) -> bool:
        """Can an epilogue with this tiling run on it, in a product of that many columns?"""
        own, part = self.columns // tiling.parts, columns // tiling.parts
        has_parts = self.columns % (tiling.parts * BOX) == 0 and (tiling.parts == 1 or part % ALIGNED == 0)
        return has_parts and (own % tiling.span == 0 or own >= part) and self.rows % tiling.rows == 0

    def grid(self, product: Window) -> tuple[int, int]:
        """How many tiles cover the product, down and across."""
        rows, columns = product.shape
        return -(-rows // (self.rows * self.cluster)) * self.cluster, -(-columns // self.columns)


#: From the narrowest tile to the widest. A small product waits for its few tiles, so those are as small as can be.
SMALL = [TileShape(64, columns, finishers) for columns, finishers in ((64, 4), (128, 4), (256, 3), (384, 2))]
LARGE = [
    TileShape(128, 128, finishers=3, slots=2, fetches=True),
    TileShape(64, 256, finishers=3, slots=2, cluster=2),
    TileShape(64, 384, finishers=2, cluster=2),
]
SMALL_PLAIN, PLAIN = TileShape(64, 64, finishers=1), TileShape(128, 128, finishers=1, slots=2)


def _runs_across(x: Window, summed: int) -> bool:
    return x.strides[summed] != 1


def _is_a_matrix_of_lines(x: Window) -> bool:
    step, pitch = sorted(x.strides)
    length = x.shape[x.strides.index(step)]
    return step == 1 and length <= pitch and pitch % ALIGNED == x.offset % ALIGNED == 0 and max(x.shape) < 2**30


def _objection(call: ExternCall) -> str | None:
    """Why matmul.cu cannot take the product, as the end of a sentence about its reader."""
    (a, b, *_), (c,) = call.inputs, call.results
    if driver.capability() != 90 or not a.dtype is c.dtype in dtypes.FLOATS16:
        return "follows cuBLASLt; only products of bfloat16 or float16 on a Hopper GPU take one"
    if are_deterministic_algorithms_enabled():  # there is no race, and cuBLASLt is the usual way
        return "follows cuBLASLt, which deterministic algorithms always use"
    if c.ndim > 2:
        return "follows a batch of products"
    if c.shape[0] < BOX or not all(map(_is_a_matrix_of_lines, (a, b, c))):
        return f"follows a product of under {BOX} rows, or with rows that do not start on multiples of 16 bytes"
    return None


def _is_small(c: Window) -> bool:
    return c.numel <= 2 * BOX * BOX * driver.multiprocessors()


def _shape_for(call: ExternCall, tiling: Tiling | None) -> TileShape | None:
    """The shape in which to run a call with such an epilogue, or with none. None if it would surely lose its race."""
    a, c = call.inputs[0], call.results[0]
    if _objection(call) or (a.shape[1] > LONG_SUM and (_is_small(c) or _runs_across(a, 1))):
        return None
    if tiling is None:
        return SMALL_PLAIN if _is_small(c) else PLAIN if c.numel * a.shape[1] <= LARGEST_PLAIN else None
    shape = next((x for x in (SMALL if _is_small(c) else LARGE) if x.suits(tiling, c.shape[1])), None)
    return shape._replace(cluster=2) if shape is LARGE[0] and a.shape[1] >= 512 else shape


def carries(call: ExternCall, tiling: Tiling) -> bool | str:
    """Can the call run an epilogue with this tiling? If not, why?"""
    if objection := _objection(call):
        return objection
    if tiling.span > LARGE[-1].columns:
        return f"needs whole rows, and a tile has at most {LARGE[-1].columns} columns"
    if _runs_across(call.inputs[0], 1):  # its readers share a launch with those of the other weights' gradients
        return "follows a product whose left operand is transposed, as in a weight's gradient"
    if call.inputs[0].shape[1] > LONG_SUM and _is_small(call.results[0]):
        return f"follows a small product whose sums have over {LONG_SUM:,} terms"
    return _shape_for(call, tiling) is not None


def fills(call: ExternCall) -> float:
    """The share of the multiprocessors that a product of long sums would take, in a launch with others. Or else 0."""
    if len(call.inputs) > 2 or _objection(call) or not _runs_across(a := call.inputs[0], 1):
        return 0
    share = math.prod(PLAIN.grid(call.results[0])) / driver.multiprocessors()
    return share if share < 1 and a.shape[1] > LONG_SUM and _runs_across(call.inputs[1], 0) else 0


class OwnMatmul(NamedTuple):
    """A step's call on matmul.cu."""

    call: ExternCall
    shape: TileShape
    epilogue: Epilogue

    @staticmethod
    def of(call: ExternCall, with_epilogue: bool) -> OwnMatmul | None:
        """The call with its epilogue, or its product alone. None if that is not worth a race."""
        if call.kernel is None or call.kernel.carries is not carries or (with_epilogue and not call.epilogue):
            return None
        epilogue = call.epilogue if with_epilogue else None
        shape = PLAIN if call.parts else _shape_for(call, epilogue.tiling if epilogue else None)
        all_columns = range(max(c.shape[-1] for c in call.results))
        return shape and OwnMatmul(
            call, shape, epilogue or Epilogue(call.results[0], [], Tiling(1, 1, (), 1), all_columns)
        )

    @property
    def _tiles(self) -> int:
        return sum(math.prod(self.shape.grid(c)) for c in self.call.results)

    def source(self, name: str) -> str:
        """matmul.cu with the call's sizes, and with its epilogue printed at the end."""
        shape, (_, kernels, tiling, kept), products = self.shape, self.epilogue, self.call.parts or [self.call]
        (a, b, *addend), (c,) = products[0].inputs, products[0].results
        tile, threads = (shape.rows, shape.columns // tiling.parts), WARPGROUP * shape.finishers
        functions, fetches = printed(self.epilogue, "epilogue", 0, tile, threads, shape.registers["for_finishing"])
        functions += block("MG_INLINE void fetch_row(const Arguments& a, int row, int left)", fetches * shape.fetches)

        half = "bf16" if a.dtype is dtypes.bfloat16 else "f16"
        cluster = f"__cluster_dims__({shape.cluster}, 1, 1)" if shape.cluster > 1 else ""
        macros = f"#define NAME {name}", f'#define HALF "{half}"', f"#define CLUSTER_SIZE {cluster}"
        sizes = {"m": c.shape[0], "n": c.shape[1], "k": a.shape[1], "products": len(products), "tiles": self._tiles}
        sizes |= {
            "a_across": _runs_across(a, 1),
            "b_across": _runs_across(b, 0),
            "pointers": 1 + sum(len(x.buffers) for x in kernels),
        }
        sizes |= {"has_addend": len(addend), "addend_row": addend[0].strides[0] if addend else 0}
        sizes |= {"parts": tiling.parts, "kept_start": kept.start, "kept_end": kept.stop}
        sizes |= {**shape._asdict(), **shape.registers, "width": shape.width, "stages": shape.stages}
        template = KernelSource.of("matmul.cu", number_type("T", a.dtype), *macros, _add_product(shape, half), **sizes)
        return "\n".join([template.text, *functions])

    def work(self, function: Any, address: Address) -> Work | None:
        """The launch of what `source` has been compiled to, if it has the registers that its warpgroups share out."""
        if function.num_regs != self.shape.registers["at_start"]:
            return None
        shape, arguments, first_tile = self.shape, b"", 0
        for product in self.call.parts or [self.call]:
            (a, b, *addend), (c,) = product.inputs, product.results
            down, across = shape.grid(c)
            arguments += b"".join(driver.map_of_boxes(address(x), x.shape, x.strides, BOX) for x in (a, b, c))
            arguments += struct.pack("Qii48x", address(*addend) if addend else 0, first_tile, across)
            first_tile += down * across
        pointers = [at for kernel in self.epilogue.kernels for at in kernel.pointers(address)]
        arguments += struct.pack(f"{len(pointers)}Q64x", *pointers)  # the struct is padded to a multiple of 64 bytes
        blocks = min(self._tiles, driver.multiprocessors() // shape.cluster * shape.cluster)
        return early(function, [arguments], blocks, WARPGROUP * shape.groups, shape.shared_bytes(shape.stages))


def _add_product(shape: TileShape, half: str) -> str:
    """wgmma names each register of its sums, so the instruction has to be spelled out for each width."""
    n = shape.width // 2
    sums, outputs = ", ".join(f"%{i}" for i in range(n)), ", ".join(f'"+f"(sums[{i}])' for i in range(n))
    product = f"wgmma.mma_async.sync.aligned.m64n{shape.width}k16.f32.{half}.{half} {{{sums}}}, %{n}, %{n + 1}"
    text = f"{{ .reg .pred adds; setp.ne.b32 adds, %{n + 2}, 0; {product}, adds, 1, 1, %{n + 3}, %{n + 4}; }}"
    inputs = '"l"(a), "l"(b), "r"(adds), "n"(A_ACROSS), "n"(B_ACROSS)'
    return f'#define ADD_PRODUCT(sums, a, b, adds) asm volatile("{text}" : {outputs} : {inputs})'

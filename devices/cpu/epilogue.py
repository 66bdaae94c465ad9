"""A matmul's epilogue on the CPU: matmul.h calls its kernels on each band of whole rows, while that is in the cache.

They are the kernels of dialect.py, except that they are told their rows, and do not take a thread's share of all.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import Layout, dtypes
from minigrad.compiler import Address, ExternCall, FusedKernel, Program
from minigrad.compiler.printer import block
from minigrad.compiler.tiles import Tiling
from minigrad.devices.common.kernel_source import KernelLaunch
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.dialect import CpuPrinter

FEWEST_ROWS = 32  # for each thread. Each packs all of b, which fewer rows do not repay.
LARGEST_B = 384 * 1024  # bytes that matmul.c can keep packed


def carries(call: ExternCall, tiling: Tiling) -> bool | str:
    """Whole rows suit any tiling. They are fast if b is packed only once, and a is read where it lies."""
    a, b, *_ = call.inputs
    if call.results[0].ndim > 2:
        return "follows a batch of products"
    (rows, depth), columns, size = a.shape, b.shape[1], dtypes.widened(b.dtype).itemsize
    in_place = a.strides[1] == 1 and (a.strides[0] * size < 4096 or columns * size <= 1536)
    if rows < 2 * FEWEST_ROWS or columns < 16:
        return f"follows a product of under {2 * FEWEST_ROWS} rows or 16 columns"
    if depth * -(-columns // 16) * 16 * size > LARGEST_B:
        return f"follows a product whose right operand is over {LARGEST_B >> 10} KiB"
    return in_place or "follows a product whose left operand is transposed, or has rows far apart"


def runs_inside(call: ExternCall) -> bool:
    """With too many threads for its rows, the matmul shares out columns too, and the epilogue runs after it."""
    return call.epilogue is not None and call.results[0].shape[0] >= FEWEST_ROWS * runtime.thread_count()


class Finisher(NamedTuple):
    """The code for a kernel of an epilogue. The program's rows are the product's, which it reads in these `slots`."""

    program: Program
    slots: tuple[int, ...]

    @staticmethod
    def of(kernel: FusedKernel, call: ExternCall) -> "Finisher":
        program, starts = kernel.as_epilogue(*call.results)
        return Finisher(program, tuple(starts))

    def source(self, name: str) -> str:
        printer = _BandPrinter(self.program)
        lines = printer.arguments() + [f"{printer.pointers[slot]} -= moved;" for slot in self.slots] + printer.work()
        return "\n".join(block(f"void {name}(const int64_t* args, int64_t top, int64_t bottom, int64_t moved)", lines))


class _BandPrinter(CpuPrinter):
    rows_at_once = 1

    def share(self, total: str) -> list[str]:
        return [f"{edge} / {self.program.combined_rows}" for edge in ("top", "bottom")]


def launch(call: ExternCall, job: Job, functions: Mapping[Any, int], address: Address) -> KernelLaunch:
    """What runs in place of the job's plain matmul. `functions` has the address of each Finisher."""
    assert call.epilogue is not None
    finishers, row_bytes, keeps = [], dict[int, int](), bool(call.epilogue.kept)
    for kernel in call.kernels:
        finisher, pointers = Finisher.of(kernel, call), kernel.pointers(address)
        finishers.append({"function": functions[finisher], "pointers": job.constant(np.array(pointers, np.int64))})
        program, numel = kernel.program, math.prod(kernel.program.axes)
        keeps |= any(loaded in finisher.slots for _, loaded in program.overwrites)
        for each in (x for x in program.instructions if x.slot >= 0 and x.slot not in finisher.slots):
            if Layout.of(zip(program.axes, each.strides, strict=True), each.offset) == Layout.contiguous(numel):
                row_bytes[pointers[each.slot]] = numel // call.results[0].shape[0] * each.dtype.itemsize
    used = job.constant(np.array([*row_bytes.items(), (0, 0)], np.int64))
    arguments = {"product": product_of(job), "unit": call.epilogue.tiling.rows, "keeps": keeps, "used": used}
    arguments |= {"count": len(finishers), "finishers": finishers}
    return job.launches[0].source.launch("mg_matmul_with_epilogue", arguments)


def product_of(job: Job) -> dict[str, Any]:
    """The Product of matmul.h. A third input is added to it."""
    (a, b, *addend), (out,) = job.inputs, job.outputs
    left, right, *added = ({"at": x, "row": x.strides[-2], "column": x.strides[-1]} for x in (a, b, *addend))
    sizes = {"m": out.shape[-2], "n": out.shape[-1], "k": a.shape[-1], "c_row": out.shape[-1]}
    return {"a": left, "b": right, "addend": added[0] if added else None, "c": out, **sizes}

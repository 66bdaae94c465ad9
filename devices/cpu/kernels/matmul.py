"""The launch of matmul.c. A compiled step has no BLAS, so there it takes all products of its dtypes."""

from __future__ import annotations

from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.base.window import Window
from minigrad.compiler.printer import value_type
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel

DTYPES = (dtypes.float32, dtypes.float64)
# Multiply-adds in one product. NumPy's BLAS is quicker to call for fewer, and keeps to one thread there. For more,
# it is a tenth or more faster, which outweighs the harm of its threads spinning on afterwards.
FEWEST, MOST = 1 << 18, {dtypes.float32: 1 << 32, dtypes.float64: 1 << 28}


def _beats_numpy(a: Meta, b: Meta, wide: bool = False) -> bool | str:
    if a.dtype not in DTYPES:
        return f"it takes float32 and float64, not {a.dtype}"
    if min(a.shape[-2], b.shape[-1]) == 1 or not FEWEST <= a.shape[-2] * a.shape[-1] * b.shape[-1] <= MOST[a.dtype]:
        return "NumPy's BLAS is faster for a vector, and for very small or very large matrices"
    return True


def _matrix(x: Window) -> dict[str, Any]:
    return {"at": x, "row": x.strides[-2], "column": x.strides[-1]}


def plan(job: Job, wide: bool = False) -> list[KernelLaunch]:
    """A third input is added to the product."""
    (a, b, *addend), (out,) = job.inputs, job.outputs
    *batch, m, n = out.shape
    operands = {"a": _matrix(a), "b": _matrix(b), "addend": _matrix(*addend) if addend else None, "c": out}
    product = {**operands, "m": m, "n": n, "k": a.shape[-1], "c_row": n}
    strides = (x.expand(*batch, *x.shape[-2:]).strides for x in (a, b))
    axes = [{"size": size, "a_stride": x, "b_stride": y} for size, x, y in zip(batch, *strides, strict=False)]
    source = KernelSource.of("cpu/kernels/matmul.c", f"typedef {value_type(out.dtype)} T;")
    return [source.launch("mg_matmul", {"product": product, "rank": len(batch), "batch": axes})]


CpuKernel.register("matmul", plan, dtypes=DTYPES, in_eager=False, adds=lambda a, b: True)
CpuKernel.register("matmul", plan, _beats_numpy, in_compiled="never")

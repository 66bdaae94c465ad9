"""The arguments of matmul.c, for a compiled step and for an eager call alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.compiler.printer import value_type
from minigrad.devices.cache import read_source
from minigrad.devices.common.routine import Job, Launch, Source

DTYPES = (dtypes.float32, dtypes.float64)
# Multiply-adds in one product. NumPy's BLAS is quicker to call for fewer, and keeps to one thread there. For more,
# it is a tenth or more faster, which outweighs the harm of its threads spinning on afterwards.
FEWEST, MOST = 1 << 18, {dtypes.float32: 1 << 32, dtypes.float64: 1 << 28}


def accepts(a: Meta, b: Meta, wide: bool = False) -> bool | str:
    """Which eager calls matmul.c takes. In a compiled step it takes all."""
    if a.dtype not in DTYPES:
        return f"it takes float32 and float64, not {a.dtype}"
    if min(a.shape[-2], b.shape[-1]) == 1 or not FEWEST <= a.shape[-2] * a.shape[-1] * b.shape[-1] <= MOST[a.dtype]:
        return "NumPy's BLAS is faster for a vector, and for very small or very large matrices"
    return True


def launch(a: Any, b: Any, addend: Any, out: Any, address: Callable[[Any], Any]) -> Launch:
    """The operands have a `meta` and `strides`, and `address` gives the word that stands for one."""
    *batch, rows, columns = shape = out.meta.shape
    a_strides, b_strides = ((0,) * (len(shape) - x.meta.ndim) + x.strides for x in (a, b))
    words = [address(a), *a_strides[-2:], address(b), *b_strides[-2:]]
    words += [0, 0, 1] if addend is None else [address(addend), addend.strides[0], 1]
    words += [address(out), rows, columns, a.meta.shape[-1], columns, len(batch)]
    words += [word for axis in zip(batch, a_strides, b_strides, strict=False) for word in axis]
    text = [f"typedef {value_type(out.meta.dtype)} T;", read_source("cpu/tile.h"), read_source("cpu/matmul.c")]
    return Launch(Source(None, "\n".join(text)), "mg_matmul", words)


def plan(job: Job, wide: bool = False) -> list[Launch]:
    (a, b), (out,) = job.inputs, job.outputs
    return [launch(a, b, None, out, lambda window: window)]

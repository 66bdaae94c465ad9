"""Eager mode's product of two matrices. It reads sizes and strides from the arrays, and so needs no plan.

That matters where the row count is new at each call, as it is for an expert that a router sends tokens to. The kernels
of `linear` come here too. On the GPU, batches of matrices are left to the plans of matmul.py.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import Meta, Shape, dtypes
from minigrad.core import DEVICES
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.planned import THREADED_BYTES, Start
from minigrad.devices.cpu.launch import CpuKernel, starter
from minigrad.devices.cuda import cublas, driver
from minigrad.devices.kernels import matmul
from minigrad.devices.precision import is_tf32_allowed
from minigrad.plugins.kernel import Kernel

# Multiply-adds in one product, by the size of a float. NumPy's BLAS is quicker to call for fewer, and keeps to one
# thread there. For more, it is a tenth or more faster, which outweighs the harm of its threads spinning on afterwards.
FEWEST, MOST = 1 << 18, {4: 1 << 32, 8: 1 << 28}
FEWEST_16_BIT = 1 << 15  # in the whole batch. NumPy widens fewer, so that small programs never wait for a compiler.
_address = DEVICES["cpu"].backend().address


@functools.cache
def _start_in_c(dtype: np.dtype[Any], out_dtype: np.dtype[Any], rank: int, threaded: bool) -> Start:
    """`rank` counts the batch axes."""
    given = map(Given, itertools.count())

    def struct(*fields: str) -> dict[str, Given]:
        return dict(zip(fields, given, strict=False))

    product: dict[str, Any] = {name: struct("at", "row", "column") for name in ("a", "b", "addend")}
    product |= struct("c", "m", "n", "k", "c_row")
    batch = [struct("size", "a_stride", "b_stride") for _ in range(rank)]
    source = matmul.c_source(dtypes.from_numpy(dtype), dtypes.from_numpy(out_dtype))
    return starter([source.launch("mg_matmul", {"product": product, "rank": rank, "batch": batch})], threaded)


def in_c(a: Any, b: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    """a b + bias on matmul.c or matmul16.c."""
    (*batch, m, k), n, size, given = a.shape, b.shape[-1], a.itemsize, list[int]()
    if a.shape[:-2] != b.shape[:-2]:
        batch = [*np.broadcast_shapes(batch, b.shape[:-2])]
        a, b = np.broadcast_to(a, (*batch, m, k)), np.broadcast_to(b, (*batch, k, n))
    out = np.empty((*batch, m, n), a.dtype if out_dtype is None else out_dtype)
    for x in (a, b):
        given += _address(x), x.strides[-2] // size, x.strides[-1] // size
    given += (0, 0, 0) if bias is None else (_address(bias := np.ascontiguousarray(bias)), 0, 1)
    given += _address(out), m, n, k, n
    for count, a_stride, b_stride in zip(batch, a.strides, b.strides, strict=False):
        given += count, a_stride // size, b_stride // size
    _start_in_c(a.dtype, out.dtype, len(batch), a.nbytes + b.nbytes + out.nbytes >= THREADED_BYTES)(given)
    return out


@functools.lru_cache(1024)
def _launcher(
    sizes: Shape, count: int, strides: Shape, stray_bytes: Shape, types: Any, has_bias: bool, tf32: bool
) -> Callable[..., None] | None:
    """It queues one kind of product, for any row count that rounds to `count`. None if cuBLAS cannot read an operand.

    `strides` are both operands', and `types` are theirs and the result's.
    """
    (m, k, n), (dtype, out_dtype) = sizes, map(dtypes.from_numpy, types)
    steps = [x // dtype.itemsize for x in strides]
    a, b = cublas.matrices(m, k, steps[0], steps[1]), cublas.matrices(k, n, steps[2], steps[3])
    if a is None or b is None:
        return None
    alignments = math.gcd(stray_bytes[0], cublas.ALIGNMENT), math.gcd(stray_bytes[1], cublas.ALIGNMENT)
    problem = cublas.Problem(a, b, (m, n), k, n, dtype, out_dtype, alignments, "bias" if has_bias else None, tf32=tf32)
    product, lock, allocate = cublas.Product(problem), threading.Lock(), driver.cupy().cuda.alloc
    (algorithm,) = product.algorithms(1)
    algorithm.workspace *= 2  # a sum that is split may have more parts for fewer rows
    multiply, nbytes = product.launcher(algorithm), algorithm.workspace

    def start(wanted: int, out: int, a: int, b: int, bias: int) -> None:
        nonlocal count
        workspace = allocate(nbytes) if nbytes else None
        with lock:  # another thread may want another count, or another bias
            if wanted != count:
                count = -1  # in case Ctrl-C comes in between
                product.resize(wanted)
                if problem.a.transposed and cublas.drops_terms(algorithm, wanted):
                    raise cublas.Unsupported
                count = wanted
            multiply(0 if workspace is None else workspace.ptr, out, a, b, bias)

    return start


def in_cublas(a: Any, b: Any, bias: Any = None, out_dtype: Any = None, rounded: Any = cublas.rounded) -> Any:
    """a b + bias on cuBLASLt. The bias is contiguous and aligned, and no size reaches 2^31.

    A Linear's row count is the result's in `x wᵀ` and `g w`, and is the depth in `gᵀ x`. No stride depends on it.
    """
    (m, k), n, strides, dtype = a.shape, b.shape[1], a.strides + b.strides, a.dtype
    out_dtype = dtype if out_dtype is None else out_dtype
    if not (m and k and n):
        return driver.cupy().zeros((m, n), out_dtype)
    if strides[1] == dtype.itemsize:
        count, sizes = m, (asked := rounded(m), k, n)
    elif strides[3] == dtype.itemsize:
        count, sizes = k, (m, asked := rounded(k), n)
    else:
        count, asked, sizes = 0, 0, (m, k, n)
    at, bt = a.data.ptr, b.data.ptr
    stray_bytes, tf32 = (at % cublas.ALIGNMENT, bt % cublas.ALIGNMENT), dtype.itemsize == 4 and is_tf32_allowed()
    launcher = _launcher(sizes, asked, strides, stray_bytes, (dtype, out_dtype), bias is not None, tf32)
    if launcher is None:
        a, b = (x if x.flags.c_contiguous or x.flags.f_contiguous else x.copy() for x in (a, b))
        return in_cublas(a, b, bias, out_dtype)
    out = type(a)((m, n), out_dtype)
    try:
        launcher(count, out.data.ptr, at, bt, 0 if bias is None else bias.data.ptr)
    except cublas.Unsupported:
        if count == asked:
            raise
        return in_cublas(a, b, bias, out_dtype, rounded=int)  # ask for this very count
    return out


def _accepts(a: Meta, b: Meta, wide: bool = False) -> bool | str:
    if a.device.type == "cuda" and (a.ndim > 2 or b.ndim > 2):
        return "it takes no batch"
    return all(0 < size < 2**31 for size in a.shape + b.shape) or "a size is 0, or 2^31 or more"


def suits_c(m: int, k: int, n: int, itemsize: int) -> bool:
    """Is matmul.c faster than NumPy's BLAS for these sizes, in float32 or float64?"""
    return min(m, n) > 1 and FEWEST <= m * k * n <= MOST[itemsize]


def _beats_numpy(a: Meta, b: Meta, wide: bool = False) -> bool | str:
    if a.dtype in dtypes.FLOATS16:
        return matmul.multiply_adds(a, b) >= FEWEST_16_BIT or "NumPy takes very small matrices"
    is_faster = suits_c(a.shape[-2], a.shape[-1], b.shape[-1], a.dtype.itemsize)
    return is_faster or "NumPy's BLAS is faster for a vector, and for very small or very large matrices"


def _matmul(product: Callable[..., Any], a: Any, b: Any, wide: bool = False) -> Any:
    return product(a, b, None, np.dtype(np.float32) if wide and a.itemsize == 2 else None)


for device, name, product, conditions in (
    ("cpu", "built-in C", in_c, (_accepts, _beats_numpy, CpuKernel.can_compile)),
    ("cuda", "cuBLAS", in_cublas, (_accepts,)),
):
    run = functools.partial(_matmul, product)
    Kernel("matmul", DEVICES[device], name, run, dtypes.FLOATS, conditions, "never").add()

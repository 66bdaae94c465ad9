"""Eager mode's product of two matrices. It reads sizes and strides from the arrays, and so needs no plan.

That matters where the row count is new at each call, as it is for an expert that a router sends tokens to. The kernels
of `linear` come here too. Batches of matrices are left to the plans of matmul.py.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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

_address = DEVICES["cpu"].backend().address


@functools.cache
def _start_in_c(dtype: np.dtype[Any], out_dtype: np.dtype[Any], threaded: bool) -> Start:
    a, b, bias = ({"at": Given(i), "row": Given(i + 1), "column": Given(i + 2)} for i in (0, 3, 6))
    c, m, n, k = map(Given, range(9, 13))
    product = {"a": a, "b": b, "addend": bias, "c": c, "m": m, "n": n, "k": k, "c_row": n}
    source = matmul.c_source(dtypes.from_numpy(dtype), dtypes.from_numpy(out_dtype))
    return starter([source.launch("mg_matmul", {"product": product, "rank": 0, "batch": []})], threaded)


def in_c(a: Any, b: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    """a b + bias on matmul.c or matmul16.c."""
    (m, k), n, size = a.shape, b.shape[1], a.itemsize
    out, given = np.empty((m, n), a.dtype if out_dtype is None else out_dtype), list[int]()
    for x in (a, b):
        row, column = x.strides
        given += _address(x), row // size, column // size
    given += (0, 0, 0) if bias is None else (_address(bias := np.ascontiguousarray(bias)), 0, 1)
    given += _address(out), m, n, k
    _start_in_c(a.dtype, out.dtype, (m * k + k * n + m * n) * size >= THREADED_BYTES)(given)
    return out


class _Operand(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes
    stray_bytes: int  # how far it starts past an aligned address


@functools.lru_cache(4096)
def _start_in_cublas(operands: Any, dtype: Any, out_dtype: Any, has_bias: bool, tf32: bool) -> Any:
    """A function of addresses that queues the product, or None if cuBLAS cannot read one of the two `_Operand`s."""
    (a, b), size = map(_Operand._make, operands), dtype.itemsize
    left, right = (cublas.matrices(x.shape[0], x.shape[1], x.strides[0] // size, x.strides[1] // size) for x in (a, b))
    if left is None or right is None:
        return None
    (rows, depth), columns, types = a.shape, b.shape[1], (dtypes.from_numpy(dtype), dtypes.from_numpy(out_dtype))
    alignments = math.gcd(a.stray_bytes, cublas.ALIGNMENT), math.gcd(b.stray_bytes, cublas.ALIGNMENT)
    extras: dict[str, Any] = {"addend": "bias" if has_bias else None, "tf32": cublas.uses_tf32(types[0])}
    problem = cublas.Problem(left, right, (rows, columns), depth, columns, *types, alignments, **extras)
    product, allocate = cublas.Product(problem), driver.cupy().cuda.alloc
    algorithm = cublas.likely_fastest(problem.rounded())
    launch, nbytes = product.launcher(algorithm), algorithm.workspace

    def start(*addresses: int) -> None:
        workspace = allocate(nbytes) if nbytes else None
        try:
            launch(0 if workspace is None else workspace.ptr, *addresses)
        except cublas.Unsupported:
            own = cublas.likely_fastest(problem)
            workspace = allocate(own.workspace)
            product.launcher(own)(workspace.ptr, *addresses)

    return start


def in_cublas(a: Any, b: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    """a b + bias on cuBLASLt. The bias is contiguous and aligned, and no size is 0 or reaches 2^31."""
    at, bt, dtype = a.data.ptr, b.data.ptr, a.dtype
    operands = (a.shape, a.strides, at % cublas.ALIGNMENT), (b.shape, b.strides, bt % cublas.ALIGNMENT)
    out_dtype = dtype if out_dtype is None else out_dtype
    if (start := _start_in_cublas(operands, dtype, out_dtype, bias is not None, is_tf32_allowed())) is None:
        a, b = (x if x.flags.c_contiguous or x.flags.f_contiguous else x.copy() for x in (a, b))
        return in_cublas(a, b, bias, out_dtype)
    out = type(a)((a.shape[0], b.shape[1]), out_dtype)
    start(out.data.ptr, at, bt, 0 if bias is None else bias.data.ptr)
    return out


def _are_matrices(a: Meta, b: Meta, wide: bool = False) -> bool | str:
    if a.ndim > 2 or b.ndim > 2:
        return "it takes no batch"
    return all(0 < size < 2**31 for size in a.shape + b.shape) or "a size is 0, or 2^31 or more"


def _matmul(product: Callable[..., Any], a: Any, b: Any, wide: bool = False) -> Any:
    return product(a, b, None, np.dtype(np.float32) if wide and a.itemsize == 2 else None)


for device, name, product, conditions in (
    ("cpu", "built-in C", in_c, (_are_matrices, matmul.beats_numpy, CpuKernel.can_compile)),
    ("cuda", "cuBLAS", in_cublas, (_are_matrices,)),
):
    Kernel(
        "matmul", DEVICES[device], name, functools.partial(_matmul, product), dtypes.FLOATS, conditions, "never"
    ).add()

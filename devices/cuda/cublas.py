"""Matrix products through cuBLAS, called with ctypes because CuPy's own refuse to run under stream capture.

cuBLAS is column-major. A row-major c = a b is the column-major cᵀ = bᵀ aᵀ, so the operands swap places.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import threading
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import dtypes
from minigrad.core.layout import Layout, NotStridedError
from minigrad.core.meta import Shape
from minigrad.devices.cuda import driver

_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType
_COMPUTE_FLOAT32, _COMPUTE_FLOAT64, _DEFAULT_ALGORITHM = 68, 70, -1
_FULL_PRECISION_REDUCTION = 16  # a cublasMath_t flag: split sums stay in float32. TF32 is off by default.
_WORKSPACE_BYTES = 32 << 20  # NVIDIA's advice for Hopper


class Matrices(NamedTuple):
    """A batch of matrices, as cuBLAS wants it described."""

    transposed: bool
    leading: int
    batch_stride: int


def describe(shape: Shape, strides: Shape, batch: Shape) -> Matrices | None:
    """None if cuBLAS cannot read this layout: it needs one unit stride, and a single stride for the batch."""
    (*own, rows, columns), (*outer, row_stride, column_stride) = shape, strides
    with contextlib.suppress(NotStridedError):
        spread = Layout.of(zip(own, outer, strict=True)).expand(tuple(own), batch)
        (batch_stride,) = spread.strides((math.prod(batch),))
        views = (False, rows, columns, row_stride, column_stride), (True, columns, rows, column_stride, row_stride)
        for transposed, lines, length, leading, step in views:
            leading = length if lines == 1 else leading
            if (step == 1 or length == 1) and length <= leading < 2**31 and batch_stride >= 0:
                return Matrices(transposed, leading, batch_stride)
    return None


class _Handle:
    def __init__(self) -> None:
        self.library, self.pointer, self.lock = driver.library("cublas"), ctypes.c_void_p(), threading.Lock()
        self.library.cublasGetStatusString.restype = ctypes.c_char_p
        self.workspace = driver.cupy().empty(_WORKSPACE_BYTES, np.uint8)  # so that cuBLAS never allocates in a capture
        self.stream: int | None = None
        self.call("cublasCreate_v2", ctypes.byref(self.pointer))
        self.call("cublasSetMathMode", self.pointer, _FULL_PRECISION_REDUCTION)

    def call(self, name: str, *args: object) -> None:
        if status := getattr(self.library, name)(*args):
            raise RuntimeError(f"{name}: {self.library.cublasGetStatusString(status).decode()}")

    def use_current_stream(self) -> None:
        stream = driver.cupy().cuda.get_current_stream().ptr
        if stream != self.stream:  # setting the stream also resets the workspace
            self.call("cublasSetStream_v2", self.pointer, ctypes.c_void_p(stream))
            workspace = ctypes.c_void_p(self.workspace.data.ptr), ctypes.c_size_t(_WORKSPACE_BYTES)
            self.call("cublasSetWorkspace_v2", self.pointer, *workspace)
            self.stream = stream


handle = functools.cache(_Handle)


def gemm(
    a: tuple[int, Matrices],
    b: tuple[int, Matrices],
    out: int,
    shape: Shape,
    depth: int,
    types: tuple[dtypes.DType, ...],
) -> None:
    """Queue out = a b on the current stream. `shape` is out's; `types` are the operands' and the result's."""
    *batch, rows, columns = shape
    if max(rows, columns, depth, math.prod(batch)) >= 2**31:
        raise ValueError(f"matmul: cuBLAS takes sizes below 2^31, got a result of shape {shape} over {depth} terms")
    double = types[0] is dtypes.float64
    one, zero = (ctypes.byref((ctypes.c_double if double else ctypes.c_float)(value)) for value in (1, 0))

    def operand(pointer: int, dtype: dtypes.DType, layout: Matrices) -> tuple[object, ...]:
        return ctypes.c_void_p(pointer), _DATA_TYPES[dtype], layout.leading, ctypes.c_longlong(layout.batch_stride)

    cublas = handle()
    with cublas.lock:
        cublas.use_current_stream()
        cublas.call(
            "cublasGemmStridedBatchedEx",
            *(cublas.pointer, int(b[1].transposed), int(a[1].transposed), columns, rows, depth),
            *(one, *operand(b[0], types[0], b[1]), *operand(a[0], types[0], a[1])),
            *(zero, *operand(out, types[1], Matrices(False, columns, rows * columns))),
            *(math.prod(batch), _COMPUTE_FLOAT64 if double else _COMPUTE_FLOAT32, _DEFAULT_ALGORITHM),
        )


def matmul(a: Any, b: Any, *, wide: bool = False) -> Any:
    """The eager kernel."""
    xp, dtype = driver.cupy(), dtypes.from_numpy(a.dtype)
    batch, result_type = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), dtypes.widened(dtype) if wide else dtype
    shape = (*batch, a.shape[-2], b.shape[-1])
    if not (a.size and b.size):
        return xp.zeros(shape, result_type.numpy)

    def readable(x: Any) -> tuple[Any, Matrices]:
        layout = describe(x.shape, tuple(stride // x.itemsize for stride in x.strides), batch)
        return (x, layout) if layout else readable(xp.broadcast_to(x, (*batch, *x.shape[-2:])).copy())

    (a, a_layout), (b, b_layout), out = readable(a), readable(b), xp.empty(shape, result_type.numpy)
    gemm((a.data.ptr, a_layout), (b.data.ptr, b_layout), out.data.ptr, shape, a.shape[-1], (dtype, result_type))
    return out

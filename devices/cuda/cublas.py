"""Matrix products through cuBLASLt, called with ctypes because CuPy's own refuse to run under stream capture.

cuBLAS is column-major. A row-major c = a b is the column-major cᵀ = bᵀ aᵀ, so the operands swap places.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, Literal, NamedTuple

from minigrad.base import Layout, NotStridedError, Shape, Window, dtypes
from minigrad.devices.cuda import driver
from minigrad.devices.precision import is_tf32_allowed

WORKSPACE_BYTES = 32 << 20  # the most that an algorithm may ask for; NVIDIA's advice for Hopper
ALIGNMENT = 16  # bytes. The fast algorithms need every row to start on a multiple.
FULL_ALIGNMENT = 256  # of a new array. cuBLASLt assumes it of any operand, unless it is told less.

# From cublasLt.h:
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_COMPUTE_TYPES = {dtypes.float32: 68, dtypes.float64: 70}
_COMPUTE_TF32 = 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER, _ADD_BIAS = 3, 4, 7, 8, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _FIRST_ALIGNMENT = 1, 3, 5
_IN_COMPUTE_TYPE = 2  # a sum that is split stays in float32, and has a fixed order
_NOT_SUPPORTED = 15
_setting_bias = threading.Lock()  # products share the object that holds the bias's address


class Algorithm(ctypes.Structure):
    _fields_ = (("opaque", c_uint64 * 8), ("workspace", c_size_t), ("status", c_int32), ("rest", c_int32 * 5))


class Matrices(NamedTuple):
    """A batch of matrices, as cuBLAS wants it described."""

    transposed: bool
    leading: int
    batch_stride: int


def describe(x: Window, batch: Shape) -> Matrices | None:
    """None if cuBLAS cannot read this layout: it needs one unit stride, and a single stride for the batch."""
    (*own, rows, columns), (*outer, row_stride, column_stride) = x.shape, x.strides
    with contextlib.suppress(NotStridedError):
        spread = Layout.of(zip(own, outer, strict=True)).expand(tuple(own), batch)
        (batch_stride,) = spread.strides((math.prod(batch),))
        if batch_stride >= 0:
            return matrices(rows, columns, row_stride, column_stride, batch_stride)
    return None


def matrices(rows: int, columns: int, row_stride: int, column_stride: int, batch_stride: int = 0) -> Matrices | None:
    """The same from the sizes and the strides, which count elements."""
    views = (False, rows, columns, row_stride, column_stride), (True, columns, rows, column_stride, row_stride)
    for transposed, lines, length, leading, step in views:
        leading = length if lines == 1 else leading
        if (step == 1 or length == 1) and length <= leading < 2**31:
            return Matrices(transposed, leading, batch_stride)
    return None


def uses_tf32(dtype: dtypes.DType) -> bool:
    return dtype is dtypes.float32 and is_tf32_allowed()


class Problem(NamedTuple):
    """out = a b, plus an addend: a bias for each column, or a matrix that is laid out like out."""

    a: Matrices
    b: Matrices
    shape: Shape  # of out
    depth: int
    pitch: int  # of out's rows
    dtype: dtypes.DType
    out_dtype: dtypes.DType
    alignments: tuple[int, int]  # of a's address and b's
    addend: Literal["bias", "matrix"] | None = None
    out_alignment: int = FULL_ALIGNMENT  # a piece of a product can start inside the result
    tf32: bool = False

    @staticmethod
    def of(out: Window, a: Window, b: Window, addend: Window | None = None) -> Problem:
        """The product of these windows, which `describe` must take."""
        left, right = describe(a, out.shape[:-2]), describe(b, out.shape[:-2])
        depth = a.shape[-1]
        if left is None or right is None or max(*out.shape[-2:], depth, math.prod(out.shape[:-2])) >= 2**31:
            raise ValueError(f"matmul: cuBLAS takes sizes below 2^31, got a result {out.shape} over {depth} terms")
        alignments = a.alignment(ALIGNMENT), b.alignment(ALIGNMENT)
        problem = Problem(left, right, out.shape, depth, out.strides[-2], a.dtype, out.dtype, alignments)
        adds: Any = None if addend is None else "matrix" if addend.strides[0] else "bias"
        return problem._replace(addend=adds, out_alignment=out.alignment(FULL_ALIGNMENT), tf32=uses_tf32(a.dtype))

    def rounded(self) -> Problem:
        """The product whose algorithm this one uses in eager mode, so that cuBLASLt is not asked for each row count.

        A Linear's row count is the result's in `x wᵀ` and `g w`, and is the depth in `gᵀ x`. No stride depends on it.
        """
        if len(self.shape) > 2 or (self.a.transposed and self.b.transposed):
            return self
        if self.a.transposed:
            return self._replace(depth=_rounded(self.depth))
        return self._replace(shape=(_rounded(self.shape[0]), self.shape[1]))


def _rounded(count: int) -> int:
    """1,024 and 1,280 stay, and all between become 1,279. That is odd, so its algorithm assumes no multiple."""
    step = 1 << max(count.bit_length() - 3, 0)
    return count | (step - 1) if count % step else count


@functools.cache
def _library() -> tuple[ctypes.CDLL, c_void_p]:
    library, handle = driver.library("cublasLt"), c_void_p()
    library.cublasLtGetStatusString.restype, library.cublasLtGetVersion.restype = ctypes.c_char_p, c_size_t
    library.cublasLtMatmul.argtypes = [c_void_p] * 14 + [c_size_t, c_void_p]
    driver.cupy().cuda.runtime.free(0)  # makes the context current
    if status := library.cublasLtCreate(byref(handle)):
        raise RuntimeError(f"cublasLtCreate: {library.cublasLtGetStatusString(status).decode()}")
    return library, handle


def version() -> int:
    return _library()[0].cublasLtGetVersion()


class Unsupported(RuntimeError):
    """cuBLASLt has refused a call, and has queued nothing."""


def _check(status: int, name: str) -> None:
    if status:
        error = Unsupported if status == _NOT_SUPPORTED else RuntimeError
        raise error(f"cublasLt{name}: {_library()[0].cublasLtGetStatusString(status).decode()}")


class _Description:
    """One of cuBLASLt's objects."""

    def __init__(self, kind: str, *args: object) -> None:
        self._kind, self._as_parameter_, library = kind, c_void_p(), _library()[0]
        self._set, self._destroy = (getattr(library, f"cublasLt{kind}{verb}") for verb in ("SetAttribute", "Destroy"))
        _check(getattr(library, f"cublasLt{kind}Create")(byref(self._as_parameter_), *args), f"{kind}Create")

    def set(self, attribute: int, value: Any) -> None:
        if status := self._set(self._as_parameter_, attribute, byref(value), c_size_t(ctypes.sizeof(value))):
            _check(status, f"{self._kind}SetAttribute")

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)


@functools.lru_cache(1024)
def _layout(x: Matrices, rows: int, columns: int, dtype: dtypes.DType, count: int) -> _Description:
    sizes = map(c_uint64, (rows, columns) if x.transposed else (columns, rows))
    made = _Description("MatrixLayout", _DATA_TYPES[dtype], *sizes, c_int64(x.leading))
    if count > 1:
        made.set(_BATCH_COUNT, c_int32(count))
        made.set(_BATCH_STRIDE, c_int64(x.batch_stride))
    return made


@functools.cache
def _operation(dtype: dtypes.DType, tf32: bool, a_transposed: bool, b_transposed: bool, addend: str | None) -> Any:
    """Its description, and the factors of the product and of the matrix that is added."""
    wide = dtypes.widened(dtype)
    made = _Description("MatmulDesc", _COMPUTE_TF32 if tf32 else _COMPUTE_TYPES[wide], _DATA_TYPES[wide])
    made.set(_TRANSPOSE_A, c_int32(b_transposed))
    made.set(_TRANSPOSE_B, c_int32(a_transposed))
    if addend == "bias":
        made.set(_EPILOGUE, c_int32(_ADD_BIAS))
    factor = c_double if wide is dtypes.float64 else c_float
    return made, byref(factor(1)), byref(factor(addend == "matrix"))


class Product:
    """A Problem in cuBLASLt's own objects."""

    def __init__(self, problem: Problem) -> None:
        self.problem, (a, b, (*batch, rows, columns), depth, pitch, dtype, out_dtype, *_) = problem, problem
        count = math.prod(batch)
        self._a, self._b = _layout(a, rows, depth, dtype, count), _layout(b, depth, columns, dtype, count)
        self._out = _layout(Matrices(False, pitch, rows * pitch if batch else 0), rows, columns, out_dtype, count)
        self._operation, *self._factors = _operation(dtype, problem.tf32, a.transposed, b.transposed, problem.addend)

    def algorithms(self, count: int) -> list[Algorithm]:
        """Up to `count`, starting with the one that cuBLASLt expects to be fastest."""
        (library, handle), wishes = _library(), _Description("MatmulPreference")
        wishes.set(_MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        wishes.set(_REDUCTION_SCHEMES, c_int32(_IN_COMPUTE_TYPE))
        for operand, alignment in enumerate((*self.problem.alignments[::-1], *[self.problem.out_alignment] * 2)):
            wishes.set(_FIRST_ALIGNMENT + operand, c_int32(alignment))
        found, number, asked = (
            (Algorithm * count)(),
            c_int32(),
            (self._operation, self._b, self._a, self._out, self._out),
        )
        with _setting_bias:
            if self.problem.addend == "bias":  # or the last product's bias would sway the choice
                self._operation.set(_BIAS_POINTER, c_void_p(0))
            status = library.cublasLtMatmulAlgoGetHeuristic(handle, *asked, wishes, count, found, byref(number))
        if status != _NOT_SUPPORTED:
            _check(status, "MatmulAlgoGetHeuristic")
        if not status and (usable := [each for each in found[: number.value] if not each.status]):
            return usable
        if self.problem.dtype is dtypes.bfloat16 and driver.capability() < 80:
            raise RuntimeError("matmul: bfloat16 needs an Ampere GPU or a later one; use float16 or float32")
        raise RuntimeError(f"matmul: cuBLASLt {version()} has no algorithm for {self.problem}")

    def launcher(self, algorithm: Algorithm) -> Callable[..., None]:
        """A function of addresses that queues the product on the current stream.

        It raises Unsupported if the algorithm was found for another product, and cannot compute this one.
        """
        (library, handle), current_stream = _library(), driver.cupy().cuda.get_current_stream
        multiply, adds, (one, factor) = library.cublasLtMatmul, self.problem.addend, self._factors
        size, chosen, operation = algorithm.workspace, byref(algorithm), self._operation._as_parameter_
        a_layout, b_layout, layout = self._a._as_parameter_, self._b._as_parameter_, self._out._as_parameter_

        def start(workspace: int, out: int, a: int, b: int, addend: int = 0) -> None:
            terms = one, b, b_layout, a, a_layout, factor, addend if adds == "matrix" else out, layout
            with _setting_bias:
                if adds == "bias":
                    self._operation.set(_BIAS_POINTER, c_void_p(addend))
                status = multiply(handle, operation, *terms, out, layout, chosen, workspace, size, current_stream().ptr)
            if status:
                _check(status, "Matmul")

        return start


@functools.lru_cache(4096)
def likely_fastest(problem: Problem) -> Algorithm:
    """What cuBLASLt expects to be fastest. Asking takes longer than a small product does."""
    return Product(problem).algorithms(1)[0]

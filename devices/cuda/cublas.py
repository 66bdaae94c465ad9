"""Matrix products through cuBLASLt, called with ctypes because CuPy's own refuse to run under stream capture.

cuBLAS is column-major. A row-major c = a b is the column-major cᵀ = bᵀ aᵀ, so the operands swap places.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, Literal, NamedTuple

import numpy as np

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
_LINES, _BATCH_COUNT, _BATCH_STRIDE = 3, 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _FIRST_ALIGNMENT = 1, 3, 5
_IN_COMPUTE_TYPE = 2  # a sum that is split stays in float32, and has a fixed order
_SPLITS = 2
_INVALID_VALUE, _NOT_SUPPORTED = 7, 15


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


@functools.lru_cache(1024)
def rounded(count: int) -> int:
    """In eager mode a product takes the algorithm for this many rows, so that cuBLASLt is not asked for each count.

    1,024 and 1,280 stay, and all between become 1,279. That is odd, so its algorithm relies on no multiple.
    """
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
    """An algorithm cannot take a call, and nothing has been queued."""


def _check(status: int, name: str) -> None:
    if status:
        error = Unsupported if status in (_INVALID_VALUE, _NOT_SUPPORTED) else RuntimeError
        raise error(f"cublasLt{name}: {_library()[0].cublasLtGetStatusString(status).decode()}")


def drops_terms(algorithm: Algorithm, depth: int) -> bool:
    """Might it leave out the end of each sum? Algorithms of cuBLASLt 12.8 and 13.1 do, with no error.

    To split 2,561 terms into 20 parts, they round 128.05 down, and then up to whole steps of 64. So the parts have 128
    terms each, and the last term is in none. Any step that is a multiple of 32 is allowed for here.
    """
    get, splits = _library()[0].cublasLtMatmulAlgoConfigGetAttribute, c_int32()
    status = get(byref(algorithm), _SPLITS, byref(splits), c_size_t(4), byref(c_size_t()))
    _check(status, "MatmulAlgoConfigGetAttribute")
    return splits.value > 1 and 0 < depth % (32 * splits.value) < splits.value


class _Description:
    """One of cuBLASLt's objects."""

    def __init__(self, kind: str, *args: object) -> None:
        self._kind, self._library, self._as_parameter_ = kind, _library()[0], c_void_p()
        self._set = self._library[f"cublasLt{kind}SetAttribute"]
        _check(self._library[f"cublasLt{kind}Create"](byref(self._as_parameter_), *args), f"{kind}Create")

    def set(self, attribute: int, value: Any) -> None:
        if status := self._set(self._as_parameter_, attribute, byref(value), c_size_t(ctypes.sizeof(value))):
            _check(status, f"{self._kind}SetAttribute")

    def __del__(self) -> None:
        self._library[f"cublasLt{self._kind}Destroy"](self)


class Product:
    """A Problem in cuBLASLt's own objects."""

    def __init__(self, problem: Problem) -> None:
        self.problem, (*batch, rows, columns), depth = problem, problem.shape, problem.depth

        def layout(x: Matrices, rows: int, columns: int, dtype: dtypes.DType) -> _Description:
            sizes = map(c_uint64, (rows, columns) if x.transposed else (columns, rows))
            made = _Description("MatrixLayout", _DATA_TYPES[dtype], *sizes, c_int64(x.leading))
            if math.prod(batch) > 1:
                made.set(_BATCH_COUNT, c_int32(math.prod(batch)))
                made.set(_BATCH_STRIDE, c_int64(x.batch_stride))
            return made

        wide, pitch = dtypes.widened(problem.dtype), problem.pitch
        b, a = layout(problem.b, depth, columns, problem.dtype), layout(problem.a, rows, depth, problem.dtype)
        self._layouts = b, a, layout(Matrices(False, pitch, rows * pitch), rows, columns, problem.out_dtype)
        compute_type = _COMPUTE_TF32 if problem.tf32 else _COMPUTE_TYPES[wide]
        self._operation = _Description("MatmulDesc", compute_type, _DATA_TYPES[wide])
        self._operation.set(_TRANSPOSE_A, c_int32(problem.b.transposed))
        self._operation.set(_TRANSPOSE_B, c_int32(problem.a.transposed))
        if problem.addend == "bias":
            self._operation.set(_EPILOGUE, c_int32(_ADD_BIAS))
        self._factors = np.array([1, problem.addend == "matrix"], wide.numpy)  # of the product, and of the matrix

    def resize(self, count: int) -> None:
        """Give `a` and the result this many rows. If `a` is transposed, and `b` is not, it is the depth instead."""
        b, a, out = self._layouts
        a.set(_LINES, lines := c_uint64(count))
        (b if self.problem.a.transposed else out).set(_LINES, lines)

    def algorithms(self, count: int, workspace: int = WORKSPACE_BYTES) -> list[Algorithm]:
        """Up to `count`, starting with the one that cuBLASLt expects to be fastest."""
        (library, handle), wishes = _library(), _Description("MatmulPreference")
        wishes.set(_MAX_WORKSPACE, c_uint64(workspace))
        wishes.set(_REDUCTION_SCHEMES, c_int32(_IN_COMPUTE_TYPE))
        for operand, alignment in enumerate((*self.problem.alignments[::-1], *[self.problem.out_alignment] * 2)):
            wishes.set(_FIRST_ALIGNMENT + operand, c_int32(alignment))
        found, number, asked = (Algorithm * count)(), c_int32(), (self._operation, *self._layouts, self._layouts[2])
        status = library.cublasLtMatmulAlgoGetHeuristic(handle, *asked, wishes, count, found, byref(number))
        if status != _NOT_SUPPORTED:
            _check(status, "MatmulAlgoGetHeuristic")
        usable = [] if status else [each for each in found[: number.value] if not each.status]
        if right := [each for each in usable if not drops_terms(each, self.problem.depth)]:
            return right
        if usable and workspace:
            return self.algorithms(count, workspace=0)  # without one, no sum is split
        if self.problem.dtype is dtypes.bfloat16 and driver.capability() < 80:
            raise RuntimeError("matmul: bfloat16 needs an Ampere GPU or a later one; use float16 or float32")
        raise RuntimeError(f"matmul: cuBLASLt {version()} has no algorithm for {self.problem}")

    def launcher(self, algorithm: Algorithm) -> Callable[..., None]:
        """A function of addresses that queues the product on the current stream.

        It raises Unsupported if, after `resize`, the algorithm cannot compute the product or needs more workspace.
        """
        (library, handle), current_stream = _library(), driver.cupy().cuda.get_current_stream
        multiply, adds = library.cublasLtMatmul, self.problem.addend
        one, factor = self._factors.ctypes.data, self._factors[1:].ctypes.data
        size, chosen = algorithm.workspace, byref(algorithm)
        operation, b_layout, a_layout, layout = (x._as_parameter_.value for x in (self._operation, *self._layouts))

        def start(workspace: int, out: int, a: int, b: int, addend: int = 0) -> None:
            if adds == "bias":
                self._operation.set(_BIAS_POINTER, c_void_p(addend))
            terms = one, b, b_layout, a, a_layout, factor, addend if adds == "matrix" else out, layout
            stream = current_stream().ptr
            if status := multiply(handle, operation, *terms, out, layout, chosen, workspace, size, stream):
                _check(status, "Matmul")

        return start

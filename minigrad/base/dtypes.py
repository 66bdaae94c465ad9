"""Element types, and PyTorch's rules for the type of a mixed operation."""

import contextvars
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

Number = bool | int | float | complex
BOOL, INTEGER, FLOATING, COMPLEX = range(4)

# In a copy of this context NumPy gives inf and NaN without a warning. That is five times as quick as `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so `is` compares them."""

    __slots__ = ("__weakref__", "category", "name", "numpy")
    name: str
    numpy: np.dtype[Any]
    category: int

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_floating_point(self) -> bool:
        return self.category == FLOATING

    @property
    def is_complex(self) -> bool:
        return self.category == COMPLEX

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return from_numpy, (self.numpy,)


bool_ = DType("bool", np.dtype(np.bool_), BOOL)
uint8 = DType("uint8", np.dtype(np.uint8), INTEGER)
int8 = DType("int8", np.dtype(np.int8), INTEGER)
int32 = DType("int32", np.dtype(np.int32), INTEGER)
int64 = DType("int64", np.dtype(np.int64), INTEGER)
float16 = DType("float16", np.dtype(np.float16), FLOATING)
bfloat16 = DType("bfloat16", np.dtype(ml_dtypes.bfloat16), FLOATING)
float32 = DType("float32", np.dtype(np.float32), FLOATING)
float64 = DType("float64", np.dtype(np.float64), FLOATING)
complex64 = DType("complex64", np.dtype(np.complex64), COMPLEX)
complex128 = DType("complex128", np.dtype(np.complex128), COMPLEX)

ALL = (bool_, uint8, int8, int32, int64, float16, bfloat16, float32, float64, complex64, complex128)
FLOATS16 = (float16, bfloat16)
INTEGERS, FLOATS, COMPLEXES = ALL[1:5], ALL[5:9], ALL[9:]
REALS = INTEGERS + FLOATS
DEFAULTS = (bool_, int64, float32, complex64)  # by category
_OLD_NAMES = "Bool Byte Char Int Long Half BFloat16 Float Double ComplexFloat ComplexDouble"
CLASS_NAMES = dict(zip(ALL, _OLD_NAMES.split(), strict=True))  # as in LongTensor
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype not in _BY_NUMPY:
        raise TypeError(f"minigrad has no {dtype} type; it has {', '.join(map(str, ALL))}")
    return _BY_NUMPY[dtype]


def checked(op: str, dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise TypeError(f"{op}: dtype must be a minigrad type such as mg.float32, got {dtype!r}")
    return dtype


def checked_list(op: str, given: Any) -> tuple[DType, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{op}: dtypes must be a list such as [mg.float32], got {given!r}")
    return tuple(checked(op, dtype) for dtype in given)


def of_number(number: Number) -> DType:
    return next(d for d, kind in zip(DEFAULTS, (bool, int, float, complex), strict=True) if isinstance(number, kind))


def widened(dtype: DType) -> DType:
    """The type that arithmetic runs in: 16-bit floats compute in float32."""
    return float32 if dtype in FLOATS16 else dtype


def scalar(number: Any, dtype: DType) -> Any:
    """`number` as a NumPy scalar of `dtype`. Integers wrap, and floats overflow to infinity."""
    if dtype is float32 and type(number) in (int, float) and (not number or 1e-37 < abs(number) < 1e15):
        return np.float32(number)  # the usual cases, which cannot warn
    if dtype is int64 and type(number) is int and abs(number) < 1e18:
        return np.int64(number)
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype.numpy)[()]


def check_fits(op: str, number: Any, dtype: DType) -> None:
    """A number that is stored, unlike one that is computed, must not wrap or overflow."""
    if isinstance(number, complex) and not dtype.is_complex:
        fits = False
    elif dtype.category == INTEGER:
        fits = np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max
    else:
        fits = dtype.category != FLOATING or not math.isfinite(number) or math.isfinite(scalar(number, dtype))
    if not fits:
        raise ValueError(f"{op}: {number} does not fit in {dtype}")


def promote_types(a: DType, b: DType) -> DType:
    """The smallest type that holds both. A higher category always wins: int64 with float16 is float16."""
    if a is b:
        return a
    low, high = sorted((a, b), key=lambda dtype: (dtype.category, dtype.itemsize))
    if high is complex64 and low is float64:
        return complex128
    if (low.category, low.itemsize) == (high.category, high.itemsize):
        return float32 if high.is_floating_point else int32  # two 16-bit or two 8-bit types
    return high


def result_type(*operands: Any) -> DType:
    """The type of an operation on tensors (or their Metas) and Python numbers.

    Tensors with axes outrank 0-d tensors, which outrank numbers. A lower rank counts only when it
    brings a higher category, so `x.half() * 2.0` stays float16 and `integers * 2.0` is float32.
    """
    ranks: dict[int, DType] = {}
    for operand in operands:
        if isinstance(operand, Number):
            rank, dtype = 2, of_number(operand)
        else:
            rank, dtype = (0 if operand.shape else 1), operand.dtype
        ranks[rank] = promote_types(ranks.get(rank, dtype), dtype)
    result, *weaker = (ranks[rank] for rank in sorted(ranks))
    for dtype in weaker:
        if dtype.category > result.category:
            keeps_width = dtype.is_complex and result.is_floating_point
            result = promote_types(result, complex64) if keeps_width else dtype
    return result

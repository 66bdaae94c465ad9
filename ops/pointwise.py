"""Derived elementwise functions: rounding, logic, closeness, and the ways into and out of complex numbers."""

import math
from typing import Any

import ml_dtypes

from minigrad.base import dtypes
from minigrad.methods.publish import derived, publish
from minigrad.ops.common import factor_for, flat_in, floating, require_floating, require_same_dtype, require_tensors
from minigrad.ops.define import Tensor, apply, where, wide

# Steps, whose gradient is zero


@derived(pointwise=True, in_place=True)
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1 for each element."""
    if input.dtype in (dtypes.bool_, dtypes.uint8):
        return input.bool().to(input.dtype)
    return where(input > 0, 1, where(input < 0, -1, flat_in(input.new_zeros(), input)))


@derived(pointwise=True, in_place=True)
def ceil(input: Tensor) -> Tensor:
    """Each element, rounded up."""
    return -(-input).floor()


@derived(pointwise=True, in_place=True)
def trunc(input: Tensor) -> Tensor:
    """Each element, rounded towards zero."""
    return where((below := input.floor()) < 0, ceil(input), below)


@derived(pointwise=True, in_place=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Each element, rounded to so many decimals. A half goes to the even neighbour."""
    if decimals:
        require_floating("round", input=input)
        x, scale = wide(input), 10.0 ** abs(decimals)
        return (round(x * scale) / scale if decimals > 0 else round(x / scale) * scale).to(input.dtype)
    below = input.floor()
    if not input.dtype.is_floating_point:
        return below
    rest = wide(input) - below
    return where((rest > 0.5) | ((rest == 0.5) & (below % 2 == 1)), ceil(input), below)


@derived(pointwise=True, function=False, method=False)
def divide_and_round(input: Tensor, other: Any, rounding_mode: str) -> Tensor:
    if rounding_mode == "floor":
        return input // other
    if rounding_mode != "trunc":
        raise ValueError(f"div: rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    if (below := input // other).dtype.is_floating_point:
        return flat_in(trunc(input / other), input, other)
    return below + ((below < 0) & (input % other != 0))


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    """`input / other`. With a `rounding_mode`, it is rounded down ("floor") or towards zero ("trunc")."""
    return input / other if rounding_mode is None else divide_and_round(input, other, rounding_mode)


publish(div, in_place=True, number_first=True)

# Arithmetic


@derived(pointwise=True, in_place=True)
def reciprocal(input: Tensor) -> Tensor:
    """1 / x for each element."""
    return 1 / input


def _logarithm(x: Tensor, base: int) -> Tensor:
    """The quotient can miss a whole number by a rounding, which `floor` would then show. Exact powers are put right."""
    h = wide(floating(x))
    y = h.log() / math.log(base)
    whole = (y.detach() + 0.5).floor()
    is_power = (base**whole == h) & whole.isfinite()
    return (y + where(is_power, whole - y.detach(), 0)).to(floating(x).dtype)


@derived(pointwise=True)
def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return _logarithm(input, 2)


@derived(pointwise=True)
def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return _logarithm(input, 10)


@derived(pointwise=True, in_place=True)
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """`input + weight * (end - input)`. It starts from the nearer end, so weights 0 and 1 give the ends exactly."""
    require_floating("lerp", input=input, end=end)
    a, b, w = wide(input), wide(end), wide(floating(weight)) if isinstance(weight, Tensor) else weight
    if isinstance(w, Tensor):
        result = where((w < 0.5).to(a.device), a + w * (b - a), b - (1 - w) * (b - a))
    else:
        result = a + w * (b - a) if w < 0.5 else b - (1 - w) * (b - a)
    return result.to(dtypes.result_type(input, end))


def _added(op: str, combine: str, x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    require_tensors(op, tensor1=a, tensor2=b)
    value = factor_for(op, dtype := dtypes.result_type(x, a, b), value)
    return (wide(x) + apply(combine, a.to(dtypes.widened(dtype)) * value, wide(b))).to(dtype)


@derived(pointwise=True, in_place=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`"""
    return _added("addcmul", "mul", input, tensor1, tensor2, value)


@derived(pointwise=True, in_place=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`"""
    require_floating("addcdiv", tensor1=tensor1)
    return _added("addcdiv", "div", input, tensor1, tensor2, value)


# Logic, infinities and closeness


@derived(pointwise=True, in_place=True)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """A mask of where both operands are not zero."""
    return input.bool() & (other != 0)


@derived(pointwise=True, in_place=True)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """A mask of where either operand is not zero."""
    return input.bool() | (other != 0)


@derived(pointwise=True)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """A mask of where just one operand is not zero."""
    return input.bool() ^ (other != 0)


@derived(pointwise=True, in_place=True)
def logical_not(input: Tensor) -> Tensor:
    """A mask of the zeros."""
    return ~input.bool()


@derived(pointwise=True)
def isinf(input: Tensor) -> Tensor:
    """A mask of the infinite elements."""
    if input.dtype.is_complex:
        return isinf(input.real) | isinf(input.imag)
    return input.abs() == math.inf if input.dtype.is_floating_point else input != input


@derived(pointwise=True, in_place=True)
def nan_to_num(input: Tensor, nan: float | None = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """NaN becomes `nan`. Infinities become the dtype's largest and lowest numbers, unless others are given."""
    if input.dtype.category < dtypes.FLOATING:
        return input
    require_floating("nan_to_num", input=input)
    largest = float(ml_dtypes.finfo(input.dtype.numpy).max)
    x = where(input == math.inf, largest if posinf is None else posinf, input)
    x = where(input == -math.inf, -largest if neginf is None else neginf, x)
    return where(input.isnan(), nan or 0.0, x)


def _magnitude(x: Tensor) -> Tensor:
    return (x.real.square() + x.imag.square()).sqrt() if x.dtype.is_complex else x.abs()


@derived(pointwise=True)
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """|input - other| <= atol + rtol |other|. An infinity is close only to itself."""
    require_tensors("isclose", other=other)
    require_same_dtype("isclose", input.meta, other.meta)
    if rtol < 0 or atol < 0:
        raise ValueError(f"isclose: tolerances must not be negative, got rtol={rtol} and atol={atol}")
    a, b = wide(floating(input.detach())), wide(floating(other.detach()))
    gap = _magnitude(a - b)
    close = (input == other) | (gap.isfinite() & (gap <= atol + rtol * _magnitude(b)))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


@derived(pointwise=True)
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds for every element."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@derived(pointwise=True)
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    require_tensors("equal", other=other)
    return input.shape == other.shape and bool((input == other).all())


# Complex numbers, as far as rotary embeddings are written with them.


@derived(pointwise=True, method=False)
def complex(real: Tensor, imag: Tensor) -> Tensor:
    """Complex numbers from their two parts."""
    return apply("complex", real, imag)


@derived(pointwise=True, method=False)
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """Complex numbers from their size and their angle."""
    require_floating("polar", abs=abs, angle=angle)
    return apply("complex", abs * angle.cos(), abs * angle.sin())

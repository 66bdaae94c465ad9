"""The free functions of the `mg` namespace: constructors, and the function spellings of Tensor's methods."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core import dtypes
from minigrad.core.device import Device, get_device
from minigrad.core.dispatch import apply
from minigrad.core.dtypes import DType
from minigrad.core.meta import Meta, accepts_axis, integers
from minigrad.core.modes import scoped
from minigrad.core.tensor import Tensor, from_data
from minigrad.ops import random, views
from minigrad.ops.arrange import one_hot as one_hot
from minigrad.ops.arrange import pad as pad

Where = str | Device | None


def tensor(data: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    """A copy of numbers, nested lists, a NumPy array or a tensor. Python floats become float32."""
    if isinstance(data, Tensor):
        return data.detach().to(dtype, device).clone().requires_grad_(requires_grad)
    return from_data(data, dtype, get_device(device)).requires_grad_(requires_grad)


def _meta(op: str, size: Sequence[Any], dtype: DType | None, device: Where, default: DType = dtypes.float32) -> Meta:
    return Meta(integers(op, size), dtypes.checked(op, dtype or default), get_device(device))


def full(
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: DType | None = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    default = dtypes.of_number(value) if isinstance(value, dtypes.Number) else dtypes.float32
    return apply("full", value=value, meta=_meta("full", [size], dtype, device, default)).requires_grad_(requires_grad)


def zeros(*size: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    return full(integers("zeros", size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(*size: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    return full(integers("ones", size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(x: Tensor, *args: Any, dtype: DType | None = None, device: Where = None, **options: Any) -> Tensor:
        return make(x.shape, *args, dtype=dtype or x.dtype, device=device or x.device, **options)

    like.__name__, like.__doc__ = f"{make.__name__}_like", f"`{make.__name__}` with the shape, dtype and device of x."
    return like


@scoped
def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    if step == 0 or not math.isfinite(end - start) or (end - start) * step < 0:
        raise ValueError(f"arange: cannot go from {start} to {end} in steps of {step}")
    whole = all(isinstance(number, (int, np.integer)) for number in (start, end, step))
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    steps = apply("iota", meta=_meta("arange", [count], dtypes.int64, device))
    values = (steps if whole else steps.double()) * step + start
    return values.to(dtype or (dtypes.int64 if whole else dtypes.float32)).requires_grad_(requires_grad)


def _draw(op: str, size: Sequence[Any], dtype: DType | None, device: Where) -> tuple[Callable[[], Tensor], DType]:
    meta = _meta(op, size, dtype, device)
    if not meta.dtype.is_floating_point:
        raise TypeError(f"{op}: dtype must be floating-point, got {meta.dtype}")
    return lambda: random.uniform(random.next_key(meta.device), meta.shape).to(dtypes.widened(meta.dtype)), meta.dtype


@scoped
def rand(*size: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    """Uniform in [0, 1)."""
    draw, dtype = _draw("rand", size, dtype, device)
    values = draw()
    if dtype in dtypes.HALVES:  # rounding to nearest could reach 1
        steps = 2**11 if dtype is dtypes.float16 else 2**8
        values = (values * steps).floor() / steps
    return values.to(dtype).requires_grad_(requires_grad)


@scoped
def randn(*size: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    """Standard normal, by the Box-Muller transform."""
    draw, dtype = _draw("randn", size, dtype, device)
    return ((-2 * (1 - draw()).log()).sqrt() * (math.tau * draw()).cos()).to(dtype).requires_grad_(requires_grad)


@scoped
def randint(low: int, high: Any, size: Any = None, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """Integers in [low, high). `randint(high, size)` starts from 0."""
    low, high, size = (0, low, high) if size is None else (low, high, size)
    if not 0 < high - low <= 2**48:
        raise ValueError(f"randint: high must exceed low by 1 to 2^48, got {low} and {high}")
    for end in (low, high - 1):
        dtypes.check_fits("randint", end, dtypes.checked("randint", dtype or dtypes.int64))
    draw, _ = _draw("randint", [size], None, device)
    bits = (draw() * 2**24).long() * 2**24 + (draw() * 2**24).long()
    return (bits % (high - low) + low).to(dtype)


def randperm(n: int, *, generator: random.Generator | None = None, device: Where = None) -> Tensor:
    key = random.next_key(get_device(device), generator)
    high, low = (random.uniform(key, (2, n)) * 2**24).long()
    return (high * 2**24 + low).topk(n).indices


empty = zeros
zeros_like, ones_like, full_like, empty_like = _like(zeros), _like(ones), _like(full), _like(empty)
rand_like, randn_like = _like(rand), _like(randn)
cat = accepts_axis(views.cat)


@accepts_axis
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = views.tensor_list("stack", tensors)
    if any(part.shape != parts[0].shape for part in parts):
        raise ValueError(f"stack: shapes must match, got {sorted({part.shape for part in parts})}")
    return views.cat([part.unsqueeze(dim) for part in parts], dim)


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    return apply("where", condition, input, other)


def real(x: Tensor) -> Tensor:
    return x.real


def imag(x: Tensor) -> Tensor:
    return x.imag


def as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    """`mg.exp(x)` from `x.exp()`."""

    @functools.wraps(method)
    def function(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Tensor):
            raise TypeError(f"{method.__name__}: expected a tensor, got {type(x).__name__}; mg.tensor() makes one")
        return method(x, *args, **kwargs)

    return function

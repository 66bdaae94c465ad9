"""Tensor's basic methods. Each tidies its arguments and calls an op by name; the ops live in `minigrad.ops`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.base.dtypes import DType
from minigrad.base.meta import (
    Dims,
    MemoryFormat,
    accepts_axis,
    check_format,
    integers,
    replaced,
    wrap_dim,
    wrap_dims,
)
from minigrad.base.missing import type_name
from minigrad.core import aliasing, dispatch
from minigrad.core.device import Device
from minigrad.core.modes import modes
from minigrad.core.tensor import Tensor, extends_tensor
from minigrad.memory.copying import from_data
from minigrad.methods import indexing
from minigrad.methods.torch_methods import in_place
from minigrad.plugins.devices import get_device, known_device


class ValuesIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def _no_axes(dim: Dims) -> bool:
    """As in PyTorch, `dim=()` means no axis to `any`, `all` and `squeeze`, and every axis to the other reductions."""
    return isinstance(dim, (tuple, list)) and not dim


def _op(name: str) -> Any:
    """A method that passes its tensor straight to an op."""

    def method(self: Tensor) -> Tensor:
        return dispatch.apply(name, self)

    method.__name__ = method.__qualname__ = name
    return method


def _binary(name: str, *, reflected: bool = False) -> Any:
    def method(self: Tensor, other: Any) -> Tensor:
        return dispatch.apply(name, other, self) if reflected else dispatch.apply(name, self, other)

    method.__name__ = method.__qualname__ = name
    return method


def _mirrored(name: str, op: str) -> Any:
    """`a > b` is `b < a`."""

    def method(self: Tensor, other: Any) -> Tensor:
        return aliasing.laid_out_like(dispatch.apply(op, other, self), (self, other))

    method.__name__ = method.__qualname__ = name
    return method


@extends_tensor
class Basic:
    """Arithmetic, reductions, views and conversions."""

    __array_priority__ = 1000  # so that `np.float64(2) * x` comes to __rmul__
    __hash__ = object.__hash__

    def __init__(self: Tensor, *data_or_sizes: Any) -> None:
        blank = from_data(0, dtypes.float32, get_device())
        self._cell, self._edge = blank._cell, None
        self.data = blank.new(*data_or_sizes)

    def dim(self: Tensor) -> int:
        return self.ndim

    @accepts_axis
    def size(self: Tensor, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[wrap_dim("size", dim, self.ndim)]

    def __len__(self: Tensor) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self.select(0, i) for i in range(len(self)))

    def __reversed__(self: Tensor) -> Tensor:
        return self.flip(0)

    # Arithmetic

    def add(self: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
        return dispatch.apply("add", self, other if alpha == 1 else self._scaled(other, alpha))

    def sub(self: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
        return dispatch.apply("sub", self, other if alpha == 1 else self._scaled(other, alpha))

    def _scaled(self: Tensor, other: Any, alpha: float) -> Any:
        """Promoted first, or a small `alpha` could make 0 of a half that is added to a float32."""
        if isinstance(other, Tensor) and other.dtype is not self.dtype:
            other = other.to(dtypes.promote_types(other.dtype, dtypes.result_type(self, other)))
        return other * alpha

    def div(self: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
        return self / other if rounding_mode is None else self._divide_and_round(other, rounding_mode)

    def pow(self: Tensor, exponent: Any) -> Tensor:
        if type(exponent) in (int, float) and self.dtype.is_floating_point:
            if exponent in (2, 3):
                return dispatch.apply("integer_power", self, exponent=int(exponent))
            if exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else self.rsqrt()
        if isinstance(exponent, (int, np.integer)) and exponent < 0 and self.dtype.category < dtypes.FLOATING:
            raise ValueError(f"pow: integers have no negative powers, got {exponent}; float() converts them")
        return dispatch.apply("pow", self, exponent)

    def __rpow__(self: Tensor, base: Any) -> Tensor:
        return aliasing.row_major(dispatch.apply("pow", base, self))

    def square(self: Tensor) -> Tensor:
        return self.long() if self.dtype is dtypes.bool_ else self * self

    def clip(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
        return dispatch.apply("clip", self, min, max)

    def where(self: Tensor, condition: Tensor, other: Any) -> Tensor:
        return dispatch.apply("where", condition, self, other)

    def masked_fill(self: Tensor, mask: Tensor, value: Any) -> Tensor:
        return aliasing.row_major(dispatch.apply("where", mask, self._filler("masked_fill", value), self))

    def _filler(self: Tensor, op: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            number = value.item() if isinstance(value, np.generic) else value
            return dispatch.apply("full", value=number, meta=self.meta.with_shape(()))
        if value.ndim:
            raise ValueError(f"{op}: the value must be a number or a 0-d tensor, got shape {value.shape}")
        return value.to(self)

    def matmul(self: Tensor, other: Tensor) -> Tensor:
        if not isinstance(other, Tensor) or not (self.ndim and other.ndim):
            raise TypeError("matmul: both operands must be tensors with at least one axis")
        if other.ndim == 1:
            return self.matmul(other.unsqueeze(1)).squeeze(-1)
        if self.ndim == 1:
            return self.unsqueeze(0).matmul(other).squeeze(-2)
        if other.ndim == 2 < self.ndim and self.shape[-1] == other.shape[0]:  # one large product, not a batch
            return self.flatten(0, -2).matmul(other).reshape(*self.shape[:-1], other.shape[1])
        return dispatch.apply("matmul", self, other)

    __add__, __radd__ = add, _binary("add", reflected=True)
    __sub__, __rsub__ = sub, _binary("sub", reflected=True)
    __pow__ = pow
    __matmul__, clamp = matmul, clip
    __mul__ = mul = _binary("mul")
    __truediv__ = _binary("div")
    __floordiv__ = floor_divide = _binary("floor_divide")
    __mod__ = remainder = _binary("remainder")
    __rmul__, __rtruediv__ = _binary("mul", reflected=True), _binary("div", reflected=True)
    __rfloordiv__, __rmod__ = _binary("floor_divide", reflected=True), _binary("remainder", reflected=True)
    __neg__ = neg = _op("neg")
    __abs__ = abs = _op("abs")
    __and__ = __rand__ = bitwise_and = _binary("bitwise_and")
    __or__ = __ror__ = bitwise_or = _binary("bitwise_or")
    __xor__ = __rxor__ = bitwise_xor = _binary("bitwise_xor")
    __invert__ = bitwise_not = _op("bitwise_not")
    __lt__, __le__ = lt, le = _binary("lt"), _binary("le")
    __gt__, __ge__ = gt, ge = _mirrored("gt", "lt"), _mirrored("ge", "le")
    eq, ne, maximum, minimum = _binary("eq"), _binary("ne"), _binary("maximum"), _binary("minimum")
    exp, expm1, log, log1p = _op("exp"), _op("expm1"), _op("log"), _op("log1p")
    sqrt, rsqrt, sin, cos = _op("sqrt"), _op("rsqrt"), _op("sin"), _op("cos")
    tanh, erf, sigmoid, relu, floor = _op("tanh"), _op("erf"), _op("sigmoid"), _op("relu"), _op("floor")

    def __eq__(self: Tensor, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self: Tensor, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def isnan(self: Tensor) -> Tensor:
        return self.ne(self)

    def isfinite(self: Tensor) -> Tensor:
        if self.dtype.is_complex:
            return self.real.isfinite() & self.imag.isfinite()
        return (self > -math.inf) & (self < math.inf) if self.dtype.is_floating_point else self.eq(self)

    @property
    def real(self: Tensor) -> Tensor:
        return aliasing.make_view(self, "real") if self.dtype.is_complex else self

    @real.setter
    def real(self: Tensor, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Tensor) -> Tensor:
        return aliasing.make_view(self, "imag")

    @imag.setter
    def imag(self: Tensor, value: Any) -> None:
        self.imag[...] = value

    def conj(self: Tensor) -> Tensor:
        return aliasing.make_view(self, "conj") if self.dtype.is_complex else self

    # Writes

    __iadd__ = add_ = in_place("add")
    __isub__ = sub_ = in_place("sub")
    __imul__ = mul_ = in_place("mul")
    __itruediv__ = div_ = in_place("div")
    __ipow__ = pow_ = in_place("pow")
    clip_ = clamp_ = in_place("clip")
    masked_fill_ = in_place("masked_fill")
    __ifloordiv__, __imod__ = in_place("floor_divide"), in_place("remainder")
    __iand__, __ior__, __ixor__ = in_place("bitwise_and"), in_place("bitwise_or"), in_place("bitwise_xor")

    def copy_(self: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor):
            raise TypeError(f"copy_: expected a tensor, got {type_name(source)}")
        if source.meta != self.meta:
            source = source.to(self).expand(self.shape)
        seen = modes.grad or modes.observer or modes.watch  # the op computes nothing, but leaves a record
        aliasing.write(self, dispatch.apply("overwrite", self, source) if seen else source)
        return self

    def fill_(self: Tensor, value: Any) -> Tensor:
        return self.copy_(self._filler("fill_", value))

    def zero_(self: Tensor) -> Tensor:
        return self.fill_(0)

    def __getitem__(self: Tensor, key: Any) -> Tensor:
        return indexing.get(self, key)

    def __setitem__(self: Tensor, key: Any, value: Any) -> None:
        indexing.put(self, key, value)

    # Reductions

    def _reduce(self: Tensor, op: str, dim: Dims, keepdim: bool) -> Tensor:
        dims = wrap_dims(op, dim, self.ndim)
        result = dispatch.apply(op, self, dims=dims)
        kept = tuple(size for d, size in enumerate(self.shape) if d not in dims)
        return result if keepdim else dispatch.apply("reshape", result, shape=kept)

    @accepts_axis
    def sum(self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        return self._reduce("sum", dim, keepdim) if dtype is None else self.to(dtype).sum(dim, keepdim).to(dtype)

    @accepts_axis
    def mean(self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        return self.to(dtype)._reduce("mean", dim, keepdim)

    @accepts_axis
    def amax(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amax", dim, keepdim)

    @accepts_axis
    def amin(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amin", dim, keepdim)

    @accepts_axis
    def argmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduce("argmax", dim, keepdim)

    @accepts_axis
    def argmin(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._reduce("argmin", dim, keepdim)

    @accepts_axis
    def any(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        found = self.bool().clone() if _no_axes(dim) else self.bool().sum(dim, keepdim) > 0
        return found.byte() if self.dtype is dtypes.uint8 else found

    @accepts_axis
    def all(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        found = ~(~self.bool()).any(dim, keepdim)
        return found.byte() if self.dtype is dtypes.uint8 else found

    @accepts_axis
    def max(self: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        """The largest element; along `dim`, values and indices; with a tensor, the elementwise maximum."""
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        return self.amax(None, keepdim) if dim is None else self._pick(self.argmax(dim, True), dim, keepdim)

    @accepts_axis
    def min(self: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return self.minimum(dim)
        return self.amin(None, keepdim) if dim is None else self._pick(self.argmin(dim, True), dim, keepdim)

    def _pick(self: Tensor, indices: Tensor, dim: int, keepdim: bool) -> ValuesIndices:
        pair = self.gather(dim, indices), indices
        return ValuesIndices(*(part if keepdim else part.squeeze(dim) for part in pair))

    @accepts_axis
    def topk(self: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesIndices:
        """The k largest (or smallest) along `dim`. Ties go to the lower index; NaN is above infinity."""
        k, dim = integers("topk", (k, dim))
        return ValuesIndices(
            *dispatch.apply("topk", self, k=k, dim=wrap_dim("topk", dim, self.ndim), largest=bool(largest))
        )

    @accepts_axis
    def softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
        return dispatch.apply("softmax", self.to(dtype), dim=wrap_dim("softmax", dim, self.ndim))

    @accepts_axis
    def log_softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
        return dispatch.apply("log_softmax", self.to(dtype), dim=wrap_dim("log_softmax", dim, self.ndim))

    @accepts_axis
    def gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
        return dispatch.apply("gather", self, index, dim=wrap_dim("gather", dim, self.ndim))

    def nonzero(self: Tensor, *, as_tuple: bool = False) -> Any:
        """The positions of the nonzero elements. Its shape depends on the data, so a compiled function pauses here."""
        mask = self.bool()._host("a shape that depends on data (nonzero, a mask index)")
        if as_tuple:
            return tuple(from_data(found, dtypes.int64, self.device) for found in np.atleast_1d(mask).nonzero())
        return from_data(np.argwhere(mask), dtypes.int64, self.device)

    # Views

    def reshape(self: Tensor, *given: Any, shape: Sequence[int] = ()) -> Tensor:
        """A view where strides allow one, as in PyTorch, and otherwise a copy."""
        sizes = integers("reshape", given or shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and self.numel() % known == 0:
            sizes = replaced(sizes, sizes.index(-1), self.numel() // known)
        if aliasing.can_view(self, sizes):
            return aliasing.make_view(self, "reshape", shape=sizes)
        return dispatch.apply("reshape", self, shape=sizes)

    def view(self: Tensor, *given: Any, size: Sequence[int] = ()) -> Tensor:
        if given and type(given[0]) is DType:
            raise NotImplementedError("view: reading the bits as another dtype is not supported; to() converts")
        result = self.reshape(*given, shape=size)
        if result._view is not None:
            return result
        if aliasing.can_view(self, result.shape, if_row_major=True):  # PyTorch refuses, but the user asks for a view
            return aliasing.as_view(result, self, "reshape", {"shape": tuple(result.shape)})
        raise ValueError(f"view: this tensor's strides do not allow shape {result.shape}; use reshape()")

    def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        start, end = wrap_dim("flatten", start_dim, self.ndim), wrap_dim("flatten", end_dim, self.ndim) + 1
        if start >= end:
            raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:end]), *self.shape[end:])

    @accepts_axis
    def unsqueeze(self: Tensor, dim: int) -> Tensor:
        dim = wrap_dim("unsqueeze", dim, self.ndim + 1)
        return self.reshape(*self.shape[:dim], 1, *self.shape[dim:])

    @accepts_axis
    def squeeze(self: Tensor, dim: Dims = None) -> Tensor:
        dims = () if _no_axes(dim) else wrap_dims("squeeze", dim, self.ndim)
        return self.reshape([size for d, size in enumerate(self.shape) if size != 1 or d not in dims])

    def permute(self: Tensor, *given: Any, dims: Sequence[int] = ()) -> Tensor:
        ndim = self.ndim
        order = tuple([wrap_dim("permute", dim, ndim) for dim in integers("permute", given or dims)])
        return aliasing.make_view(self, "permute", dims=order)

    def transpose(self: Tensor, dim0: int, dim1: int) -> Tensor:
        order = [*range(ndim := self.ndim)]
        a, b = wrap_dim("transpose", dim0, ndim), wrap_dim("transpose", dim1, ndim)
        if ndim:
            order[a], order[b] = b, a
        return aliasing.make_view(self, "permute", dims=tuple(order))

    @property
    def T(self: Tensor) -> Tensor:
        return aliasing.make_view(self, "permute", dims=tuple(range(self.ndim)[::-1]))

    @property
    def mT(self: Tensor) -> Tensor:
        return self.transpose(-2, -1)

    def expand(self: Tensor, *given: Any, size: Sequence[int] = ()) -> Tensor:
        sizes = integers("expand", given or size)
        new_axes = len(sizes) - self.ndim
        sizes = tuple(self.shape[d - new_axes] if n == -1 and d >= new_axes else n for d, n in enumerate(sizes))
        return aliasing.make_view(self, "expand", shape=sizes)

    @accepts_axis
    def narrow(self: Tensor, dim: int, start: int, length: int) -> Tensor:
        dim, (start, length) = wrap_dim("narrow", dim, self.ndim), integers("narrow", (start, length))
        start += self.size(dim) if start < 0 else 0
        return aliasing.make_view(self, "slice", dim=dim, start=start, length=length, step=1)

    @accepts_axis
    def select(self: Tensor, dim: int, index: int) -> Tensor:
        if not -self.size(dim) <= index < self.size(dim):
            raise IndexError(f"index {index} is out of range for axis {dim} of shape {self.shape}")
        return self.narrow(dim, index, 1).squeeze(dim)

    @accepts_axis
    def split(self: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        total, sizes = self.size(dim), integers("split", [split_size])
        if not isinstance(split_size, Sequence) and sizes[0] > 0:
            sizes = tuple(min(sizes[0], total - start) for start in range(0, max(total, 1), sizes[0]))
        if sum(sizes) != total:
            raise ValueError(f"split: sizes {split_size} do not add up to {total}")
        dim, start = wrap_dim("split", dim, self.ndim), 0
        pieces = dispatch.apply("split", self, dim=dim, sizes=sizes) if sizes else ()
        for piece, size in zip(pieces, sizes, strict=True):
            aliasing.as_view(piece, self, "slice", {"dim": dim, "start": start, "length": size, "step": 1})
            start += size
        return pieces

    @accepts_axis
    def chunk(self: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if chunks < 1:
            raise ValueError(f"chunk: chunks must be at least 1, got {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    @accepts_axis
    def unbind(self: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
        pieces = self.split([1] * self.size(dim), dim)
        shape = replaced(self.shape, wrap_dim("unbind", dim, self.ndim))
        return tuple([aliasing.make_view(piece, "reshape", shape=shape) for piece in pieces])

    def flip(self: Tensor, *given: Any, dims: Sequence[int] = ()) -> Tensor:
        given = integers("flip", given or dims)
        return dispatch.apply("flip", self, dims=wrap_dims("flip", given, self.ndim) if given else ())

    def is_contiguous(self: Tensor) -> bool:
        return aliasing.layout(self).runs in ((), ((self.numel(), 1),))

    def contiguous(self: Tensor, *, memory_format: Any = None) -> Tensor:
        check_format("contiguous", memory_format)
        return self if self.is_contiguous() else self.clone(memory_format=MemoryFormat.contiguous_format)

    def clone(self: Tensor, *, memory_format: Any = None) -> Tensor:
        check_format("clone", memory_format)
        copy = dispatch.apply("cast", self, dtype=self.dtype)
        return aliasing.row_major(copy) if memory_format is MemoryFormat.contiguous_format else copy

    # Conversions. They come last because their names hide Python's types in the rest of the class.

    def to(self: Tensor, *targets: Any, device: Any = None, dtype: DType | None = None, **options: Any) -> Tensor:
        """Convert to a dtype, a device, or both of another tensor. spellings.py has the options."""
        for target in targets:
            if type(target) is DType:
                dtype = target
            elif isinstance(target, Tensor):
                _, dtype, device = target.meta
            elif isinstance(target, (str, Device)) or type(target) is int:
                device = target
            elif type(target) is bool and target is not targets[0]:
                options["copy" if "non_blocking" in options else "non_blocking"] = target
            elif target is not None:
                dtype = target
        result, now = self, self.meta
        if dtype is not None and dtype is not now.dtype:
            if dtype is dtypes.uint8 and now.dtype.category >= dtypes.FLOATING:  # so that -1.0 is 255 on a GPU too
                result = result.int()
            result = dispatch.apply("cast", result, dtype=dtypes.checked("to", dtype))
        if device is not None and device is not now.device and known_device(device) is not now.device:
            result = dispatch.apply("transfer", result, device=get_device(device))
        return self._converted(result, **options) if options else result

    def cpu(self: Tensor) -> Tensor:
        return self.to("cpu")

    def cuda(self: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
        if (found := get_device("cuda" if device is None else device)).type != "cuda":
            raise ValueError(f"cuda: expected a CUDA device, got {device}")
        return self.to(found)

    def half(self: Tensor) -> Tensor:
        return self.to(dtypes.float16)

    def bfloat16(self: Tensor) -> Tensor:
        return self.to(dtypes.bfloat16)

    def double(self: Tensor) -> Tensor:
        return self.to(dtypes.float64)

    def long(self: Tensor) -> Tensor:
        return self.to(dtypes.int64)

    def float(self: Tensor) -> Tensor:
        return self.to(dtypes.float32)

    def int(self: Tensor) -> Tensor:
        return self.to(dtypes.int32)

    def bool(self: Tensor) -> Tensor:
        return self.to(dtypes.bool_)

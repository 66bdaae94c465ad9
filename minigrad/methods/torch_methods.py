"""The rest of PyTorch's Tensor methods. Nothing here is needed to understand autograd.

None has an op of its own. A method either renames one from tensor.py, or stands for a *derived* function: a few lines
of Tensor code in `minigrad.ops`, which it finds by name as the others find their op. Being Tensor code, a derived
function runs on every device, differentiates and fuses with no further work. It is also the `mg.` spelling.
"""

from __future__ import annotations

import builtins
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from minigrad.base import dtypes, missing
from minigrad.base.meta import MemoryFormat, Meta, Size, accepts_axis, check_format, integers, replaced, wrap_dim
from minigrad.core import aliasing, dispatch
from minigrad.core.modes import Switch, modes, scoped
from minigrad.core.tensor import Tensor, extends_tensor
from minigrad.memory.copying import from_data
from minigrad.plugins.devices import get_device

Function = TypeVar("Function", bound=Callable[..., Any])
DERIVED: dict[str, Callable[..., Any]] = {}


def derived(function: Function, is_pointwise: bool = False) -> Function:
    """Register a function whose first argument is a tensor. Its result never aliases an input."""
    name, run = function.__name__, scoped(accepts_axis(function))

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], Tensor):
            raise TypeError(f"{name}: expected a tensor, got {missing.type_name(args[0])}; mg.tensor() makes one")
        result: Any = run(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        result = result.clone() if result.is_leaf and result.requires_grad else aliasing.snapshot(result, modes.grad)
        return aliasing.laid_out_like(result, args if is_pointwise else ())

    DERIVED[name] = wrapper
    return cast(Function, wrapper)


def derived_pointwise(function: Function) -> Function:
    """The same for a function of single elements, whose result is laid out like its input."""
    return derived(function, is_pointwise=True)


def _derived(name: str) -> Any:
    """The method for a derived function."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return DERIVED[name](*args, **kwargs)

    method.__name__ = name
    return method


def in_place(name: str) -> Any:
    """The spelling of a method that writes its result back."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = getattr(self, name)(*args, **kwargs)
        if result.shape != self.shape:
            raise ValueError(f"{name}_: a result of shape {result.shape} does not fit in {self.shape}")
        if result.dtype.category > self.dtype.category:
            raise TypeError(f"{name}_: a {result.dtype} result cannot be written to a {self.dtype} tensor")
        aliasing.write(self, result.to(self))
        return self

    method.__name__ = f"{name}_"
    return method


def _reshaping(name: str) -> Any:
    """The in-place spelling of a view: the handle becomes that view of what it was."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = self._now()
        if x.requires_grad and x.is_leaf:
            raise RuntimeError(f"{name}_: a leaf that requires grad cannot change its shape; use {name}()")
        old = x._of(x._cell.value, x._edge)
        old._cell, old._view, old._layout = x._cell, x._view, x._layout
        with Switch(grad=True):
            view = getattr(old, name)(*args, **kwargs)
        x._cell, x._edge, x._view, x._layout = view._cell, view._edge, view._view, None
        return self

    method.__name__ = f"{name}_"
    return method


@extends_tensor
class TorchMethods:
    """The part of Tensor that is made of its other methods."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # a property failed, and its own error says why
                return object.__getattribute__(self, name)
            missing.refuse("Tensor", name)

    # Derived functions, by their file in ops/

    repeat, tile, repeat_interleave = _derived("repeat"), _derived("tile"), _derived("repeat_interleave")
    roll, tril, triu, diag = _derived("roll"), _derived("tril"), _derived("triu"), _derived("diag")

    index_select, masked_select = _derived("index_select"), _derived("masked_select")
    take_along_dim, scatter, scatter_add = _derived("take_along_dim"), _derived("scatter"), _derived("scatter_add")
    index_add, index_copy = _derived("index_add"), _derived("index_copy")
    index_fill, index_put = _derived("index_fill"), _derived("index_put")
    sort, argsort, bincount, unique = _derived("sort"), _derived("argsort"), _derived("bincount"), _derived("unique")

    cumsum, cumprod, prod = _derived("cumsum"), _derived("cumprod"), _derived("prod")
    count_nonzero = _derived("count_nonzero")
    var, std, norm, logsumexp = _derived("var"), _derived("std"), _derived("norm"), _derived("logsumexp")

    outer, dot, mm, bmm = _derived("outer"), _derived("dot"), _derived("mm"), _derived("bmm")
    addmm, baddbmm = _derived("addmm"), _derived("baddbmm")

    sign, round, ceil, trunc = _derived("sign"), _derived("round"), _derived("ceil"), _derived("trunc")
    reciprocal, log2, log10 = _derived("reciprocal"), _derived("log2"), _derived("log10")
    lerp, addcmul, addcdiv = _derived("lerp"), _derived("addcmul"), _derived("addcdiv")
    logical_and, logical_or = _derived("logical_and"), _derived("logical_or")
    logical_xor, logical_not = _derived("logical_xor"), _derived("logical_not")
    isinf, nan_to_num = _derived("isinf"), _derived("nan_to_num")
    isclose, allclose, equal = _derived("isclose"), _derived("allclose"), _derived("equal")
    _divide_and_round = _derived("divide_and_round")

    multinomial, bernoulli = _derived("multinomial"), _derived("bernoulli")

    __dlpack__, __dlpack_device__ = _derived("export"), _derived("export_device")  # in utils/dlpack.py

    # Writes

    neg_, abs_, sign_, reciprocal_ = in_place("neg"), in_place("abs"), in_place("sign"), in_place("reciprocal")
    sqrt_, rsqrt_, square_ = in_place("sqrt"), in_place("rsqrt"), in_place("square")
    exp_, log_, sin_, cos_ = in_place("exp"), in_place("log"), in_place("sin"), in_place("cos")
    relu_, sigmoid_, tanh_ = in_place("relu"), in_place("sigmoid"), in_place("tanh")
    floor_, ceil_, round_, trunc_ = in_place("floor"), in_place("ceil"), in_place("round"), in_place("trunc")
    clamp_min_, clamp_max_, nan_to_num_ = in_place("clamp_min"), in_place("clamp_max"), in_place("nan_to_num")
    lerp_, addcmul_, addcdiv_ = in_place("lerp"), in_place("addcmul"), in_place("addcdiv")
    logical_and_, logical_or_, logical_not_ = in_place("logical_and"), in_place("logical_or"), in_place("logical_not")
    tril_, triu_, cumsum_ = in_place("tril"), in_place("triu"), in_place("cumsum")
    scatter_, scatter_add_, index_put_ = in_place("scatter"), in_place("scatter_add"), in_place("index_put")
    index_add_, index_copy_, index_fill_ = in_place("index_add"), in_place("index_copy"), in_place("index_fill")
    squeeze_, unsqueeze_, transpose_ = _reshaping("squeeze"), _reshaping("unsqueeze"), _reshaping("transpose")

    def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
        return self.copy_(DERIVED["normal_like"](self, mean, std, generator))

    def uniform_(self: Tensor, a: float = 0, b: float = 1, *, generator: Any = None) -> Tensor:
        return self.copy_(DERIVED["uniform_like"](self, a, b, generator))

    def exponential_(self: Tensor, lambd: float = 1, *, generator: Any = None) -> Tensor:
        return self.copy_(DERIVED["exponential_like"](self, lambd, generator))

    def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
        return self.copy_(self.bernoulli(p, generator=generator))

    def detach_(self: Tensor) -> Tensor:
        if self._now()._view is not None and self.requires_grad:
            raise RuntimeError("detach_: a view follows its base; use detach()")
        self._now()._edge = None
        return self

    # Other names for views and for clip

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self: Tensor, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def broadcast_to(self: Tensor, size: Sequence[int]) -> Tensor:
        return self.expand(size)

    def swapaxes(self: Tensor, axis0: int, axis1: int) -> Tensor:
        return self.transpose(axis0, axis1)

    def ravel(self: Tensor) -> Tensor:
        return self.contiguous().view(-1)

    def t(self: Tensor) -> Tensor:
        if self.ndim > 2:
            raise ValueError(f"t: expected at most two axes, got shape {self.shape}; use transpose()")
        return self.T

    def movedim(self: Tensor, source: Any, destination: Any) -> Tensor:
        old, new = (
            [wrap_dim("movedim", d, self.ndim) for d in integers("movedim", [x])] for x in (source, destination)
        )
        if not len(old) == len(new) == len(set(old)) == len(set(new)):
            raise ValueError(f"movedim: expected as many distinct places as axes, got {source} and {destination}")
        rest = (dim for dim in range(self.ndim) if dim not in old)
        return self.permute([old[new.index(dim)] if dim in new else next(rest) for dim in range(self.ndim)])

    @accepts_axis
    def unflatten(self: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        parts, size = integers("unflatten", [sizes]), self.size(dim)
        if parts.count(-1) == 1 and (known := -math.prod(parts)) > 0:
            parts = replaced(parts, parts.index(-1), size // known)
        if math.prod(parts) != size:
            raise ValueError(f"unflatten: sizes {sizes} do not multiply to {size}")
        return self.reshape(replaced(self.shape, wrap_dim("unflatten", dim, self.ndim), *parts))

    def clamp_min(self: Tensor, min: Any) -> Tensor:
        return self.clip(min=min)

    def clamp_max(self: Tensor, max: Any) -> Tensor:
        return self.clip(max=max)

    # New tensors with this one's dtype and device

    def new_tensor(
        self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        made = from_data(data, dtype or self.dtype, get_device(self.device if device is None else device))
        return made.requires_grad_(requires_grad)

    def new_full(
        self: Tensor, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        place = get_device(self.device if device is None else device)
        meta = Meta(integers("new_full", [size]), dtypes.checked("new_full", dtype or self.dtype), place)
        if isinstance(fill_value, dtypes.Number):
            return dispatch.apply("full", value=fill_value, meta=meta).requires_grad_(requires_grad)
        with Switch(grad=False):
            return dispatch.apply("full", value=0, meta=meta).fill_(fill_value).requires_grad_(requires_grad)

    def new_zeros(self: Tensor, *sizes: Any, size: Any = (), **options: Any) -> Tensor:
        return self.new_full(integers("new_zeros", sizes or [size]), 0, **options)

    def new_ones(self: Tensor, *sizes: Any, size: Any = (), **options: Any) -> Tensor:
        return self.new_full(integers("new_ones", sizes or [size]), 1, **options)

    new_empty = new_zeros

    def new(self: Tensor, *data_or_sizes: Any) -> Tensor:
        """Integers or a `Size` are sizes, and anything else is data. So too in `mg.Tensor()` and `mg.LongTensor()`."""
        if len(data_or_sizes) != 1 or isinstance(data := data_or_sizes[0], (numbers.Number, Size)):
            return self.new_zeros(*data_or_sizes or [0])
        if isinstance(data, np.ndarray) and self.is_cpu and data.dtype == self.dtype.numpy:
            return DERIVED["tensor_over"](data, self.device)
        return data.detach().to(self) if isinstance(data, Tensor) else self.new_tensor(data)

    # Python's protocols

    def __pos__(self: Tensor) -> Tensor:
        return self

    def __round__(self: Tensor, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __contains__(self: Tensor, element: Any) -> bool:
        return bool(self.eq(element).any())

    # Questions and conversions

    @property
    def shape(self: Tensor) -> Size:
        return Size(self._cell.value.meta.shape)

    def ndimension(self: Tensor) -> int:
        return self.ndim

    def nelement(self: Tensor) -> int:
        return self.numel()

    def element_size(self: Tensor) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self: Tensor) -> int:
        return self.meta.nbytes

    @property
    def itemsize(self: Tensor) -> int:
        return self.dtype.itemsize

    @property
    def is_cpu(self: Tensor) -> bool:
        return self.device.type == "cpu"

    @property
    def is_meta(self: Tensor) -> bool:
        return self.device.type == "meta"

    @property
    def is_sparse(self: Tensor) -> bool:
        return False

    @property
    def is_cuda(self: Tensor) -> bool:
        return self.device.type == "cuda"

    def is_floating_point(self: Tensor) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self: Tensor) -> bool:
        return self.dtype.is_complex

    def stride(self: Tensor, dim: int | None = None) -> Any:
        """In elements, as PyTorch would lay this tensor out."""
        strides = aliasing.layout(self).full_strides(self.shape)
        return strides if dim is None else strides[wrap_dim("stride", dim, self.ndim)]

    def _converted(
        self: Tensor, result: Tensor, non_blocking: bool = False, copy: bool = False, memory_format: Any = None
    ) -> Tensor:
        """The options of `to`."""
        check_format("to", memory_format)
        if copy and result is self:
            result = result.clone()
        return result.contiguous() if memory_format is MemoryFormat.contiguous_format else result

    def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
        """An array that shares this tensor's memory.

        For a tensor that requires grad or is not on the CPU, it is a read-only copy. `force` means `detach().cpu()`.
        """
        if self.is_cpu and (force or not (modes.grad and self.requires_grad)):
            return DERIVED["array_over"](self)
        array = self._host("numpy()")
        array.flags.writeable = force
        return array

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if modes.grad and self.requires_grad:
            raise RuntimeError("NumPy cannot pass on the gradient of a tensor that requires grad; detach() it first")
        if copy is False and not self.is_cpu:
            raise ValueError(f"NumPy cannot share the memory of a tensor on {self.device}")
        return np.asarray(self._host("numpy()") if copy else self.numpy(), dtype, copy=None if copy else copy)

    def pin_memory(self: Tensor) -> Tensor:
        """Only a hint."""
        return self

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        return self.to(other)

    def byte(self: Tensor) -> Tensor:
        return self.to(dtypes.uint8)

    def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
        """Convert to a dtype or to a class such as `mg.LongTensor`. Without either, the name of that class."""
        if dtype is None:
            place = "" if self.device.type == "cpu" else f"{self.device}."
            return f"minigrad.{place}{dtypes.CLASS_NAMES[self.dtype]}Tensor"
        if isinstance(dtype, builtins.type) and hasattr(dtype, "element_type"):
            return self.to("cpu", dtype.element_type)
        return self.to(dtypes.checked("type", dtype))

"""Copies and conversions: to another dtype or device, to NumPy, and new tensors with this one's dtype and device."""

import builtins
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import DType, Meta, Size, dtypes, integers
from minigrad.base.meta import MemoryFormat, check_format
from minigrad.core import Device, Switch, Tensor, apply, modes
from minigrad.memory import dlpack, layouts, sharing
from minigrad.memory.copying import from_data
from minigrad.methods.publish import extends_tensor, named
from minigrad.plugins import get_device, known_device


def _conversion(name: str, dtype: DType) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return self.to(dtype)

    return named(method, name, f"Convert to {dtype}.")


@extends_tensor
class Conversions:
    # New tensors

    def __init__(self: Tensor, *data_or_sizes: Any) -> None:
        blank = from_data(0, dtypes.float32, get_device())
        self._cell, self._edge = blank._cell, None
        self.data = blank.new(*data_or_sizes)

    def new(self: Tensor, *data_or_sizes: Any) -> Tensor:
        """Integers or a `Size` are sizes, and anything else is data. So too in `mg.Tensor()` and `mg.LongTensor()`."""
        if len(data_or_sizes) != 1 or isinstance(data := data_or_sizes[0], (numbers.Number, Size)):
            return self.new_zeros(*data_or_sizes or [0])
        if isinstance(data, np.ndarray) and self.is_cpu and data.dtype == self.dtype.numpy:
            return sharing.tensor_over(data, self.device)
        return data.detach().to(self) if isinstance(data, Tensor) else self.new_tensor(data)

    def new_tensor(
        self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        """A copy of `data`, by default with this tensor's dtype and device."""
        made = from_data(data, dtype or self.dtype, get_device(self.device if device is None else device))
        return made.requires_grad_(requires_grad)

    def new_full(
        self: Tensor, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        """`fill_value` everywhere, by default with this tensor's dtype and device."""
        place = get_device(self.device if device is None else device)
        meta = Meta(integers("new_full", [size]), dtypes.checked("new_full", dtype or self.dtype), place)
        if isinstance(fill_value, dtypes.Number):
            return apply("full", value=fill_value, meta=meta).requires_grad_(requires_grad)
        with Switch(grad=False):
            return apply("full", value=0, meta=meta).fill_(fill_value).requires_grad_(requires_grad)

    def new_zeros(
        self: Tensor, *sizes: Any, size: Any = (), dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        """Zeros, by default with this tensor's dtype and device."""
        size = integers("new_zeros", sizes or [size])
        return self.new_full(size, 0, dtype=dtype, device=device, requires_grad=requires_grad)

    def new_ones(
        self: Tensor, *sizes: Any, size: Any = (), dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        """Ones, by default with this tensor's dtype and device."""
        size = integers("new_ones", sizes or [size])
        return self.new_full(size, 1, dtype=dtype, device=device, requires_grad=requires_grad)

    new_empty = new_zeros

    # Copies

    def clone(self: Tensor, *, memory_format: Any = None) -> Tensor:
        """A copy that later writes do not reach. The gradient passes through it."""
        check_format("clone", memory_format)
        copy = apply("cast", self, dtype=self.dtype)
        return layouts.row_major(copy) if memory_format is MemoryFormat.contiguous_format else copy

    def contiguous(self: Tensor, *, memory_format: Any = None) -> Tensor:
        """This tensor if its elements lie in row-major order, or else a copy in which they do."""
        check_format("contiguous", memory_format)
        return self if self.is_contiguous() else self.clone(memory_format=MemoryFormat.contiguous_format)

    # Other libraries, and Python

    def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
        """An array that shares this tensor's memory.

        For a tensor that requires grad or is not on the CPU, it is a read-only copy. `force` means `detach().cpu()`.
        """
        if self.is_cpu and (force or not (modes.grad and self.requires_grad)):
            return sharing.array_over(self)
        array = self._host("numpy()")
        array.flags.writeable = force
        return array

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if modes.grad and self.requires_grad:
            raise RuntimeError("NumPy cannot pass on the gradient of a tensor that requires grad; detach() it first")
        if copy is False and not self.is_cpu:
            raise ValueError(f"NumPy cannot share the memory of a tensor on {self.device}")
        return np.asarray(self._host("numpy()") if copy else self.numpy(), dtype, copy=None if copy else copy)

    __dlpack__, __dlpack_device__ = dlpack.export, dlpack.export_device

    def __round__(self: Tensor, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    # Dtypes and devices. They come last because their names hide Python's types in the rest of the class.

    def to(
        self: Tensor,
        *targets: Any,
        device: Any = None,
        dtype: DType | None = None,
        non_blocking: Any = None,
        copy: Any = False,
        memory_format: Any = None,
    ) -> Tensor:
        """Convert to a dtype, to a device, or to both of another tensor. Each may be given by position.

        If nothing has to change it returns this tensor, unless `copy` is set.
        """
        for target in targets:
            if type(target) is DType:
                dtype = target
            elif isinstance(target, Tensor):
                _, dtype, device = target.meta
            elif isinstance(target, (str, Device)) or type(target) is int:
                device = target
            elif type(target) is bool and target is not targets[0]:  # the first is `non_blocking`, the second `copy`
                non_blocking, copy = (target, copy) if non_blocking is None else (non_blocking, target)
            elif target is not None:
                dtype = target
        result, now = self, self.meta
        if dtype is not None and dtype is not now.dtype:
            if dtype is dtypes.uint8 and now.dtype.category >= dtypes.FLOATING:  # so that -1.0 is 255 on a GPU too
                result = result.int()
            result = apply("cast", result, dtype=dtypes.checked("to", dtype))
        if device is not None and device is not now.device and known_device(device) is not now.device:
            result = apply("transfer", result, device=get_device(device))
        if copy and result is self:
            result = result.clone()
        if memory_format is None:
            return result
        check_format("to", memory_format)
        return result.contiguous() if memory_format is MemoryFormat.contiguous_format else result

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        """Convert to the dtype and device of `other`."""
        return self.to(other)

    def cpu(self: Tensor) -> Tensor:
        """Move to the CPU."""
        return self.to("cpu")

    def cuda(self: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
        """Move to the GPU."""
        if (found := get_device("cuda" if device is None else device)).type != "cuda":
            raise ValueError(f"cuda: expected a CUDA device, got {device}")
        return self.to(found)

    def pin_memory(self: Tensor) -> Tensor:
        """This tensor. Pinning is only a hint."""
        return self

    def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
        """Convert to a dtype or to a class such as `mg.LongTensor`. Without either, the name of that class."""
        if dtype is None:
            place = "" if self.device.type == "cpu" else f"{self.device}."
            return f"minigrad.{place}{dtypes.CLASS_NAMES[self.dtype]}Tensor"
        if isinstance(dtype, builtins.type) and hasattr(dtype, "element_type"):
            return self.to("cpu", dtype.element_type)
        return self.to(dtypes.checked("type", dtype))

    half, bfloat16 = _conversion("half", dtypes.float16), _conversion("bfloat16", dtypes.bfloat16)
    float, double = _conversion("float", dtypes.float32), _conversion("double", dtypes.float64)
    int, long = _conversion("int", dtypes.int32), _conversion("long", dtypes.int64)
    bool, byte = _conversion("bool", dtypes.bool_), _conversion("byte", dtypes.uint8)

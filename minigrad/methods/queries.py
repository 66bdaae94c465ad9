"""Questions about a tensor's shape, dtype, device and layout. None of them reads its data."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from minigrad.base import DType, Size, missing, wrap_dim
from minigrad.base.meta import merged
from minigrad.core import Device, Tensor
from minigrad.memory import layouts
from minigrad.methods.publish import extends_tensor

Answer = TypeVar("Answer")


def _property(answer: Callable[[Tensor], Answer], doc: str) -> Answer:
    return cast(Answer, property(answer, doc=doc))


@extends_tensor
class Queries:
    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # a property failed, and its own error says why
                return object.__getattribute__(self, name)
            missing.refuse("Tensor", name)

    @property
    def dtype(self: Tensor) -> DType:
        """The type of the elements."""
        return self._cell.value.meta.dtype

    @property
    def device(self: Tensor) -> Device:
        """Where the elements lie."""
        return self._cell.value.meta.device

    @property
    def ndim(self: Tensor) -> int:
        """The number of axes."""
        return len(self._cell.value.meta.shape)

    def numel(self: Tensor) -> int:
        """The number of elements."""
        return math.prod(self._cell.value.meta.shape)

    @property
    def shape(self: Tensor) -> Size:
        """The size of each axis."""
        return Size(self._cell.value.meta.shape)

    def size(self: Tensor, dim: Any = None, *, axis: Any = None) -> Any:
        """The size of axis `dim`, or the whole shape."""
        if axis is not None:
            dim, _ = merged("size", dim, axis)
        shape = self._cell.value.meta.shape
        return Size(shape) if dim is None else shape[wrap_dim("size", dim, len(shape))]

    def __len__(self: Tensor) -> int:
        if not (shape := self._cell.value.meta.shape):
            raise TypeError("a 0-d tensor has no length")
        return shape[0]

    def dim(self: Tensor) -> int:
        """The number of axes."""
        return self.ndim

    ndimension, nelement = dim, numel

    def element_size(self: Tensor) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    def is_floating_point(self: Tensor) -> bool:
        """Whether the elements are real floating-point numbers."""
        return self.dtype.is_floating_point

    def is_complex(self: Tensor) -> bool:
        """Whether the elements are complex numbers."""
        return self.dtype.is_complex

    itemsize = _property(element_size, "The bytes that one element takes.")
    nbytes = _property(lambda x: x.meta.nbytes, "The bytes that all the elements take.")
    is_cpu = _property(lambda x: x.device.type == "cpu", "Whether it is on the CPU.")
    is_cuda = _property(lambda x: x.device.type == "cuda", "Whether it is on the GPU.")
    is_meta = _property(lambda x: x.device.type == "meta", "Whether it is on the meta device, which holds no data.")
    is_sparse = _property(lambda x: False, "Always False: there are no sparse tensors.")

    def stride(self: Tensor, dim: int | None = None) -> Any:
        """The step from one element to the next along each axis, or along `dim`, as PyTorch would lay them out."""
        strides = layouts.layout(self).full_strides(self.shape)
        return strides if dim is None else strides[wrap_dim("stride", dim, self.ndim)]

    def is_contiguous(self: Tensor) -> bool:
        """Whether the elements lie in row-major order, without gaps."""
        return self._now(reads=False)._layout is None

"""Questions about a tensor's shape, dtype, device and layout. None of them reads its data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from minigrad.base import missing
from minigrad.base.meta import Size, merged, wrap_dim
from minigrad.core.tensor import Tensor, extends_tensor
from minigrad.memory import layouts


@extends_tensor
class Queries:
    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # a property failed, and its own error says why
                return object.__getattribute__(self, name)
            missing.refuse("Tensor", name)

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

    ndimension = dim

    def nelement(self: Tensor) -> int:
        """The number of elements."""
        return self.numel()

    def element_size(self: Tensor) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def itemsize(self: Tensor) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def nbytes(self: Tensor) -> int:
        """The bytes that all the elements take."""
        return self.meta.nbytes

    def is_floating_point(self: Tensor) -> bool:
        """Whether the elements are real floating-point numbers."""
        return self.dtype.is_floating_point

    def is_complex(self: Tensor) -> bool:
        """Whether the elements are complex numbers."""
        return self.dtype.is_complex

    @property
    def is_cpu(self: Tensor) -> bool:
        """Whether it is on the CPU."""
        return self.device.type == "cpu"

    @property
    def is_cuda(self: Tensor) -> bool:
        """Whether it is on the GPU."""
        return self.device.type == "cuda"

    @property
    def is_meta(self: Tensor) -> bool:
        """Whether it is on the meta device, where tensors have no data."""
        return self.device.type == "meta"

    @property
    def is_sparse(self: Tensor) -> bool:
        """Always False: there are no sparse tensors."""
        return False

    def stride(self: Tensor, dim: int | None = None) -> Any:
        """The step from one element to the next along each axis, or along `dim`, as PyTorch would lay them out."""
        strides = layouts.layout(self).full_strides(self.shape)
        return strides if dim is None else strides[wrap_dim("stride", dim, self.ndim)]

    def is_contiguous(self: Tensor) -> bool:
        """Whether the elements lie in row-major order, without gaps."""
        return self._now(reads=False)._layout is None

"""The methods that give a view: the same elements in another arrangement. A write to a view reaches its base.

All of them come down to four ops: reshape, permute, expand and slice. core/ says how a view follows its base.

>>> x = mg.zeros(2, 2)
>>> _ = x.T[0].fill_(1)
>>> x.tolist()
[[1.0, 0.0], [1.0, 0.0]]
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from minigrad.base import Dims, DType, accepts_axis, integers, replaced, wrap_dim
from minigrad.base.meta import is_no_axis, wrap_dims
from minigrad.core import Tensor, aliasing, apply
from minigrad.memory import layouts
from minigrad.methods import indexing
from minigrad.methods.publish import extends_tensor


@extends_tensor
class Views:
    # Reshaping

    def reshape(self: Tensor, *sizes: Any, shape: Sequence[int] = ()) -> Tensor:
        """The elements in another shape, where one size may be -1. It is a view if strides allow one, or a copy."""
        sizes = integers("reshape", sizes or shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and self.numel() % known == 0:
            sizes = replaced(sizes, sizes.index(-1), self.numel() // known)
        if layouts.can_view(self, sizes):
            return aliasing.make_view(self, "reshape", shape=sizes)
        return apply("reshape", self, shape=sizes)

    def view(self: Tensor, *sizes: Any, size: Sequence[int] = ()) -> Tensor:
        """`reshape`, but an error where that would copy."""
        if sizes and type(sizes[0]) is DType:
            raise NotImplementedError("view: reading the bits as another dtype is not supported; to() converts")
        result = self.reshape(*sizes, shape=size)
        if result._view is not None:
            return result
        if layouts.can_view(self, result.shape, if_row_major=True):  # PyTorch refuses, but the user asks for a view
            return aliasing.as_view(result, self, "reshape", {"shape": tuple(result.shape)})
        raise ValueError(f"view: this tensor's strides do not allow shape {result.shape}; use reshape()")

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        """`view`, with the shape of `other`."""
        return self.view(other.shape)

    def reshape_as(self: Tensor, other: Tensor) -> Tensor:
        """`reshape`, with the shape of `other`."""
        return self.reshape(other.shape)

    def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merge the axes from `start_dim` to `end_dim` into one."""
        shape = self.meta.shape
        start, end = wrap_dim("flatten", start_dim, len(shape)), wrap_dim("flatten", end_dim, len(shape)) + 1
        if start >= end:
            raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def ravel(self: Tensor) -> Tensor:
        """All the elements, as a contiguous vector."""
        return self.contiguous().view(-1)

    @accepts_axis
    def unflatten(self: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Split axis `dim` into axes of these sizes, of which one may be -1."""
        parts, size = integers("unflatten", [sizes]), self.size(dim)
        if parts.count(-1) == 1 and (known := -math.prod(parts)) > 0:
            parts = replaced(parts, parts.index(-1), size // known)
        if math.prod(parts) != size:
            raise ValueError(f"unflatten: sizes {sizes} do not multiply to {size}")
        return self.reshape(replaced(self.shape, wrap_dim("unflatten", dim, self.ndim), *parts))

    @accepts_axis
    def unsqueeze(self: Tensor, dim: int) -> Tensor:
        """Insert an axis of size 1 at `dim`."""
        shape = self.meta.shape
        dim = wrap_dim("unsqueeze", dim, len(shape) + 1)
        return self.reshape(*shape[:dim], 1, *shape[dim:])

    @accepts_axis
    def squeeze(self: Tensor, dim: Dims = None) -> Tensor:
        """Drop the axes of size 1, or only those among `dim`."""
        shape = self.meta.shape
        dims = () if is_no_axis(dim) else wrap_dims("squeeze", dim, len(shape))
        return self.reshape([size for d, size in enumerate(shape) if size != 1 or d not in dims])

    # Reordering the axes

    def permute(self: Tensor, *order: Any, dims: Sequence[int] = ()) -> Tensor:
        """Reorder the axes: axis `i` of the result is axis `order[i]`."""
        ndim = self.ndim
        order = tuple([wrap_dim("permute", dim, ndim) for dim in integers("permute", order or dims)])
        return aliasing.make_view(self, "permute", dims=order)

    def transpose(self: Tensor, dim0: int, dim1: int) -> Tensor:
        """Swap two axes."""
        order = [*range(ndim := self.ndim)]
        a, b = wrap_dim("transpose", dim0, ndim), wrap_dim("transpose", dim1, ndim)
        if ndim:
            order[a], order[b] = b, a
        return aliasing.make_view(self, "permute", dims=tuple(order))

    def swapaxes(self: Tensor, axis0: int, axis1: int) -> Tensor:
        """NumPy's name for `transpose`."""
        return self.transpose(axis0, axis1)

    def movedim(self: Tensor, source: Any, destination: Any) -> Tensor:
        """Move the axes `source` to the places `destination`. The others keep their order."""
        old = [wrap_dim("movedim", dim, self.ndim) for dim in integers("movedim", [source])]
        new = [wrap_dim("movedim", dim, self.ndim) for dim in integers("movedim", [destination])]
        if not len(old) == len(new) == len(set(old)) == len(set(new)):
            raise ValueError(f"movedim: expected as many distinct places as axes, got {source} and {destination}")
        rest = (dim for dim in range(self.ndim) if dim not in old)
        return self.permute([old[new.index(dim)] if dim in new else next(rest) for dim in range(self.ndim)])

    @property
    def T(self: Tensor) -> Tensor:
        """All the axes in reverse order."""
        return aliasing.make_view(self, "permute", dims=tuple(range(self.ndim)[::-1]))

    @property
    def mT(self: Tensor) -> Tensor:
        """The last two axes swapped."""
        return self.transpose(-2, -1)

    def t(self: Tensor) -> Tensor:
        """The transpose of a matrix."""
        if self.ndim > 2:
            raise ValueError(f"t: expected at most two axes, got shape {self.shape}; use transpose()")
        return self.T

    # Broadcasting

    def expand(self: Tensor, *sizes: Any, size: Sequence[int] = ()) -> Tensor:
        """Repeat the axes of size 1, and add leading ones, without copying. A size of -1 keeps an axis as it is."""
        sizes, shape = integers("expand", sizes or size), self.meta.shape
        if -1 in sizes:
            new_axes = len(sizes) - len(shape)
            sizes = tuple(shape[d - new_axes] if n == -1 and d >= new_axes else n for d, n in enumerate(sizes))
        return aliasing.make_view(self, "expand", shape=sizes)

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        """`expand`, to the shape of `other`."""
        return self.expand(other.shape)

    def broadcast_to(self: Tensor, size: Sequence[int]) -> Tensor:
        """NumPy's name for `expand`."""
        return self.expand(size)

    # Slices

    __getitem__ = indexing.get

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self.select(0, i) for i in range(len(self)))

    @accepts_axis
    def narrow(self: Tensor, dim: int, start: int, length: int) -> Tensor:
        """The `length` elements from `start` on, along `dim`."""
        dim, (start, length) = wrap_dim("narrow", dim, self.ndim), integers("narrow", (start, length))
        if start < 0:
            start += self.size(dim)
        return aliasing.make_view(self, "slice", dim=dim, start=start, length=length, step=1)

    @accepts_axis
    def select(self: Tensor, dim: int, index: int) -> Tensor:
        """The slice at `index` along `dim`, without that axis."""
        if not -(size := self.size(dim)) <= index < size:
            raise IndexError(f"index {index} is out of range for axis {dim} of shape {self.shape}")
        return self.narrow(dim, index, 1).squeeze(dim)

    @accepts_axis
    def split(self: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Cut along `dim` into pieces of the given sizes, or of one size with a shorter last piece."""
        total, sizes = self.size(dim), integers("split", [split_size])
        if not isinstance(split_size, Sequence) and sizes[0] > 0:
            sizes = tuple(min(sizes[0], total - start) for start in range(0, max(total, 1), sizes[0]))
        if sum(sizes) != total:
            raise ValueError(f"split: sizes {split_size} do not add up to {total}")
        dim, start = wrap_dim("split", dim, self.ndim), 0
        pieces = apply("split", self, dim=dim, sizes=sizes) if sizes else ()
        for piece, size in zip(pieces, sizes, strict=True):
            aliasing.as_view(piece, self, "slice", {"dim": dim, "start": start, "length": size, "step": 1})
            start += size
        return pieces

    @accepts_axis
    def chunk(self: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """Cut along `dim` into at most `chunks` pieces. All but the last have the same size."""
        if chunks < 1:
            raise ValueError(f"chunk: chunks must be at least 1, got {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    @accepts_axis
    def unbind(self: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
        """Every slice along `dim`, without that axis."""
        pieces = self.split([1] * self.size(dim), dim)
        shape = replaced(self.shape, wrap_dim("unbind", dim, self.ndim))
        return tuple([aliasing.make_view(piece, "reshape", shape=shape) for piece in pieces])

    def flip(self: Tensor, *axes: Any, dims: Sequence[int] = ()) -> Tensor:
        """The elements in reverse order along these axes. As in PyTorch, it is a copy and not a view."""
        axes = integers("flip", axes or dims)
        return apply("flip", self, dims=wrap_dims("flip", axes, self.ndim) if axes else ())

    def __reversed__(self: Tensor) -> Tensor:
        return self.flip(0)

    # The parts of complex numbers, which ops/complex.py makes views too

    @property
    def real(self: Tensor) -> Tensor:
        """The real parts."""
        return aliasing.make_view(self, "real") if self.dtype.is_complex else self

    @real.setter
    def real(self: Tensor, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self: Tensor) -> Tensor:
        """The imaginary parts of a complex tensor."""
        return aliasing.make_view(self, "imag")

    @imag.setter
    def imag(self: Tensor, value: Any) -> None:
        self.imag[...] = value

    def conj(self: Tensor) -> Tensor:
        """The complex conjugate."""
        return aliasing.make_view(self, "conj") if self.dtype.is_complex else self

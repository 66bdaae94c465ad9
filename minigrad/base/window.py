"""A window says where a tensor's elements lie in a buffer: at an offset, with a stride for each axis.

A transpose, a slice or a broadcast is only another window on the same buffer, so it moves no data:

>>> from minigrad.base.dtypes import float32
>>> x = Window("a buffer", (2, 3), float32)
>>> x.strides, x.transpose(1, 0).strides, x[:, 1:].offset, x[:, 1:].is_contiguous
((3, 1), (1, 3), 1, False)

The compiler describes a kernel's operands with windows, kernels plan their launches from them, and the XPU's arrays
are windows on its memory.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Meta, Shape, contiguous_strides, integers, wrap_dim


class Window:
    """`strides` and `offset` count elements. Without strides, the window is row-major."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(self, buffer: Any, shape: Shape, dtype: Any, strides: Shape | None = None, offset: int = 0) -> None:
        self.buffer, self.shape, self.dtype, self.offset = buffer, shape, dtype, offset
        self.strides = contiguous_strides(shape) if strides is None else strides

    @property
    def meta(self) -> Meta:
        """The Meta of what the window shows. It takes the device from the buffer's Meta."""
        return Meta(self.shape, self.dtype, self.buffer.meta.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        return Layout.of(zip(self.shape, self.strides, strict=True), self.offset)

    @property
    def is_contiguous(self) -> bool:
        return not self.numel or self.layout.runs == Layout.contiguous(self.numel).runs

    def alignment(self, limit: int) -> int:
        """The largest power of two that divides the first element's address, if the buffer is aligned to `limit`."""
        return math.gcd(self.offset * self.dtype.itemsize, limit)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        """Another window on the same buffer, which starts `offset` elements after this one."""
        return type(self)(self.buffer, tuple(shape), self.dtype, tuple(strides), self.offset + offset)

    def __getitem__(self, key: Any) -> Self:
        """Slices, integers, None and `...`, as in NumPy."""
        parts = [*key] if isinstance(key, tuple) else [key]
        unnamed = self.ndim - sum(part is not None and part is not ... for part in parts)
        if unnamed < 0:
            raise IndexError(f"too many indices for a buffer of shape {self.shape}")
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        parts[at : at + 1] = [slice(None)] * unnamed
        axes, kept, offset = zip(self.shape, self.strides, strict=True), [], 0
        for part in parts:
            size, stride = (1, 0) if part is None else next(axes)
            chosen = range(size)[slice(None) if part is None else part]
            if isinstance(chosen, range):
                kept.append((len(chosen), stride * chosen.step))
            offset += stride * (chosen if isinstance(chosen, int) else chosen[0] if chosen else 0)
        return self.as_strided([size for size, _ in kept], [stride for _, stride in kept], offset)

    def transpose(self, *order: Any) -> Self:
        """The axes in this order."""
        axes = [wrap_dim("transpose", axis, self.ndim) for axis in integers("transpose", order)]
        if sorted(axes) != list(range(self.ndim)):
            raise ValueError(f"transpose: {order} does not name each axis of {self.shape} once")
        return self.as_strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def expand(self, *shape: Any) -> Self:
        """Broadcast to this shape. An axis that had size 1 gets stride 0."""
        sizes = integers("expand", shape)
        padded = self[(None,) * (len(sizes) - self.ndim)]
        if padded.ndim != len(sizes) or any(old not in (1, n) for old, n in zip(padded.shape, sizes, strict=True)):
            raise ValueError(f"expand: shape {self.shape} does not broadcast to {sizes}")
        return self.as_strided(sizes, [s if n != 1 else 0 for n, s in zip(padded.shape, padded.strides, strict=True)])

    def reshape(self, *shape: Any) -> Self:
        """The same elements in this shape. It is a ValueError where no strides describe that."""
        sizes = integers("reshape", shape)
        if -1 in sizes:
            sizes = tuple(self.numel // (-math.prod(sizes) or 1) if size == -1 else size for size in sizes)
        if math.prod(sizes) != self.numel or min(sizes, default=0) < 0:
            raise ValueError(f"reshape: cannot make shape {sizes} from {self.shape}")
        try:
            return self.as_strided(sizes, self.layout.strides(sizes) if self.numel else contiguous_strides(sizes))
        except NotStridedError:
            raise ValueError(f"reshape: strides {self.strides} of shape {self.shape} do not allow {sizes}") from None

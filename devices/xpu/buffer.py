"""A buffer describes elements in the XPU's memory. The host can make other descriptions of them, but not read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Shape, contiguous_strides, integers, wrap_dim
from minigrad.devices.xpu.memory import Block


class Buffer:
    """Has a `shape`, a NumPy `dtype`, and `strides` in elements. Its methods give views, and move no data."""

    __slots__ = ("_block", "_start", "dtype", "shape", "strides")

    def __init__(self, block: Block, start: int, dtype: np.dtype[Any], shape: Shape, strides: Shape | None = None):
        self._block, self._start = block, start  # the first element, in bytes from the block's start
        self.dtype, self.shape = dtype, shape
        self.strides = contiguous_strides(shape) if strides is None else strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return not self.size or self._layout() == Layout.contiguous(self.size)

    def _layout(self) -> Layout:
        return Layout.of(zip(self.shape, self.strides, strict=True))

    def _window(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Buffer:
        return Buffer(self._block, self._start + offset * self.itemsize, self.dtype, tuple(shape), tuple(strides))

    def __getitem__(self, key: Any) -> Buffer:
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
        return self._window([size for size, _ in kept], [stride for _, stride in kept], offset)

    def transpose(self, *order: Any) -> Buffer:
        axes = [wrap_dim("transpose", axis, self.ndim) for axis in integers("transpose", order)]
        if sorted(axes) != list(range(self.ndim)):
            raise ValueError(f"transpose: {order} does not name each axis of {self.shape} once")
        return self._window([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def expand(self, *shape: Any) -> Buffer:
        sizes = integers("expand", shape)
        padded = self[(None,) * (len(sizes) - self.ndim)]
        if padded.ndim != len(sizes) or any(old not in (1, n) for old, n in zip(padded.shape, sizes, strict=True)):
            raise ValueError(f"expand: shape {self.shape} does not broadcast to {sizes}")
        return self._window(sizes, [s if n != 1 else 0 for n, s in zip(padded.shape, padded.strides, strict=True)])

    def reshape(self, *shape: Any) -> Buffer:
        """A ValueError where no strides describe the result."""
        sizes = integers("reshape", shape)
        if -1 in sizes:
            sizes = tuple(self.size // (-math.prod(sizes) or 1) if size == -1 else size for size in sizes)
        if math.prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise ValueError(f"reshape: cannot make shape {sizes} from {self.shape}")
        try:
            return self._window(sizes, self._layout().strides(sizes) if self.size else contiguous_strides(sizes))
        except NotStridedError:
            raise ValueError(f"reshape: strides {self.strides} of shape {self.shape} do not allow {sizes}") from None

    def view(self, dtype: Any) -> Buffer:
        """The same bytes, which must be contiguous, as a line of another dtype."""
        if not self.is_contiguous:
            raise ValueError("view: the buffer is not contiguous")
        dtype = np.dtype(dtype)
        return Buffer(self._block, self._start, dtype, (self.size * self.itemsize // dtype.itemsize,))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the host cannot read an XPU buffer; a core loads tiles of it, and to_numpy copies it out")

    def __repr__(self) -> str:
        memory = self._block.memory
        where = f"{memory.level} address {self._block.address + self._start:#x}" if memory else "a released address"
        return f"<xpu buffer {self.dtype}{list(self.shape)} at {where}>"

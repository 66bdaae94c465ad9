"""The XPU's arrays, which the docs call buffers. The host can take views of one, but cannot read its elements."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from minigrad.base import Window


class XpuArray(Window):
    """A window on a Block of the XPU's memory. Its `dtype` is NumPy's."""

    __slots__ = ()

    size = Window.numel

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset * self.itemsize

    def view(self, dtype: Any) -> XpuArray:
        """The same bytes, which must be contiguous, as a line of another dtype."""
        if not self.is_contiguous:
            raise ValueError("view: the buffer is not contiguous")
        dtype = np.dtype(dtype)
        length, offset = (n * self.itemsize // dtype.itemsize for n in (self.size, self.offset))
        return XpuArray(self.buffer, (length,), dtype, offset=offset)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the host cannot read an XPU buffer; a core loads tiles of it, and to_numpy copies it out")

    def __repr__(self) -> str:
        memory = self.buffer.memory
        where = f"{memory.level} address {self.address:#x}" if memory else "a released address"
        return f"<xpu buffer {self.dtype}{list(self.shape)} at {where}>"

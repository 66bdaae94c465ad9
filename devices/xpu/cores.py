"""What a core program sees: the cores, and the tile that each holds.

All cores run the same program in lockstep, so the emulator runs it once, on arrays whose first axis is the core.
What a core loads or stores lies in its local memory. What it computes in between is in registers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from minigrad.base import Shape, dtypes, integers
from minigrad.core import OPS
from minigrad.devices.xpu import tiling
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.dma import Dma
from minigrad.devices.xpu.memory import Memory
from minigrad.devices.xpu.spec import ARITHMETIC, ELEMENTWISE
from minigrad.devices.xpu.status import Fault, Status, check_ids

Scratch = Callable[[Sequence[int], Any], XpuArray]
_IN_REGISTERS = {dtype.numpy: dtypes.widened(dtype).numpy for dtype in ARITHMETIC}

#: A core's arithmetic on registers, which fused kernels use too. It is each op's array code, so that it rounds alike.
INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(OPS[name].forward, np) for name in ELEMENTWISE},
    "cast": lambda x, **attrs: x,  # a result takes its dtype when it is stored
    "check_index": lambda ids, *, low, high: check_ids("index", ids, low, high),
}
COMBINE = {"sum": np.add, "amax": np.maximum, "amin": np.minimum}


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return dtype.numpy if isinstance(dtype, dtypes.DType) else np.dtype(dtype)


def in_registers(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """16-bit floats compute in float32."""
    if dtype not in _IN_REGISTERS:
        raise Fault(Status.NOT_IMPLEMENTED, f"a core has no {dtype} arithmetic")
    return _IN_REGISTERS[dtype]


class Cores:
    """One launch. There are `count` cores, each with `local_bytes` of local memory."""

    def __init__(self, count: int, local: Memory, scope: Callable[[], AbstractContextManager[Scratch]]) -> None:
        self.count, self.local_bytes, self.scope = count, local.size // count, scope
        self._local, self._dma = local.cells, Dma("local")
        self._top = self._peak = 0  # bytes in use on each core

    def room(self, *inputs: Any, extra: int = 0) -> int:
        """How many elements a tile can have, if each needs one of every buffer among `inputs`, and `extra` bytes."""
        each = extra + sum(x.itemsize for x in inputs if isinstance(x, XpuArray))
        return max(1, (self.local_bytes - self._top) // max(1, each))

    def tiles(self, shape: Sequence[int], size: int | Sequence[int]) -> Iterator[Tile]:
        """Cut `shape` into tiles of a given shape, or of at most `size` elements, and give each core one at a time."""
        space = integers("tiles", [shape])
        return self._visit(space, tiling.rounds(space, _tile_shape(space, size), self.count))

    def _visit(self, space: Shape, rounds: Any) -> Iterator[Tile]:
        top = self._top
        try:
            for spans in rounds:
                yield Tile(self, space, spans)
                self._top = top
        finally:
            self._top = min(self._top, top)

    def _reserve(self, active: int, shape: Shape, dtype: np.dtype[Any], keep: bool = True) -> np.ndarray:
        """The cores' copies lie side by side, so that NumPy sees one array. Without `keep`, the next one reuses it."""
        start, nbytes = self._top, math.prod(shape) * dtype.itemsize
        if start + nbytes > self.local_bytes:
            needs = f"a tile of {dtype}{list(shape)} needs {nbytes:,} bytes"
            state = f"{start:,} of a core's {self.local_bytes:,} are in use. Use smaller tiles, or raise local_bytes"
            raise Fault(Status.RUNTIME_ERROR, f"local memory overflows: {needs}, and {state}")
        self._peak = max(self._peak, start + nbytes)
        self._top += nbytes if keep else 0
        return np.ndarray((active, *shape), dtype, self._local.data, start * self.count)


def _tile_shape(space: Shape, size: int | Sequence[int]) -> Shape:
    sizes = integers("tiles", [size])
    if min(sizes, default=1) < 1 or (isinstance(size, Sequence) and len(sizes) != len(space)):
        raise Fault(Status.INVALID_PARAMETER, f"tiles of {size} do not divide the shape {list(space)}")
    return sizes if isinstance(size, Sequence) else tiling.fit(space, sizes[0])


class Tile:
    """Each of `cores` cores holds one tile of `shape`. Its local memory is released when the next tile comes.

    A buffer's axes line up with the tile's from the right. An axis of size 1 is broadcast, and an axis that was not
    cut may have any size.
    """

    def __init__(self, cores: Cores, space: Shape, spans: tiling.Round) -> None:
        self._cores, self._space, self._spans = cores, space, spans
        self.shape, self.cores = tuple([span.size for span in spans]), math.prod([span.cores for span in spans])

    def steps(self, size: int | Sequence[int]) -> Iterator[Tile]:
        """Walk through a tile that is too large for local memory, in smaller ones."""
        return self._cores._visit(self._space, tiling.steps(self._spans, _tile_shape(self.shape, size)))

    def index(self, axis: int) -> np.ndarray:
        """Each element's position along an axis of the whole shape. It broadcasts against a loaded tile."""
        axis = range(len(self.shape))[axis]
        start, cores, pitch, size = self._spans[axis]
        core = np.arange(self.cores) // math.prod([span.cores for span in self._spans[axis + 1 :]]) % cores
        positions = (start + core * pitch)[:, None] + np.arange(size)
        return positions.reshape(self.cores, *(size if d == axis else 1 for d in range(len(self.shape))))

    def local(self, shape: Sequence[int], dtype: Any, value: Any = 0) -> np.ndarray:
        """An array [cores, *shape] in local memory, to keep a result from one step to the next."""
        array = self._cores._reserve(self.cores, integers("local", [shape]), in_registers(numpy_dtype(dtype)))
        array[...] = value
        return array

    def load(self, buffer: XpuArray) -> np.ndarray:
        """Copy each core's tile of `buffer` to its local memory, and give them as [cores, *shape]."""
        wide, (window, copied, seen) = in_registers(_checked(buffer).dtype), self._window(buffer)
        array = self._read(window, copied).astype(wide, copy=False)
        return array if copied == seen else np.broadcast_to(array, (self.cores, *seen))

    def store(self, buffer: XpuArray, values: Any) -> None:
        """Round the values into local memory, and copy them from there to each core's tile of `buffer`."""
        window, shape = self._target(buffer)
        self._cores._dma.write(window, self._staged(values, shape, buffer.dtype))

    def copy(self, source: XpuArray, target: XpuArray) -> None:
        """Move elements of any dtype through local memory."""
        window, shape = self._target(target)
        if _checked(source).dtype != target.dtype:
            raise Fault(Status.INVALID_PARAMETER, f"cannot copy {source.dtype} to {target.dtype}; load and store it")
        data = self._read(*self._window(source)[:2], keep=False)
        self._cores._dma.write(window, np.broadcast_to(data, (self.cores, *shape)))

    def gather(self, buffer: XpuArray, index: Sequence[Any], mask: Any = None) -> np.ndarray:
        """Load `buffer[index]`, given positions for each of its axes. Where `mask` is false, it is 0."""
        wide = in_registers(_checked(buffer).dtype)
        array = self._cores._reserve(self.cores, self._broadcast(*index, mask), buffer.dtype)
        self._cores._dma.gather(buffer, index, mask, array)
        return array.astype(wide, copy=False)

    def scatter(self, buffer: XpuArray, index: Sequence[Any], values: Any, mask: Any = None, add: bool = False) -> None:
        """Store to `buffer[index]`, or add there atomically, where `mask` is true."""
        data = self._staged(values, self._broadcast(*index, values, mask), _checked(buffer).dtype)
        self._cores._dma.scatter(buffer, index, mask, data, add)

    def _broadcast(self, *arrays: Any) -> Shape:
        return np.broadcast_shapes((self.cores, *[1] * len(self.shape)), *map(np.shape, arrays))[1:]

    def _read(self, window: XpuArray, shape: Shape, keep: bool = True) -> np.ndarray:
        array = self._cores._reserve(self.cores, shape, window.dtype, keep)
        self._cores._dma.read(window, array)
        return array

    def _staged(self, values: Any, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
        if getattr(values, "ndim", 0):  # a scalar is the host's work
            in_registers(values.dtype)
        array = self._cores._reserve(self.cores, shape, dtype, keep=False)
        array[...] = values
        return array

    def _target(self, buffer: XpuArray) -> tuple[XpuArray, Shape]:
        window, copied, seen = self._window(_checked(buffer))
        if copied != seen or any(n > 1 and not s for n, s in zip(window.shape, window.strides, strict=True)):
            raise Fault(Status.INVALID_PARAMETER, f"several cores or elements would write one place of {buffer}")
        return window, seen

    def _window(self, buffer: XpuArray) -> tuple[XpuArray, Shape, Shape]:
        """All cores' tiles as one buffer; the shape that a core copies; and that shape with repeats spelled out."""
        missing = len(self._space) - buffer.ndim
        if missing < 0:
            raise Fault(Status.INVALID_PARAMETER, f"{buffer} has more axes than the tiled shape {list(self._space)}")
        sizes, strides = (1,) * missing + buffer.shape, (0,) * missing + buffer.strides
        offset, across, pitches, copied, seen = 0, [], [], [], []
        for span, whole, size, stride in zip(self._spans, self._space, sizes, strides, strict=True):
            if size not in (1, whole) and span.size != whole:
                raise Fault(Status.INVALID_PARAMETER, f"{buffer} does not fit the tiled shape {list(self._space)}")
            stride = stride if size > 1 else 0
            seen.append(span.size if size == whole else size)
            copied.append(seen[-1] if stride else min(1, seen[-1]))
            offset += span.start * stride
            if span.cores > 1:
                across.append(span.cores)
                pitches.append(span.pitch * stride)
        return buffer.as_strided([*across, *copied], [*pitches, *strides], offset), tuple(copied), tuple(seen)


def _checked(buffer: Any) -> XpuArray:
    if not isinstance(buffer, XpuArray):
        raise Fault(Status.INVALID_PARAMETER, f"expected an XPU buffer, got a {type(buffer).__name__}")
    return buffer

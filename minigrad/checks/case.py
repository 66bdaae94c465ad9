"""One call of an op, kept on the host: it can be made on any device, in any layout, and in smaller sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes, pytree
from minigrad.core import Device, Tensor
from minigrad.memory.copying import from_data

LONG_AXIS, MOST_ELEMENTS = 4099, 1 << 20

# Each layout is a pair: the array to store, and the view of it that shows the original values. A kernel that ignores
# strides reads wrong numbers from such a view. It stays inside the stored array, so it fails without crashing.
LAYOUTS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], Callable[[Tensor], Tensor]]] = {
    "contiguous": (lambda a: a, lambda x: x),
    "transposed": (lambda a: a.T, lambda x: x.T),
    "sliced": (lambda a: np.stack([np.zeros_like(a), a], -1), lambda x: x[..., 1]),
    "reversed": (lambda a: np.stack([np.flip(a), np.zeros_like(a)]), lambda x: x[0].flip(*range(x.ndim - 1))),
    "broadcast": (lambda a: a, lambda x: x[:1].expand(x.shape) if x.ndim else x),
}


class Case(NamedTuple):
    function: Callable[..., Any]
    tree: pytree.TreeDef
    arrays: list[np.ndarray]  # for the tensors among the arguments
    varying: list[int]  # which of them get a gradient

    def call(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = pytree.unflatten(self.tree, tensors)
        return pytree.flatten(self.function(*args, **kwargs), Tensor)[1]

    def on(self, device: Device, layout: str = "contiguous") -> list[Tensor]:
        """The inputs, as they are stored on a device. In any other layout than the default, call with their `views`."""
        return [from_data(LAYOUTS[layout][0](a), None, device) for a in self.arrays]

    def views(self, stored: list[Tensor], layout: str) -> list[Tensor]:
        """Integers are never broadcast, because indices may have to differ."""
        pairs = zip(stored, self.arrays, strict=True)
        return [x if layout == "broadcast" and a.dtype.kind in "iu" else LAYOUTS[layout][1](x) for x, a in pairs]

    def repeating(self) -> Case:
        """With the values that the "broadcast" layout shows."""
        arrays = [a if a.dtype.kind in "iu" or not a.ndim else np.broadcast_to(a[:1], a.shape) for a in self.arrays]
        return self._replace(arrays=arrays)

    def widened(self, dtype: Any) -> Case:
        wide = [np.promote_types(readable(a).dtype, dtype) if is_float(a) else a.dtype for a in self.arrays]
        return self._replace(arrays=[*map(np.ndarray.astype, self.arrays, wide)])

    def _by_size(self) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """The axes of each size above 1, which probably belong together."""
        axes = [(i, axis) for i, a in enumerate(self.arrays) for axis in range(a.ndim) if a.shape[axis] > 1]
        for size in sorted({self.arrays[i].shape[axis] for i, axis in axes}, reverse=True):
            yield size, [(i, axis) for i, axis in axes if self.arrays[i].shape[axis] == size]

    def larger(self) -> Iterator[Case]:
        """Cases with an axis that is longer than any tile or block, and that threads cannot share evenly.

        They ask for no gradients, which repeated data makes too sensitive to rounding.
        """
        for size, alike in self._by_size():
            length = LONG_AXIS + (size + LONG_AXIS) % 2  # even, if it was
            grown = [a.size * (length / size) ** sum(i == at for at, _ in alike) for i, a in enumerate(self.arrays)]
            if size < LONG_AXIS and sum(grown) <= MOST_ELEMENTS:
                arrays = [*self.arrays]
                for i, axis in alike:
                    arrays[i] = arrays[i].take(np.arange(length) % size, axis)
                yield self._replace(arrays=arrays, varying=[])

    def smaller(self) -> Iterator[Case]:
        for size, alike in self._by_size():
            from_end = sorted({axis - self.arrays[i].ndim for i, axis in alike})
            groups = [alike, *([(i, a) for i, a in alike if a - self.arrays[i].ndim == end] for end in from_end)]
            for group in dict.fromkeys(map(tuple, [*groups, *([each] for each in alike)])):
                for start, stop in dict.fromkeys([(0, size // 2), (size // 2, size), (0, size - 1), (1, size)]):
                    arrays = [*self.arrays]
                    for i, axis in group:
                        arrays[i] = arrays[i][(slice(None),) * axis + (slice(start, stop),)]
                    yield self._replace(arrays=arrays)

    def __str__(self) -> str:
        def shown(a: np.ndarray) -> _Shown:
            values = np.array2string(readable(a), separator=", ", threshold=40, precision=5, max_line_width=10**6)
            return _Shown(f"{a.dtype}{list(a.shape)} {' '.join(values.split())}")

        args, kwargs = pytree.unflatten(self.tree, [*map(shown, self.arrays)])
        named = [*((f"argument {i}", x) for i, x in enumerate(args)), *kwargs.items()]
        return "\n".join(f"  {name} = {value!r}" for name, value in named)


class _Shown(str):
    __repr__ = str.__str__


def is_float(a: np.ndarray) -> bool:
    return any(a.dtype == dtype.numpy for dtype in dtypes.FLOATS)


def readable(a: np.ndarray) -> np.ndarray:
    """In a type that NumPy prints and computes with, and that holds the values exactly."""
    return a.astype(np.float32) if is_float(a) and a.itemsize == 2 else a

"""One call of an op, kept on the host: it can be made on any device, in any layout, and in smaller sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler import pytree
from minigrad.core import dtypes
from minigrad.core.device import Device
from minigrad.core.tensor import Tensor, from_data

# What to store, and the view of it that has the values. The gaps hold other numbers, so reading them shows.
LAYOUTS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], Callable[[Tensor, tuple[int, ...]], Tensor]]] = {
    "contiguous": (lambda a: a, lambda x, shape: x),
    "transposed": (lambda a: a.T, lambda x, shape: x.T),
    "sliced": (lambda a: np.stack([np.zeros_like(a), a], -1), lambda x, shape: x[..., 1]),
    "reversed": (np.flip, lambda x, shape: x.flip(*range(x.ndim))),
    "broadcast": (lambda a: a[:1] if a.ndim else a, lambda x, shape: x.expand(shape)),
}


class Case(NamedTuple):
    function: Callable[..., Any]
    tree: pytree.Tree
    arrays: list[np.ndarray]  # for the tensors among the arguments
    varying: list[int]  # which of them get a gradient

    def call(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = pytree.rebuild(self.tree, tensors)
        return pytree.flatten(self.function(*args, **kwargs))[1]

    def on(self, device: Device, layout: str = "contiguous") -> Stored:
        """Only floats are broadcast, because indices may have to differ."""
        layouts = ["contiguous" if layout == "broadcast" and a.dtype.kind in "iu" else layout for a in self.arrays]
        tensors = [from_data(LAYOUTS[each][0](a), None, device) for a, each in zip(self.arrays, layouts, strict=True)]
        return Stored(tensors, layouts, [a.shape for a in self.arrays])

    def with_arrays(self, arrays: list[np.ndarray]) -> Case:
        return self._replace(arrays=arrays)

    def repeating(self) -> Case:
        """With the values that the "broadcast" layout can hold."""
        flat = [a if a.dtype.kind in "iu" or not a.ndim else np.broadcast_to(a[:1], a.shape) for a in self.arrays]
        return self.with_arrays(flat)

    def in_float64(self) -> Case:
        floats = {dtype.numpy for dtype in dtypes.FLOATS}
        return self.with_arrays([a.astype(np.float64) if a.dtype in floats else a for a in self.arrays])

    def smaller(self) -> Iterator[Case]:
        """Cases with less data. Axes of one size are cut together first, since they probably belong together."""
        axes = [(i, axis) for i, a in enumerate(self.arrays) for axis in range(a.ndim) if a.shape[axis] > 1]
        for size in sorted({self.arrays[i].shape[axis] for i, axis in axes}, reverse=True):
            alike = [(i, axis) for i, axis in axes if self.arrays[i].shape[axis] == size]
            from_end = sorted({axis - self.arrays[i].ndim for i, axis in alike})
            groups = [alike, *([(i, a) for i, a in alike if a - self.arrays[i].ndim == end] for end in from_end)]
            for group in dict.fromkeys(map(tuple, [*groups, *([each] for each in alike)])):
                for start, stop in dict.fromkeys([(0, size // 2), (size // 2, size), (0, size - 1), (1, size)]):
                    arrays = [*self.arrays]
                    for i, axis in group:
                        arrays[i] = arrays[i][(slice(None),) * axis + (slice(start, stop),)]
                    yield self.with_arrays(arrays)

    def __str__(self) -> str:
        def shown(a: np.ndarray) -> _Shown:
            values = np.array2string(readable(a), separator=", ", threshold=40, precision=5, max_line_width=10**6)
            return _Shown(f"{a.dtype}{list(a.shape)} {' '.join(values.split())}")

        args, kwargs = pytree.rebuild(self.tree, [*map(shown, self.arrays)])
        named = [*((f"argument {i}", x) for i, x in enumerate(args)), *kwargs.items()]
        return "\n".join(f"  {name} = {value!r}" for name, value in named)


class _Shown(str):
    __repr__ = str.__str__


class Stored(NamedTuple):
    tensors: list[Tensor]
    layouts: list[str]
    shapes: list[tuple[int, ...]]

    def views(self) -> list[Tensor]:
        return [LAYOUTS[layout][1](x, shape) for x, layout, shape in zip(*self, strict=True)]


def readable(a: np.ndarray) -> np.ndarray:
    """In a type that NumPy prints and computes with, and that holds the values exactly."""
    return a.astype(np.float32) if dtypes.from_numpy(a.dtype) in dtypes.HALVES else a

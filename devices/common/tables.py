"""Fused kernels that run on a table of arrays: a column for each input, and a row for each call of the function.

The kernels are built for arrays of any size. A training loop brings the same weights at every step, and its new
gradients usually lie where the last ones did. So Columns are remembered, with the launches that were prepared for them.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.base import Meta, Shape, dtypes
from minigrad.compiler import Batch
from minigrad.compiler.graph import Update
from minigrad.core import Device, Switch, Tensor, Value

ALIGNMENTS = {"cpu": 1, "cuda": 16}  # for each device that has such kernels, in bytes. Only CUDA loads whole vectors.
NUMBER_BYTES = 16  # the room for a temporary number
ANY_SIZE = 1 << 32  # the size that is traced, so that positions get 64 bits

#: By the id of the first array and their number: weak references to the arrays, and their Column.
_known: dict[tuple[int, int], tuple[list[Any], Column]] = {}


def is_readable(array: Any, device: Device) -> bool:
    """Can a kernel take the array as it lies?"""
    return array.flags.c_contiguous and not device.backend().address(array) % ALIGNMENTS[device.type]


class Column:
    """Where some arrays lie, and what they hold. It does not keep them alive."""

    def __init__(self, starts: Shape, shapes: tuple[Shape, ...], types: tuple[Any, ...], device: Device) -> None:
        self.starts, self.shapes, self.sizes = np.array(starts), shapes, np.array([*map(math.prod, shapes)])
        self.dtypes = [*map(dtypes.from_numpy, dict.fromkeys(types))]  # each comes once
        self.stand_in = Meta((ANY_SIZE,) if any(shapes) else (), self.dtypes[0], device)
        self.prepared: dict[Any, Any] = {}  # for its users

    @staticmethod
    def of(arrays: Sequence[Any], device: Device) -> Column | None:
        """None unless each `is_readable`."""
        known = _known.get(key := (id(arrays[0]), len(arrays)))
        if known is not None and all(map(operator.is_, map(operator.call, known[0]), arrays)):
            return known[1]
        starts = tuple(map(device.backend().address, arrays))
        if math.gcd(*starts) % ALIGNMENTS[device.type] or not all([x.flags.c_contiguous for x in arrays]):  # noqa: C419
            return None
        column = _recent(starts, tuple([x.shape for x in arrays]), tuple([x.dtype for x in arrays]), device)
        first = weakref.ref(arrays[0], lambda _, forget=_known.pop: forget(key, None))  # type: ignore[misc]
        _known[key] = [first, *map(weakref.ref, arrays[1:])], column
        return column


_recent = functools.lru_cache(16)(Column)


class TableKernels:
    """A function that writes some of its tensors, fused. The inputs are those, then the settings that are arguments."""

    def __init__(self, scheduled: Any, inputs: list[Any], written: list[int]) -> None:
        self.written, self._device = written, inputs[0].meta.device
        kernels = scheduled.kernels
        numbers = {scheduled.inputs[var]: i for i, var in enumerate(inputs)}
        slots = [[numbers.setdefault(x.reuses or x, len(numbers)) for x in kernel.buffers] for kernel in kernels]
        # Any other buffer holds one number for each row, such as Adam's bias correction.
        self._temporaries = len(numbers) - len(inputs)
        assert not any(buffer.meta.numel > 1 for buffer, i in numbers.items() if i >= len(inputs))
        # For each kernel: which columns of the whole table it gets. The last two hold ones, and the sizes.
        self._picks = [[*x, -1 if kernel.program.axes[0] > 1 else -2] for x, kernel in zip(slots, kernels, strict=True)]
        steps = (each for kernel in kernels for each in kernel.program.instructions if each.slot >= 0)
        self.launches, self.bytes_an_element = len(kernels), sum(x.dtype.itemsize for x in steps if any(x.strides))
        self._prepare = self._device.backend().build_for_tables(kernels)

    @staticmethod
    def of(function: Callable[..., Any], metas: Sequence[Meta], settings: dict[str, Any]) -> TableKernels | None:
        """Trace and build. A setting that is an argument is given as its Meta. None if not all of it fuses."""
        from minigrad.compiler.passes import drop_identities, open_composites, share_subexpressions
        from minigrad.compiler.schedule import schedule  # these are imported at their first use
        from minigrad.jit.tracing.capture import graph_of

        tensors = [Tensor._of(Value(None, meta), None) for meta in metas]
        arguments = {key: _Argument._of(Value(None, x), None) for key, x in settings.items() if type(x) is Meta}

        def call() -> list[Tensor]:
            function(*tensors, **settings | arguments)
            return tensors

        with Switch(grad=False, autocast=(), interceptors=()):
            graph = graph_of(call, [*tensors, *arguments.values()])
        written = [i for i, var in enumerate(graph.outputs) if var is not graph.inputs[i]]
        updates = tuple(Update(graph.inputs[i], place) for place, i in enumerate(written))
        graph = graph._replace(outputs=[graph.outputs[i] for i in written], updates=updates)
        scheduled = schedule(graph, passes=[open_composites, drop_identities, share_subexpressions])
        fuses = all(isinstance(launch, Batch) for launch in scheduled.launches)
        return TableKernels(scheduled, graph.inputs, written) if fuses else None

    def prepare(self, addresses: Sequence[Any], sizes: np.ndarray) -> Callable[[], None]:
        """What launches the kernels. `addresses` has, for each input, the address in each row or one for all rows."""
        table = np.empty((len(addresses) + self._temporaries + 2, len(sizes)), np.int64)
        for i, column in enumerate(addresses):
            table[i] = column
        table[-2], table[-1], scratch = 1, sizes, None
        if self._temporaries:
            scratch = self._device.empty((self._temporaries * len(sizes) * NUMBER_BYTES,), dtypes.uint8)
            start = self._device.backend().address(scratch)
            table[len(addresses) : -2] = np.arange(start, start + scratch.size, NUMBER_BYTES).reshape(-1, len(sizes))
        launch = self._prepare([table[pick].T.copy() for pick in self._picks])
        return lambda kept=scratch: launch()  # type: ignore[misc]


class _Argument(Tensor):
    """Stands for a setting. A float is an argument only if it is not 0, so code may ask `if decay:`."""

    def __bool__(self) -> bool:
        return True

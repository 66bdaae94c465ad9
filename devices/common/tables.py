"""Fused kernels that run on a table of arrays: a column for each input, and a row for each call of the function.

The kernels are built for arrays of any size. A training loop brings the same arrays at every step, so a Column is
remembered for as long as its arrays live, and so are the launches that were prepared for it.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.base import Meta, dtypes
from minigrad.compiler import Batch
from minigrad.compiler.graph import Update
from minigrad.core import Device, Switch, Tensor, Value

ALIGNMENTS = {"cpu": 1, "cuda": 16}  # for each device that has such kernels, in bytes. Only CUDA loads whole vectors.
NUMBER_BYTES = 16  # the room for a temporary number
ANY_SIZE = 1 << 32  # the size that is traced, so that positions get 64 bits

_columns: dict[tuple[int, int], Column] = {}  # by the id of the first array, and their number


def is_readable(array: Any, device: Device) -> bool:
    """Can a kernel take the array as it lies?"""
    return array.flags.c_contiguous and not device.backend().address(array) % ALIGNMENTS[device.type]


class Column:
    """Where some arrays lie, and what they hold. It does not keep them alive."""

    def __init__(self, arrays: Sequence[Any], device: Device) -> None:
        self.starts = np.array([*map(device.backend().address, arrays)])
        self.shapes, self.sizes = [x.shape for x in arrays], np.array([x.size for x in arrays])
        self.dtypes = [*map(dtypes.from_numpy, dict.fromkeys([x.dtype for x in arrays]))]  # each comes once
        self.stand_in = Meta((ANY_SIZE,) if any(self.shapes) else (), self.dtypes[0], device)
        self.prepared: dict[Any, Any] = {}  # for its users
        self._arrays = [*map(weakref.ref, arrays)]

    @staticmethod
    def of(arrays: Sequence[Any], device: Device) -> Column | None:
        """None unless each `is_readable`."""
        known = _columns.get(key := (id(arrays[0]), len(arrays)))
        if known is not None and all(map(operator.is_, map(operator.call, known._arrays), arrays)):
            return known
        column = Column(arrays, device)
        if (column.starts % ALIGNMENTS[device.type]).any() or not all([x.flags.c_contiguous for x in arrays]):  # noqa: C419
            return None
        column._arrays[0] = weakref.ref(arrays[0], lambda _, forget=_columns.pop: forget(key, None))  # type: ignore[misc]
        _columns[key] = column
        return column


class TableKernels:
    """A function that writes some of its tensors, fused. The inputs are those, then the settings that are arguments."""

    def __init__(self, scheduled: Any, inputs: list[Any], written: list[int]) -> None:
        self.written, self._device = written, inputs[0].meta.device
        kernels = [kernel for batch in scheduled.launches for kernel in batch.kernels]
        numbers = {scheduled.inputs[var]: i for i, var in enumerate(inputs)}
        slots = [[numbers.setdefault(x.reuses or x, len(numbers)) for x in kernel.buffers] for kernel in kernels]
        # Any other buffer holds one number for each row, such as Adam's bias correction.
        self._temporaries = len(numbers) - len(inputs)
        assert not any(buffer.meta.numel > 1 for buffer, i in numbers.items() if i >= len(inputs))
        # For each kernel: which columns of the whole table it gets. The last two hold ones, and the sizes.
        self._picks = [[*x, -1 if kernel.program.axes[0] > 1 else -2] for x, kernel in zip(slots, kernels, strict=True)]
        steps = (each for kernel in kernels for each in kernel.program.instructions if each.slot >= 0)
        self.launches, self.bytes_an_element = len(kernels), sum(x.dtype.itemsize for x in steps if any(x.strides))
        self._prepare = self._device.backend().build_for_tables([kernel.program for kernel in kernels])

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

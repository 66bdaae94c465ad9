"""Multi-tensor kernels: the same elementwise Tensor code on many tensors, in place and in a few launches.

Clipping is `gradient.copy_(gradient * scale)` for each of a hundred gradients. Op by op, the host spends far longer on
that than the device does. Here the code is traced and fused once, for tensors of any size. A call then only fills in a
table, with a row of addresses and a size for each tensor. So neither another model, nor another choice of tensors, nor
another value of a number compiles anything.

Generated code rounds as the ops do one by one, so a caller may take either way at any step, and gets the same bits.
"""

import functools
import itertools
import math
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minigrad.base import Meta, dtypes
from minigrad.compiler import Batch
from minigrad.compiler.graph import Update
from minigrad.core import OPS, Cell, Device, Switch, Tensor, Value, modes
from minigrad.devices.kernels.generated import ALIGNMENT, LEAST_ELEMENTS, can_replace_parts
from minigrad.jit import threads
from minigrad.jit.originals import replaced_methods
from minigrad.memory.static import claim_in_place
from minigrad.plugins import Profiler
from minigrad.plugins.profile import Row, count

ANY_SIZE = 1 << 32  # the size that is traced, so that positions get 64 bits
MANY_TENSORS = 16  # on the CPU, a call with fewer tensors and few elements does not wait for the C compiler,
PATIENCE = 1000  # until calls of its kind have had this many tensors, which takes about as long as compiling
REMEMBERED = 256  # kinds of call

_built: dict[Hashable, "Kernels | None"] = {}
_waited: Counter[Hashable] = Counter()
_cell_of, _view_of, _backing_of = map(operator.attrgetter, ("_cell", "_view", "backing"))
_meta_of, _data_of, _is_contiguous = map(operator.attrgetter, ("value.meta", "value.data", "flags.c_contiguous"))


def for_each(function: Callable[..., Any], *columns: list[Tensor], **settings: Any) -> None:
    """`function(*row, **settings)` for each row of the columns, `at_once` where that is possible."""
    for rows in by_kind(columns[0]):
        chosen = [[column[i] for i in rows] for column in columns]
        if not at_once(function.__name__.strip("_"), function, function, chosen, settings):
            for row in zip(*chosen, strict=True):
                function(*row, **settings)


def by_kind(tensors: list[Tensor]) -> list[list[int]]:
    """The tensors' positions, in a list for each dtype and device."""
    kinds = defaultdict(list)
    for i, x in enumerate(tensors):
        _, dtype, device = x._cell.value.meta
        kinds[dtype, device.type].append(i)
    return [*kinds.values()]


def at_once(
    name: str, kind: Hashable, function: Callable[..., Any], columns: list[list[Tensor]], settings: dict[str, Any]
) -> bool:
    """Do what `function(*row, **settings)` would do for each row, off the tape. Returns False if the caller has to.

    `function` is the library's own elementwise code, which writes to its tensors and does nothing else. Calls of one
    `kind` have the same code. A column's tensors have the shapes of the first column's, or else are all 0-d.
    A setting that is a 0-d tensor or a float other than 0 is an argument of the kernels. Any other is compiled in.
    """
    device, profiler = columns[0][0].device, modes.interceptors and Profiler.current()
    if device.type not in ("cpu", "cuda") or len(modes.interceptors) > bool(profiler) or modes.disabled:
        return False
    shared = [x for x in settings.values() if isinstance(x, Tensor)]
    cells = [[*map(_cell_of, column)] for column in columns]
    if not _are_plain([*itertools.chain(*columns, shared)], device) or any(x.ndim for x in shared):
        return False
    shapes = [meta.shape for meta in map(_meta_of, cells[0])]
    if None in (metas := [_stand_in(column, shapes) for column in cells]) or replaced_methods():
        return False

    meta_of_number = Meta((), dtypes.widened(columns[0][0].dtype), device)
    numbers = {key: x for key, x in settings.items() if type(x) is float and x}
    traced = {key: x.meta if isinstance(x, Tensor) else x for key, x in settings.items()}
    traced |= dict.fromkeys(numbers, meta_of_number)
    key, sizes = (kind, modes.kernel_generation, *metas, *traced.items()), [*map(math.prod, shapes)]
    is_large = device.type != "cpu" or len(sizes) >= MANY_TENSORS or sum(sizes) >= LEAST_ELEMENTS
    if not is_large and (profiler or not _has_waited(key, len(sizes))):  # a profile shows the same at every step
        return False
    if key not in _built:
        if len(_built) >= REMEMBERED:
            _built.clear()
        _built[key] = Kernels.of(function, metas, traced) if _is_built_in(device) else None
    if (kernels := _built.get(key)) is None:
        return False

    held = _on_device(tuple(numbers.values()), meta_of_number)
    places = dict(zip(numbers, itertools.count(device.backend().address(held), held.itemsize), strict=False))
    with threads.plan_lock:
        _make_writable([cell for i in kernels.written for cell in cells[i]], device)
        places |= {key: _addresses([x._cell], device)[0] for key, x in settings.items() if isinstance(x, Tensor)}
        addresses = [*(_addresses(column, device) for column in cells), *(places[x] for x in traced if x in places)]
        if profiler:
            kernels.profile(name, addresses, sizes)
        else:
            kernels.launch(addresses, sizes)
    return True


def _are_plain(tensors: list[Tensor], device: Device) -> bool:
    """Has each its own Cell, with computed data that lives nowhere else, and methods that are the library's?"""
    cells = [*map(_cell_of, tensors)]
    if any(map(_view_of, tensors)) or any(map(_backing_of, cells)) or len({*cells}) < len(cells):
        return False
    is_own = all(kind.__module__.startswith("minigrad.") for kind in {*map(type, tensors)})
    return is_own and {*map(type, map(_data_of, cells))} == {device.xp.ndarray}


def _stand_in(column: list[Cell], shapes: list[Any]) -> Meta | None:
    """What is traced for a column. None if its tensors differ in dtype, or fit neither the `shapes` nor a number."""
    own, types, (device, *_) = zip(*map(_meta_of, column), strict=True)
    if len({*types}) > 1 or (any(own) and [*own] != shapes):
        return None
    return Meta((ANY_SIZE,) if any(own) else (), types[0], device)


def _has_waited(key: Hashable, tensors: int) -> bool:
    if len(_waited) >= REMEMBERED:
        _waited.clear()
    _waited[key] += tensors
    return _waited[key] > PATIENCE or key in _built


def _is_built_in(device: Device) -> bool:
    """Has the device a compiler, and has the user left alone the ops that the kernels would stand for?"""
    ops = ("adam", "clip", "expand", "full")
    modules = [getattr(kernel.run, "__module__", "") for op in ops for kernel in device.kernels.get(op, ())]
    is_own = all(OPS[op].built_in for op in ops) and all(str(x).startswith(__package__) for x in modules)
    return is_own and can_replace_parts(device) is True and device.backend().usable()


@functools.lru_cache(64)
def _on_device(numbers: tuple[float, ...], meta: Meta) -> Any:
    return meta.device.from_numpy(np.array([dtypes.scalar(x, meta.dtype) for x in numbers], meta.dtype.numpy))


def _addresses(cells: list[Cell], device: Device) -> list[int]:
    """Where each one's data starts. Data that a kernel cannot read as it lies is moved first."""
    address = device.backend().address
    found = [*map(address, map(_data_of, cells))]
    if functools.reduce(operator.or_, found) % ALIGNMENT or not all(map(_is_contiguous, map(_data_of, cells))):
        for i, value in enumerate(cell.value for cell in cells):
            if found[i] % ALIGNMENT or not _is_contiguous(value.data):
                value.data, value.static = device.copy(value.data), None
            found[i] = address(value.data)
    return found


def _make_writable(cells: list[Cell], device: Device) -> None:
    """Give each cell a Value that nothing else can see. Where something does see the present one, that is a copy."""
    seen = defaultdict(list)
    for cell in itertools.filterfalse(claim_in_place, cells):
        seen[cell.value.meta.dtype].append(cell)
    for dtype, old in seen.items():
        new = [Value(device.empty(meta.shape, dtype), meta) for meta in map(_meta_of, old)]
        addresses = [[device.backend().address(value.data) for value in new], _addresses(old, device)]
        _copier(dtype, device).launch(addresses, [value.data.size for value in new])
        for cell, value in zip(old, new, strict=True):
            cell.value = value


@functools.cache
def _copier(dtype: dtypes.DType, device: Device) -> Any:
    return Kernels.of(Tensor.copy_, [Meta((ANY_SIZE,), dtype, device)] * 2, {})


class Kernels:
    """A function, fused for tensors of any size. Its inputs are its tensors, then the settings that are arguments."""

    def __init__(self, scheduled: Any, inputs: list[Any], written: list[int]) -> None:
        self.written, self._device = written, inputs[0].meta.device
        kernels = [kernel for batch in scheduled.launches for kernel in batch.kernels]
        numbers = {scheduled.inputs[var]: i for i, var in enumerate(inputs)}
        # Any other buffer holds one number for each row, such as Adam's bias correction.
        self._slots = [[numbers.setdefault(x.reuses or x, len(numbers)) for x in kernel.buffers] for kernel in kernels]
        self._temporaries = len(numbers) - len(inputs)
        assert not any(buffer.meta.numel > 1 for buffer, i in numbers.items() if i >= len(inputs))
        self._is_sized = [kernel.program.axes[0] > 1 for kernel in kernels]
        steps = (each for kernel in kernels for each in kernel.program.instructions if each.slot >= 0)
        self._bytes_an_element = sum(each.dtype.itemsize for each in steps if any(each.strides))
        self._start = self._device.backend().build_for_tables([kernel.program for kernel in kernels])

    @staticmethod
    def of(function: Callable[..., Any], metas: Sequence[Any], settings: dict[str, Any]) -> "Kernels | None":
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
        return Kernels(scheduled, graph.inputs, written) if fuses else None

    def launch(self, addresses: Sequence[Any], sizes: Sequence[int]) -> None:
        """`addresses` has, for each input, the address in each row or one for all rows."""
        rows = len(sizes)
        table = np.empty((len(addresses) + self._temporaries + 2, rows), np.int64)
        for i, column in enumerate(addresses):
            table[i] = column
        if self._temporaries:
            scratch = self._device.empty((self._temporaries * rows * ALIGNMENT,), dtypes.uint8)
            start = self._device.backend().address(scratch)
            table[len(addresses) : -2] = np.arange(start, start + scratch.size, ALIGNMENT).reshape(-1, rows)
        table[-2], table[-1] = 1, sizes
        self._start(
            [table[[*slots, -1 if sized else -2]].T for slots, sized in zip(self._slots, self._is_sized, strict=True)]
        )

    def profile(self, name: str, addresses: Sequence[Any], sizes: Sequence[int]) -> None:
        """`launch`, counted by the profiles that are open."""
        self._device.synchronize()
        start = time.perf_counter()
        self.launch(addresses, sizes)
        self._device.synchronize()
        row = Row(len(self._slots), self._bytes_an_element * sum(sizes), time.perf_counter() - start)
        count(f"{name} (multi-tensor)", row, self._device.type, start)


class _Argument(Tensor):
    """Stands for a setting. A float is an argument only if it is not 0, so code may ask `if decay:`."""

    def __bool__(self) -> bool:
        return True

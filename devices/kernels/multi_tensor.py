"""Multi-tensor kernels: the same elementwise Tensor code on many tensors, in place and in a few launches.

Clipping is `gradient.copy_(gradient * scale)` for each of a hundred gradients. Op by op, the host spends far longer on
that than the device does. Here the code is traced and fused once, for tensors of any size. A call then only fills in a
table, with a row of addresses and a size for each tensor. So neither another model, nor another choice of tensors, nor
another value of a number compiles anything.

Generated code rounds as the ops do one by one, so a caller may take either way at any step, and gets the same bits.
"""

import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from minigrad.base import Meta, dtypes
from minigrad.core import Cell, Device, Tensor, Value, modes
from minigrad.devices.common.tables import ALIGNMENTS, ANY_SIZE, Column, TableKernels, is_readable
from minigrad.devices.kernels import parts
from minigrad.devices.kernels.generated import LEAST_ELEMENTS, PARTS
from minigrad.jit.originals import replaced_methods
from minigrad.memory import readers
from minigrad.memory.static import StaticBuffer, claim_unseen
from minigrad.plugins import Profiler
from minigrad.plugins.profile import Row, count

MANY_TENSORS = 16  # on the CPU, a call with fewer tensors and few elements does not wait for the C compiler,
PATIENCE = 1000  # until calls of its name have had this many tensors, which takes about as long as compiling
REMEMBERED = 256  # kinds of call

_PARTS = PARTS | {"adam", "clip", "expand", "full"}  # the ops that the kernels stand for
_built: dict[Hashable, TableKernels | None] = {}
_waited: Counter[str] = Counter()


def for_each(function: Callable[..., Any], *columns: list[Tensor], **settings: Any) -> None:
    """`function(*row, **settings)` for each row of the columns, `at_once` where that is possible."""
    for rows in by_kind(columns[0]):
        chosen = [[column[i] for i in rows] for column in columns]
        if not at_once(function.__name__.strip("_"), function, function, chosen, settings):
            for row in zip(*chosen, strict=True):
                function(*row, **settings)
            if not modes.interceptors and chosen[0][0].device.type == "cpu":
                # `fill_` may leave a broadcast.
                _make_row_major(x._cell for x in chosen[0] if _are_plain([x], x.device))


def by_kind(tensors: list[Tensor]) -> list[list[int]]:
    """The tensors' positions, in a list for each dtype and device."""
    kinds = defaultdict(list)
    for i, x in enumerate(tensors):
        _, dtype, device = x._cell.value.meta
        kinds[dtype, device.type].append(i)
    return [*kinds.values()]


def at_once(
    name: str, kind: object, function: Callable[..., Any], columns: list[list[Tensor]], settings: dict[str, Any]
) -> bool:
    """Do what `function(*row, **settings)` would do for each row, off the tape. Returns False if the caller has to.

    `function` is the library's own elementwise code, which writes to its tensors and does nothing else. Calls of one
    `kind` have the same code. A column's tensors have the shapes of the first column's, or else are all 0-d.
    A setting that is a 0-d tensor or a float other than 0 is an argument of the kernels. Any other is compiled in.
    """
    device = columns[0][0].device
    if device.type not in ALIGNMENTS or wants_each_op() or modes.disabled:
        return False
    shared = {key: x for key, x in settings.items() if isinstance(x, Tensor)}
    numbers = {key: x for key, x in settings.items() if type(x) is float and x}
    with readers.plan_lock:
        if replaced_methods() or not _are_plain([*itertools.chain(*columns, shared.values())], device):
            return False
        cells = [[x._cell for x in column] for column in columns]
        if device.type == "cpu" and not _has_earned(name, columns[0]):
            _make_row_major(itertools.chain(*cells))
            return False
        first, *_ = found = [_column(each, device) for each in cells]
        fits = all(len(x.dtypes) == 1 and (x.shapes == first.shapes or not x.stand_in.shape) for x in found)
        if not fits or any(x.ndim for x in shared.values()):
            return False
        number = Meta((), dtypes.widened(first.stand_in.dtype), device)
        traced = settings | {key: x.meta for key, x in shared.items()} | dict.fromkeys(numbers, number)
        if (kernels := _kernels_for(kind, function, found, traced)) is None:
            return False
        address, held = device.backend().address, _on_device(tuple(numbers.values()), number)
        places = dict(zip(numbers, itertools.count(address(held), held.itemsize), strict=False))
        shared_arrays = {key: x._cell.value.data for key, x in shared.items()}  # kept alive until the launch
        places |= {key: address(array) for key, array in shared_arrays.items()}
        arguments = [places[key] for key in traced if key in places]
        written = [cell for i in kernels.written for cell in cells[i]]
        arrivals = readers.arrivals
        if readers.is_alone():
            if seen := claim_unseen(written):
                _part_from_holders(seen, device)
                found = [_column(each, device) for each in cells]
            with readers.arrival_lock:
                if readers.is_alone() and readers.arrivals == arrivals:  # a short-lived thread may have kept a Value
                    _launch(name, kernels, found, arguments)
                    return True
        # Another thread could read the tensors. So they move into StaticBuffers, whose readers wait for `plan_lock`.
        _part_from_holders(written, device, into_static=True)
        _launch(name, kernels, [_column(each, device) for each in cells], arguments)
    return True


def wants_each_op() -> bool:
    """Does something want to see each op? A profile does not: it is told of the launches."""
    return any(type(x) is not Profiler for x in modes.interceptors)


def set_number(x: Tensor, number: float) -> None:
    """`x.fill_(number)` for a 0-d setting. If it stays where it lies, so do the tables that point at it."""
    if not modes.interceptors and x.device.type in ALIGNMENTS:
        dtypes.check_fits("fill_", number, x.dtype)
        with readers.plan_lock, readers.arrival_lock:
            if readers.is_alone() and _are_plain([x], x.device) and not claim_unseen([x._cell]):
                x._cell.value.data.fill(dtypes.scalar(number, x.dtype))
                return
    x.fill_(number)


def _has_earned(name: str, tensors: list[Tensor]) -> bool:
    """Is a call on the CPU worth the wait for the C compiler? A profile shows the same at each step."""
    if len(tensors) >= MANY_TENSORS or sum([x._cell.value.meta.numel for x in tensors]) >= LEAST_ELEMENTS:
        return True
    _waited[name] += len(tensors)
    return _waited[name] > PATIENCE and not modes.interceptors


def _are_plain(tensors: list[Tensor], device: Device) -> bool:
    """Has each its own Cell, with computed data that lives nowhere else, and methods that are the library's?"""
    array_type = device.xp.ndarray
    cells = {x._cell for x in tensors if not (x._view or x._cell.backing) and type(x._cell.value.data) is array_type}
    return len(cells) == len(tensors) and all(kind.__module__.startswith("minigrad.") for kind in {*map(type, tensors)})


def _column(cells: list[Cell], device: Device) -> Column:
    """Data that a kernel cannot read as it lies is moved first."""
    while (column := Column.of([cell.value.data for cell in cells], device)) is None:
        for value in (cell.value for cell in cells if not is_readable(cell.value.data, device)):
            value.data, value.static = device.copy(value.data), None
    return column


def _make_row_major(cells: Iterable[Cell]) -> None:
    """A call on the CPU leaves its arrays as the kernels would, because their order decides how later sums round."""
    for value in (cell.value for cell in cells if not cell.value.data.flags.c_contiguous):
        value.data, value.static = value.data.copy(), None


def _kernels_for(
    kind: object, function: Callable[..., Any], columns: list[Column], settings: dict[str, Any]
) -> TableKernels | None:
    metas = [x.stand_in for x in columns]
    if (key := (kind, modes.kernel_generation, *metas, *settings.items())) not in _built:
        if len(_built) >= REMEMBERED:
            _built.clear()
        device = metas[0].device
        can_build = parts.can_replace(device, _PARTS) is True and device.backend().usable()
        _built[key] = TableKernels.of(function, metas, settings) if can_build else None
    return _built[key]


@functools.lru_cache(64)
def _on_device(numbers: tuple[float, ...], meta: Meta) -> Any:
    return meta.device.from_numpy(np.array([dtypes.scalar(x, meta.dtype) for x in numbers], meta.dtype.numpy))


def _part_from_holders(cells: list[Cell], device: Device, into_static: bool = False) -> None:
    """Something else may see these cells' data. Give one of the two a copy, so that each cell's can be overwritten."""
    copied = defaultdict(list)
    for cell in cells:
        if type(static := cell.value.static) is StaticBuffer and cell.value.data is static.array:
            static.claim(cell)  # it stays where a compiled function reads it
        else:
            copied[cell.value.meta.dtype].append(cell)
    for dtype, old in copied.items():
        metas = [cell.value.meta for cell in old]
        if into_static:
            new = [static.add(Value(static.array, static.meta)) for static in map(StaticBuffer, metas)]
        else:
            new = [Value(device.empty(meta.shape, dtype), meta) for meta in metas]
        targets, sources = [device.backend().address(value.data) for value in new], _column(old, device)
        _copier(dtype, device).prepare([targets, sources.starts], sources.sizes)()
        for cell, value in zip(old, new, strict=True):
            cell.value = value


@functools.cache
def _copier(dtype: dtypes.DType, device: Device) -> Any:
    return TableKernels.of(Tensor.copy_, [Meta((ANY_SIZE,), dtype, device)] * 2, {})


def _launch(name: str, kernels: TableKernels, columns: list[Column], arguments: list[int]) -> None:
    """The last call's tables serve again if all lies where it did."""
    first, *others = columns
    before, launch = first.prepared.get(kernels, (None, None))
    if before != (now := [*others, *arguments]):
        launch = kernels.prepare([*(x.starts for x in columns), *arguments], first.sizes)
        first.prepared[kernels] = now, launch
    if not modes.interceptors:
        launch()
        return
    (device := first.stand_in.device).synchronize()
    start = time.perf_counter()
    launch()
    device.synchronize()
    row = Row(kernels.launches, kernels.bytes_an_element * int(first.sizes.sum()), time.perf_counter() - start)
    count(f"{name} (multi-tensor)", row, device.type, start)

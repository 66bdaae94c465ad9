"""A plan: a schedule with its memory allocated and its kernels built, ready to run again and again.

Every address is fixed, which is what lets a GPU replay the step as one graph. So arguments are copied in and results
are copied out, unless the backend can take new addresses at each run. Weights and other *states* live in static
buffers, and are updated there. All temporaries share one arena.
"""

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.base import Window, dtypes
from minigrad.base.errors import LESS_MEMORY
from minigrad.compiler import Arrays, Backend, ExternCall, GraphBuffer, Launch, Var
from minigrad.compiler.backend import TimedSegment
from minigrad.compiler.memory import ALIGNMENT, plan_arenas
from minigrad.core import Cell, Device, Switch, Value, dispatch, execute
from minigrad.jit.plans.costs import bytes_moved, describe, flops
from minigrad.jit.plans.states import HalfWeight, Numbered, States
from minigrad.jit.tracing.capture import Capture
from minigrad.memory.static import StaticBuffer
from minigrad.plugins import profile
from minigrad.plugins.profile import Row, count


def _backend(device: Device) -> Backend:
    backend = device.backend()
    return backend if backend.usable() else Backend()


class Plan:
    """`cells` hold the capture's states, and had the `values` before the call.

    A run may bring other cells. Their values then move into the plan's static buffers.
    """

    def __init__(self, capture: Capture, cells: Sequence[Cell], values: Sequence[Value]) -> None:
        scheduled = capture.schedule(_backend)
        used = {
            buffer.memory
            for launch in (*scheduled.tables, *scheduled.launches)
            for buffer in (*launch.reads, *launch.writes)
        }

        self._arrays: dict[GraphBuffer, Any] = {}
        self.statics: dict[Var, StaticBuffer] = {}
        read: Numbered = []
        written: Numbered = []
        taken: set[StaticBuffer] = set()
        for i, (state, cell) in enumerate(zip(capture.states, cells, strict=True)):
            if (buffer := scheduled.inputs[state.before]) in used:
                static = cell.static  # other plans may use it too
                if static is None or static in taken or static.meta != buffer.meta:
                    static = cell.static = StaticBuffer(buffer.meta)
                static.house(values[i])  # now, so that the weights are never all there twice
                taken.add(static)
                (read if state.after is None else written).append((i, static))
                self.statics[state.before], self._arrays[buffer] = static, static.array
        self.updated = [i for i, _ in written]
        numbers = {state.before: i for i, state in enumerate(capture.states)}
        halves = [HalfWeight([numbers[x] for x in olds], buffer) for olds, buffer in scheduled.half_weights]
        self._arrays.update((half.buffer, half.array) for half in halves)
        self._states = States(read, written, halves)

        feeds = [(i, scheduled.inputs[var]) for i, var in enumerate(capture.feeds)]
        results = dict.fromkeys(x for x in scheduled.results.values() if x in used and x.constant is None)
        self._uncopied: dict[GraphBuffer, StaticBuffer] = {}
        for var in capture.uncopied:
            if (buffer := scheduled.results[var]) in results and var.meta.numel:
                self._uncopied[buffer] = self.statics[var] = StaticBuffer(var.meta)
                self._arrays[buffer] = self._uncopied[buffer].array.reshape(buffer.meta.shape)
                del results[buffer]
        # A backend that takes new addresses reads the arguments where they are, and writes results into new arrays.
        self._lent = [(i, x) for i, x in feeds if x in used and not _backend(x.meta.device).fixes_addresses]
        self._fresh = [x for x in results if not _backend(x.meta.device).fixes_addresses]
        self._passing = {*self._fresh, *(buffer for _, buffer in self._lent)}  # they have arrays only during a run
        self._offsets, sizes = plan_arenas(scheduled, {*self._arrays, *self._passing})
        self._arenas = {device: _aligned_bytes(device, size) for device, size in sizes.items()}
        for buffer in used - self._passing:
            self._array(buffer)

        copied: dict[Device, dict[int, Any]] = defaultdict(dict)
        for i, x in feeds:
            if x in used and x not in self._passing:
                copied[x.meta.device][i] = self._array(x)
        self._feeds = [([*arrays], at.copier([*arrays.values()])) for at, arrays in copied.items()]
        self._results = [
            (var, buffer, None if buffer in self._passing else self._array(buffer).reshape(var.meta.shape))
            for var, buffer in ((var, scheduled.results[var]) for var in capture.results)
        ]
        self._stages = self._build(scheduled.tables, scheduled.launches)

    def _array(self, buffer: GraphBuffer) -> Any:
        """The memory of a buffer. Unless it has other memory already, that is a part of the arena."""
        buffer, meta = buffer.memory, buffer.memory.meta
        if buffer not in self._arrays:
            if buffer.constant is not None:
                self._arrays[buffer] = meta.device.from_numpy(buffer.constant)
            elif not meta.numel:
                self._arrays[buffer] = meta.device.empty(meta.shape, meta.dtype)
            else:
                raw = self._arenas[meta.device][self._offsets[buffer] :][: meta.nbytes]
                self._arrays[buffer] = raw.view(meta.dtype.numpy).reshape(meta.shape)
        return self._arrays[buffer]

    def _address(self, target: GraphBuffer | Window) -> int:
        if isinstance(target, Window):
            return self._address(target.buffer) + target.offset * target.meta.dtype.itemsize
        return target.meta.device.backend().address(self._array(target))

    def _build(self, tables: list[Launch], launches: list[Launch]) -> list[Callable[[], None]]:
        """The stages of a run: segments of kernels that run without Python, and the calls of Python between them.

        The `tables` are compiled along with them, and run now.
        """

        def runs_on(launch: Launch) -> Device | None:
            return None if isinstance(launch, ExternCall) and not launch.native else launch.writes[0].meta.device

        once, runs = ([(at, list(run)) for at, run in itertools.groupby(each, runs_on)] for each in (tables, launches))
        runs = once + runs
        built = {
            device: iter(device.backend().build([x for at, x in runs if at is device], self._address, self._arrays))
            for device in {device for device, _ in runs if device is not None}
        }
        stages: list[Callable[[], None]] = []
        for device, run in runs:
            if device is None:
                stages += [functools.partial(_run_on_host, x, self._arrays) for x in run if isinstance(x, ExternCall)]
            elif device.counts_itself:
                stages.append(next(built[device]).run)
            else:
                labels = functools.cache(functools.partial(_labels, run))
                stages.append(functools.partial(_run_segment, next(built[device]), device, labels))
        for stage in stages[: len(once)]:
            stage()
        return stages[len(once) :]

    def run(self, cells: Sequence[Cell], feeds: Sequence[Value]) -> list[Value]:
        """Update the states, and give the results. The caller holds `plan_lock`."""
        for numbers, copy_in in self._feeds:
            copy_in([feeds[i].data for i in numbers])
        self._states.prepare(cells)
        for static in self._uncopied.values():
            static.clear()
        try:
            for i, buffer in self._lent:  # only now, since a claim moves any that lay in a StaticBuffer
                self._arrays[buffer] = buffer.meta.device.backend().contiguous(feeds[i].data)
            for buffer in self._fresh:
                self._arrays[buffer] = buffer.meta.device.empty(buffer.meta.shape, buffer.meta.dtype)
            for stage in self._stages:
                stage()
            values = [*itertools.starmap(self._result, self._results)]
        finally:
            for buffer in self._passing:
                self._arrays.pop(buffer, None)
        self._states.is_after_success = True
        return values

    def run_saving(self, cells: Sequence[Cell], feeds: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The results, and what a backward pass will need."""
        return self.run(cells, feeds), []

    def _result(self, var: Var, buffer: GraphBuffer, fixed: Any) -> Value:
        if (static := self._uncopied.get(buffer)) is not None:
            return static.add(Value(static.array if static.meta == var.meta else fixed, var.meta))
        data = self._arrays[buffer].reshape(var.meta.shape) if fixed is None else var.meta.device.copy(fixed)
        return Value(data, var.meta)


def _aligned_bytes(device: Device, size: int) -> Any:
    try:
        raw = device.empty((size + ALIGNMENT,), dtypes.uint8)
    except MemoryError as error:
        error.add_note(LESS_MEMORY)
        raise
    return raw[-device.backend().address(raw) % ALIGNMENT :]


def _run_on_host(call: ExternCall, arrays: Arrays) -> None:
    def value(x: Window) -> Value:
        return Value(arrays[x.buffer.memory].reshape(-1)[x.offset :][: x.meta.numel].reshape(x.meta.shape), x.meta)

    node, inputs = call.node, [value(x) if isinstance(x, Window) else x for x in call.inputs]
    with Switch(source=node.origin.source):
        metas = tuple(buffer.meta for buffer in call.writes)
        results = dispatch.run(execute.Call(node.op, node.kernel, node.attrs, metas), inputs)
    for buffer, result in zip(call.writes, results, strict=True):
        buffer.meta.device.assign(arrays[buffer.memory], result.data)


def _labels(launches: list[Launch]) -> list[tuple[str, int, int]]:
    return [(describe(launch), bytes_moved(launch), flops(launch)) for launch in launches]


def _run_segment(segment: TimedSegment, device: Device, labels: Callable[[], list[tuple[str, int, int]]]) -> None:
    if not profile.running():
        segment.run()
        return
    start = time.perf_counter()
    for (name, moved, arithmetic), seconds in zip(labels(), segment.run_timed(), strict=True):
        count(name, Row(1, moved, seconds, flops=arithmetic), device.type, start)
        start += seconds

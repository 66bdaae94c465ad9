"""Building a compiled step for the CPU: a table of C functions and their arguments, run by runtime.c."""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler.backend import Address, Arrays, Batch, Launch, Limits, bad_index, bytes_moved
from minigrad.compiler.graph import Node
from minigrad.compiler.loops import ExternCall, Operand
from minigrad.compiler.program import Program
from minigrad.devices.cache import dealt, in_parallel
from minigrad.devices.common import routine as routines
from minigrad.devices.common.backend import NativeBackend
from minigrad.devices.common.routine import Words
from minigrad.devices.cpu import matmul, runtime
from minigrad.devices.cpu.dialect import CpuPrinter
from minigrad.devices.cpu.routines import THREADED_BYTES, function_of

_POINTER_AT = ctypes.c_void_p.from_address


class Task(NamedTuple):
    function: int
    arguments: Sequence[int]
    keeps: object = None  # alive


class Bound(NamedTuple):
    """What a call of a hand-written kernel launches, and the addresses for the gaps in its arguments."""

    launches: list[routines.Launch]
    addresses: list[int]
    job: object = None


Phases = list[list[Task]]  # of one launch; the tasks of a phase do not depend on each other


class CpuBackend(NativeBackend):
    device = "cpu"
    limits = Limits("two CPU cores", 20e9, 150e9, 1e-6)

    def usable(self) -> bool:
        return runtime.usable()

    def address(self, array: Any) -> int:
        """The first field of NumPy's C struct for an array. `array.ctypes.data` takes ten times as long."""
        return _POINTER_AT(id(array) + object.__basicsize__).value or 0

    def multiplies(self, node: Node) -> bool:
        return node.metas[0].dtype in matmul.DTYPES

    def adds(self, node: Node, addend: Operand) -> bool:
        return self.multiplies(node) and self.routine(node) is None

    def source(self, program: Program, name: str) -> str:
        return CpuPrinter(program).function(name)

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> list[CpuSegment]:
        launches = list(itertools.chain(*segments))
        calls = {call: self._bind(call, address) for call in launches if isinstance(call, ExternCall)}
        kernels = (kernel for batch in launches if isinstance(batch, Batch) for kernel in batch.kernels)
        programs = list(dict.fromkeys(kernel.program for kernel in kernels))
        texts = [self.source(program, f"kernel{i}") for i, program in enumerate(programs)]
        files = dealt(texts, at_least=4)

        # All that the step needs is compiled side by side. The generated files are the longest, so they start first.
        sources = dict.fromkeys([*(each.source for call in calls.values() for each in call.launches), runtime.source()])
        builds = [partial(runtime.load, "\n\n".join(texts[i] for i in file)) for file in files]
        libraries = in_parallel(operator.call, [*builds, *(partial(runtime.library_of, source) for source in sources)])
        functions = {
            programs[i]: runtime.pointer(library, f"kernel{i}")
            for library, file in zip(libraries, files, strict=False)
            for i in file
        }

        def phases(launch: Launch) -> Phases:
            if isinstance(launch, Batch):
                return [[Task(functions[kernel.program], kernel.pointers(address)) for kernel in launch.kernels]]
            call = calls[launch]
            return [[Task(function_of(each), Words(each).fill(call.addresses), call.job)] for each in call.launches]

        return [CpuSegment(segment, [*map(phases, segment)]) for segment in segments]

    def _bind(self, call: ExternCall, address: Address) -> Bound:
        if (routine := self.routine(call.node)) is None:
            return Bound([_library_launch(call, address)], [])
        job, addresses = routine.bind(call, address)
        return Bound(job.launches, addresses, job)


def _library_launch(call: ExternCall, address: Address) -> routines.Launch:
    """The arguments are those that the function's comment in the C file lists."""
    (a, b, *third), (out,) = call.inputs, call.writes
    if call.node.op.name == "matmul":
        return matmul.launch(a, b, third[0] if third else None, out, address)
    words, (rows, *row) = [address(a), address(b), address(out), b.meta.numel], out.meta.shape or (1,)
    if call.node.op.name == "take_rows":
        return routines.Launch(runtime.source(), "mg_take_rows", [*words, out.meta.nbytes // b.meta.numel])
    if call.node.op.name == "put_rows":
        return routines.Launch(
            runtime.source(), "mg_put_rows", [*words, out.meta.nbytes // rows, rows, address(*third)]
        )
    return routines.Launch(runtime.source(), f"mg_add_rows_{out.meta.dtype}", [*words, math.prod(row), rows])


class CpuSegment:
    def __init__(self, launches: list[Launch], work: list[Phases]) -> None:
        self._work, self._owners = work, [launch for launch, phases in zip(launches, work, strict=True) for _ in phases]
        tasks = [(task, i) for i, phase in enumerate(itertools.chain(*work)) for task in phase]
        self._arguments = [np.array(task.arguments, np.int64) for task, _ in tasks]  # the table points into these
        rows = [(task.function, args.ctypes.data, i) for (task, i), args in zip(tasks, self._arguments, strict=True)]
        self._table = np.array(rows, np.int64)
        self._address = self._table.ctypes.data
        self._threads = runtime.thread_count() if sum(map(bytes_moved, launches)) >= THREADED_BYTES else 1

    def _run(self, tasks: int, count: int) -> None:
        if (failed := runtime.run(tasks, count, self._threads)) != runtime.NO_FAULT:
            raise bad_index([self._owners[failed]])

    def run(self) -> None:
        self._run(self._address, len(self._table))

    def run_timed(self) -> list[float]:
        seconds, ends = [], itertools.accumulate(sum(map(len, phases)) for phases in self._work)
        for table in np.split(self._table, list(ends)[:-1]):
            start = time.perf_counter()
            self._run(table.ctypes.data, len(table))
            seconds.append(time.perf_counter() - start)
        return seconds

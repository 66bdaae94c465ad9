"""Building a compiled step for the CPU: a table of C functions and their arguments, run by runtime.c."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler.backend import Address, Arrays, Batch, Launch, Limits, bad_index, bytes_moved
from minigrad.compiler.expr import Call
from minigrad.compiler.graph import Node
from minigrad.compiler.kernel import Program
from minigrad.compiler.printer import value_type
from minigrad.core import dtypes
from minigrad.devices.cache import dealt, in_parallel, read_source
from minigrad.devices.common.backend import NativeBackend
from minigrad.devices.common.routine import Words
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.dialect import CpuPrinter
from minigrad.devices.cpu.routines import function_of

THREADED_BYTES = 1 << 18  # waking a thread costs more than moving fewer bytes than this


class Task(NamedTuple):
    function: int
    arguments: Sequence[int]
    keeps: object = None  # alive


Phases = list[list[Task]]  # of one launch; the tasks of a phase do not depend on each other


@functools.cache
def _matmul(dtype: dtypes.DType) -> int:
    return runtime.pointer(runtime.load(f"typedef {value_type(dtype)} T;\n{read_source('cpu/matmul.c')}"), "mg_matmul")


class CpuBackend(NativeBackend):
    device = "cpu"
    limits = Limits("two CPU cores", 20e9, 150e9, 1e-6)

    def usable(self) -> bool:
        return runtime.usable()

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def multiplies(self, node: Node) -> bool:
        return node.metas[0].dtype in (dtypes.float32, dtypes.float64)

    def source(self, program: Program, name: str) -> str:
        return CpuPrinter(program).function(name)

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> list[CpuSegment]:
        batches = [launch for segment in segments for launch in segment if isinstance(launch, Batch)]
        programs = list(dict.fromkeys(kernel.program for batch in batches for kernel in batch.kernels))
        texts = [self.source(program, f"kernel{i}") for i, program in enumerate(programs)]
        files = dealt(texts, at_least=4)
        libraries = in_parallel(runtime.load, ["\n\n".join(texts[i] for i in file) for file in files])
        functions = {
            programs[i]: runtime.pointer(library, f"kernel{i}")
            for library, file in zip(libraries, files, strict=True)
            for i in file
        }

        def phases(launch: Launch) -> Phases:
            if isinstance(launch, Batch):
                return [[Task(functions[kernel.program], kernel.pointers(address)) for kernel in launch.kernels]]
            if (routine := self.routine(launch.node)) is None:
                return [[Task(*_library_call(launch, address))]]
            job, addresses = routine.bind(launch, address)
            return [[Task(function_of(each), Words(each).fill(addresses), job)] for each in job.launches]

        return [CpuSegment(segment, [*map(phases, segment)]) for segment in segments]


def _library_call(call: Call, address: Address) -> tuple[int, list[int]]:
    """The function and the arguments that its comment in the C file lists."""
    (a, b), (out,) = call.inputs, call.writes
    pointers, shape, dtype = [address(a), address(b), address(out)], out.meta.shape, out.meta.dtype
    if call.node.op.name == "take_rows":
        return runtime.pointer(runtime.library(), "mg_take_rows"), [
            *pointers,
            b.meta.numel,
            out.meta.nbytes // b.meta.numel,
        ]
    if call.node.op.name == "add_rows":
        return runtime.pointer(runtime.library(), f"mg_add_rows_{dtype}"), [
            *pointers,
            b.meta.numel,
            math.prod(shape[1:]),
            shape[0],
        ]
    a_strides, b_strides = ((0,) * (len(shape) - x.meta.ndim) + x.strides for x in (a, b))
    batch = [n for axis in zip(shape[:-2], a_strides, b_strides, strict=False) for n in axis]
    sizes = [*shape[-2:], a.meta.shape[-1]]
    return _matmul(dtype), [*pointers, *sizes, *a_strides[-2:], *b_strides[-2:], len(shape) - 2, *batch]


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

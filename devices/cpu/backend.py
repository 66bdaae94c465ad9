"""Building a compiled step for the CPU: a table of C functions and their arguments, run by runtime.c."""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.base import DType
from minigrad.compiler import Address, Arrays, Backend, ExternCall, FusedKernel, Launch, Limits, Program, bad_index
from minigrad.devices.building import in_parallel, sharded
from minigrad.devices.common.arguments import filler
from minigrad.devices.common.planned import THREADED_BYTES, Job, jobs_of
from minigrad.devices.cpu import epilogue, runtime
from minigrad.devices.cpu.dialect import CpuPrinter
from minigrad.devices.cpu.launch import function_of
from minigrad.jit.plans.costs import bytes_moved

_POINTER_AT, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__
Task = tuple[int, Sequence[int]]  # a function's address, and its arguments
Phases = list[list[Task]]  # of one launch; the tasks of a phase do not depend on each other


class CpuBackend(Backend):
    device = "cpu"
    overwrites = True
    limits = Limits("two CPU cores", 20e9, 150e9, 1e-6)

    def usable(self) -> bool:
        return runtime.usable()

    def address(self, array: Any) -> int:
        """The first field of NumPy's C struct for an array. `array.ctypes.data` takes ten times as long."""
        return _POINTER_AT(id(array) + _HEADER_BYTES).value

    def computes_in(self, dtype: DType) -> bool:
        return not dtype.is_complex

    def widest_merge(self, dtype: DType) -> int:
        return 128

    def rows_to_combine(self, rows: int, columns: int) -> int:
        return 16 if rows >= 128 and columns >= 16 else 1

    def source(self, program: Program, name: str) -> str:
        return CpuPrinter(program).function(name)

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> list[CpuSegment]:
        launches = list(itertools.chain(*segments))
        jobs = jobs_of(launches, address)
        carriers = {x: None for x in launches if isinstance(x, ExternCall) and epilogue.runs_inside(x)}
        programs = dict.fromkeys(kernel.program for x in launches if x not in carriers for kernel in x.kernels)
        finishers = dict.fromkeys(epilogue.Finisher.of(kernel, call) for call in carriers for kernel in call.kernels)
        names = {code: f"kernel{i}" for i, code in enumerate([*programs, *finishers])}
        files = sharded(
            [self.source(x, names[x]) for x in programs] + [x.source(names[x]) for x in finishers], at_least=4
        )

        # All that the step needs is compiled side by side. The generated files are the longest, so they start first.
        sources = dict.fromkeys([*(each.source for job in jobs.values() for each in job.launches), runtime.source()])
        builds = [partial(runtime.load, file) for file in files]
        libraries = in_parallel(operator.call, [*builds, *(partial(runtime.library_of, source) for source in sources)])
        functions = {x: runtime.pointer(libraries[i % len(files)], names[x]) for i, x in enumerate(names)}
        for call in carriers:
            jobs[call].launches = [epilogue.launch(call, jobs[call], functions, address)]

        def phases(launch: Launch) -> Phases:
            calls = jobs[launch].launches if launch in jobs else []
            work: Phases = [[(function_of(x), filler(x.words)(jobs[launch].addresses))] for x in calls]
            if launch.kernels and launch not in carriers:
                work.append([(functions[kernel.program], kernel.pointers(address)) for kernel in launch.kernels])
            return work

        return [CpuSegment(segment, [*map(phases, segment)], jobs) for segment in segments]

    def build_for_tables(self, kernels: list[FusedKernel]) -> Callable[[list[np.ndarray]], Callable[[], object]]:
        """Given a table for each kernel, the result makes a function that runs them in turn on each of its rows.

        A row has the kernel's pointers, and then the size of its first axis.
        """
        programs = [kernel.program for kernel in kernels]
        texts = [CpuPrinter(x, any_size=x.axes[0] > 1).function(f"kernel{i}") for i, x in enumerate(programs)]
        builds = [partial(runtime.load, "\n\n".join(texts)), partial(runtime.library_of, runtime.source())]
        library, _ = in_parallel(operator.call, builds)
        functions = [runtime.pointer(library, f"kernel{i}") for i in range(len(programs))]
        row_bytes = 4 * max(math.prod(x.axes[1:]) for x in programs)

        def prepare(tables: list[np.ndarray]) -> Callable[[], object]:
            tasks = np.empty((len(tables), len(tables[0]), 3), np.int64)
            for phase, table in enumerate(tables):
                first = self.address(table)
                tasks[phase] = functions[phase], 0, phase
                tasks[phase, :, 1] = np.arange(first, first + table.nbytes, table.nbytes // len(table))
            is_large = row_bytes * max(table[:, -1].sum() for table in tables) >= THREADED_BYTES
            run = runtime.runner(runtime.thread_count() if is_large else 1)
            return lambda kept=tables: run(self.address(tasks), tasks.size // 3)  # type: ignore[misc]

        return prepare


class CpuSegment:
    def __init__(self, launches: list[Launch], work: list[Phases], jobs: dict[Launch, Job]) -> None:
        self._work, self._owners = work, [launch for launch, phases in zip(launches, work, strict=True) for _ in phases]
        tasks = [(f, np.array(args, np.int64), i) for i, each in enumerate(itertools.chain(*work)) for f, args in each]
        self._table = np.array([(function, args.ctypes.data, i) for function, args, i in tasks], np.int64)
        self._kept = tasks, jobs  # the table points into the tasks, and those into the jobs' memory
        self._address = self._table.ctypes.data
        is_large = sum(map(bytes_moved, launches)) >= THREADED_BYTES
        self._runner = runtime.runner(runtime.thread_count() if is_large else 1)

    def _run(self, tasks: int, count: int) -> None:
        if (failed := self._runner(tasks, count)) != runtime.NO_FAULT:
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

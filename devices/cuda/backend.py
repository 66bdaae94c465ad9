"""Building a compiled step for the GPU: its launches are captured once, as a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minigrad.base import DType, dtypes
from minigrad.compiler import (
    Address,
    Arrays,
    Backend,
    Batch,
    ExternCall,
    FusedKernel,
    GraphBuffer,
    Launch,
    Limits,
    Program,
    bad_index,
)
from minigrad.devices.building import in_parallel, sharded
from minigrad.devices.common.kernel_source import KernelSource
from minigrad.devices.common.planned import jobs_of
from minigrad.devices.cuda import cublas, cudnn, driver, nvrtc
from minigrad.devices.cuda.entry import EntryPoint, SizedEntryPoint
from minigrad.devices.cuda.launch import in_turn, sources_of, work_of
from minigrad.devices.cuda.streams import Footprint, Span, assign_streams
from minigrad.devices.cuda.tensor_cores import OwnMatmul
from minigrad.devices.cuda.tuning import Work, fastest
from minigrad.jit.plans.costs import describe

COMBINING_WARPS = 2048  # that a kernel keeps, when it gives each several rows


class CudaBackend(Backend):
    device = "cuda"
    overwrites = True
    limits = Limits("an H100", 3e12, 60e12, 1e-6, 800e12)
    about_epilogues = "a matmul and its epilogue run apart where the GPU times that as faster"
    overlap = 4
    reports_late = True
    address: Any = operator.attrgetter("data.ptr")  # every eager call asks, and this is no Python call

    def settings(self) -> Hashable:
        return cudnn.is_wanted()

    def computes_in(self, dtype: DType) -> bool:
        return not dtype.is_complex

    def widest_merge(self, dtype: DType) -> int:
        """With our own matmul, merging also brings gate and up into one tile."""
        return 4096 if dtype in dtypes.FLOATS16 and driver.capability() == 90 else 1024

    def rows_to_combine(self, rows: int, columns: int) -> int:
        if not 64 <= columns <= 8192:
            return 1
        count = min(64, max(1, rows // COMBINING_WARPS, min(8, rows * (columns // 1024) // COMBINING_WARPS)))
        return 1 << (count - 1).bit_length()  # so that a matmul's tile has a whole number of such runs

    def source(self, program: Program, name: str) -> str:
        return EntryPoint((program,), from_table=False, writes_state=False).source(name)

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> list[CudaSegment]:
        launches = list(itertools.chain(*segments))
        jobs = jobs_of(launches, address)
        batches = {x: Batch(x.kernels) for x in launches if x.kernels and not (x in jobs and jobs[x].runs_epilogues)}
        entry_of = {x: EntryPoint.of(batch) for x, batch in batches.items()}
        names = {entry: _name(batches[x]) for x, entry in reversed(entry_of.items())}
        names = {entry: f"{name}_{i}" for i, (entry, name) in enumerate(names.items())}
        calls = itertools.product([x for x in launches if isinstance(x, ExternCall)], (False, True))
        own = {(x, fused): matmul for x, fused in calls if (matmul := OwnMatmul.of(x, with_epilogue=fused))}
        sources = {(x, fused): KernelSource(each.source(_name(x, fused))) for (x, fused), each in own.items()}

        # Everything compiles side by side, the largest sources first.
        files = sharded([entry.source(name) for entry, name in names.items()], at_least=1)
        written = dict.fromkeys(source for job in jobs.values() for source in sources_of(job.launches))
        written |= dict.fromkeys(sources.values())
        compiled = functools.partial(nvrtc.compile_kernels, architecture=driver.architecture())
        paths = in_parallel(lambda source: source.built(compiled), [*written, *map(KernelSource, files)])
        modules = [*map(nvrtc.load, files, paths[len(written) :])]
        functions = {x: modules[i % len(files)].get_function(name) for i, (x, name) in enumerate(names.items())}

        load = functools.cache(nvrtc.load)

        def raced(usual: Work, call: Any, fused: bool) -> Work:
            """That work, unless our own matmul is faster."""
            if (matmul := own.get((call, fused))) is None:
                return usual
            text, name = sources[call, fused].text, _name(call, fused)
            problem = f"{text} {[x.strides for x in call.inputs]} {cublas.version()}"
            return fastest(problem, [lambda: usual, lambda: matmul.work(load(text).get_function(name), address)])

        def work(launch: Launch) -> Work:
            works = [raced(work_of(jobs[launch], jobs[launch].launches), launch, False)] if launch in jobs else []
            if entry := entry_of.get(launch):
                works.append(entry.launcher(batches[launch], functions[entry], address))
            return raced(in_turn(works), launch, True)

        return [CudaSegment(segment, [*map(work, segment)], address) for segment in segments]

    def build_for_tables(self, kernels: list[FusedKernel]) -> Callable[[list[np.ndarray]], Callable[[], object]]:
        """As the CPU's."""
        entries = [SizedEntryPoint(kernel.program) for kernel in kernels]
        names = [f"{_name(Batch([kernel]))}_{i}" for i, kernel in enumerate(kernels)]
        module = nvrtc.load("\n\n".join(map(SizedEntryPoint.source, entries, names)))
        functions = [*map(module.get_function, names)]

        def prepare(tables: list[np.ndarray]) -> Callable[[], object]:
            launches = [*map(SizedEntryPoint.launcher, entries, tables, functions)]
            return lambda: [launch() for launch in launches]

        return prepare


def _name(launch: Launch, with_epilogue: bool = True) -> str:
    """What a profiler calls its kernel."""
    text = describe(launch, with_epilogue)
    return "_".join(re.findall("[A-Za-z0-9]+", text.replace(" in ", " ")))[:100]


def footprint(launch: Launch, address: Address) -> Footprint:
    """The fault flag counts as memory, at address 0: a kernel looks at it before it overwrites state."""

    def span(buffer: GraphBuffer) -> Span:
        return address(buffer), address(buffer) + buffer.meta.nbytes

    reads, writes = [*map(span, launch.reads)], [*map(span, launch.writes)]
    if any(buffer.memory.is_input for buffer in launch.writes):
        reads.append((0, 1))
    if launch.can_fault:
        writes.append((0, 1))
    return Footprint(reads, writes)


class CudaSegment:
    def __init__(self, launches: list[Launch], works: list[Work], address: Address) -> None:
        self._cuda = cuda = driver.cupy().cuda
        checks = [launch for launch in launches if launch.can_fault]
        self._suspects = dict.fromkeys([str(bad_index(checks))] if checks else [])
        turns = assign_streams([footprint(launch, address) for launch in launches])
        streams = [cuda.Stream(non_blocking=True) for _ in range(1 + max(turn.stream for turn in turns))]
        placed = [*zip(works, turns, strict=True)]
        sizes = (max(work.workspace for work, turn in placed if turn.stream == i) for i in range(len(streams)))
        self._workspaces = [*map(cuda.alloc, sizes)]
        # The calls keep their modules and tables alive.
        self._calls = [functools.partial(work.start, self._workspaces[turn.stream].ptr) for work, turn in placed]

        def mark(stream: Any) -> Any:
            return stream.record(cuda.Event(disable_timing=True))

        streams[0].begin_capture()
        try:
            for stream in streams[1:]:
                stream.wait_event(mark(streams[0]))
            ends: list[Any] = []
            for call, turn in zip(self._calls, turns, strict=True):
                with streams[turn.stream] as stream:
                    for earlier in turn.waits_for:
                        stream.wait_event(ends[earlier])
                    call()
                    ends.append(mark(stream))
        finally:
            for stream in streams[1:]:
                streams[0].wait_event(mark(stream))
            self._graph = streams[0].end_capture()

    def run(self) -> None:
        driver.fault_flag().suspects.update(self._suspects)
        self._graph.launch()

    def run_timed(self) -> Sequence[float]:
        driver.fault_flag().suspects.update(self._suspects)
        events = [self._cuda.Event() for _ in range(len(self._calls) + 1)]
        events[0].record()
        for call, event in zip(self._calls, events[1:], strict=True):
            call()
            event.record()
        events[-1].synchronize()
        return [self._cuda.get_elapsed_time(start, end) / 1000 for start, end in itertools.pairwise(events)]

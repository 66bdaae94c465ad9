"""Building a compiled step for the GPU: generated kernels, routines and cuBLAS calls, captured once as a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta, Shape
from minigrad.compiler.backend import Address, Arrays, Batch, Launch, Limits, bad_index
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.graph import Node
from minigrad.compiler.loops import ExternCall, Operand, pitched
from minigrad.compiler.program import Program
from minigrad.devices.cache import dealt, in_parallel, read_source
from minigrad.devices.common.backend import NativeBackend
from minigrad.devices.cuda import cudnn, driver, matmul, nvrtc, routines
from minigrad.devices.cuda.dialect import THREADS
from minigrad.devices.cuda.entry import Entry
from minigrad.devices.cuda.ordered import row_kernels
from minigrad.devices.cuda.streams import Footprint, Span, assign_streams
from minigrad.devices.cuda.tuning import Work, fastest

COMBINING_WARPS = 2048  # that a kernel keeps, when it gives each several rows
_DEVICE_TO_DEVICE = 3  # cudaMemcpyKind


class CudaBackend(NativeBackend):
    device = "cuda"
    limits = Limits("an H100", 3e12, 60e12, 1e-6, 800e12)
    overlap = 4
    reports_late = True

    def settings(self) -> Hashable:
        return cudnn.is_wanted()

    def address(self, array: Any) -> int:
        return array.data.ptr

    def multiplies(self, node: Node) -> bool:
        return node.metas[0].dtype.is_floating_point and matmul.batches_agree(node)

    def can_multiply(self, node: Node, operand: Operand) -> bool:
        return matmul.matrices(operand, node.outputs[0].meta) is not None

    def _calls_cublas(self, node: Node) -> bool:
        return node.op.name == "matmul" and self.routine(node) is None

    def row_pitch(self, node: Node, meta: Meta) -> int:
        return matmul.row_pitch(node, meta) if self._calls_cublas(node) else meta.shape[-1]

    def result_strides(self, node: Node, inputs: list[Any]) -> list[Shape]:
        if self._calls_cublas(node):
            return [pitched(var.meta.shape, matmul.row_pitch(node, var.meta)) for var in node.outputs]
        return super().result_strides(node, inputs)

    def adds(self, node: Node, addend: Operand) -> bool:
        is_aligned = all(meta.shape[1] % matmul.UNIT == 0 for meta in node.metas)
        return self._calls_cublas(node) and is_aligned and addend.meta.dtype is not dtypes.float64

    def rows_to_combine(self, rows: int, columns: int) -> int:
        return min(64, max(1, rows * max(1, columns // 1024) // COMBINING_WARPS)) if 64 <= columns <= 8192 else 1

    def source(self, program: Program, name: str) -> str:
        return Entry((program,), from_table=False, writes_state=False).source(name)

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> list[CudaSegment]:
        launches = list(itertools.chain(*segments))
        entry_of = {x: Entry.of(x) for x in launches if isinstance(x, Batch)}
        called = {x: routine for x in launches if isinstance(x, ExternCall) and (routine := self.routine(x.node))}
        jobs = {call: routine.bind(call, address) for call, routine in called.items()}

        # Everything compiles side by side, the largest sources first.
        entries = list(dict.fromkeys(entry_of.values()))
        texts = [entry.source(f"kernel{i}") for i, entry in enumerate(entries)]
        files, architecture = dealt(texts, at_least=1), driver.architecture()
        compiled = functools.partial(nvrtc.compile_kernels, architecture=architecture)
        sources = dict.fromkeys(launch.source for job, _ in jobs.values() for launch in job.launches)
        chores = [functools.partial(source.built, compiled, *routines.files_of(source)) for source in sources]
        if any(isinstance(x, ExternCall) and x not in called and x.node.op.name != "matmul" for x in launches):
            chores.append(functools.partial(compiled, read_source("cuda/rows.cu")))
        generated = ["\n\n".join(texts[i] for i in file) for file in files]
        chores += [functools.partial(compiled, text) for text in generated]
        paths = in_parallel(lambda chore: chore(), chores)[len(chores) - len(files) :]
        modules = [nvrtc.load(text, path) for text, path in zip(generated, paths, strict=True)]
        functions = {
            entries[i]: m.get_function(f"kernel{i}") for m, file in zip(modules, files, strict=True) for i in file
        }
        products = matmul.Products(address)

        def bind(launch: Launch) -> Work:
            if isinstance(launch, Batch):
                return _plain(entry_of[launch].launcher(launch, functions[entry_of[launch]], address))
            if launch not in called:
                is_matmul = launch.node.op.name == "matmul"
                return products.work(launch) if is_matmul else _plain(_row_call(launch, address))
            job, addresses = jobs[launch]
            own = _plain(functools.partial(called[launch].load(job), addresses))
            if called[launch].plan is not routines.attention.plan or not cudnn.takes(launch):
                return own
            return fastest(repr(cudnn.problem(launch)), [lambda: own, lambda: cudnn.prepare(launch, address)])

        return [CudaSegment(segment, [*map(bind, segment)], address) for segment in segments]


def _plain(start: Callable[[], None]) -> Work:
    return Work(lambda workspace: start())


def _row_call(call: ExternCall, address: Address) -> Callable[[], None]:
    (a, ids, *rows), (out,), cuda = call.inputs, call.writes, driver.cupy().cuda
    source, first, target = rows[0] if rows else a, address(a), address(out)

    def over(kernel: str, total: int, *more: Any) -> Callable[[], None]:
        pointers = (np.uint64(address(x)) for x in (source, ids, out))
        arguments = *pointers, np.int64(total), np.int64(total // ids.meta.numel), *more
        return functools.partial(row_kernels().get_function(kernel), (-(-total // THREADS),), (THREADS,), arguments)

    def moving(nbytes: int, *more: Any) -> Callable[[], None]:
        unit = math.gcd(16, nbytes // ids.meta.numel, address(source))
        return over(f"{call.node.op.name}_{unit}", nbytes // unit, *more)

    if call.node.op.name == "take_rows":
        return moving(out.meta.nbytes)
    if call.is_in_place:
        return moving(source.meta.nbytes, np.uint64(driver.fault_address()))
    if rows:
        change = moving(source.meta.nbytes, np.uint64(0))
        fill = functools.partial(cuda.runtime.memcpyAsync, target, first, out.meta.nbytes, _DEVICE_TO_DEVICE)
    else:
        change = over(f"add_rows_{out.meta.dtype}", a.meta.numel)
        fill = functools.partial(cuda.runtime.memsetAsync, target, 0, out.meta.nbytes)

    def fill_and_change() -> None:
        fill(cuda.get_current_stream().ptr)
        change()

    return fill_and_change


def footprint(launch: Launch, address: Address) -> Footprint:
    """The fault flag counts as memory, at address 0: a kernel looks at it before it overwrites state."""

    def span(buffer: GraphBuffer) -> Span:
        return address(buffer), address(buffer) + buffer.meta.nbytes

    looks = any(buffer.memory.is_input for buffer in launch.writes)
    reads, writes = [*map(span, launch.reads)], [*map(span, launch.writes)]
    return Footprint(reads + [(0, 1)] * looks, writes + [(0, 1)] * launch.can_fault)


class CudaSegment:
    def __init__(self, launches: list[Launch], works: list[Work], address: Address) -> None:
        self._cuda = cuda = driver.cupy().cuda
        checks = [launch for launch in launches if launch.can_fault]
        self._suspects = dict.fromkeys([str(bad_index(checks))] if checks else [])
        turns = assign_streams([footprint(launch, address) for launch in launches])
        streams = [cuda.Stream(non_blocking=True) for _ in range(1 + max(turn.stream for turn in turns))]
        self._workspaces = [
            cuda.alloc(max(work.workspace for work, turn in zip(works, turns, strict=True) if turn.stream == i))
            for i in range(len(streams))
        ]
        self._calls = [  # which keep their modules and tables alive
            functools.partial(work.start, self._workspaces[turn.stream].ptr)
            for work, turn in zip(works, turns, strict=True)
        ]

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

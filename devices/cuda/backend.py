"""Building a compiled step for the GPU: generated kernels, routines and cuBLAS calls, captured once as a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler.backend import Address, Arrays, Batch, Launch, Limits, bad_index
from minigrad.compiler.expr import Call, Operand
from minigrad.compiler.graph import Node
from minigrad.compiler.kernel import Program
from minigrad.compiler.printer import block
from minigrad.devices.cache import dealt, in_parallel, read_source
from minigrad.devices.common.backend import NativeBackend
from minigrad.devices.cuda import cublas, driver, nvrtc
from minigrad.devices.cuda.dialect import THREADS, CudaPrinter

MAX_PARAMETERS = 256  # a kernel's parameters must fit in 4 kB


class Entry(NamedTuple):
    """A launch's `__global__` function. Launches with equal entries share it."""

    programs: tuple[Program, ...]
    from_table: bool  # are its kernels and pointers listed in device memory, instead of passed as parameters?
    writes_state: bool

    @staticmethod
    def of(batch: Batch) -> Entry:
        programs = tuple(dict.fromkeys(kernel.program for kernel in batch.kernels))
        from_table = len(batch.kernels) > 1 or len(batch.kernels[0].buffers) > MAX_PARAMETERS
        return Entry(programs, from_table, any(buffer.memory.is_input for buffer in batch.writes))

    def source(self, name: str) -> str:
        printers = [CudaPrinter(program) for program in self.programs]
        lines = ["if (*fault) return;"] * self.writes_state
        if self.from_table:
            # The table: each kernel's first block; then where its record is; then the records, each the
            # number of a program and its pointers.
            parameters = ["const int64_t* table", "int count"]
            lines += [
                "const int which = mg_find_kernel(table, count);",
                "const int64_t* record = table + table[count + which];",
            ]
            for i, printer in enumerate(printers):
                pointers = ", ".join(f"({kind})record[{slot + 1}]" for slot, kind in enumerate(printer.pointer_types()))
                lines.append(f"if (record[0] == {i}) return {name}_{i}(blockIdx.x - table[which], fault, {pointers});")
        else:
            parameters = [f"{kind} __restrict__ b{slot}" for slot, kind in enumerate(printers[0].pointer_types())]
            lines.append(f"{name}_0(blockIdx.x, fault, {', '.join(f'b{slot}' for slot in range(len(parameters)))});")
        head = f'extern "C" __global__ void __launch_bounds__({THREADS}) {name}(int* fault, {", ".join(parameters)})'
        functions = [printer.function(f"{name}_{i}") for i, printer in enumerate(printers)]
        return "\n\n".join([*functions, "\n".join(block(head, lines))])


@functools.cache
def _row_kernels() -> Any:
    return nvrtc.load(read_source("cuda/rows.cu"))


class CudaBackend(NativeBackend):
    device = "cuda"
    limits = Limits("an H100", 3e12, 60e12, 1e-6, 800e12)

    def address(self, array: Any) -> int:
        return array.data.ptr

    def multiplies(self, node: Node) -> bool:
        return node.metas[0].dtype.is_floating_point and _batches_agree(node)

    def can_multiply(self, node: Node, operand: Operand) -> bool:
        return _matrices(node, operand) is not None

    def source(self, program: Program, name: str) -> str:
        return Entry((program,), from_table=False, writes_state=False).source(name)

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> list[CudaSegment]:
        batches = [launch for segment in segments for launch in segment if isinstance(launch, Batch)]
        entries = list(dict.fromkeys(map(Entry.of, batches)))
        texts = [entry.source(f"kernel{i}") for i, entry in enumerate(entries)]
        files, architecture = dealt(texts, at_least=2), driver.architecture()
        sources = ["\n\n".join(texts[i] for i in file) for file in files]
        paths = in_parallel(functools.partial(nvrtc.compile_kernels, architecture=architecture), sources)
        modules = [driver.cupy().RawModule(path=str(path)) for path in paths]
        functions = {
            entries[i]: m.get_function(f"kernel{i}") for m, file in zip(modules, files, strict=True) for i in file
        }

        def bind(launch: Launch) -> Callable[[], None]:
            if isinstance(launch, Batch):
                return _fused(launch, functions[Entry.of(launch)], address)
            if (routine := self.routine(launch.node)) is None:
                return _library_call(launch, address)
            job, addresses = routine.bind(launch, address)
            return functools.partial(routine.load(job), addresses)

        return [CudaSegment(segment, [*map(bind, segment)]) for segment in segments]


def _batches_agree(node: Node) -> bool:
    """Is each operand one matrix, or a whole batch? Anything between has no single batch stride."""
    count = math.prod(node.outputs[0].meta.shape[:-2])
    return all(math.prod(var.meta.shape[:-2]) in (1, count) for var in node.operands)


def _matrices(node: Node, operand: Operand) -> Any:
    return cublas.describe(operand.meta.shape, operand.strides, node.outputs[0].meta.shape[:-2])


def _launcher(function: Any, blocks: int, *args: Any) -> Callable[[], None]:
    return functools.partial(function, (blocks,), (THREADS,), args)


def _fused(batch: Batch, function: Any, address: Address) -> Callable[[], None]:
    entry, fault = Entry.of(batch), driver.fault_flag().array
    blocks = {program: CudaPrinter(program).blocks for program in entry.programs}
    *starts, total = itertools.accumulate((blocks[kernel.program] for kernel in batch.kernels), initial=0)
    if not entry.from_table:
        return _launcher(function, total, fault, *map(np.uint64, batch.kernels[0].pointers(address)))
    records = [[entry.programs.index(kernel.program), *kernel.pointers(address)] for kernel in batch.kernels]
    *places, _ = itertools.accumulate(map(len, records), initial=2 * len(records))
    table = driver.cupy().array([*starts, *places, *itertools.chain(*records)], np.int64)
    return _launcher(function, total, fault, table, np.int32(len(records)))


def _library_call(call: Call, address: Address) -> Callable[[], None]:
    (a, b), (out,), name = call.inputs, call.writes, call.node.op.name
    if name == "matmul":
        cublas.handle()  # made now, because making it allocates
        left, right = [(address(x), _matrices(call.node, x)) for x in (a, b)]
        types = a.meta.dtype, out.meta.dtype
        return functools.partial(cublas.gemm, left, right, address(out), out.meta.shape, a.meta.shape[-1], types)

    def over(kernel: str, total: int) -> Callable[[], None]:
        pointers = (np.uint64(address(x)) for x in (a, b, out))
        sizes = np.int64(total), np.int64(total // b.meta.numel)
        return _launcher(_row_kernels().get_function(kernel), -(-total // THREADS), *pointers, *sizes)

    if name == "take_rows":
        unit = math.gcd(16, out.meta.nbytes // b.meta.numel, address(a))
        return over(f"take_rows_{unit}", out.meta.nbytes // unit)
    add, table, cuda = over(f"add_rows_{out.meta.dtype}", a.meta.numel), address(out), driver.cupy().cuda

    def zero_and_add() -> None:
        cuda.runtime.memsetAsync(table, 0, out.meta.nbytes, cuda.get_current_stream().ptr)
        add()

    return zero_and_add


class CudaSegment:
    def __init__(self, launches: list[Launch], calls: list[Callable[[], None]]) -> None:
        self._calls, self._cuda = calls, driver.cupy().cuda  # the calls keep their modules and tables alive
        checks = [launch for launch in launches if launch.can_fault]
        self._suspects = dict.fromkeys([str(bad_index(checks))] if checks else [])
        with self._cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for call in calls:
                    call()
            finally:
                self._graph = stream.end_capture()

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

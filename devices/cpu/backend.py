"""Building a compiled step for the CPU: a table of C functions and their arguments, run by runtime.c."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import time
import warnings
from typing import Any

import numpy as np

from minigrad.compiler.backend import Address, Backend, Batch, Launch, bad_index, bytes_moved
from minigrad.compiler.expr import Call, Operand
from minigrad.compiler.graph import Node
from minigrad.compiler.kernel import Program
from minigrad.compiler.printer import value_type
from minigrad.core import dtypes
from minigrad.devices.cache import dealt, in_parallel, read_source, usable_cores
from minigrad.devices.cpu import toolchain
from minigrad.devices.cpu.dialect import CpuPrinter

THREADED_BYTES = 1 << 18  # waking a thread costs more than moving fewer bytes than this
_NO_FAULT = 2**63 - 1
_forked = False

# OpenMP's threads do not survive a fork, and a child that waits for them hangs.
os.register_at_fork(after_in_child=lambda: globals().update(_forked=True))


def thread_count() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(wanted) if wanted.isdecimal() and int(wanted) > 0 else usable_cores()


def _load(source: str) -> ctypes.CDLL:
    compiler = toolchain.find()
    assert compiler is not None
    return compiler.load("\n".join([read_source("cpu/prelude.h"), read_source("scalar.h"), source]))


def _pointer(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@functools.cache
def _runtime() -> ctypes.CDLL:
    library = _load(read_source("cpu/runtime.c"))
    library.mg_run.argtypes, library.mg_run.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int], ctypes.c_int64
    return library


@functools.cache
def _matmul(dtype: dtypes.DType) -> int:
    return _pointer(_load(f"typedef {value_type(dtype)} T;\n{read_source('cpu/matmul.c')}"), "mg_matmul")


@functools.cache
def _warn_about_tools() -> None:
    compiler = toolchain.find()
    if compiler is None:
        warnings.warn(f"{toolchain.NO_COMPILER}. Compiled steps run unfused, on NumPy.", stacklevel=2)
    elif not compiler.openmp:
        warnings.warn("the C compiler has no OpenMP, so compiled steps use one thread", stacklevel=2)


class CpuBackend(Backend):
    fuses = True

    def usable(self) -> bool:
        _warn_about_tools()
        return toolchain.find() is not None

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def has_routine(self, node: Node) -> bool:
        if node.op.name in ("take_rows", "add_rows") and node.inputs[1].meta.dtype is not dtypes.int64:
            return False
        is_float = node.operands[0].meta.dtype in (dtypes.float32, dtypes.float64) if node.operands else False
        return node.op.name == "take_rows" or (node.op.name in ("matmul", "add_rows") and is_float)

    def can_read(self, node: Node, operand: Operand) -> bool:
        return node.op.name == "matmul" or operand.is_contiguous

    def source(self, program: Program, name: str) -> str:
        return CpuPrinter(program).function(name)

    def build(self, segments: list[list[Launch]], address: Address) -> list[CpuSegment]:
        batches = [launch for segment in segments for launch in segment if isinstance(launch, Batch)]
        programs = list(dict.fromkeys(kernel.program for batch in batches for kernel in batch.kernels))
        texts = [self.source(program, f"kernel{i}") for i, program in enumerate(programs)]
        files = dealt(texts, at_least=4)
        libraries = in_parallel(_load, ["\n\n".join(texts[i] for i in file) for file in files])
        functions = {
            programs[i]: _pointer(lib, f"kernel{i}") for lib, file in zip(libraries, files, strict=True) for i in file
        }

        def tasks(launch: Launch) -> list[tuple[int, list[int]]]:
            if isinstance(launch, Call):
                return [_routine(launch, address)]
            return [(functions[kernel.program], kernel.pointers(address)) for kernel in launch.kernels]

        return [CpuSegment(segment, [*map(tasks, segment)]) for segment in segments]


def _routine(call: Call, address: Address) -> tuple[int, list[int]]:
    """The function and the arguments that its comment in the C file lists."""
    (a, b), (out,) = call.inputs, call.writes
    pointers, shape, dtype = [address(a), address(b), address(out)], out.meta.shape, out.meta.dtype
    if call.node.op.name == "take_rows":
        return _pointer(_runtime(), "mg_take_rows"), [*pointers, b.meta.numel, out.meta.nbytes // b.meta.numel]
    if call.node.op.name == "add_rows":
        return _pointer(_runtime(), f"mg_add_rows_{dtype}"), [*pointers, b.meta.numel, math.prod(shape[1:]), shape[0]]
    a_strides, b_strides = ((0,) * (len(shape) - x.meta.ndim) + x.strides for x in (a, b))
    batch = [n for axis in zip(shape[:-2], a_strides, b_strides, strict=False) for n in axis]
    sizes = [*shape[-2:], a.meta.shape[-1]]
    return _matmul(dtype), [*pointers, *sizes, *a_strides[-2:], *b_strides[-2:], len(shape) - 2, *batch]


class CpuSegment:
    def __init__(self, launches: list[Launch], tasks: list[list[tuple[int, list[int]]]]) -> None:
        self._launches = launches
        flat = [(function, np.array(args, np.int64), i) for i, launch in enumerate(tasks) for function, args in launch]
        self._arguments = [args for _, args, _ in flat]  # the table points into these
        self._table = np.array([(function, args.ctypes.data, i) for function, args, i in flat], np.int64)
        self._address = self._table.ctypes.data
        self._threads = thread_count() if sum(map(bytes_moved, launches)) >= THREADED_BYTES else 1

    def _run(self, tasks: int, count: int) -> None:
        failed = _runtime().mg_run(tasks, count, 1 if _forked else self._threads)
        if failed != _NO_FAULT:
            raise bad_index([self._launches[failed]])

    def run(self) -> None:
        self._run(self._address, len(self._table))

    def run_timed(self) -> list[float]:
        seconds = []
        for table in np.split(self._table, np.flatnonzero(np.diff(self._table[:, 2])) + 1):
            start = time.perf_counter()
            self._run(table.ctypes.data, len(table))
            seconds.append(time.perf_counter() - start)
        return seconds

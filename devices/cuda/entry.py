"""The `__global__` function of a launch of fused kernels, and its arguments."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler import Address, Batch, Program
from minigrad.compiler.printer import block
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.dialect import CudaPrinter
from minigrad.devices.cuda.launch import early, in_turn
from minigrad.devices.cuda.tuning import Work

MAX_PARAMETERS = 256  # a kernel's parameters must fit in 4 kB


class EntryPoint(NamedTuple):
    """A launch's `__global__` function. Launches with equal entries share it."""

    programs: tuple[Program, ...]
    from_table: bool  # are its kernels and pointers listed in device memory, instead of passed as parameters?
    writes_state: bool

    @staticmethod
    def of(batch: Batch) -> EntryPoint:
        programs = tuple(dict.fromkeys(kernel.program for kernel in batch.kernels))
        from_table = len(batch.kernels) > 1 or len(batch.kernels[0].buffers) > MAX_PARAMETERS
        return EntryPoint(programs, from_table, any(buffer.memory.is_input for buffer in batch.writes))

    def source(self, name: str) -> str:
        printers = _printers(self.programs)
        lines = ["mg_await_earlier_kernels();", *["if (*mg_awaited(fault)) return;"] * self.writes_state]
        if self.from_table:
            # The table: each kernel's first block; then where its record is; then the records, each the
            # number of a program and its pointers.
            parameters = ["const int64_t* table", "int count"]
            lines.append("const int which = mg_find_kernel(table, count);")
            lines.append("const int64_t* record = table + table[count + which];")
            for i, printer in enumerate(printers):
                pointers = ", ".join(f"({kind})record[{slot + 1}]" for slot, kind in enumerate(printer.pointer_types()))
                lines.append(f"if (record[0] == {i}) return {name}_{i}(blockIdx.x - table[which], fault, {pointers});")
        else:
            parameters = [f"{kind} b{slot}" for slot, kind in enumerate(printers[0].pointer_types())]
            pointers = ", ".join(f"mg_awaited(b{slot})" for slot in range(len(parameters)))
            lines.append(f"{name}_0(blockIdx.x, fault, {pointers});")
        head = f'extern "C" __global__ void {printers[0].launch_bounds} {name}'
        head += f"(int* fault, {', '.join(parameters)})"
        functions = [printer.function(f"{name}_{i}") for i, printer in enumerate(printers)]
        return "\n\n".join([*functions, "\n".join(block(head, lines))])

    def launcher(self, batch: Batch, function: Any, address: Address) -> Work:
        printers, table = _printers(self.programs), None
        number_of = {program: number for number, program in enumerate(self.programs)}
        numbers = [number_of[kernel.program] for kernel in batch.kernels]
        *starts, total = itertools.accumulate((printers[number].blocks for number in numbers), initial=0)
        if self.from_table:
            records = [[n, *kernel.pointers(address)] for n, kernel in zip(numbers, batch.kernels, strict=True)]
            *places, _ = itertools.accumulate(map(len, records), initial=2 * len(records))
            table = driver.cupy().array([*starts, *places, *itertools.chain(*records)], np.int64)
            arguments = [table.data.ptr, len(records)]
        else:
            arguments = batch.kernels[0].pointers(address)
        words = [x.to_bytes(8, "little") for x in (driver.fault_address(), *arguments)]
        return in_turn([early(function, words, total, printers[0].threads)], table)


class SizedEntryPoint:
    """The `__global__` function that runs one program on many tensors, whose sizes come with their pointers."""

    def __init__(self, program: Program) -> None:
        self._printer = printer = CudaPrinter(program, any_size=program.axes[0] > 1)
        self._per_block = printer.threads // printer.lanes if printer.by_rows else printer.threads * printer.vector

    def source(self, name: str) -> str:
        """Its table has each tensor's first block, and then a record for each: the pointers and the size."""
        printer, types = self._printer, self._printer.pointer_types()
        arguments = [f"({kind})record[{slot}]" for slot, kind in enumerate(types)]
        if printer.any_size:
            arguments.append(f"record[{len(types)}]")
        lines = [
            "const int which = mg_find_kernel(table, count);",
            f"const int64_t* record = table + count + which * {len(types) + 1};",
            f"{name}_0(blockIdx.x - table[which], nullptr, {', '.join(arguments)});",  # it checks no index
        ]
        head = f'extern "C" __global__ void __launch_bounds__({printer.threads}) {name}'
        entry = block(f"{head}(const int64_t* table, int count)", lines)
        return "\n".join([printer.function(f"{name}_0"), *entry])

    def launcher(self, records: np.ndarray, function: Any) -> Callable[[], None]:
        blocks = -(-records[:, -1] // self._per_block)
        ends = blocks.cumsum()
        words = np.concatenate([ends - blocks, records.ravel()])
        table = driver.cupy().ndarray(words.shape, np.int64)
        table.data.copy_from_host_async(words.ctypes.data, words.nbytes)  # which has read `words` when it returns
        grid, arguments = (max(1, int(ends[-1])),), (table, np.int32(len(records)))
        return functools.partial(function, grid, (self._printer.threads,), arguments)


@functools.lru_cache(256)
def _printers(programs: tuple[Program, ...]) -> list[CudaPrinter]:
    return [CudaPrinter(program, alone=len(programs) == 1) for program in programs]

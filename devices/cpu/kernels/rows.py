"""The launch of rows.c, for compiled steps. Eager mode runs the array code, which reads a strided table as it lies."""

from __future__ import annotations

import functools

from minigrad.compiler.native import is_contiguous
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.rows import SUMMED, Rows, accepts
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel


def _plan(op: str, job: Job, **_: int) -> list[KernelLaunch]:
    rows = Rows(op, job)
    return [KernelSource.of("cpu/kernels/rows.c", rows.type).launch(op, rows)]


for op in ("take_rows", "put_rows", "add_rows"):
    facts = {"dtypes": SUMMED if op == "add_rows" else None, "updates": op == "put_rows"}
    CpuKernel.register(op, functools.partial(_plan, op), accepts, in_eager=False, reads=is_contiguous, **facts)

"""The launches of rope.cu."""

from __future__ import annotations

import functools

from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.rope import Rope, RopeTables, table_strides
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.kernels.pieces import is_aligned
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, over
from minigrad.ops.rope import Options

PIECES = 4  # that a thread has on their way at once


def _plan(job: Job, options: Options, backward: bool) -> list[KernelLaunch]:
    rope, (sin, cos, _, *xs) = Rope(job, options, backward), job.inputs
    vector, entries = PIECE_BYTES // xs[0].dtype.itemsize, 0 if sin is None else 2 * rope.table_width // rope.width
    span = vector if rope.adjacent else 2 * vector  # the features of one head that a thread takes
    heads = PIECES * vector // span
    aligned = rope.width % span == rope.features % span == 0 and all(is_aligned(x, x.strides, vector) for x in xs)
    if entries:
        at_once = vector // 2 if rope.adjacent and entries == 1 else vector
        aligned &= all(is_aligned(table, table_strides(table), at_once) for table in (sin, cos))
    flags = {"heads": heads, "adjacent": rope.adjacent, "table_entries": entries, "aligned": aligned}
    turning = -(-rope.width // span)
    across = turning + -(-(rope.features - rope.width) // span)
    threads = rope.outer * rope.inner * sum(-(-x.shape[2] // heads) for x in xs) * across
    arguments = {
        "rope": rope,
        "threads": threads,
        "across": across,
        "turning": turning,
        "fault": driver.fault_address(),
    }
    return [over(threads, KernelSource.of("cuda/kernels/rope.cu", *rope.types, **flags), "rope", arguments)]


def _plan_tables(job: Job, options: Options) -> list[KernelLaunch]:
    tables = RopeTables(job, options)
    source = KernelSource.of("cuda/kernels/rope.cu", *tables.types, heads=1, adjacent=0, table_entries=0, aligned=0)
    return [over(tables.d_sin.numel // 2, source, "rope_table_grad", tables)]


CudaKernel.register("rope", functools.partial(_plan, backward=False), in_compiled="alone", indices=2)
CudaKernel.register("rope_grad", functools.partial(_plan, backward=True), in_compiled="alone", indices=2)
CudaKernel.register("rope_table_grad", _plan_tables, in_compiled="alone")

"""The launches of rope.c and rope.cu, for rope, rope_grad and rope_table_grad."""

import functools
from collections.abc import Sequence
from typing import Any

from minigrad.base import Meta, Shape, Window, dtypes
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, number_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, over
from minigrad.devices.kernels.axes import is_aligned
from minigrad.ops.rope import POSITION_LIMIT, Options, frequencies, table_shape

PIECES = 4  # that a thread of the GPU has on their way at once


def _heads(xs: Sequence[Window]) -> list[dict[str, Any]]:
    return [{"at": x, "heads": x.shape[2], "strides": x.strides} for x in xs]


def _table_strides(table: Window) -> Shape:
    """Those of the table as [B, P, W]. Of the two middle axes of four, one has size 1 and so stride 0."""
    strides = table.strides
    return (0, *strides) if len(strides) == 2 else (strides[0], strides[1] + strides[2], strides[3])


class Rope:
    def __init__(self, job: Job, options: Options, backward: bool) -> None:
        sin, cos, ids, *xs = job.inputs
        self.x, self.y, self.width = _heads(xs), job.outputs, options.sizes(xs[0].meta)[2]
        self.outer, self.inner, _, self.features = xs[0].shape
        self.adjacent, self.time_major, self.backward = options.pairing == "adjacent", options.time_major, backward
        self.types = number_type("T", xs[0].dtype), number_type("Table", (sin or xs[0]).dtype)
        self.sin, self.cos = (table and {"at": table, "strides": _table_strides(table)} for table in (sin, cos))
        self.table_width = sin.shape[-1] if sin else 0
        self.turns = job.constant(frequencies(options.base, self.width)) if self.width and not sin else None
        self.ids = ids and {"at": ids, "bytes": -1 if ids.dtype is dtypes.uint8 else ids.dtype.itemsize}
        self.id_strides = ids and (0, 0, *ids.strides)[-2:]
        self.id_limit = table_shape(sin.meta)[1] if sin else POSITION_LIMIT
        if ids:
            allowed = f"be in [0, {self.id_limit - 1}]" if sin else "not be negative, nor reach 2^62"
            job.bad_index = f"rope: a position id is out of range: it must {allowed}"


def _plan_cpu(job: Job, options: Options, backward: bool) -> list[KernelLaunch]:
    rope = Rope(job, options, backward)
    return [KernelSource.of("rope.c", *rope.types).launch("rope", rope)]


def _shares_angles(sin: Any, cos: Any, ids: Any, *xs: Meta, options: Options) -> bool | str:
    shares = options.pairing == "adjacent" and sum(x.shape[2] for x in xs) >= 4
    return shares or "generated code is faster with half pairing or under four heads"


def _plan_cuda(job: Job, options: Options, backward: bool) -> list[KernelLaunch]:
    rope, (sin, cos, _, *xs) = Rope(job, options, backward), job.inputs
    vector, entries = PIECE_BYTES // xs[0].dtype.itemsize, 0 if sin is None else 2 * rope.table_width // rope.width
    span = vector if rope.adjacent else 2 * vector  # the features of one head that a thread takes
    heads = PIECES * vector // span
    aligned = rope.width % span == rope.features % span == 0 and all(is_aligned(x, x.strides, vector) for x in xs)
    if entries:
        at_once = vector // 2 if rope.adjacent and entries == 1 else vector
        aligned &= all(is_aligned(table, _table_strides(table), at_once) for table in (sin, cos))
    flags = {"heads": heads, "adjacent": rope.adjacent, "table_entries": entries, "aligned": aligned}
    turning = -(-rope.width // span)
    across = turning + -(-(rope.features - rope.width) // span)
    threads = rope.outer * rope.inner * sum(-(-x.shape[2] // heads) for x in xs) * across
    source, fault = KernelSource.of("rope.cu", *rope.types, **flags), driver.fault_address()
    arguments = {"rope": rope, "threads": threads, "across": across, "turning": turning, "fault": fault}
    return [over(threads, source, "rope", arguments)]


class RopeTables:
    def __init__(self, job: Job, options: Options) -> None:
        self.g, self.x, (self.d_sin, self.d_cos) = _heads(job.inputs[::2]), _heads(job.inputs[1::2]), job.outputs
        (self.outer, self.inner, self.width), self.adjacent = self.d_sin.shape, options.pairing == "adjacent"
        self.types = number_type("T", job.inputs[0].dtype), number_type("Table", job.inputs[0].dtype)


def _plan_tables_cpu(job: Job, options: Options) -> list[KernelLaunch]:
    tables = RopeTables(job, options)
    return [KernelSource.of("rope.c", *tables.types).launch("rope_table_grad", tables)]


def _plan_tables_cuda(job: Job, options: Options) -> list[KernelLaunch]:
    tables = RopeTables(job, options)
    source = KernelSource.of("rope.cu", *tables.types, heads=1, adjacent=0, table_entries=0, aligned=0)
    return [over(tables.d_sin.numel // 2, source, "rope_table_grad", tables)]


for op in ("rope", "rope_grad"):
    cpu, cuda = (functools.partial(plan, backward=op == "rope_grad") for plan in (_plan_cpu, _plan_cuda))
    CpuKernel.register(op, cpu, in_compiled="never", indices=2)
    alone: dict[str, Any] = {"in_compiled": "alone", "indices": 2}
    CpuKernel.register(op, cpu, _shares_angles, name="built-in C, also in compiled steps", **alone)
    CudaKernel.register(op, cuda, **alone)
CpuKernel.register("rope_table_grad", _plan_tables_cpu, in_compiled="never")
CudaKernel.register("rope_table_grad", _plan_tables_cuda, in_compiled="alone")

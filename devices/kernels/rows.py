"""The launches of rows.c and rows.cu, for compiled steps and for eager mode.

Eager mode passes the sizes with each launch. It leaves put_rows, and picking from a strided table, to the array code.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import Meta, dtypes
from minigrad.compiler.native import is_contiguous
from minigrad.core import DEVICES, OPS
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, bits_type
from minigrad.devices.common.planned import THREADED_BYTES, Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel, starter
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.dialect import THREADS
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, LibraryCall, loaded, module_of, over, packed, zeroing
from minigrad.devices.determinism import are_deterministic_algorithms_enabled
from minigrad.devices.kernels import parts
from minigrad.plugins import register_kernel
from minigrad.plugins.kernel import Kernel

SUMMED = {dtypes.int64: "uint64_t", dtypes.float32: "float", dtypes.float64: "double"}  # unsigned sums wrap alike
LEAST_ADDED = 1 << 11  # on the CPU, an eager sum of fewer elements does not wait for the C compiler
_DEVICE_TO_DEVICE = 3  # cudaMemcpyKind
_PARTS = frozenset(["add", "add_rows"])
_address = DEVICES["cpu"].backend().address


def _accepts(first: Meta, ids: Meta, *rows: Meta, **attrs: Any) -> bool | str:
    return ids.dtype is dtypes.int64 or "it takes int64 ids"


class Rows:
    fault: int | None = None  # only the GPU's struct has it

    def __init__(self, op: str, job: Job) -> None:
        (first, self.ids, *rest), (self.out,) = job.inputs, job.outputs
        self.table = None if op == "add_rows" else first
        self.rows = first if op == "add_rows" else rest[0] if rest else None
        table, self.id_count = self.table or self.out, self.ids.numel
        self.count = table.shape[0] if table.shape else 1
        self.row_bytes = table.meta.nbytes // self.count
        self.type = f"typedef {SUMMED[first.dtype] if op == 'add_rows' else 'float'} T;"


def _plan_cpu(op: str, job: Job, **_: int) -> list[KernelLaunch]:
    rows = Rows(op, job)
    return [KernelSource.of("rows.c", rows.type).launch(op, rows)]


def _source(summed: str, unit: int = PIECE_BYTES) -> KernelSource:
    return KernelSource.of("rows.cu", summed, bits_type("Unit", unit))


def _plan_cuda(op: str, job: Job, **_: int) -> list[Any]:
    call = Rows(op, job)
    nbytes = call.id_count * call.row_bytes
    if op == "add_rows":
        return [zeroing(call.out), over(nbytes // call.out.dtype.itemsize, _source(call.type), op, call)]
    unit = math.gcd(call.row_bytes, (call.rows or job.inputs[0]).alignment(PIECE_BYTES))
    if job.in_place:
        call.fault = driver.fault_address()
    launch = over(nbytes // unit, _source(call.type, unit), op, call)
    if op == "take_rows" or job.in_place:
        return [launch]

    def copy(workspace: int, out: int, table: int) -> None:
        cuda = driver.cupy().cuda
        cuda.runtime.memcpyAsync(out, table, call.out.meta.nbytes, _DEVICE_TO_DEVICE, cuda.get_current_stream().ptr)

    return [LibraryCall(copy, [call.out, job.inputs[0]]), launch]


def _is_worth_compiling(rows: Meta, ids: Meta, **attrs: int) -> bool | str:
    if not rows.numel or (rows.device.type == "cpu" and not (rows.numel >= LEAST_ADDED and runtime.usable())):
        return "the call is too small to be worth compiling for"
    return True


def _adds_to_table(table: Meta, ids: Meta, rows: Meta) -> bool | str:
    if table.dtype not in SUMMED:
        return f"it does not take {table.dtype}"
    if table.device.type == "cuda" and _needs_an_order(rows, ids, count=0) is True:
        return "deterministic algorithms are on"
    verdict = _is_worth_compiling(rows, ids)
    return parts.can_replace(table.device, _PARTS) if verdict is True else verdict


@functools.cache
def _adder(device: str, dtype: Any, threaded: bool = False) -> Callable[..., None]:
    """The launch of add_rows for any sizes."""
    summed = f"typedef {SUMMED[dtypes.from_numpy(dtype)]} T;"
    names = "rows", "ids", "out", "table", "count", "id_count", "row_bytes"
    arguments: dict[str, Any] = {name: Given(i) for i, name in enumerate(names)}
    if device == "cpu":
        return starter([KernelSource.of("rows.c", summed).launch("add_rows", arguments)], threaded)
    return loaded(_source(summed).launch("add_rows", arguments | {"fault": None}, Given(-1), THREADS))


def _add_in_c(table: Any, ids: Any, rows: Any, count: int = 0) -> Any:
    """Without a table, it adds to `count` rows of zeros."""
    out = np.empty((count, *rows.shape[ids.ndim :]) if table is None else table.shape, rows.dtype)
    arrays = [x if x is None else np.ascontiguousarray(x) for x in (rows, ids, out, table)]
    start = _adder("cpu", rows.dtype, rows.nbytes + out.nbytes >= THREADED_BYTES)
    start([*[0 if x is None else _address(x) for x in arrays], len(out), ids.size, rows.nbytes // ids.size])
    return out


def _add_in_cuda(table: Any, ids: Any, rows: Any, count: int = 0) -> Any:
    shape, rows, ids = (count, *rows.shape[ids.ndim :]), packed(rows), packed(ids)
    out = driver.cupy().zeros(shape, rows.dtype) if table is None else DEVICES["cuda"].copy(table)
    sizes = len(out), ids.size, rows.nbytes // ids.size, -(-rows.size // THREADS)
    _adder("cuda", rows.dtype)([rows.data.ptr, ids.data.ptr, out.data.ptr, 0, *sizes], 0)
    return out


@functools.cache
def _taker(unit: int) -> Callable[..., None]:
    names = "table", "ids", "out", "id_count", "row_bytes"
    arguments = {name: Given(i) for i, name in enumerate(names)} | dict.fromkeys(("rows", "count", "fault"))
    return loaded(_source("typedef float T;", unit).launch("take_rows", arguments, Given(-1), THREADS))


def _take_in_cuda(table: Any, ids: Any) -> Any:
    """The host needs half as long for this as for CuPy's `take`."""
    if not (table.flags.c_contiguous and table.size and ids.size):
        return OPS["take_rows"].forward(driver.cupy(), table, ids)
    out, ids, at = type(table)(ids.shape + table.shape[1:], table.dtype), packed(ids), table.data.ptr
    unit = math.gcd(row_bytes := out.nbytes // ids.size, at, PIECE_BYTES)
    _taker(unit)([at, ids.data.ptr, out.data.ptr, ids.size, row_bytes, -(-out.nbytes // (unit * THREADS))], 0)
    return out


def _needs_an_order(rows: Meta, ids: Meta, *, count: int) -> bool | str:
    if rows.dtype is dtypes.int64:
        return "integers have the same sum in any order"
    return are_deterministic_algorithms_enabled() or "deterministic algorithms are off"


def _add_in_order(rows: Any, ids: Any, *, count: int) -> Any:
    """add_rows without atomic additions. It sorts, so a CUDA graph cannot hold it."""
    xp, dtype = driver.cupy(), dtypes.from_numpy(rows.dtype)
    terms = rows.astype(dtypes.widened(dtype).numpy, order="C", copy=False)
    table = xp.zeros((count, *rows.shape[ids.ndim :]), terms.dtype)
    if rows.size:
        ids = ids.astype(np.int64, copy=False).ravel()
        order = xp.argsort(ids)  # which is stable
        real = dtypes.from_numpy(terms.real.dtype)
        total = terms.nbytes // real.itemsize
        arguments = terms, ids[order], order, table, np.int64(ids.size), np.int64(total // ids.size)
        function = module_of(_source(f"typedef {SUMMED[real]} T;")).get_function("add_rows_in_order")
        function((-(-total // THREADS),), (THREADS,), arguments)
    return table.astype(rows.dtype, copy=False)


for kind, plan in (CpuKernel, _plan_cpu), (CudaKernel, _plan_cuda):
    for op in ("take_rows", "put_rows", "add_rows"):
        facts = {"dtypes": SUMMED if op == "add_rows" else None, "updates": op == "put_rows"}
        kind.register(op, functools.partial(plan, op), _accepts, in_eager=False, reads=is_contiguous, **facts)
for device, name, run in ("cpu", "built-in C", _add_in_c), ("cuda", "built-in CUDA", _add_in_cuda):
    to_zeros = functools.partial(lambda add, rows, ids, count: add(None, ids, rows, count), run)
    Kernel("add_rows", DEVICES[device], name, to_zeros, SUMMED, (_accepts, _is_worth_compiling), "never").add()
    Kernel("index_add", DEVICES[device], name, run, SUMMED, (_accepts, _adds_to_table), "never").add()
register_kernel("take_rows", "cuda", _take_in_cuda, accepts=_accepts, in_compiled="never", name="built-in CUDA")
register_kernel("add_rows", "cuda", _add_in_order, accepts=_needs_an_order, name="ordered")

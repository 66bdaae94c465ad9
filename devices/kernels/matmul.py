"""Matrix products: on matmul.c and matmul16.c for the CPU, and on cuBLASLt for the GPU.

A compiled step on the CPU has no BLAS, so there they take all products of floats.

On the GPU, eager mode takes the algorithm that cuBLASLt expects to be fastest. A compiled step times several for a
large product, and matmul.cu too. The fast ones need rows of 16-bit floats or TF32 that start on multiples of 16 bytes,
and are a multiple of that long. With a vocabulary of 50,257 the others take seven times as long. So a step pads the
rows of a product that is large or suits matmul.cu. It also cuts a large one into an aligned part and a sliver.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.base import DType, Meta, Shape, Window, dtypes
from minigrad.core import DEVICES
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, number_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import epilogue
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda import cublas, driver, tensor_cores
from minigrad.devices.cuda.launch import CudaKernel, LibraryCall, Race, zeroing
from minigrad.plugins import register_kernel

LARGE_FLOPS, TUNED_ALGORITHMS = 2e9, 8  # a product this large has that many algorithms timed
CUT_FLOPS = 5e8  # a smaller one is not worth a second launch


def tile_types(dtype: DType, result: DType) -> tuple[str, ...]:
    """What tile.h and matmul.h expect to be declared."""
    return number_type("T", dtype), number_type("C", result), f"#define {dtype.name.upper()} 1"


def c_source(dtype: DType, result: DType) -> KernelSource:
    return KernelSource.of("matmul16.c" if dtype in dtypes.FLOATS16 else "matmul.c", *tile_types(dtype, result))


def plan_cpu(job: Job, wide: bool = False) -> list[KernelLaunch]:
    """A third input is added to the product."""
    (a, b, *_), (out,) = job.inputs, job.outputs
    batch, product = out.shape[:-2], epilogue.product_of(job)
    strides = (x.expand(*batch, *x.shape[-2:]).strides for x in (a, b))
    axes = [{"size": size, "a_stride": x, "b_stride": y} for size, x, y in zip(batch, *strides, strict=False)]
    source = c_source(a.dtype, out.dtype)
    return [source.launch("mg_matmul", {"product": product, "rank": len(batch), "batch": axes})]


def _batch(a: Meta | Window, b: Meta | Window) -> Shape:
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])


def multiply_adds(a: Meta | Window, b: Meta | Window) -> int:
    return math.prod((*_batch(a, b), *a.shape[-2:], b.shape[-1]))


def _batches_agree(a: Meta, b: Meta, wide: bool = False) -> bool | str:
    """Is each operand one matrix, or a whole batch? Anything between has no single batch stride."""
    counts = 1, math.prod(_batch(a, b))
    return all(math.prod(x.shape[:-2]) in counts for x in (a, b)) or "an operand must be broadcast first"


def _can_read(x: Window, metas: Sequence[Meta]) -> bool:
    return cublas.describe(x, _batch(*metas)) is not None


def _is_large(a: Meta | Window, b: Meta | Window) -> bool:
    return 2 * multiply_adds(a, b) >= LARGE_FLOPS


def _unit(x: Meta | Window) -> int:
    """How many of its elements lie between two aligned addresses."""
    return cublas.ALIGNMENT // x.dtype.itemsize


def _is_cut(a: Meta | Window, b: Meta | Window) -> bool:
    return (
        (a.dtype in dtypes.FLOATS16 or cublas.uses_tf32(a.dtype))
        and a.ndim == b.ndim == 2
        and 2 * multiply_adds(a, b) >= CUT_FLOPS
    )


def _pitch(length: int, a: Meta, b: Meta) -> int:
    has_tiles = a.dtype in dtypes.FLOATS16 and a.ndim == b.ndim == 2 and a.shape[0] >= tensor_cores.BOX
    return -(-length // _unit(a)) * _unit(a) if (has_tiles or _is_cut(a, b)) and length > _unit(a) else length


def cublas_adds(depth: int, columns: int, itemsize: int) -> bool:
    """Can cuBLAS add a bias as it stores the product? Its fast algorithms do so only to aligned rows."""
    return itemsize < 8 and depth * itemsize % cublas.ALIGNMENT == columns * itemsize % cublas.ALIGNMENT == 0


def _adds(a: Meta, b: Meta) -> bool:
    return cublas_adds(a.shape[1], b.shape[1], a.dtype.itemsize)


def _cut(x: Window, axis: int, unit: int) -> tuple[Window, Window]:
    """The sliver, then the aligned part."""
    edge = x.shape[axis] - x.shape[axis] % unit
    return (x[:, edge:], x[:, :edge]) if axis else (x[edge:], x[:edge])


def pieces(out: Window, a: Window, b: Window, *addend: Window) -> list[tuple[Window, ...]]:
    """Products that make this one, if run in order. Where the sum is cut, each of its two parts is rounded."""
    unit = _unit(a)

    def is_odd(x: Window, axis: int) -> bool:
        return x.strides[axis] == 1 and x.shape[axis] % unit > 0 and x.shape[axis] > unit

    if not addend and _is_cut(a, b) and all(max(x.strides) % unit == 0 for x in (out, a, b)):
        if is_odd(out, 1):
            return [each for x, y in zip(_cut(out, 1, unit), _cut(b, 1, unit), strict=True) for each in pieces(x, a, y)]
        if is_odd(a, 0):
            return [each for x, y in zip(_cut(out, 0, unit), _cut(a, 0, unit), strict=True) for each in pieces(x, y, b)]
        if (is_odd(a, 1) or is_odd(b, 0)) and _is_large(a, b):
            sliver, aligned = zip(_cut(a, 1, unit), _cut(b, 0, unit), strict=True)
            return [(out, *sliver), (out, *aligned, out)]
    return [(out, a, b, *addend)]


@functools.lru_cache(1024)
def _algorithms(problem: cublas.Problem, count: int) -> list[tuple[Callable[..., None], int]]:
    """Each one's launcher and the size of its workspace. Equal products share what cuBLASLt prepares."""
    product = cublas.Product(problem)
    return [(product.launcher(algorithm), algorithm.workspace) for algorithm in product.algorithms(count)]


def _plan_cuda(job: Job, wide: bool = False) -> list[LibraryCall]:
    (a, b), (out,) = job.inputs, job.outputs
    if not a.shape[-1]:  # a sum of no terms
        return [zeroing(out)]
    ((launcher, workspace),) = _algorithms(cublas.Problem.of(out, a, b), 1)
    return [LibraryCall(launcher, (out, a, b), workspace)]


def _plan_cuda_step(job: Job, wide: bool = False) -> list[Race]:
    """A third input is added to the product. With several results, each has the next two inputs."""
    races, count = [], len(job.inputs) // len(job.outputs)
    products = [(out, *job.inputs[i * count :][:count]) for i, out in enumerate(job.outputs)]
    for windows in (piece for product in products for piece in pieces(*product)):
        problem = cublas.Problem.of(*windows)
        found = _algorithms(problem, TUNED_ALGORITHMS if _is_large(*windows[1:3]) else 1)
        first, *rivals = (functools.partial(LibraryCall, launcher, windows, nbytes) for launcher, nbytes in found)
        races.append(Race(f"{problem} {cublas.version()}", [first()], rivals))
    return races


def _broadcast_first(a: Any, b: Any, **attrs: bool) -> Any:
    arrays = [driver.cupy().broadcast_to(x, (*_batch(a, b), *x.shape[-2:])) for x in (a, b)]
    metas = [Meta(x.shape, dtypes.from_numpy(x.dtype), _eager.device) for x in arrays]
    return _eager.prepare(metas, attrs)(*arrays)


_on_cpu = dict[str, Any](in_eager=False, adds=lambda a, b: True, carries=epilogue.carries)
CpuKernel.register("matmul", plan_cpu, dtypes=dtypes.FLOATS, **_on_cpu)
_cuda, _facts = DEVICES["cuda"], dict[str, Any](name="cuBLAS", dtypes=dtypes.FLOATS, reads=_can_read)
_eager = CudaKernel("matmul", _cuda, run=_plan_cuda, conditions=(_batches_agree,), in_compiled="never", **_facts)
_in_step = dict[str, Any](in_eager=False, adds=_adds, pitch=_pitch)
_in_step.update(carries=tensor_cores.carries, fills=tensor_cores.fills)
CudaKernel.register("matmul", _plan_cuda_step, _batches_agree, **_in_step, **_facts)
register_kernel("matmul", "cuda", _broadcast_first, dtypes=dtypes.FLOATS, in_compiled="never", name="cuBLAS")
_eager.add()

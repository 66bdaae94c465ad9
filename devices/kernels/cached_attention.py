"""The launches of cached_attention.c and cached_attention.cu."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from minigrad.base import Meta, Window, dtypes
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, number_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel
from minigrad.devices.kernels.axes import has_aligned_rows

MAX_WIDTH = 1024  # of a head on the CPU; two of them lie on a thread's stack
BLOCK = 512  # of the GPU's threads, for one query


def _accepts(q: Meta, k: Meta, v: Meta, positions: Meta, *, scale: float) -> bool | str:
    takes = q.dtype is not dtypes.float64 and positions.dtype is dtypes.int64
    return takes or "it takes float32 or 16-bit floats, and int64 positions"


def _can_read(x: Window, metas: Sequence[Meta], piece_bytes: int = 1) -> bool:
    return x.ndim == 2 or has_aligned_rows(x, piece_bytes)  # the positions may lie in any way


def _arguments(job: Job, scale: float) -> dict[str, Any]:
    (q, k, v, positions), (out,) = job.inputs, job.outputs
    fields = {"out": out, "positions": positions, "scale": scale}
    for name, x in ("q", q), ("k", k), ("v", v):
        fields[name] = {"at": x, "batch": x.strides[0], "token": x.strides[1], "head": x.strides[2]}
    fields["position_batch"], fields["position_token"] = positions.strides
    fields["batches"], fields["queries"], fields["heads"] = q.shape[:3]
    fields["keys"], fields["key_heads"], fields["width"] = k.shape[1:]
    return fields


def _fits_cpu(q: Meta, *others: Meta, **attrs: Any) -> bool | str:
    return q.shape[3] <= MAX_WIDTH or f"it takes head sizes up to {MAX_WIDTH}"


def _plan_cpu(job: Job, scale: float) -> list[KernelLaunch]:
    source = KernelSource.of("cached_attention.c", number_type("T", job.inputs[0].dtype), width=job.inputs[1].shape[3])
    return [source.launch("cached_attention", _arguments(job, scale))]


def _fits_cuda(q: Meta, *others: Meta, **attrs: Any) -> bool | str:
    pieces, rest = divmod(q.shape[3] * q.dtype.itemsize, PIECE_BYTES)
    return (not rest and pieces <= 32) or f"a head must be up to 32 pieces of {PIECE_BYTES} bytes"


def _plan_cuda(job: Job, scale: float) -> list[KernelLaunch]:
    q = job.inputs[0]
    team = 1 << (q.shape[3] * q.dtype.itemsize // PIECE_BYTES - 1).bit_length()
    source = KernelSource.of("cached_attention.cu", number_type("T", q.dtype), team=team, block=BLOCK)
    return [source.launch("cached_attention", _arguments(job, scale), math.prod(q.shape[:3]), BLOCK)]


CpuKernel.register("cached_attention", _plan_cpu, _fits_cpu, _accepts, reads=_can_read)
_can_read_pieces = functools.partial(_can_read, piece_bytes=PIECE_BYTES)
CudaKernel.register("cached_attention", _plan_cuda, _fits_cuda, _accepts, reads=_can_read_pieces)

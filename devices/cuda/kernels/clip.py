"""The launch of clip.cu."""

from __future__ import annotations

import math

from minigrad.base.window import Window
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.clip import Clip
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda.kernels.pieces import is_aligned
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, over


def _plan(job: Job) -> list[KernelLaunch]:
    clip = Clip(job)
    sizes, steps = zip(*reversed(clip.axes.at), strict=True)
    tensors = [(x, strides) for x, *strides in zip(clip.operands, *steps, strict=True) if isinstance(x, Window)]
    vector = PIECE_BYTES // max(x.dtype.itemsize for x, _ in tensors)
    aligned = sizes[-1] % vector == 0 and all(is_aligned(x, strides, vector) for x, strides in tensors)
    bounds = any(isinstance(bound, Window) for bound in job.inputs[-2:])
    source = KernelSource.of("cuda/kernels/clip.cu", *clip.types, vector=vector, aligned=aligned, tensor_bounds=bounds)
    threads = math.prod(sizes[:-1]) * -(-sizes[-1] // vector)
    return [over(threads, source, clip.function, {"clip": clip, "threads": threads})]


CudaKernel.register("clip", _plan, in_compiled="never", follows=(0,))
CudaKernel.register("clip_grad", _plan, in_compiled="never", follows=(1,))

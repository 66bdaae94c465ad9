"""The launches of clip.c and clip.cu, for clip and clip_grad."""

import math
from typing import Any

import numpy as np

from minigrad.base import Window
from minigrad.compiler.printer import memory_type
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, bits_of, number_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel, over
from minigrad.devices.kernels.axes import Axes, is_aligned


class Clip:
    def __init__(self, job: Job) -> None:
        (*upstream, self.x, low, high), (self.out,) = job.inputs, job.outputs
        self.g, self.function = upstream[0] if upstream else None, "clip_grad" if upstream else "clip"
        self.operands, shape, dtype = (self.out, self.x, self.g, low, high), self.out.shape, self.out.dtype
        order = sorted(range(len(shape)), key=lambda d: -self.out.strides[d])
        strides = [x.expand(shape).strides if isinstance(x, Window) else (0,) * len(shape) for x in self.operands]
        self.axes = Axes(*(tuple(column[d] for d in order) for column in (shape, *strides)))
        self.types = number_type("T", dtype), f"typedef {memory_type(self.x.dtype)} X;"

        def bound(given: Any, absent: float) -> dict[str, Any]:
            if isinstance(given, Window):
                return {"at": given, "word": 0}
            return {"at": None, "word": bits_of(absent if given is None else given, dtype)}

        limits = None if dtype.is_floating_point else np.iinfo(dtype.numpy)
        self.low = bound(low, limits.min if limits else -math.inf)
        self.high = bound(high, limits.max if limits else math.inf)


def _plan_cpu(job: Job) -> list[KernelLaunch]:
    clip = Clip(job)
    return [KernelSource.of("clip.c", *clip.types).launch(clip.function, clip)]


def _plan_cuda(job: Job) -> list[KernelLaunch]:
    clip = Clip(job)
    sizes, steps = zip(*reversed(clip.axes.at), strict=True)
    tensors = [(x, strides) for x, *strides in zip(clip.operands, *steps, strict=True) if isinstance(x, Window)]
    vector = PIECE_BYTES // max(x.dtype.itemsize for x, _ in tensors)
    aligned = sizes[-1] % vector == 0 and all(is_aligned(x, strides, vector) for x, strides in tensors)
    bounds = any(isinstance(bound, Window) for bound in job.inputs[-2:])
    source = KernelSource.of("clip.cu", *clip.types, vector=vector, aligned=aligned, tensor_bounds=bounds)
    threads = math.prod(sizes[:-1]) * -(-sizes[-1] // vector)
    return [over(threads, source, clip.function, {"clip": clip, "threads": threads})]


for kind, plan in (CpuKernel, _plan_cpu), (CudaKernel, _plan_cuda):
    kind.register("clip", plan, in_compiled="never", follows=(0,))
    kind.register("clip_grad", plan, in_compiled="never", follows=(1,))

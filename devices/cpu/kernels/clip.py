"""The launch of clip.c."""

from __future__ import annotations

from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.clip import Clip
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel


def _plan(job: Job) -> list[KernelLaunch]:
    clip = Clip(job)
    return [KernelSource.of("cpu/kernels/clip.c", *clip.types).launch(clip.function, clip)]


CpuKernel.register("clip", _plan, in_compiled="never", follows=(0,))
CpuKernel.register("clip_grad", _plan, in_compiled="never", follows=(1,))

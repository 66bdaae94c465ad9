"""The launch of partial_concat.c."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.base.meta import Meta
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.partial_concat import Concat
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.ops.partial_concat import window


def _plan(job: Job, start: int, length: int, wanted: Sequence[int] | None = None, **_: int) -> list[KernelLaunch]:
    concat = Concat(job, start, length, wanted, widest_unit=1)
    source = KernelSource.of("cpu/kernels/partial_concat.c", concat.type, "#define MAX_PARTS")  # any number of them
    return [source.launch(concat.function, concat)]


def _has_wide_windows(x: Meta, *others: Meta, start: int, length: int, **attrs: Any) -> bool | str:
    nbytes = window(attrs.get("width", x.shape[1]), start, length)[1] * x.dtype.itemsize
    return nbytes >= 64 or "generated code is faster with windows under 64 bytes"


for op in ("partial_concat", "partial_concat_grad"):
    CpuKernel.register(op, _plan, in_compiled="never")
    CpuKernel.register(op, _plan, _has_wide_windows, name="built-in C, also in compiled steps", in_compiled="alone")

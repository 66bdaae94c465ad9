"""The launches of rope.c."""

from __future__ import annotations

import functools
from typing import Any

from minigrad.base.meta import Meta
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.rope import Rope, RopeTables
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.ops.rope import Options


def _plan(job: Job, options: Options, backward: bool) -> list[KernelLaunch]:
    rope = Rope(job, options, backward)
    return [KernelSource.of("cpu/kernels/rope.c", *rope.types).launch("rope", rope)]


def _plan_tables(job: Job, options: Options) -> list[KernelLaunch]:
    tables = RopeTables(job, options)
    return [KernelSource.of("cpu/kernels/rope.c", *tables.types).launch("rope_table_grad", tables)]


def _shares_angles(sin: Any, cos: Any, ids: Any, *xs: Meta, options: Options) -> bool | str:
    shares = options.pairing == "adjacent" and sum(x.shape[2] for x in xs) >= 4
    return shares or "generated code is faster with half pairing or under four heads"


for op in ("rope", "rope_grad"):
    plan = functools.partial(_plan, backward=op == "rope_grad")
    CpuKernel.register(op, plan, in_compiled="never", indices=2)
    CpuKernel.register(
        op, plan, _shares_angles, name="built-in C, also in compiled steps", in_compiled="alone", indices=2
    )
CpuKernel.register("rope_table_grad", _plan_tables, in_compiled="never")

"""The generated kernels of eager mode, in C."""

from __future__ import annotations

from typing import Any

from minigrad.compiler.printer import can_take_any_size
from minigrad.compiler.program import Program
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels import generated
from minigrad.devices.cpu.dialect import CpuPrinter
from minigrad.devices.cpu.launch import CpuKernel

LEAST_ELEMENTS = 1 << 15  # a smaller call does not wait for the C compiler


def _launch(program: Program, pointers: list[Any]) -> KernelLaunch:
    printer = CpuPrinter(program, can_take_any_size(program))
    return KernelLaunch(KernelSource(printer.function("fused")), "fused", [*pointers, printer.axes[0]])


generated.register(CpuKernel, _launch, LEAST_ELEMENTS)

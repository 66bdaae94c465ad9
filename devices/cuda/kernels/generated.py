"""The generated kernels of eager mode, in CUDA."""

from __future__ import annotations

from typing import Any

from minigrad.compiler.printer import block, can_take_any_size
from minigrad.compiler.program import Program
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels import generated
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.dialect import CudaPrinter
from minigrad.devices.cuda.launch import CudaKernel


def _launch(program: Program, pointers: list[Any]) -> KernelLaunch:
    printer = CudaPrinter(program, can_take_any_size(program))
    words = [driver.fault_address(), *pointers, printer.axes[0]]
    arguments = [f"({kind})w.at[{slot}]" for slot, kind in enumerate(["int*", *printer.pointer_types()])]
    if printer.any_size:
        arguments.append(f"w.at[{len(words) - 1}]")
    head = f'extern "C" __global__ void __launch_bounds__({printer.threads}) fused(const Words w)'
    entry = block(head, [f"work(blockIdx.x, {', '.join(arguments)});"])
    text = "\n".join([printer.function("work"), f"struct Words {{ int64_t at[{len(words)}]; }};", *entry])
    return KernelLaunch(KernelSource(text), "fused", words, printer.blocks, printer.threads)


generated.register(CudaKernel, _launch)

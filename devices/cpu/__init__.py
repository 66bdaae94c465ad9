"""The CPU: NumPy and hand-written C in eager mode, and generated C for compiled steps."""

from typing import Any

import numpy as np

from minigrad.core import Device
from minigrad.devices.cpu import memory, toolchain
from minigrad.devices.cpu.backend import CpuBackend
from minigrad.devices.cpu.runtime import thread_count
from minigrad.plugins import register_device


class CpuDevice(Device):
    __slots__ = ()
    xp: Any = np
    steady = True
    _compiles_with = CpuBackend()

    def free_bytes(self) -> int | None:
        return memory.free_bytes()

    def describe(self) -> str:
        compiler = toolchain.find()
        if compiler is None:
            return f"NumPy {np.__version__} only: {toolchain.NO_COMPILER}"
        threads = f"{thread_count()} threads" if compiler.openmp else "one thread (the compiler has no OpenMP)"
        return f"NumPy {np.__version__}; kernels use {compiler.version}, on {threads}"


# glibc gives freed memory back to the system, so each eager step would fault in its activations' pages again. But it
# keeps twice as much as the largest block that has been freed. So free a large one, without touching it.
np.empty(16 << 20, np.uint8)
register_device(CpuDevice("cpu"))

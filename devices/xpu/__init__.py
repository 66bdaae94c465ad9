"""An emulated accelerator, modelled on Kunlun chips as Paddle drives them. It is for learning and for testing kernels.

A reading order: `spec`, `memory`, `array`, `dma`, `cores` and `machine` are the hardware; `launch` turns a core program
into a kernel, and `kernels` holds the built-in ones; `interpreter`, `epilogue` and `backend` run compiled steps.
"""

import numpy as np

from minigrad.base import DType, Shape
from minigrad.core import Device
from minigrad.devices.common import import_all
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.backend import XpuBackend
from minigrad.devices.xpu.launch import contiguous_copy, copy
from minigrad.devices.xpu.machine import machine as _machine
from minigrad.plugins import register_device


class XpuDevice(Device):
    __slots__ = ()
    array_type = XpuArray
    counts_itself = True
    _compiles_with = XpuBackend()

    def why_unavailable(self) -> str | None:
        try:
            _machine()
        except (ValueError, MemoryError) as error:
            return str(error)
        return None

    def describe(self) -> str:
        now = _machine().spec
        sizes = [_size(now.global_bytes), _size(now.l3_bytes), _size(now.local_bytes)]
        return "an emulated {}: {} cores; {} global, {} L3, {} local".format(now.generation, now.cores, *sizes)

    def free_bytes(self) -> int:
        return _machine().spec.global_bytes - _machine().allocated

    def from_numpy(self, array: np.ndarray) -> XpuArray:
        return _machine().upload(array, _machine().empty(array.shape, array.dtype))

    def to_numpy(self, array: XpuArray) -> np.ndarray:
        return _machine().download(array)

    def empty(self, shape: Shape, dtype: DType) -> XpuArray:
        return _machine().empty(shape, dtype)

    def copy(self, array: XpuArray) -> XpuArray:
        return contiguous_copy(array)

    def assign(self, target: XpuArray, source: XpuArray) -> None:
        if target.size:
            copy.checked(source, target)

    def shares_memory(self, array: XpuArray, owner: XpuArray) -> bool:
        return array.buffer is owner.buffer


def _size(nbytes: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("bytes", 1))
    return next((f"{nbytes // size:,} {unit}" for unit, size in units if nbytes and nbytes % size == 0), "no")


register_device(XpuDevice("xpu"))
import_all("minigrad.devices.xpu.kernels")

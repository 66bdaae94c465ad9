"""NVIDIA GPUs: CuPy, cuBLAS and hand-written kernels in eager mode; compiled steps are replayed as one graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import Device
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.backend import CudaBackend
from minigrad.plugins import register_device


class CudaDevice(Device):
    __slots__ = ()
    steady = True
    _compiles_with = CudaBackend()

    @property
    def xp(self) -> Any:
        return driver.cupy()

    def why_unavailable(self) -> str | None:
        return driver.why_unavailable()

    def describe(self) -> str:
        found = self.xp.cuda.runtime.getDeviceProperties(self.xp.cuda.Device().id)
        memory = found["totalGlobalMem"] / 2**30
        return f"{found['name'].decode()}, {memory:.0f} GiB, {driver.architecture()}; CuPy {self.xp.__version__}"

    def free_bytes(self) -> int:
        return self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes()

    def to_numpy(self, array: Any) -> np.ndarray:
        driver.fault_flag().check()
        return array.get(order="C").reshape(array.shape)

    def copy(self, array: Any) -> Any:
        if not (array.flags.c_contiguous and array.size):
            return array.copy()
        copy = type(array)(array.shape, array.dtype)  # with a plain memcpy, the host is done sooner
        copy.data.copy_from_device_async(array.data, array.nbytes)
        return copy

    def assign(self, target: Any, source: Any) -> None:
        if source.flags.c_contiguous and target.flags.c_contiguous and source.size:  # half the host's time
            target.data.copy_from_device_async(source.data, target.nbytes)
        else:
            target[...] = source

    def copier(self, targets: list[Any]) -> Callable[[list[Any]], object]:
        from minigrad.devices.kernels import casts  # the kernels need this device to be registered first

        return casts.copier(targets, one_by_one=super().copier(targets))

    def shares_memory(self, array: Any, owner: Any) -> bool:
        return array.data.mem is owner.data.mem

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()
        driver.fault_flag().check()


register_device(CudaDevice("cuda"))

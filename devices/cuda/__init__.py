"""NVIDIA GPUs: CuPy, cuBLAS and hand-written kernels in eager mode; compiled steps are replayed as one graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.base.dtypes import FLOATS
from minigrad.core.device import Device
from minigrad.devices.common import fused
from minigrad.devices.cuda import cublas, driver, ordered, routines
from minigrad.devices.cuda.backend import CudaBackend
from minigrad.devices.cuda.dialect import CudaPrinter
from minigrad.plugins.devices import register_device
from minigrad.plugins.kernels import register_kernel


class CudaDevice(Device):
    __slots__ = ()
    steady = True
    _backend = CudaBackend()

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

    def backend(self) -> CudaBackend:
        return self._backend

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

    def shares_memory(self, array: Any, owner: Any) -> bool:
        return array.data.mem is owner.data.mem

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()
        driver.fault_flag().check()


_device = CudaDevice("cuda")
register_device(_device)
routines.register(_device)
fused.register(_device, routines.CudaRoutine, CudaPrinter)
# A compiled step has its own way to cuBLAS, which a CUDA graph can capture.
register_kernel("matmul", "cuda", cublas.matmul, dtypes=FLOATS, in_compiled="never", name="cuBLAS")
register_kernel("add_rows", "cuda", ordered.add_rows, accepts=ordered.accepts, name="ordered")

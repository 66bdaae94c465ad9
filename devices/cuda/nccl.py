"""all_reduce between GPUs, by NCCL through CuPy. MPI introduces the ranks to each other.

It is queued on the current stream. A compiled step makes the call from Python, between two CUDA graphs.
"""

import importlib
import os
from typing import Any

import numpy as np

from minigrad.base import dtypes, ranks
from minigrad.devices.cuda import driver
from minigrad.plugins import register_kernel

LOWEST_VERSION = 21801  # 2.18.1, the lowest that CuPy 14's wheels ask for


def choose_gpu(world: ranks.Alone) -> None:
    """The ranks of a machine take its GPUs in turn."""
    xp = driver.cupy()
    number = world.local_rank % xp.cuda.runtime.getDeviceCount()
    if number and xp.get_default_memory_pool().used_bytes():
        raise RuntimeError("init_process_group chooses this rank's GPU, so call it before making a CUDA tensor")
    if world.size > 1:
        xp.cuda.Device(number).use()


def why_unavailable(world: ranks.Alone) -> str | None:
    """Every rank gets the same answer."""
    gpu, reason = None, driver.why_unavailable() or _why_not_installed()
    if reason is None:
        gpu = os.uname().nodename, driver.cupy().cuda.Device().pci_bus_id
    gpus, reasons = zip(*world.gather((gpu, reason)), strict=True)
    shared = "several ranks share a GPU, which NCCL does not allow" if len(set(gpus)) < len(gpus) else None
    return next(filter(None, reasons), shared)


def _why_not_installed() -> str | None:
    try:
        version = importlib.import_module("cupy.cuda.nccl").get_version()
    except (ImportError, AttributeError):  # CuPy leaves the module empty if the library does not load
        return "NCCL was not found; pip install nvidia-nccl-cu13, or nvidia-nccl-cu12 for CUDA 12"
    return f"NCCL {version} is older than {LOWEST_VERSION}" if version < LOWEST_VERSION else None


class Communicator:
    """While it is open, it is the CUDA kernel of `all_reduce`."""

    def __init__(self, world: ranks.Alone) -> None:
        self._world, self._nccl = world, importlib.import_module("cupy.cuda.nccl")
        identity = world.gather(self._nccl.get_unique_id() if world.rank == 0 else None)[0]
        self._handle = self._nccl.NcclCommunicator(world.size, identity, world.rank)
        self._kernel = register_kernel("all_reduce", "cuda", self.all_reduce, name="NCCL")

    def all_reduce(self, x: Any, turn: Any, *, op: str) -> tuple[Any, Any]:
        """16-bit floats are combined in float32, as on the host."""
        xp, nccl = driver.cupy(), self._nccl
        self._world.meet(f"NCCL's all_reduce({op}) of {x.dtype}{list(x.shape)}")
        self._handle.check_async_error()
        given = x.astype(dtypes.widened(dtypes.from_numpy(x.dtype)).numpy, order="C", copy=False)
        result, stream = xp.empty(x.shape, given.dtype), xp.cuda.get_current_stream().ptr
        kind, how = getattr(nccl, f"NCCL_{given.dtype.name.upper()}"), getattr(nccl, f"NCCL_{ranks.OPERATIONS[op]}")
        if x.size:
            self._handle.allReduce(given.data.ptr, result.data.ptr, x.size, kind, how, stream)
        return result.astype(x.dtype, copy=False), turn + np.int64(1)

    def close(self) -> None:
        """Every rank has queued the same calls, so they all finish."""
        self._kernel.remove()
        driver.cupy().cuda.get_current_stream().synchronize()
        self._handle.destroy()

"""Reaching the GPU. Nothing here is loaded until a CUDA tensor or kernel is asked for."""

import ctypes
import functools
import importlib
import threading
from typing import Any

import numpy as np

_INSTALL = "install minigrad with its cuda13 or cuda12 extra, to match the driver: pip install '.[cuda13]'"
_DRIVERS = "CUDA 13 needs release 580 or later, and CUDA 12 needs 525"


@functools.cache
def cupy() -> Any:
    return importlib.import_module("cupy")


@functools.cache
def why_unavailable() -> str | None:
    try:
        module = cupy()
    except ImportError as error:
        return f"CuPy {'is not installed' if error.name == 'cupy' else 'does not load'}; {_INSTALL}"
    if int(module.__version__.partition(".")[0]) < 14:
        return f"CuPy {module.__version__} is older than 14; {_INSTALL}"
    if np.lib.NumpyVersion(np.__version__) < "2.1.2":
        return f"CuPy's bfloat16 needs NumPy 2.1.2, but this is {np.__version__}; run pip install 'numpy>=2.1.2'"
    try:
        if not module.cuda.runtime.getDeviceCount():
            return "no GPU was found"
        capability, runtime = int(module.cuda.Device().compute_capability), module.cuda.runtime.runtimeGetVersion()
    except RuntimeError as error:
        return f"no usable GPU was found ({error}); check the driver with nvidia-smi: {_DRIVERS}"
    found = f"the GPU has compute capability {capability / 10}"
    if capability < 70:  # for __grid_constant__
        return f"{found}, but the kernels need 7.0; use a Volta GPU or a later one, or the CPU"
    if capability < 75 and runtime >= 13000:
        return f"{found}, but CUDA 13 needs 7.5; install the cuda12 extra in place of cuda13"
    return None


@functools.cache
def version() -> int:
    """The newest CUDA that the driver supports, as 12010 for 12.1. Without a GPU, as for an H100 with CUDA 13."""
    return 13000 if why_unavailable() else cupy().cuda.runtime.driverGetVersion()


def library(name: str) -> ctypes.CDLL:
    """One of NVIDIA's libraries, from wherever pip, conda or the toolkit put it."""
    try:
        return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(f"NVIDIA's {name} library was not found; {_INSTALL}") from error


@functools.cache
def capability() -> int:
    """90 for an H100, which is also what reports assume where there is no GPU."""
    return 90 if why_unavailable() else int(cupy().cuda.Device().compute_capability)


def architecture() -> str:
    return "sm_90a" if capability() == 90 else f"sm_{capability()}"  # the `a` allows wgmma


@functools.cache
def multiprocessors() -> int:
    """132 for an H100."""
    return 132 if why_unavailable() else cupy().cuda.Device().attributes["MultiProcessorCount"]


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: object) -> None:
    """A function of the driver that CuPy lacks."""
    this_thread().stream()
    if status := _libcuda()[name](*args):
        raise cupy().cuda.driver.CUDADriverError(status)


def map_of_boxes(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box: int) -> bytes:
    """A matrix of 16-bit elements, described for Hopper's copy engine. One of its strides is 1."""
    (step, length), (pitch, lines) = sorted(zip(strides, shape, strict=True))
    room, longs, ints = ctypes.create_string_buffer(192), ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    at = ctypes.addressof(room) + -ctypes.addressof(room) % 64
    matrix = ctypes.c_void_p(address), longs(length, lines), longs(2 * pitch), ints(box, box), ints(step, 1)
    uint16, plain, swizzle_128_bytes, fetch_256_bytes, zeros = 1, 0, 3, 3, 0  # from cuda.h
    options = plain, swizzle_128_bytes, fetch_256_bytes, zeros
    call("cuTensorMapEncodeTiled", ctypes.c_void_p(at), uint16, 2, *matrix, *options)
    return ctypes.string_at(at, 128)


class ThisThread(threading.local):
    """The driver launches only in a thread that has the GPU's context. Each thread gets it at its first use of this."""

    def __init__(self) -> None:
        cupy().cuda.runtime.memGetInfo()
        self.stream = cupy().cuda.get_current_stream


this_thread = functools.cache(ThisThread)


class FaultFlag:
    """How a kernel reports a bad index without stalling the GPU: it raises this flag, and the next read looks.

    While the flag is up, kernels that would overwrite state do nothing.
    """

    def __init__(self) -> None:
        self.array = cupy().zeros(1, np.int32)
        self.suspects: dict[str, None] = {}  # an error message for each step that has checked indices since

    def check(self) -> None:
        suspects, self.suspects = self.suspects, {}
        if suspects and self.array.get()[0]:
            self.array.fill(0)
            raise IndexError(" Or: ".join(suspects))


fault_flag = functools.cache(FaultFlag)


def fault_address() -> int:
    return fault_flag().array.data.ptr

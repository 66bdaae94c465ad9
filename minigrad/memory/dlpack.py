"""DLPack: passing arrays to and from NumPy, CuPy, PyTorch and others, on the CPU or the GPU.

Both directions share memory, as sharing.py describes. NumPy and CuPy speak the protocol for us, but not every version
knows bfloat16. So that type passes through them as uint16, and its label in the capsule is changed on the way.
"""

import ctypes
from typing import Any

import numpy as np

from minigrad.base import dtypes, not_a_tensor
from minigrad.core import Device, Tensor, modes
from minigrad.memory.sharing import array_over, tensor_over
from minigrad.plugins import get_device

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # DLPack's numbers for kinds of memory
UINT, BFLOAT = 1, 4  # and for kinds of element
IS_COPY = 2  # a flag


class _Array(ctypes.Structure):
    """The start of DLPack's DLTensor, which is what a capsule named "dltensor" points at."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("memory", ctypes.c_int32),
        ("number", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """What a capsule named "dltensor_versioned" points at."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("array", _Array),
    )


_TAKES = ctypes.py_object, ctypes.c_char_p  # a capsule and its name
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_TAKES)(("PyCapsule_IsValid", ctypes.pythonapi))
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_TAKES)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _header(capsule: Any) -> _Versioned | None:
    name = b"dltensor_versioned"
    return _Versioned.from_address(_address(capsule, name)) if _is_named(capsule, name) else None


def _array_in(capsule: Any) -> _Array:
    if (header := _header(capsule)) is not None:
        return header.array
    if not _is_named(capsule, b"dltensor"):
        raise TypeError(f"from_dlpack: expected an object with __dlpack__ or an unused capsule, got {capsule!r:.60}")
    return _Array.from_address(_address(capsule, b"dltensor"))


def export_device(x: Tensor) -> tuple[int, int]:
    """`Tensor.__dlpack_device__`"""
    if x.device.type not in ("cpu", "cuda"):
        raise BufferError(f"DLPack cannot reach the memory of the {x.device} device; call .cpu() first")
    return (CUDA, x.device.xp.cuda.Device().id) if x.is_cuda else (CPU, 0)


def export(x: Tensor, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None) -> Any:
    """`Tensor.__dlpack__`: a capsule with the tensor's memory, or with a copy that the consumer owns."""
    place = export_device(x) if dl_device is None else tuple(dl_device)
    if place != (CPU, 0) and place != export_device(x):
        raise BufferError(f"a tensor on {x.device} cannot be exported to DLPack device {place}; move it first")
    if place == (CPU, 0) and stream is not None:
        raise BufferError(f"the CPU has no streams, got stream={stream}")
    is_copy = copy or place != export_device(x) or (modes.grad and x.requires_grad)
    if is_copy and copy is False:
        raise BufferError("a tensor that requires grad, or that must move, cannot be exported without a copy")
    if is_copy:
        array = x._host("DLPack") if place == (CPU, 0) else x._array("DLPack").copy(order="C")
    else:
        array = array_over(x, "DLPack")
    x.device.synchronize()  # which reports a bad index, as any other read does
    array = array.view(np.uint16) if x.dtype is dtypes.bfloat16 else array
    capsule = array.__dlpack__(stream=stream, max_version=max_version)
    if x.dtype is dtypes.bfloat16:
        _array_in(capsule).kind = BFLOAT
    if is_copy and (header := _header(capsule)) is not None:
        header.flags |= IS_COPY
    return capsule


def to_dlpack(tensor: Tensor) -> Any:
    """A capsule with the tensor's memory, for another library's `from_dlpack`."""
    if not isinstance(tensor, Tensor):
        raise not_a_tensor("to_dlpack", tensor)
    return export(tensor)


class _Relabelled:
    """Stands between a producer, or its capsule, and NumPy or CuPy. It shows bfloat16 to them as uint16."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False

    def __dlpack_device__(self) -> tuple[int, int]:
        if hasattr(self.source, "__dlpack_device__"):
            return self.source.__dlpack_device__()
        return _array_in(self.source).memory, _array_in(self.source).number

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options) if hasattr(self.source, "__dlpack__") else self.source
        if (array := _array_in(capsule)).kind == BFLOAT and array.bits == 16:
            array.kind, self.is_bfloat16 = UINT, True
        return capsule


def from_dlpack(ext_tensor: Any, *, device: str | Device | None = None, copy: bool | None = None) -> Tensor:
    """A tensor with the memory of another library's array, or of a capsule. With `copy` or another `device`, a copy."""
    source = _Relabelled(ext_tensor)
    memory, number = source.__dlpack_device__()
    if memory not in (CPU, PINNED, CUDA, MANAGED):
        raise BufferError(f"from_dlpack: only CPU and CUDA memory can be read, got DLPack device {memory}")
    home = get_device("cpu" if memory in (CPU, PINNED) else f"cuda:{number}")
    array = home.xp.from_dlpack(source)
    dtype = dtypes.bfloat16 if source.is_bfloat16 else dtypes.from_numpy(array.dtype)
    shared = tensor_over(array.view(dtype.numpy), home)
    if (moved := shared.to(device, copy=bool(copy))) is not shared:
        if copy is False:
            raise ValueError(f"from_dlpack: moving the data from {home} to {moved.device} needs a copy")
        home.synchronize()  # after this the owner may write again, on any stream
    return moved

"""One safetensors file of NumPy arrays: written safely, and read with errors that name the cause."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from minigrad.core import DEVICES

MAX_HEADER_BYTES = 100_000_000  # the library reads no more
LFS_START, LFS_POINTER = "version https://git-lfs", "is a Git LFS pointer; `git lfs pull` fetches the file itself"
_ITEM_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "U16": 2, "I16": 2, "F16": 2, "BF16": 2, "U32": 4, "I32": 4, "F32": 4}
_ITEM_BYTES |= {"U64": 8, "I64": 8, "F64": 8, "C64": 8}
_CHECK_EVERY = 16 * 2**20  # bytes read; asking the system for each small array would take longer than reading it
_PICKLE = "is {}, as torch.save writes. Reading that would run code; save it with safetensors.torch.save_file"
_SIGNATURES = {
    b"PK\3\4": _PICKLE.format("a zip archive"),
    **{bytes([0x80, protocol]): _PICKLE.format("a pickle") for protocol in range(2, 6)},
    LFS_START.encode(): LFS_POINTER,
}


def write(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """The library writes an array's memory as it lies, and reports the system's errors only as text."""
    try:
        safetensors.numpy.save_file({name: np.asarray(x, order="C") for name, x in arrays.items()}, path, metadata)
    except safetensors.SafetensorError as error:
        if found := re.search(r"(?:os error|code:) (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), os.fspath(path)) from None
        raise ValueError(f"safetensors cannot write it: {error}") from None
    with path.open("rb") as file:  # not every version of the library refuses to write what it cannot read
        if int.from_bytes(file.read(8), "little") > MAX_HEADER_BYTES:
            raise ValueError(f"what is not a tensor takes more than {MAX_HEADER_BYTES:,} bytes; put it in tensors")


class Reader:
    """An open file. Arrays are read when they are asked for."""

    def __init__(self, file: Any) -> None:
        self._file, self.names, self.metadata = file, dict.fromkeys(file.keys()), file.metadata() or {}
        self._unchecked = 0

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """An array's type, such as "F32", and its shape."""
        if name not in self.names:
            raise ValueError(f"it is damaged: the tensor {name!r} is missing")
        found = self._file.get_slice(name)
        return found.get_dtype(), tuple(found.get_shape())

    def array(self, name: str) -> np.ndarray:
        """A new array. If memory ran out, the library would panic or the system would kill us, so ask first."""
        kind, shape = self.describe(name)
        if kind not in _ITEM_BYTES:
            raise ValueError(f"its tensor {name!r} has the type {kind}, which is not supported")
        self._unchecked += (size := math.prod(shape) * _ITEM_BYTES[kind])
        if self._unchecked >= _CHECK_EVERY:
            self._unchecked, needed = 0, 2 * max(size, _CHECK_EVERY)  # the caller makes a copy
            if (free := DEVICES["cpu"].free_bytes()) is not None and needed > free:
                raise MemoryError(f"reading the tensor {name!r} needs {needed:,} bytes of memory; {free:,} are free")
        return self._file.get_tensor(name)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], subject: str = "it") -> Iterator[Reader]:
    """`subject` is what an error calls the file."""
    with open(path, "rb") as raw:  # so that a missing file gets Python's usual error
        try:
            file = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{subject} {_diagnosis(raw, error)}") from None
        except MemoryError:
            raise MemoryError(f"{path} has {os.path.getsize(path):,} bytes, too many to map into memory") from None
    with file:
        yield Reader(file)


def _diagnosis(raw: Any, error: Exception) -> str:
    """A file is 8 bytes with the length of a JSON header, that header, and the tensors' bytes."""
    start, size = raw.read(32), os.fstat(raw.fileno()).st_size
    if not start:
        return "is empty"
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > MAX_HEADER_BYTES:
        known = (what for signature, what in _SIGNATURES.items() if start.startswith(signature))
        return next(known, "is not a safetensors file, or is truncated" if size <= 8 else "is not a safetensors file")
    if size < 8 + length:
        return f"is truncated: it ends after {size:,} bytes, inside its header"
    with contextlib.suppress(ValueError, KeyError, TypeError, IndexError, RecursionError):
        raw.seek(8)
        ends = (x["data_offsets"][1] for name, x in json.loads(raw.read(length)).items() if name != "__metadata__")
        if size < (whole := 8 + length + max(ends)):
            return f"is truncated: it has {size:,} of {whole:,} bytes"
    return f"is damaged ({error})"

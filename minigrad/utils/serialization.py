"""`mg.save` and `mg.load`: tensors in a safetensors file, and the rest as JSON in its metadata.

docs/checkpoints.md specifies the format. A file can name only the kinds of value listed here, so loading runs no code.
"""

import contextlib
import functools
import json
import math
import os
import shutil
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minigrad.base import dtypes, files, type_name
from minigrad.core import DEVICES, Device, Tensor
from minigrad.devices.building import scratch_folder
from minigrad.memory.copying import from_data
from minigrad.memory.static import steady_data
from minigrad.nn.parameter import Parameter
from minigrad.plugins import get_device, pause
from minigrad.utils import tensorfile

FORMAT, VERSION = "minigrad", 1
File = str | os.PathLike[str] | BinaryIO
Location = str | Device | Mapping[Any, Any] | Callable[[Tensor, str], Tensor | None] | None
_SPARE_FRAMES = 1000  # Python's usual recursion limit
_WIDER = {"int16": dtypes.int32, "uint16": dtypes.int32, "uint32": dtypes.int64}  # minigrad lacks these


def save(obj: Any, f: File) -> None:
    """Store tensors, NumPy arrays, numbers, strings and None, in nested dicts, lists and tuples.

    A file at that path is replaced in one step, and only by a whole one that is already on the disk.
    """
    _check_call("save", f, "write")
    packer = _Packer()
    try:
        metadata = {"format": FORMAT, "version": str(VERSION), "tree": json.dumps(packer.pack(obj, ()))}
    except RecursionError:
        raise ValueError("save: obj is nested too deeply for Python's recursion limit") from None
    if isinstance(f, (str, os.PathLike)) and (os.path.isfile(f) or not os.path.exists(f)):
        with files.replacing(f) as partial:
            return tensorfile.write(partial, packer.arrays, metadata)
    with contextlib.ExitStack() as stack:  # an open file, a pipe or a device, which cannot be replaced
        target = stack.enter_context(open(f, "wb")) if isinstance(f, (str, os.PathLike)) else f
        tensorfile.write(path := stack.enter_context(scratch_folder()) / "tensors", packer.arrays, metadata)
        shutil.copyfileobj(stack.enter_context(path.open("rb")), target)


def load(f: File, map_location: Location = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """What `save` stored, or the dict of tensors in any other safetensors file.

    Tensors return to their devices, unless `map_location` says otherwise. The other arguments are hints.
    """
    _check_call("load", f, "read")
    place = _placer(map_location)
    with contextlib.ExitStack() as stack:
        path, label = f, os.fspath(f) if isinstance(f, (str, os.PathLike)) else "the file"
        if isinstance(path, (str, os.PathLike)) and Path(path).is_fifo():
            path = stack.enter_context(open(path, "rb"))
        if not isinstance(path, (str, os.PathLike)):  # the library maps a real file
            source, path = path, stack.enter_context(scratch_folder()) / "tensors"
            with path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        try:
            return unpack(stack.enter_context(tensorfile.reading(path)), place)
        except ValueError as error:
            raise ValueError(f"cannot load {label}: {error}") from None


def _check_call(name: str, f: Any, method: str) -> None:
    pause(name)
    if not isinstance(f, (str, os.PathLike)) and (not hasattr(f, method) or hasattr(f, "encoding")):
        raise TypeError(f"{name}: f must be a path, or a file opened in binary mode, got {type_name(f)}")


class _Packer:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[object, str] = {}  # by what tied tensors share
        self._seen: dict[int, tuple[np.ndarray, str]] = {}  # by id; holding an array keeps its id from being reused
        self._open: set[int] = set()  # the containers around the present value

    def pack(self, x: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(x, np.generic) and x.dtype.kind not in "MmS":
            x = x.item()
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": repr(x)}
        if x is None or isinstance(x, (bool, int, float, str)):
            return x
        if isinstance(x, complex):
            return {"complex": [self.pack(x.real, path), self.pack(x.imag, path)]}
        if isinstance(x, dtypes.DType):
            return {"dtype": x.name}
        if isinstance(x, np.ndarray) and (x.dtype.kind in "biufc" or x.dtype == dtypes.bfloat16.numpy):
            return self._array(x, path)
        if isinstance(x, Tensor):
            return self._tensor(x, path)
        if not isinstance(x, (Mapping, list, tuple)):
            hint = "its state_dict()" if hasattr(x, "state_dict") else "tensors, numbers and strings in dicts and lists"
            raise TypeError(f"save: {_place(path)} is a {type_name(x)}, which only pickle could store; save {hint}")
        if id(x) in self._open:
            raise ValueError(f"save: {_place(path)} contains itself")
        self._open.add(id(x))
        if isinstance(x, Mapping):
            packed: Any = {"dict": [[self.pack(key, path), self.pack(item, (*path, key))] for key, item in x.items()]}
            if isinstance(x, OrderedDict) and hasattr(x, "_metadata"):  # the versions of a state dict's modules
                packed["metadata"] = self.pack(x._metadata, path)
        else:
            packed = [self.pack(item, (*path, i)) for i, item in enumerate(x)]
        self._open.remove(id(x))
        return {"tuple": packed} if isinstance(x, tuple) else packed

    def _array(self, x: np.ndarray, path: tuple[Any, ...]) -> dict[str, Any]:
        if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):  # np.ma is imported on first use
            raise TypeError(f"save: {_place(path)} is a masked array; save its data and its mask as two arrays")
        if id(x) not in self._seen:
            self._seen[id(x)] = x, self._store(x, path)
        return {"array": self._seen[id(x)][1], **_flags(pairs=x.dtype.kind == "c")}

    def _tensor(self, x: Tensor, path: tuple[Any, ...]) -> dict[str, Any]:
        if not x.device.holds_data:
            raise ValueError(f"save: {_place(path)} is on the {x.device} device, which holds no data")
        value = x._now()._cell.value
        if (cell := x._cell) not in self._names:
            self._names[cell] = self._store(steady_data(value) if x.device == "cpu" else x.numpy(), path)
        flags = _flags(pairs=x.dtype.is_complex, requires_grad=x.requires_grad, parameter=isinstance(x, Parameter))
        return {"tensor": self._names[cell], "device": x.device.type, **flags}

    def _store(self, array: np.ndarray, path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += f"#{len(self.arrays)}"
        self.arrays[name] = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        return name


def _flags(**flags: bool) -> dict[str, bool]:
    return {name: True for name, value in flags.items() if value}


def _place(path: tuple[Any, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


def _placer(map_location: Location) -> Callable[[Tensor, str], Tensor]:
    """A function from a tensor on the CPU, and the type of the device that it was saved from, to its result."""
    if isinstance(map_location, (str, Device)):
        device = get_device(map_location)
        return lambda x, saved: x.to(device)
    if not (map_location is None or callable(map_location) or isinstance(map_location, Mapping)):
        raise TypeError(f"load: map_location must be a device, a dict or a function, got {type_name(map_location)}")

    def place(x: Tensor, saved: str) -> Tensor:
        if callable(map_location):
            if (moved := map_location(x, saved if saved == "cpu" else f"{saved}:0")) is not None:
                return moved
        elif chosen := [to for key, to in (map_location or {}).items() if str(key) in (saved, f"{saved}:0")]:
            return x.to(chosen[0])
        if saved in DEVICES and DEVICES[saved].why_unavailable() is None:  # a file does not get a plug-in imported
            return x.to(saved)
        warnings.warn(f"load: the {saved!r} device is not available, so its tensors are put on the CPU", stacklevel=1)
        return x

    return place


def unpack(
    file: tensorfile.Reader, place: Callable[[Tensor, str], Tensor] = lambda x, saved: x, skip: Container[str] = ()
) -> Any:
    """An open file's contents. A dict's entry whose key is in `skip` is not read.

    What the tree names many times is read once, so a file cannot ask for much more memory than its size.
    """
    loaded: dict[str, Tensor] = {}

    def array(name: str, pairs: bool) -> np.ndarray:
        stored = file.array(name)
        return stored.view(f"c{2 * stored.itemsize}").reshape(stored.shape[:-1]) if pairs else stored

    def tensor(name: str, device: str = "cpu", pairs: bool = False) -> Tensor:
        if name not in loaded:
            if (stored := array(name, pairs)).dtype == np.uint64:
                raise ValueError(f"its tensor {name!r} has the type U64, which is not supported")
            loaded[name] = place(from_data(stored, _WIDER.get(stored.dtype.name), DEVICES["cpu"]), device)
        return loaded[name]

    if file.metadata.get("format") != FORMAT:
        return {name: tensor(name) for name in file.names}
    handles: dict[tuple[str, bool, bool], Tensor] = {}
    shared_array = functools.cache(lambda name, pairs: np.array(array(name, pairs)))

    def value(node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return [*map(value, node)]
            case {"tuple": list(items)}:
                return tuple(map(value, items))
            case {"dict": list(entries), "metadata": metadata}:
                vars(state := OrderedDict(value({"dict": entries})))["_metadata"] = value(metadata)
                return state
            case {"dict": list(entries)}:
                return {value(key): value(item) for key, item in entries if key not in skip}
            case {"float": str(text)}:
                return float(text)
            case {"complex": [real, imaginary]}:
                return complex(value(real), value(imaginary))
            case {"dtype": str(name)}:
                return {dtype.name: dtype for dtype in dtypes.ALL}[name]
            case {"array": str(name)}:
                return shared_array(name, "pairs" in node)
            case {"tensor": str(name), "device": str(device)}:
                if (key := (name, "parameter" in node, "requires_grad" in node)) not in handles:
                    x = tensor(name, device, "pairs" in node).detach()
                    handles[key] = Parameter(x, key[2]) if key[1] else x.requires_grad_(key[2])
                return handles[key]
        raise ValueError(f"it is damaged: its tree holds {node!r:.60}")

    # However deep the caller's stack is, there must be room for any tree that `save` had room for.
    sys.setrecursionlimit(sys.getrecursionlimit() + _SPARE_FRAMES)
    try:
        check_version(int(file.metadata["version"]), VERSION)
        return value(json.loads(file.metadata["tree"]))
    except RecursionError:
        raise ValueError("its tree is nested too deeply for Python's recursion limit") from None
    except (KeyError, TypeError, OverflowError, json.JSONDecodeError) as error:
        raise ValueError(f"it is damaged: its metadata cannot be read ({error!r:.80})") from None
    finally:
        sys.setrecursionlimit(sys.getrecursionlimit() - _SPARE_FRAMES)


def check_version(found: int, newest: int) -> None:
    if found > newest:
        raise ValueError(f"its format is version {found}, which needs a newer minigrad; this one reads up to {newest}")

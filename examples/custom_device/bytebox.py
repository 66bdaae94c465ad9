"""A device that keeps each tensor in a `bytes` object. minigrad cannot look inside, as with real device memory.

NumPy stands in for the vendor's library. Composite ops, autograd and the optimizers are built from the kernels here.

    minigrad devices --check bytebox
    minigrad train --device bytebox --preset micro --strict
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import minigrad as mg


@dataclass(frozen=True)
class Box:
    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype


class ByteBox(mg.Device):
    array_type = Box

    def describe(self) -> str:
        return "an example that keeps tensors in bytes objects"

    def from_numpy(self, array: np.ndarray) -> Box:
        return Box(array.tobytes(), array.shape, array.dtype)

    def to_numpy(self, array: Box) -> np.ndarray:
        return np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()


def check_index(ids: np.ndarray, *, low: int, high: int) -> np.ndarray:
    if ((ids < low) | (ids >= high)).any():
        raise IndexError(f"an index is out of range: it must be in [{low}, {high - 1}]")
    return ids


def add_rows(rows: np.ndarray, ids: np.ndarray, *, count: int) -> np.ndarray:
    table = np.zeros((count, *rows.shape[ids.ndim :]), rows.dtype)
    np.add.at(table, ids, rows)
    return table


# Ops that are missing here, such as erf and topk, fall back to the CPU.
KERNELS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "exp", "expm1", "log", "sqrt", "sin", "cos", "tanh", "abs")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "where", "bitwise_and", "bitwise_or", "bitwise_xor")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "cast": lambda x, *, dtype: x.astype(dtype.numpy),
    "sum": lambda x, *, dims: x.sum(dims, keepdims=True),
    "amax": lambda x, *, dims: x.max(dims, keepdims=True),
    "amin": lambda x, *, dims: x.min(dims, keepdims=True),
    "matmul": lambda a, b, *, wide=False: a @ b,
    "full": lambda *, value, meta: np.full(meta.shape, value, meta.dtype.numpy),
    "iota": lambda *, meta: np.arange(meta.numel, dtype=meta.dtype.numpy).reshape(meta.shape),
    # A value never changes, so a view may as well be a copy.
    "reshape": lambda x, *, shape: x.reshape(shape),
    "permute": lambda x, *, dims: x.transpose(dims),
    "expand": lambda x, *, shape: np.broadcast_to(x, shape),
    "flip": lambda x, *, dims: np.flip(x, dims),
    "slice": lambda x, *, dim, start, length, step: x.take(start + step * np.arange(length), dim),
    "cat": lambda *parts, dim: np.concatenate(parts, dim),
    "check_index": check_index,
    "take_rows": lambda table, ids: table[ids],
    "add_rows": add_rows,
}


def register() -> None:
    """The entry point. minigrad calls it when the device is first asked for."""
    device = ByteBox("bytebox")
    mg.register_device(device)

    def on_boxes(function: Callable[..., Any]) -> Callable[..., Box]:
        def kernel(*inputs: Any, **attrs: Any) -> Box:
            arrays = [device.to_numpy(x) if isinstance(x, Box) else x for x in inputs]  # the others are numbers
            with np.errstate(all="ignore"):
                return device.from_numpy(np.asarray(function(*arrays, **attrs)))

        return kernel

    for op, function in KERNELS.items():
        mg.register_kernel(op, device, on_boxes(function), dtypes=[mg.bool, mg.int32, mg.int64, mg.float32], name=op)

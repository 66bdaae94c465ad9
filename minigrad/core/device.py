"""A device owns memory, and may have *kernels*: code that computes an op faster than its `forward` does.

The base class serves any device that has a NumPy-like array module, `xp`. A device without one overrides `from_numpy`
and `to_numpy` and registers kernels. Whatever it leaves out falls back to the CPU.

>>> import minigrad as mg
>>> mg.device("cpu").xp.__name__
'numpy'
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.base.dtypes import DType
from minigrad.base.meta import Shape
from minigrad.core.switches import modes

if TYPE_CHECKING:
    from minigrad.plugins.kernel import Kernel


class Device:
    """Subclass this and pass an instance to `register_device`. `with device:` makes it the default."""

    __slots__ = ("__weakref__", "kernels", "type")  # as in PyTorch, a built-in device takes no other attributes

    #: False for a device that follows shapes only.
    holds_data = True
    #: Without an array module: the class of its arrays. They have `shape` and a NumPy `dtype`, by which
    #: kernels' results are checked.
    array_type: type | None = None
    #: True for a device that tells profiles what it launched and moved. For the others, that is estimated.
    counts_itself = False
    #: True if its built-in kernels always accept the same calls, so that dispatch need not ask them again.
    steady = False
    _compiles_with: Any = None

    def __init__(self, name: str) -> None:
        self.type = name
        self.kernels: dict[str, list[Kernel]] = {}

    @property
    def xp(self) -> Any:
        """The array module that primitives' `forward` runs on, or None."""
        return None

    @property
    def index(self) -> int | None:
        """A process uses one device of each type."""
        return None if self.type in ("cpu", "meta") else 0

    def why_unavailable(self) -> str | None:
        """The cause and the cure, if this device cannot be used here."""
        return None

    def describe(self) -> str:
        """One line for `minigrad devices`."""
        return self.type

    def free_bytes(self) -> int | None:
        """How much more can be allocated, if that is known."""
        return None

    def backend(self) -> Any:
        """The `minigrad.compiler.Backend` that builds compiled steps. Without one they run eagerly."""
        return self._compiles_with

    def from_numpy(self, array: np.ndarray) -> Any:
        """A copy on this device."""
        return self.xp.array(array, order="C")

    def to_numpy(self, array: Any) -> np.ndarray:
        """A copy on the host."""
        return np.array(array, order="C")

    def empty(self, shape: Shape, dtype: DType) -> Any:
        """A new array, whose elements may hold anything."""
        return self.xp.empty(shape, dtype.numpy)

    def copy(self, array: Any) -> Any:
        """A copy in new memory."""
        return array.copy()

    def assign(self, target: Any, source: Any) -> None:
        """Overwrite the array `target` with `source`, which has its shape and dtype."""
        target[...] = source

    def copier(self, targets: list[Any]) -> Callable[[list[Any]], object]:
        """A function that assigns an array to each of these. A compiled step takes in its arguments with it."""
        return lambda sources: [*map(self.assign, targets, sources)]

    def shares_memory(self, array: Any, owner: Any) -> bool:
        """Is `array` the array `owner`, which came from `empty`, or a view of it?"""
        return array is owner or getattr(array, "base", None) is owner

    def synchronize(self) -> None:
        """Wait for queued work."""

    def find_kernel(self, op: str, metas: Sequence[Any], attrs: dict[str, Any]) -> Kernel | None:
        """The newest kernel that accepts the call, if there is one."""
        for kernel in self.kernels.get(op, ()):
            if kernel.declines(metas, attrs) is None:
                return kernel
        return None

    def __enter__(self) -> Device:
        modes.default_devices += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        modes.default_devices = modes.default_devices[:-1]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other in (self.type, f"{self.type}:0"))

    def __hash__(self) -> int:
        return hash(self.type)

    def __repr__(self) -> str:
        return self.type


DEVICES: dict[str, Device] = {}

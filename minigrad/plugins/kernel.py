"""A kernel computes one op on one device, for the calls that it accepts.

A device keeps a list of kernels for each op, and asks the newest first. If all decline, the op's `forward` runs.

>>> import minigrad as mg
>>> kernel = mg.register_kernel("neg", "cpu", lambda x: 0 - x, dtypes=[mg.int64])
>>> kernel.declines([mg.ones(3).meta], {})
'it takes int64, not float32'
>>> kernel.remove()
"""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from minigrad.base import DType, Meta
from minigrad.base import dtypes as types
from minigrad.core.device import Device
from minigrad.core.switches import modes
from minigrad.plugins import tracing

InCompiled = Literal["always", "alone", "never"]


class ReadsSizes(functools.partial[Any]):
    """A function on arrays that takes its sizes from them, and so serves calls with other row counts too."""


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """What `register_kernel` returns. This class runs Python; those in `devices/` launch C, CUDA or core programs."""

    op: str
    device: Device
    name: str
    run: Callable[..., Any] | None  # (*arrays, **attrs) -> an array or a tuple of them. None falls back to the CPU.
    dtypes: Container[DType] | None = None
    conditions: tuple[Callable[..., Any], ...] = ()  # (*metas, **attrs) -> True, False, or the reason for declining
    in_compiled: InCompiled = "always"
    #: False for a kernel that stands in for the op's array code in compiled steps. Like that code, it is always on.
    in_eager: bool = True
    #: Its `run` and `accepts`, where these are Python functions that are no part of minigrad or of a device.
    users_python: tuple[Any, ...] = ()

    @functools.cached_property
    def is_steady(self) -> bool:
        """Are its conditions all minigrad's own? Then it always answers alike, and dispatch need not ask it again."""
        return all(str(getattr(x, "__module__", "")).startswith("minigrad.") for x in self.conditions)

    def declines(self, metas: Sequence[Any], attrs: dict[str, Any]) -> str | None:
        """Why this kernel does not take the call, or None if it does."""
        if not self.in_eager:
            return "only compiled steps call it"
        return "it is switched off" if self in modes.disabled else self.objection(metas, attrs)

    def objection(self, metas: Sequence[Any], attrs: dict[str, Any]) -> str | None:
        """What its `dtypes` and conditions have against the call, if anything."""
        if self.dtypes is not None:
            for dtype in ruling_dtypes(metas, attrs):
                if dtype not in self.dtypes:
                    return f"it takes {', '.join(d.name for d in types.ALL if d in self.dtypes)}, not {dtype}"
        for accepts in self.conditions:
            if type(verdict := accepts(*metas, **attrs)) is str or not verdict:
                return verdict or "its `accepts` said no"
        return None

    def prepare(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> Callable[..., Any]:
        """The function on arrays for one kind of call. `inputs` are Metas, numbers and Nones.

        Dispatch keeps it for all calls of that kind. Their numbers may differ, and so may their arrays' strides.
        """
        assert self.run is not None
        return ReadsSizes(self.run, **attrs)

    def add(self) -> None:
        """Put the kernel first in its device's list."""
        self.device.kernels[self.op] = [self, *self.device.kernels.get(self.op, ())]
        modes.kernels_changed()

    def remove(self) -> None:
        """Take the kernel off that list."""
        tracing.stop("Kernel.remove")
        self.device.kernels[self.op] = [other for other in self.device.kernels.get(self.op, ()) if other is not self]
        modes.kernels_changed()

    def __repr__(self) -> str:
        return f"<kernel {self.name!r} of {self.op} on {self.device}>"


def ruling_dtypes(metas: Sequence[Any], attrs: dict[str, Any]) -> list[DType]:
    """The inputs' dtypes of the highest category. So integer ids and boolean masks beside floats are ignored."""
    found = [x.dtype for x in metas if type(x) is Meta] or [x.dtype for x in attrs.values() if type(x) is Meta]
    highest = max([dtype.category for dtype in found], default=0)
    return [dtype for dtype in found if dtype.category == highest]

"""Switching mixed precision on. Each op's `autocast` trait says what then happens to its inputs."""

from __future__ import annotations

from typing import Any

from minigrad.base import dtypes
from minigrad.core.device import Device
from minigrad.core.modes import Switch, modes
from minigrad.plugins.devices import known_device
from minigrad.plugins.tracing import warn


class autocast(Switch):
    """Run matmuls and attention on one device in a half type, and norms and losses in float32."""

    def __init__(
        self,
        device_type: str | Device,
        dtype: dtypes.DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,  # only a hint
    ) -> None:
        super().__init__()
        self._device, self._enabled = known_device(device_type).type, enabled
        self._dtype = dtype or get_autocast_dtype(self._device)
        if enabled and self._dtype is dtypes.float32:
            warn("autocast: float32 is no half type, so autocast is off in this block", stacklevel=2)
            self._enabled = False
        elif enabled and self._dtype not in dtypes.HALVES:
            raise TypeError(f"autocast: dtype must be float16 or bfloat16, got {dtype!r}")

    def _wanted(self) -> dict[str, Any]:
        others = tuple(entry for entry in modes.autocast if entry[0] != self._device)
        return {"autocast": (*others, (self._device, self._dtype)) if self._enabled else others}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether autocast is on for this type of device, in this thread."""
    return known_device(device_type).type in dict(modes.autocast)


def get_autocast_dtype(device_type: str) -> dtypes.DType:
    """The half type of the enclosing `autocast`, or else the one that it would choose."""
    return dict(modes.autocast).get(device_type, dtypes.float16 if device_type == "cuda" else dtypes.bfloat16)

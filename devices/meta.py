"""The meta device: tensors with a shape and a dtype but no data. Any model runs on it, at once and in no memory."""

from __future__ import annotations

from typing import Any, NoReturn

from minigrad.core.device import Device, register_device


class MetaDevice(Device):
    holds_data = False

    def describe(self) -> str:
        return "shapes and dtypes only, no data"

    def to_numpy(self, array: Any) -> NoReturn:
        raise RuntimeError("a tensor on the meta device has no data to read")


register_device(MetaDevice("meta"))

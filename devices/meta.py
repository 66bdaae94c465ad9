"""The meta device: tensors with a shape and a dtype but no data. Any model runs on it, at once and in no memory."""

from collections.abc import Sequence
from typing import Any, NoReturn

from minigrad.core import Device
from minigrad.devices.common.planned import PlannedKernel
from minigrad.plugins import Kernel, known_device, register_device


class MetaDevice(Device):
    __slots__ = ()
    holds_data = False

    def describe(self) -> str:
        return "shapes and dtypes only, no data"

    def find_kernel(self, op: str, metas: Sequence[Any], attrs: dict[str, Any]) -> Kernel | None:
        """A trace here keeps the ops that a GPU's kernels would take, so that its report is a real device's."""
        kernel = known_device("cuda").find_kernel(op, metas, attrs)
        return kernel if isinstance(kernel, PlannedKernel) else None

    def to_numpy(self, array: Any) -> NoReturn:
        raise RuntimeError("a tensor on the meta device has no data to read")


register_device(MetaDevice("meta"))

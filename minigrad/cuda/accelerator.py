"""`mg.accelerator`: the GPU, for scripts that do not name it. The XPU is emulated and slow, so it is never offered."""

from minigrad.core import Device
from minigrad.cuda import device_count, is_available, synchronize
from minigrad.plugins import get_device

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> Device | None:
    """None without a usable GPU, which is always checked."""
    return get_device("cuda") if is_available() else None

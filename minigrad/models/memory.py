"""Refusing a model before it is allocated. Linux would hand out the memory, and kill the process when it is used."""

from minigrad.core import Device
from minigrad.plugins import get_device


def require_memory(what: str, size: int, device: Device | str = "cpu") -> None:
    if (free := get_device(device).free_bytes()) is not None and size > free:
        raise MemoryError(f"{what} needs at least {_amount(size)} on {device}, which has {_amount(free)} free")


def _amount(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"

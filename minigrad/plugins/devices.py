"""Registering devices, and finding them by name. An installed package may offer one through an entry point.

A package's code is loaded only when its device is asked for by name, or all devices are listed. So a plug-in costs
`import minigrad` nothing, and a broken one cannot break it.
"""

from __future__ import annotations

import copyreg
import os
import threading
from typing import TYPE_CHECKING

from minigrad.core import DEVICES, Device, modes

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "minigrad.devices"
_loading = threading.RLock()
_in_progress: set[str] = set()


def offered() -> dict[str, EntryPoint]:
    from importlib import metadata  # slow to import, and most programs never come here

    found: dict[str, EntryPoint] = {}
    for distribution in metadata.distributions():
        try:
            points = distribution.entry_points.select(group=GROUP)
        except (TypeError, ValueError, OSError):  # one package's damaged metadata hides no other's device
            continue
        found = {point.name: point for point in points} | found
    return found


def load(name: str) -> None:
    """Let the plug-in called `name`, if there is one, register its device."""
    with _loading:
        if name in DEVICES or name in _in_progress or (point := offered().get(name)) is None:
            return
        _in_progress.add(name)
        try:
            register = point.load()
            if name not in DEVICES and callable(register):
                register()
            if name not in DEVICES:
                raise LookupError(f"it registered no device named {name!r}")
        except (Exception, SystemExit) as error:
            DEVICES.pop(name, None)  # it may have half its kernels
            raise RuntimeError(
                f"the {name} device's plug-in, {point.value}, does not load: {type(error).__name__}: {error}"
            ) from error
        finally:
            _in_progress.discard(name)


def register_device(device: Device) -> None:
    """Make a device known by its name."""
    if not isinstance(device, Device) or not hasattr(device, "kernels"):
        raise TypeError(f"register_device: expected an initialised instance of mg.Device, got a {type(device)}")
    if not (isinstance(device.type, str) and device.type.isascii() and device.type.isidentifier()):
        raise ValueError(f"register_device: the name must be an ASCII identifier, got {device.type!r}")
    if device.type in DEVICES:
        raise ValueError(f"register_device: there already is a device named {device.type!r}")
    if device.holds_data and type(device).xp is Device.xp:
        for method in ("from_numpy", "to_numpy"):
            if getattr(type(device), method) is getattr(Device, method):
                raise TypeError(f"register_device: a device without an array module `xp` must define {method}")
    DEVICES[device.type] = device
    copyreg.pickle(type(device), lambda device: (get_device, (device.type,)))  # a copy of a device is the device


def device_names() -> list[str]:
    """The registered devices, then those that installed packages offer."""
    return [*DEVICES, *sorted(offered().keys() - DEVICES.keys())]


def known_device(device: str | int | Device) -> Device:
    """The registered device of that name, usable here or not. A bare number means a GPU."""
    if isinstance(device, Device):
        return device
    name, _, number = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    if name not in DEVICES:
        load(name)
    if name not in DEVICES:
        raise ValueError(f"unknown device {device!r}; the devices are {', '.join(device_names())}")
    if number not in ("", "0", os.environ.get("LOCAL_RANK")):  # scripts say f"cuda:{local_rank}"
        hint = "; CUDA_VISIBLE_DEVICES picks the GPU" if name == "cuda" else ""
        raise ValueError(f"a process uses one {name} device, got {device!r}{hint}")
    return DEVICES[name]


def get_device(device: str | int | Device | None = None) -> Device:
    """A device that is ready to use. None is the default device."""
    if device is None:
        return modes.default_devices[-1] if modes.default_devices else DEVICES["cpu"]
    found = known_device(device)
    if reason := found.why_unavailable():
        raise RuntimeError(f"the {found} device is not available: {reason}")
    return found

"""Devices that installed packages offer through an entry point.

A package's code is loaded only when its device is asked for by name, or all devices are listed. So a plug-in costs
`import minigrad` nothing, and a broken one cannot break it.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from minigrad.core.device import Device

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


def load(name: str, devices: dict[str, Device]) -> None:
    """Let the plug-in called `name`, if there is one, add its device to `devices`."""
    with _loading:
        if name in devices or name in _in_progress or (point := offered().get(name)) is None:
            return
        _in_progress.add(name)
        try:
            register = point.load()
            if name not in devices and callable(register):
                register()
            if name not in devices:
                raise LookupError(f"it registered no device named {name!r}")
        except (Exception, SystemExit) as error:
            devices.pop(name, None)  # it may have half its kernels
            raise RuntimeError(
                f"the {name} device's plug-in, {point.value}, does not load: {type(error).__name__}: {error}"
            ) from error
        finally:
            _in_progress.discard(name)

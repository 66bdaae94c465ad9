"""The last resort: copy the inputs to the CPU, compute there, and copy the results back. It is never silent."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from minigrad.core.device import Device
from minigrad.core.modes import Switch, modes, user_line
from minigrad.plugins.profile import Row, count

_warned: set[tuple[str, str]] = set()


class FallbackError(RuntimeError):
    """In strict mode, a device has no way of its own to compute a call."""


class strict(Switch):
    """Make a fallback to the CPU an error, in this thread. A context manager or a decorator."""

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"strict: enabled must be True or False, got {enabled!r}; a decorator is @mg.strict()")
        super().__init__(strict=enabled)


def announce(op: str, device: Device, metas: Sequence[Any], attrs: dict[str, Any]) -> None:
    """Refuse the fallback, or count it and warn the first time."""
    if modes.strict or (op, device.type) not in _warned:
        reasons = ((x.name, x.declines(metas, attrs)) for x in device.kernels.get(op, ()) if x.run is not None)
        why = "".join(f" ({name!r} declined: {reason})" for name, reason in reasons if reason)
        problem, source = f"{op}: the {device} device has no kernel for this call{why}", user_line()
        if modes.strict:
            raise FallbackError(f"{source}: {problem}, and strict mode forbids falling back to the CPU")
        warnings.warn_explicit(f"{problem}; using the CPU", UserWarning, *source)
        _warned.add((op, device.type))  # only now, so that a warning that is made an error comes each time
    count(op, Row(fallbacks=1))

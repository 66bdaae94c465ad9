"""Overriding which kernels a device uses, to compare them with what they replace."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from dataclasses import replace

import minigrad as mg
from minigrad.core.kernels import InCompiled
from minigrad.core.modes import modes
from minigrad.core.registry import OPS


@contextlib.contextmanager
def kernels_of(device: mg.Device, *, in_compiled: InCompiled | None, ops: Container[str] = OPS) -> Iterator[None]:
    """As if the kernels of `ops` had been registered with this `in_compiled`; with None, as if not at all."""
    before = device.kernels
    device.kernels = {name: kernels for name, kernels in before.items() if name not in ops}
    if in_compiled is not None:
        chosen = (name for name in before if name in ops)
        device.kernels |= {name: [replace(x, in_compiled=in_compiled) for x in before[name]] for name in chosen}
    modes.kernels_changed()
    try:
        yield
    finally:
        device.kernels = before
        modes.kernels_changed()

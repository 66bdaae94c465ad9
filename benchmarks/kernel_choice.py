"""Overriding when a compiled step calls kernels, to compare them with the fused code that replaces them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import minigrad as mg
from minigrad.core.kernels import InCompiled, Kernel
from minigrad.core.modes import modes
from minigrad.core.registry import OPS
from minigrad.devices.common.fused import Fused


def _is_chosen(kernel: Kernel) -> bool:
    return kernel.run is not None and OPS[kernel.op].composite and not isinstance(kernel.run, Fused)


@contextlib.contextmanager
def kernels_of(device: mg.Device, *, in_compiled: InCompiled) -> Iterator[None]:
    """As if the hand-written kernels of composite ops had been registered with this `in_compiled`."""
    before = device.kernels
    device.kernels = {
        name: [replace(x, in_compiled=in_compiled) if _is_chosen(x) else x for x in kernels]
        for name, kernels in before.items()
    }
    modes.kernels_changed()
    try:
        yield
    finally:
        device.kernels = before
        modes.kernels_changed()

"""Overriding when a compiled step calls kernels, to compare them with the fused code that replaces them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import minigrad as mg
from minigrad.core.switches import modes
from minigrad.plugins.kernel import InCompiled

OPS = ("rope", "clip", "partial_concat", "topk")  # how their names and their gradients' begin


@contextlib.contextmanager
def kernels_of(device: mg.Device, *, in_compiled: InCompiled) -> Iterator[None]:
    """As if the kernels of those ops had been registered with this `in_compiled`."""
    before = device.kernels
    device.kernels = {
        name: [replace(x, in_compiled=in_compiled) if x.run and name.startswith(OPS) else x for x in kernels]
        for name, kernels in before.items()
    }
    modes.kernels_changed()
    try:
        yield
    finally:
        device.kernels = before
        modes.kernels_changed()

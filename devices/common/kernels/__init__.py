"""What a kernel's C and CUDA share. A header declares its argument struct, and the module beside it fills that in."""

from __future__ import annotations

import importlib
import pkgutil


def import_all(package: str) -> None:
    """Import each module in a device's folder of kernels. A module registers the kernels that it launches."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")

"""What the CPU and the GPU share. Read `planned`, then `kernel_source` and `arguments`, then `devices/kernels/`."""

import importlib
import pkgutil


def import_all(package: str) -> None:
    """Import each module in a folder of kernels. A module registers the kernels that it launches."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")

"""What a PyTorch program hears when it asks for a name that is not here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def refuse(owner: str, name: str) -> NoReturn:
    """An AttributeError, so that `hasattr` works and Python suggests a close name."""
    if name.startswith("_"):
        raise AttributeError(f"{owner} has no attribute {name!r}")
    raise AttributeError(f"{owner}.{name} is not supported; docs/pytorch.md lists what minigrad has")


def missing_in(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Assign it under `if not TYPE_CHECKING`, or type checkers would accept any name."""
    return lambda name: refuse(module, name)

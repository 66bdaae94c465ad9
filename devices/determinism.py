"""The switch that makes every kernel give the same bits for the same inputs. Only the GPU has others."""

from minigrad.core import modes

_enabled = False


def use_deterministic_algorithms(mode: bool) -> None:
    """On the GPU, add rows in a fixed order, and choose no kernel by timing it. It holds for all threads."""
    global _enabled
    if not isinstance(mode, bool):
        raise TypeError(f"use_deterministic_algorithms: mode must be True or False, got {mode!r}")
    if mode != _enabled:
        _enabled = mode
        modes.kernels_changed()


def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` last set."""
    return _enabled

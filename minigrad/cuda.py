"""`mg.cuda`: is there a GPU, and waiting for it."""

from minigrad.core.device import get_device, known_device

__all__ = ["is_available", "synchronize"]


def is_available() -> bool:
    """`minigrad devices` says why not."""
    return known_device("cuda").why_unavailable() is None


def synchronize() -> None:
    get_device("cuda").synchronize()

"""The switch that lets a GPU's tensor cores multiply float32 as TF32, which keeps 10 of the 23 bits of each factor.

A kernel reads it when it plans a call. Whatever remembers plans keeps them apart by the switch's position, so a
program that flips it back and forth plans each call twice, and not at each flip.
"""

from minigrad.core import modes
from minigrad.plugins import Tracer

_allowed = False


def allow_tf32(allowed: bool) -> None:
    """It holds for all threads."""
    global _allowed
    if allowed != _allowed:
        if trace := Tracer.current():  # the products that are still pending were called before this
            trace.catch_up("it changes the precision of float32 matmuls")
        _allowed = allowed
        modes.kernels_flipped()


def is_tf32_allowed() -> bool:
    return _allowed

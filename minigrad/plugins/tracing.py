"""What the rest of the library tells a trace of `mg.compile`, if one is running."""

from __future__ import annotations

import warnings

from minigrad.core.modes import modes


class CompileError(RuntimeError):
    """`mg.compile` cannot do what was asked of it, such as run a function that needs data with `fullgraph=True`."""


def pause(why: str) -> None:
    """Call this before acting on the world, as by writing a file. A compiled function first runs the ops it owes."""
    if modes.trace is not None:
        modes.trace.pause(why)


def changing_kernels(why: str) -> None:
    """Call this first. A compiled function runs the ops it owes with the old kernels, and goes on op by op."""
    if modes.trace is not None:
        modes.trace.stop(why)


def warn(message: str, stacklevel: int) -> None:
    """`warnings.warn`, for what a compiled function may call: a replay would not give the warning again."""
    if modes.trace is not None:
        modes.trace.must_rerun(f"it gives a warning ({message})")
    warnings.warn(message, stacklevel=stacklevel + 1)

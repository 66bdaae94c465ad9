"""What each thread has switched on. `modes.grad` is the one that matters here: is the tape recording?

>>> with Switch(grad=False):  # which is all that `mg.no_grad()` does
...     modes.grad
False
>>> modes.grad
True
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minigrad.base.decorating import run_inside
from minigrad.base.dtypes import DType
from minigrad.base.source import Scope, Source, calling_line

if TYPE_CHECKING:
    from minigrad.core.device import Device
    from minigrad.core.intercept import Interceptor
    from minigrad.plugins.kernel import Kernel

#: A new thread calls each of these before it first uses a tensor. memory/readers.py adds one.
ARRIVALS: list[Callable[[], None]] = []


class Modes(threading.local):
    """Each thread starts with its own copy of these."""

    grad: bool = True
    inference: bool = False
    autocast: tuple[tuple[str, DType], ...] = ()  # pairs of a device's name and a 16-bit float type
    default_devices: tuple[Device, ...] = ()  # the last one counts
    strict: bool = False  # is falling back to the CPU an error?
    disabled: frozenset[Kernel] = frozenset()
    interceptors: tuple[Interceptor, ...] = ()
    # Where the present op comes from, for errors and pictures:
    scope: tuple[Scope, ...] = ()  # the calls of modules around it, outermost first
    within: str | None = None  # the outermost composite op or backward rule that is running
    source: Source | None = None  # the user's line that called that one
    #: Counts the changes to ops and kernels, in all threads, so that no earlier decision outlives one.
    kernel_generation = 0

    def __init__(self) -> None:
        vars(self).update({name: getattr(Modes, name) for name in Modes.__annotations__})
        for arrive in ARRIVALS:
            arrive()

    @staticmethod
    def kernels_changed() -> None:
        """Call this after an op or a kernel was added or removed. It holds for all threads."""
        Modes.kernel_generation += 2

    @staticmethod
    def kernels_flipped() -> None:
        """The same for the one change that a second call undoes. The earlier decisions then hold again."""
        Modes.kernel_generation ^= 1


modes = Modes()


class Switch:
    """Sets some modes for a `with` block or a decorated function, then puts them back."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._saved: dict[int, list[dict[Any, Any]]] = {}  # for each thread, a stack of what to put back

    def _wanted(self) -> dict[str, Any]:
        return self._changes

    def __enter__(self) -> None:
        changes = self._wanted()
        self._saved.setdefault(threading.get_ident(), []).append({name: getattr(modes, name) for name in changes})
        vars(modes).update(changes)

    def __exit__(self, *error: object) -> None:
        vars(modes).update(self._saved[threading.get_ident()].pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return run_inside(self, function)


def user_line() -> Source:
    """The user's line that the present op comes from."""
    return modes.source or calling_line()

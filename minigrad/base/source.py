"""Where does an op come from? Errors, reports and pictures name the user's line, and the modules around it."""

import functools
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple


class Source(NamedTuple):
    """A line of a program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False, slots=True)
class Scope:
    """One call of a module, or of a library function that consists of several ops."""

    name: str  # of the class or the function
    module: weakref.ref[Any] | None = None
    attribute: str = ""  # what it was last assigned as, in case it is gone when the picture is drawn


_PARTS = (
    *("base", "core", "plugins", "memory", "methods", "ops", "compiler", "jit", "devices", "explain", "nn", "optim"),
    *("checks", "viz", "autograd", "utils", "amp", "linalg", "cuda"),
)
_LIBRARY = tuple(f"minigrad.{part}" for part in _PARTS)


class _IsLibrary(dict[str, bool]):
    """By a module's name. Looking into a dict is quicker than calling a function, and every op does so many times."""

    def __missing__(self, module: str) -> bool:
        return self.setdefault(module, str(module).startswith(_LIBRARY))


_is_library = _IsLibrary()
_source = functools.lru_cache(4096)(Source)  # a line's ops share one, so the garbage collector has less to look at


def is_users(frame: FrameType) -> bool:
    """Does the frame run code that is not the framework's own?"""
    return not _is_library[frame.f_globals.get("__name__", "")]


def calling_line(skip: int = 1) -> Source:
    """The innermost line on the stack that is not the framework's own. The last `skip` frames are known to be its."""
    frame = sys._getframe(skip)
    while _is_library[frame.f_globals.get("__name__", "")] and (caller := frame.f_back) is not None:
        frame = caller
    return _source(frame.f_code.co_filename, frame.f_lineno)

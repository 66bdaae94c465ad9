"""What each thread has switched on: the tape, autocast, a trace, profiles, and where in the model it is."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Container, Generator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from minigrad.base import dtypes

if TYPE_CHECKING:
    from minigrad.base.meta import Meta
    from minigrad.core.device import Device
    from minigrad.core.kernel import Kernel
    from minigrad.core.op import Op
    from minigrad.core.tape import Edge, Node, Region
    from minigrad.core.tensor import Tensor
    from minigrad.core.value import Value
    from minigrad.plugins.profile import Profile

Function = TypeVar("Function", bound=Callable[..., Any])


class Dispatched(NamedTuple):
    """A call that has been checked, and the kernel that takes it."""

    op: Op
    kernel: Kernel | None
    attrs: dict[str, Any]
    metas: tuple[Meta, ...]  # of the outputs


class Tracer(Protocol):
    """What `mg.compile` puts in `modes.trace`, to note ops and run them later. jit/trace.py describes each call."""

    has_run_hooks: bool
    is_real: bool
    lifts: Container[str]  # the names of the ops that `lift` wants to see

    def born(self, x: Any) -> None: ...
    def touch(self, x: Tensor) -> None: ...
    def touch_grad(self, x: Tensor, *, reading: bool) -> None: ...
    def reads(self, table: dict[str, Any], key: str) -> None: ...
    def lift(self, op: Op, given: Any, inputs: Any, attrs: dict[str, Any]) -> tuple[tuple[Any, ...], Any]: ...
    def record(self, call: Dispatched, inputs: list[Any]) -> list[Value]: ...
    def walk(self, *arguments: Any) -> dict[Edge, Tensor]: ...
    def data_of(self, value: Value, wanted_for: str) -> Any: ...
    def text_of(self, x: Tensor) -> str | None: ...
    def has_left_alone(self, *cells: Any) -> bool: ...
    def renewed(self, cell: Any) -> None: ...
    def must_rerun(self, why: str) -> None: ...
    def cannot_replay(self) -> bool: ...
    def catch_up(self, why: str) -> bool: ...
    def pause(self, why: str) -> None: ...
    def stop(self, why: str) -> None: ...


class Observer(Protocol):
    """Is told what happens, in the user's terms: not the ops inside a composite or a backward rule."""

    def called(self, call: Dispatched, inputs: list[Any], outputs: list[Value], node: Node | None) -> None: ...
    def sent(self, node: Node | None, edge: Edge, gradient: Value, total: Value) -> None:
        """`node`'s rule sent a gradient along `edge`, which now has `total`. No node sends the first."""


@dataclass(eq=False, slots=True)
class Scope:
    """One call of a module, or of a library function that consists of several ops."""

    name: str  # of the class or the function
    module: weakref.ref[Any] | None = None
    attribute: str = ""  # what it was last assigned as, in case it is gone when the picture is drawn


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Modes(threading.local):
    grad = True
    inference = False
    autocast: tuple[tuple[str, dtypes.DType], ...] = ()  # (device type, half type)
    trace: Tracer | None = None
    observer: Observer | None = None
    region: Region | None = None  # the checkpoint that is running
    profiles: tuple[Profile, ...] = ()
    label: str | None = None  # the row of the profiles, for a device that counts itself
    strict = False
    disabled: frozenset[Kernel] = frozenset()
    watch: Callable[[Dispatched, list[Any]], None] | None = None  # is shown each call, and its inputs' Metas
    default_devices: tuple[Device, ...] = ()
    scope: tuple[Scope, ...] = ()  # outermost first
    within: str | None = None  # the outermost composite or backward rule being run
    source: Source | None = None  # the user's line that it came from
    kernel_generation = 0  # shared by all threads

    @staticmethod
    def kernels_changed() -> None:
        Modes.kernel_generation += 1


modes = Modes()


class Switch:
    """Sets some modes for a `with` block or a decorated function, then puts them back."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._saved: dict[int, list[dict[str, Any]]] = {}  # by thread

    def _wanted(self) -> dict[str, Any]:
        return self._changes

    def __enter__(self) -> None:
        changes = self._wanted()
        self._saved.setdefault(threading.get_ident(), []).append({name: getattr(modes, name) for name in changes})
        vars(modes).update(changes)

    def __exit__(self, *error: object) -> None:
        vars(modes).update(self._saved[threading.get_ident()].pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The modes hold while it runs, and not while it waits at a `yield`."""
            running = function(*args, **kwargs)
            resume, given = running.send, None
            while True:
                try:
                    with self:
                        item = resume(given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, given = running.send, (yield item)
                except BaseException as error:  # close() among them
                    resume, given = running.throw, error

        return generator if inspect.isgeneratorfunction(function) else wrapper


def scoped(function: Function) -> Function:
    """Mark a function's ops as belonging together, so that a picture can show them as one node."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        outer = modes.scope
        try:
            modes.scope = (*outer, Scope(function.__name__))
            return function(*args, **kwargs)
        finally:
            modes.scope = outer

    return cast(Function, wrapper)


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


def is_users(frame: FrameType) -> bool:
    return not _is_library[frame.f_globals.get("__name__", "")]


def user_line() -> Source:
    """The innermost line on the stack that is not the framework's own."""
    if (source := modes.source) is not None:
        return source
    frame = sys._getframe(1)
    while _is_library[frame.f_globals.get("__name__", "")] and (caller := frame.f_back) is not None:
        frame = caller
    return tuple.__new__(Source, (frame.f_code.co_filename, frame.f_lineno))

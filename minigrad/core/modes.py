"""What each thread has switched on: the tape, autocast, a trace, profiles, and where in the model it is."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from minigrad.core import dtypes

if TYPE_CHECKING:
    from minigrad.core.device import Device
    from minigrad.core.kernels import Kernel
    from minigrad.core.meta import Meta
    from minigrad.core.profile import Profile
    from minigrad.core.registry import Op
    from minigrad.core.tape import Edge, Node
    from minigrad.core.tensor import Tensor
    from minigrad.core.value import Value

Decompose = Callable[[], "list[Value]"]
Function = TypeVar("Function", bound=Callable[..., Any])


class CompileError(RuntimeError):
    """A function does something that `mg.compile` cannot replay."""


class Dispatched(NamedTuple):
    """A call that has been checked, and the kernel that takes it."""

    op: Op
    kernel: Kernel | None
    attrs: dict[str, Any]
    metas: tuple[Meta, ...]  # of the outputs


class Tracer(Protocol):
    """What `mg.compile` puts in `modes.trace` to see ops instead of running them."""

    def twin(self, tensor: Tensor) -> Tensor: ...
    def record(self, call: Dispatched, inputs: list[Any]) -> list[Value]: ...
    def record_both(
        self, call: Dispatched, inputs: list[Any], decompose: Decompose
    ) -> tuple[list[Value], list[Value]]: ...
    def data_of(self, value: Value, wanted_for: str) -> Any: ...
    def touch_grad(self, twin: Tensor, *, reading: bool) -> None: ...
    def adopt(self, owner: object) -> None: ...  # a module or optimizer that lives only inside the trace
    def owns(self, owner: object) -> bool: ...
    def reads(self, owner: object, table: dict[str, Any], key: str) -> None: ...
    def writes(self, owner: object, table: dict[str, Any], key: str) -> None: ...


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
    autocast: tuple[tuple[str, dtypes.DType], ...] = ()  # (device type, half type)
    trace: Tracer | None = None
    observer: Observer | None = None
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

        return wrapper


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


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing on the tape, in this thread. A context manager or a decorator."""
    return Switch(grad=False) if function is None else Switch(grad=False)(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record again inside `no_grad`."""
    return Switch(grad=True) if function is None else Switch(grad=True)(function)


def is_grad_enabled() -> bool:
    return modes.grad


class autocast(Switch):
    """Run matmuls and attention on one device in a half type, and norms and losses in float32."""

    def __init__(self, device_type: str | Device, dtype: dtypes.DType | None = None, enabled: bool = True) -> None:
        from minigrad.core.device import known_device  # devices read the modes

        super().__init__()
        self._device, self._enabled = known_device(device_type).type, enabled
        self._dtype = dtype or (dtypes.float16 if self._device == "cuda" else dtypes.bfloat16)
        if enabled and self._dtype not in dtypes.HALVES:
            raise TypeError(f"autocast: dtype must be float16 or bfloat16, got {dtype!r}")

    def _wanted(self) -> dict[str, Any]:
        others = tuple(entry for entry in modes.autocast if entry[0] != self._device)
        return {"autocast": (*others, (self._device, self._dtype)) if self._enabled else others}


_PARTS = ("core", "ops", "compiler", "devices", "nn", "optim", "functions", "routes", "checks", "anomaly", "viz")
_LIBRARY = tuple(f"minigrad.{part}" for part in _PARTS)


@functools.cache
def _is_library(module: str) -> bool:
    return module.startswith(_LIBRARY)


def is_users(frame: FrameType) -> bool:
    return not _is_library(frame.f_globals.get("__name__", ""))


def user_line() -> Source:
    """The innermost line on the stack that is not the framework's own."""
    if modes.source is not None:
        return modes.source
    frame = sys._getframe(1)
    while _is_library(frame.f_globals.get("__name__", "")) and frame.f_back is not None:
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)

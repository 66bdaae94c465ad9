"""What each thread has switched on: the tape, autocast, a trace, profiles, and where in the model it is."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Container, Generator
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
    from minigrad.core.tape import Edge, Node, Region
    from minigrad.core.tensor import Tensor
    from minigrad.core.value import Value

Function = TypeVar("Function", bound=Callable[..., Any])


class CompileError(RuntimeError):
    """`mg.compile` cannot do what was asked of it, such as run a function that needs data with `fullgraph=True`."""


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


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing on the tape, in this thread. A context manager or a decorator."""
    return Switch(grad=False) if function is None else Switch(grad=False)(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record again inside `no_grad`."""
    return Switch(grad=True) if function is None else Switch(grad=True)(function)


class set_grad_enabled(Switch):
    """Switch the tape on or off: from here on, for a `with` block, or for a decorated function."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"set_grad_enabled: mode must be True or False, got {type(mode).__name__}")
        super().__init__(grad=mode)
        self._before: bool | None = modes.grad
        modes.grad = mode

    def _take_back(self) -> None:
        """It was not a plain call after all."""
        if self._before is not None:
            modes.grad, self._before = self._before, None

    def __enter__(self) -> None:
        self._take_back()
        super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._take_back()
        return super().__call__(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """`no_grad` under another name. Its results are ordinary tensors. `mode=False` switches the tape on again."""
    if callable(mode):
        return inference_mode()(mode)
    return Switch(grad=not mode, inference=bool(mode))


def is_grad_enabled() -> bool:
    return modes.grad


def is_inference_mode_enabled() -> bool:
    return modes.inference


class autocast(Switch):
    """Run matmuls and attention on one device in a half type, and norms and losses in float32."""

    def __init__(
        self,
        device_type: str | Device,
        dtype: dtypes.DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,  # only a hint
    ) -> None:
        from minigrad.core.device import known_device  # devices read the modes

        super().__init__()
        self._device, self._enabled = known_device(device_type).type, enabled
        self._dtype = dtype or get_autocast_dtype(self._device)
        if enabled and self._dtype is dtypes.float32:
            warn("autocast: float32 is no half type, so autocast is off in this block", stacklevel=2)
            self._enabled = False
        elif enabled and self._dtype not in dtypes.HALVES:
            raise TypeError(f"autocast: dtype must be float16 or bfloat16, got {dtype!r}")

    def _wanted(self) -> dict[str, Any]:
        others = tuple(entry for entry in modes.autocast if entry[0] != self._device)
        return {"autocast": (*others, (self._device, self._dtype)) if self._enabled else others}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    from minigrad.core.device import known_device

    return known_device(device_type).type in dict(modes.autocast)


def get_autocast_dtype(device_type: str) -> dtypes.DType:
    """The half type of the enclosing `autocast`, or else the one that it would choose."""
    return dict(modes.autocast).get(device_type, dtypes.float16 if device_type == "cuda" else dtypes.bfloat16)


_PARTS = (
    *("core", "ops", "compiler", "jit", "devices", "nn", "optim", "functions", "routes", "checks", "anomaly", "viz"),
    *("autograd", "utils", "amp", "linalg", "cuda", "serialization", "sharing"),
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

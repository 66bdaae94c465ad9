"""What the rest of the library needs to know about the tools that follow its calls, above all `mg.compile`'s trace.

While a function is traced, its ops are put off, and a later call may skip its Python altogether. Code that needs data,
acts on the world or makes lasting state says so through this file. Outside a trace, the functions here do nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minigrad.base import CompileError as CompileError
from minigrad.core.intercept import Interceptor, intercepting
from minigrad.core.switches import modes

if TYPE_CHECKING:
    from minigrad.core.execute import Call
    from minigrad.core.tape import Node
    from minigrad.core.tensor import Tensor
    from minigrad.core.value import Cell, Value

#: Why `nonzero` wants data. The sizes of the ops after that pause are likely to be new at each call.
SHAPE_FROM_DATA = "a shape that depends on data (nonzero, a mask index)"


class Tracer(Interceptor):
    """The interceptor that notes ops in place of running them. jit/ has its subclasses."""

    order, defers = 1, True
    is_real = False  # does the call happen, or is it only described for a report?
    has_run_hooks = False  # those of modules

    def with_data(self, value: Value, wanted_for: str) -> Value:
        """The Value, or an equal one, with the array that the Python is waiting for."""
        raise NotImplementedError

    def text_of(self, x: Tensor) -> str | None:
        """Its `repr`, unless that is to show only the shape."""
        return None

    def pause(self, why: str) -> None:
        """Compute all that is pending, because the Python is about to act on the world."""
        raise NotImplementedError

    def stop(self, why: str) -> None:
        """Let the rest of the call run op by op, because something wants to see each op run."""

    def must_rerun(self, why: str) -> None:
        """The call does something that a replay would leave out."""

    def cannot_replay(self) -> bool:
        """Is it settled already that this call leads to no replay?"""
        return False

    def catch_up(self, why: str) -> bool:
        """Compute all that is pending, although the Python asks for no data. Returns whether it was really computed."""
        return False

    def reads(self, table: dict[str, Any], key: str) -> None:
        """A dict that reports its reads was asked for this key."""

    def has_left_alone(self, *cells: Cell) -> bool:
        """Has the trace, since its last pause, neither used these cells nor made their values?"""
        raise NotImplementedError

    def renewed(self, cell: Cell) -> None:
        """The cell has caught up with the memory that it shares. That is no write of this call."""


class Checkpoint(Interceptor):
    """One run of a checkpointed function. It is shown all that is read, and each Node that saves something."""

    def uses(self, inputs: Sequence[Any]) -> None:
        """The tensors among these are about to be read."""

    def takes(self, node: Node) -> None:
        """This Node has just saved Values for its rule."""
        raise NotImplementedError

    def memo(self) -> dict[str, Any]:
        """A new dict in the first run, and at the same point of the second run that dict again."""
        raise NotImplementedError

    def before(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> None:
        self.uses(given)

    def recorded(self, node: Node) -> None:
        if node.op is not None and node.op.saves != "nothing":
            self.takes(node)


class Watcher(Interceptor):
    """Notes which way each call goes, for `which_kernel` and for the checks of kernels and devices."""


def is_tracing() -> bool:
    """Are ops being put off?"""
    return bool(modes.interceptors) and Tracer.current() is not None


def untraced() -> intercepting:
    """For a block whose ops run at once, as when it makes state that outlives the trace."""
    return intercepting({Tracer: None})


def pause(why: str) -> None:
    """Call this before acting on the world, as by writing a file. A compiled function first runs the ops it owes."""
    if trace := Tracer.current():
        trace.pause(why)


def stop(why: str) -> None:
    """Call this before changing a kernel, say. A compiled function runs the ops it owes, and goes on op by op."""
    if trace := Tracer.current():
        trace.stop(why)


def must_rerun(why: str) -> None:
    """A compiled function that has come here may not skip its Python at the next call."""
    if trace := Tracer.current():
        trace.must_rerun(why)


def warn(message: str, stacklevel: int) -> None:
    """`warnings.warn`, for what a compiled function may call: a replay would not give the warning again."""
    must_rerun(f"it gives a warning ({message})")
    warnings.warn(message, stacklevel=stacklevel + 1)

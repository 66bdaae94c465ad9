"""Which ops a trace may not put off, because the Python around them could tell. The trace pauses for these.

That is an op whose code has state, and one that could raise an error inside a `try` that catches it: in
`try: row = table[i]` with `except IndexError:`, the error must come at that line and not when the plan runs.
"""

from __future__ import annotations

import builtins
import sys
from types import CodeType, FrameType
from typing import Any

from minigrad.base import dtypes
from minigrad.core.execute import Call
from minigrad.core.modes import modes
from minigrad.core.op import OPS
from minigrad.core.value import Value
from minigrad.jit.proof.allowed import trust_at
from minigrad.jit.proof.bytecode import caught_at
from minigrad.jit.proof.plug_ins import is_constant, state_in


def why_at_once(call: Call, has_indices: bool, outermost: CodeType) -> str:
    """Why the call may not be put off, or "" if it may. `outermost` is the code that called the user's function."""
    op = call.op
    if (code := users_code(call)) is not None:
        if state := state_of(call, code):
            return f"its code for {op.name} uses `{state}`, and so must run at once"
        is_caught = not _is_in_built_in_rule() and catches(Exception, outermost)
    else:
        # `require_all` checks values, such as probabilities, as an index into one element.
        errors = (IndexError, ValueError) if op.name == "check_index" and call.attrs["high"] == 1 else (IndexError,)
        is_caught = has_indices and any(catches(error, outermost) for error in errors)
    return f"it could catch an error of {op.name}, which must run at once" if is_caught else ""


def state_of(call: Call, code: Any) -> str:
    """The name of a variable or an attribute through which the user's code for the call may have state."""
    changeable = (name for name, x in call.attrs.items() if not (call.op.built_in or is_constant(x)))
    return state_in(code) or next(changeable, "")


def takes_indices(call: Call, inputs: list[Any]) -> bool:
    """Could the call get an index that is out of range? Not in a built-in backward: its forward has checked."""
    op = call.op
    is_closed = op.composite and op.built_in and "index" not in call.attrs  # the trace opens the others, and asks again
    may_have = op.name == "check_index" or (is_closed and any(map(_is_integer, inputs)))
    return may_have and not _is_in_built_in_rule()


def _is_in_built_in_rule() -> bool:
    rule = OPS.get((modes.within or "").rpartition("_backward")[0])
    return rule is not None and rule.built_in


def users_code(call: Call) -> Any:
    """The user's Python that must run for the call, if any. Generated code may stand in for a kernel without state."""
    op, kernel = call.op, call.kernel
    if kernel is not None and kernel.run is not None:
        if kernel.run not in kernel.users_python:
            return None
        is_called = kernel.in_compiled == "always" or (op.kind == "opaque" and not op.composite)
        return kernel.run if is_called or (kernel.in_compiled == "alone" and state_in(kernel.run)) else None
    return op.forward if op.kind == "opaque" and not (op.built_in or op.composite) else None


def catches(error: type[Exception], outermost: CodeType) -> bool:
    """Could the user's code on the stack catch some error of this class?"""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        if trust_at(frame) == "user":
            for name in caught_at(frame.f_code, frame.f_lasti):
                caught = frame.f_globals.get(name, getattr(builtins, name, None))
                if not isinstance(caught, type) or issubclass(error, caught) or issubclass(caught, error):
                    return True
        frame = frame.f_back
    return False


def _is_integer(x: Any) -> bool:
    return type(x) is Value and x.meta.dtype.category == dtypes.INTEGER

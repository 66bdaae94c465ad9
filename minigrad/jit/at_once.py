"""The calls that a trace may not put off, because the Python around them could tell. The trace pauses for these.

A plan runs an op later than it was called, once for two equal calls, and not at all if its result is unused. That shows
if the op raises an error that the function catches, or if its code depends on more than its arguments.
"""

from __future__ import annotations

import builtins
import functools
import gc
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from minigrad.core import autograd, dtypes
from minigrad.core.modes import Dispatched
from minigrad.core.value import Value
from minigrad.jit import allowed
from minigrad.jit.allowed import trust_in
from minigrad.jit.bytecode import may_catch, uses_by_line
from minigrad.jit.guards import MISSING

_NUMERICAL = ("numpy", "cupy", "ml_dtypes", "math", "cmath")
#: The ways from those to some state.
_STATEFUL = frozenset("random load loadtxt fromfile genfromtxt memmap save savez savetxt seterr geterr".split())  # noqa: SIM905


def why_at_once(call: Dispatched, inputs: list[Any], outermost: CodeType) -> str:
    """`outermost` is the code that called the compiled function."""
    op, kernel, attrs, _ = call
    if op.built_in:  # a backward rule's indices are already checked
        may_fail = op.name == "check_index" or (op.composite and any(map(_is_integer, inputs)))
        may_fail = may_fail and not autograd.is_in_rule()
    elif may_fail := (run := kernel and kernel.run) is not None or (op.kind == "opaque" and not op.composite):
        given = (name for name, x in attrs.items() if not _is_data(x) and _state_in(x, set()))
        if state := _state_in(run or op.forward, set()) or next(given, ""):
            return f"its op {op.name} uses `{state}`, and so must run at once"
    return f"it could catch an error of {op.name}, which must run at once" if may_fail and _catches(outermost) else ""


def _is_integer(x: Any) -> bool:
    return type(x) is Value and x.meta.dtype.category == dtypes.INTEGER


def _catches(outermost: CodeType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        if trust_in(str(frame.f_globals.get("__name__"))) == "user" and may_catch(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


def _is_data(attribute: Any) -> bool:
    """The trace notes these as they are at the call."""
    if type(attribute) in (tuple, list, set, dict):
        return all(map(_is_data, attribute.items() if type(attribute) is dict else attribute))
    return allowed.is_fixed(attribute) or type(attribute) in (np.ndarray, slice)


def _state_in(function: Any, met: set[Any]) -> str:
    """The name of something that the function uses, other than its arguments and code that has no state."""
    if type(function) is functools.partial and all(
        map(allowed.is_fixed, (*function.args, *function.keywords.values()))
    ):
        return _state_in(function.func, met)
    if type(function) is not FunctionType or trust_in(str(function.__module__)) == "engine":
        return "" if _is_stateless(function) else getattr(function, "__name__", type(function).__name__)
    if trust_in(str(function.__globals__.get("__name__"))) == "engine":  # minigrad has wrapped it
        return _state_in(inspect.unwrap(function), met) if hasattr(function, "__wrapped__") else function.__name__
    if function in met or _is_stateless(function):
        return ""
    met.add(function)
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not all(allowed.is_fixed(x) or _is_stateless(x) for x in defaults):
        return f"{function.__name__}.__defaults__"
    for name, value in _used_by(function):
        if state := _state_in(value, met):
            return state if type(value) is FunctionType else name
    return ""


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables from outside that its code names. MISSING stands for what cannot be told from the code."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for code in (codes := [function.__code__]):  # which grows
        codes += [x for x in code.co_consts if type(x) is CodeType]
        for kind, name, *_ in (use for uses in uses_by_line(code).values() for use in uses):
            if kind in ("global", "builtin"):
                yield name, function.__globals__.get(name, getattr(builtins, name, MISSING))
            elif kind == "import":
                yield name, sys.modules.get(name, MISSING)
            elif kind == "cell" and name in cells:
                yield name, next(iter(gc.get_referents(cells[name])), MISSING)  # it may be empty
            elif kind != "cell" and (kind != "attribute" or name in _STATEFUL or not allowed.is_safe_name(name)):
                yield name, MISSING


def _is_stateless(x: Any) -> bool:
    """A number is not, since the variable that holds it may change before a plan runs."""
    module = str(x.__name__ if type(x) is ModuleType else getattr(x, "__module__", ""))
    is_code = type(x) is ModuleType or callable(x)
    if is_code and module.partition(".")[0] in _NUMERICAL and not hasattr(x, "pyfunc"):  # as np.vectorize has
        return _STATEFUL.isdisjoint([*module.split("."), getattr(x, "__name__", "random")])
    if isinstance(x, type) and not allowed.is_written_in_python(x):
        return allowed.may_call(x)
    return allowed.is_pure(x) or (callable(x) and trust_in(module) == "engine")

"""The calls that a trace may not put off, because the Python around them could tell. The trace pauses for these.

A plan runs an op later than it was called, and once for two equal calls. That shows if the op's code is Python that has
state, or if it raises an error that the function catches.
"""

from __future__ import annotations

import builtins
import dis
import functools
import gc
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.core.device import DEVICES
from minigrad.core.kernel import Kernel
from minigrad.core.modes import Dispatched, modes
from minigrad.core.op import OPS, Op
from minigrad.core.value import Value
from minigrad.jit import allowed
from minigrad.jit.allowed import trust_in
from minigrad.jit.bytecode import caught_at, codes_in, names_in, uses_by_line
from minigrad.plugins.ops import BUILT_IN_NAMES

_NUMERICAL = ("numpy", "cupy", "ml_dtypes", "math", "cmath")
#: Names in those modules that begin like this have state, as `np.random` does.
_STATEFUL = ("random", "load", "fromfile", "genfromtxt", "memmap", "save", "seterr", "geterr", "set_", "testing")


def why_at_once(call: Dispatched, has_indices: bool, outermost: CodeType) -> str:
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


def state_of(call: Dispatched, code: Any) -> str:
    """The name of a variable or an attribute through which the user's code for the call may have state."""
    changeable = (name for name, x in call.attrs.items() if not (call.op.built_in or _is_fixed(x)))
    return _state_in(code) or next(changeable, "")


def takes_indices(call: Dispatched, inputs: list[Any]) -> bool:
    """Could it get an index that is out of range? Not in a built-in backward rule: the forward has checked those."""
    op = call.op
    is_closed = op.composite and op.built_in and "index" not in call.attrs  # the trace opens the others, and asks again
    may_have = op.name == "check_index" or (is_closed and any(map(_is_integer, inputs)))
    return may_have and not _is_in_built_in_rule()


def _is_in_built_in_rule() -> bool:
    rule = OPS.get((modes.within or "").rpartition("_backward")[0])
    return rule is not None and rule.built_in


def users_code(call: Dispatched) -> Any:
    """The Python of the user's that must run for it, if any. Generated code may stand in for a kernel without state."""
    op, kernel = call.op, call.kernel
    if kernel is not None and kernel.run is not None:
        if kernel.run not in kernel.users_python:
            return None
        is_called = kernel.in_compiled == "always" or (op.kind == "opaque" and not op.composite)
        return kernel.run if is_called or (kernel.in_compiled == "alone" and _state_in(kernel.run)) else None
    return op.forward if op.kind == "opaque" and not (op.built_in or op.composite) else None


def plug_ins() -> Iterator[tuple[Kernel | Op, Any]]:
    """The Python of the user's that a plan may call, or that chooses its kernels, with what it belongs to."""
    ops = (op for op in OPS.values() if not (op.built_in or op.composite) and op.kind == "opaque")
    yield from ((op, _unwrapped(op.forward)) for op in ops)
    for device in DEVICES.values():
        for kernel in (x for listed in device.kernels.values() for x in listed if x.users_python):
            yield from ((kernel, _unwrapped(code)) for code in kernel.users_python)


def hidden_plug_ins() -> dict[Kernel | Op, bool]:
    """The plug-ins that a built-in composite or backward rule may call, and whether each may have state."""
    found: dict[Kernel | Op, bool] = {}
    for x, code in plug_ins():
        if (x.op if isinstance(x, Kernel) else x.name) in BUILT_IN_NAMES:
            found[x] = found.get(x) or bool(_state_in(code))
    return found


def users_code_behind(error: Exception) -> CodeType | None:
    """The innermost function of the user's that was running when the error was raised, if any."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((x.f_code for x in frames[::-1] if trust_in(str(x.f_globals.get("__name__"))) == "user"), None)


def is_in_plug_in(code: CodeType) -> bool:
    """Is it part of an op or a kernel? An op with an expression counts, since not every device fuses it."""
    functions = [*(x for _, x in plug_ins()), *(_unwrapped(op.forward) for op in OPS.values() if op.expression)]
    return any(code in codes_in(x.__code__) for x in functions if type(x) is FunctionType)


def catches(error: type[Exception], outermost: CodeType) -> bool:
    """Could the user's code on the stack catch some error of this class?"""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        if trust_in(str(frame.f_globals.get("__name__"))) == "user":
            for name in caught_at(frame.f_code, frame.f_lasti):
                caught = frame.f_globals.get(name, getattr(builtins, name, None))
                if not isinstance(caught, type) or issubclass(error, caught) or issubclass(caught, error):
                    return True
        frame = frame.f_back
    return False


def _is_integer(x: Any) -> bool:
    return type(x) is Value and x.meta.dtype.category == dtypes.INTEGER


def _is_fixed(x: Any) -> bool:
    return all(map(_is_fixed, x)) if type(x) is tuple else allowed.is_fixed(x) or allowed.is_pure(x)


def _module_of(x: Any) -> str:
    """Where a function, or the class of another object, was written. `functools.wraps` does not change that."""
    return str(x.__globals__.get("__name__") if type(x) is FunctionType else type(x).__module__)


def _unwrapped(code: Any) -> Any:
    """The function inside a `partial` with fixed arguments, or inside one of the engine's wrappers."""
    if type(code) is functools.partial and _is_fixed((*code.args, *code.keywords.values())):
        return _unwrapped(code.func)
    is_wrapper = trust_in(_module_of(code)) == "engine" and hasattr(code, "__wrapped__")
    return _unwrapped(code.__wrapped__) if is_wrapper else code


def _state_in(function: Any) -> str:
    """The name of something that the function uses, other than its arguments, Python's built-ins, NumPy and `math`.

    Even a number or a helper function counts, since the variable that holds it may change before a plan runs.
    """
    if type(function := _unwrapped(function)) is not FunctionType:
        return "" if allowed.is_pure(function) else getattr(function, "__name__", type(function).__name__)
    if not _is_fixed((function.__defaults__, *(function.__kwdefaults__ or {}).values())):
        return f"{function.__name__}.__defaults__"
    numerical = (vars(x) for x in modules_of(function) if x.__name__ != "minigrad")
    patched = (name for x in numerical for name in names_in(function.__code__) if _is_users(x.get(name)))
    return next((name for name, value in _used_by(function) if not _is_stateless(name, value)), next(patched, ""))


def modules_of(function: FunctionType) -> list[ModuleType]:
    """The modules and submodules that it names, and NumPy, which it may be given as `xp`."""
    names = names_in(function.__code__)
    modules = [*dict.fromkeys([np, *(x for x in map(function.__globals__.get, names) if type(x) is ModuleType)])]
    for module in modules:  # which grows
        modules += {x for x in map(vars(module).get, names) if type(x) is ModuleType and x not in modules}
    return modules


def _is_users(x: Any) -> bool:
    """Has the user put it into a numerical module?"""
    is_theirs = _module_of(x).partition(".")[0] in (*_NUMERICAL, "builtins", "cupy_backends", "cupyx")
    return not is_theirs or type(x) in (list, dict, set)


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables from outside that its code names. None stands for what cannot be told from the code."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for code in codes_in(function.__code__):
        if dis.opmap["RAISE_VARARGS"] in code.co_code[::2]:  # the error must come at the line of the call
            yield "raise", None
        for kind, name, _, attributes in (use for uses in uses_by_line(code).values() for use in uses):
            if kind == "global" and _is_dtype(function.__globals__.get(name), attributes):
                continue
            if kind == "attribute" and name == "load" and function.__code__.co_varnames[:1] == ("cores",):
                continue  # a core program loads tiles, not files
            if kind in ("global", "builtin"):
                yield name, function.__globals__.get(name, getattr(builtins, name, None))
            elif kind == "import":
                yield name, sys.modules.get(name)
            elif kind == "cell" and name in cells:
                yield name, next(iter(gc.get_referents(cells[name])), None)  # it may be empty
            elif kind != "cell" and (
                kind != "attribute" or name.startswith(_STATEFUL) or not allowed.is_safe_name(name)
            ):
                yield name, None


def _is_dtype(x: Any, attributes: tuple[str, ...]) -> bool:
    """As in `mg.float32`."""
    return x is sys.modules["minigrad"] and bool(attributes) and type(vars(x).get(attributes[0])) is dtypes.DType


def _is_stateless(name: str, x: Any) -> bool:
    if type(x) is ModuleType:
        return x.__name__.partition(".")[0] in _NUMERICAL and not any(part in x.__name__ for part in _STATEFUL)
    is_built_in = x is not None and x is getattr(builtins, name, None) and name not in allowed.READS_ANY_ATTRIBUTE
    return is_built_in and (allowed.may_call(x) if isinstance(x, type) else allowed.is_pure(x))

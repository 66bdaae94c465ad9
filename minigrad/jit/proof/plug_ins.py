"""Does the array code of a user's op or kernel have state? This is read from its bytecode.

A plan runs an op later than it was called, and once for two equal calls. That is harmless for `lambda x: np.tanh(x)`,
which uses only its arguments and NumPy. It would show for `lambda x: x * scale`, since `scale` may change meanwhile.
So all that is not known to be stateless counts as state, and such an op runs at once.
"""

import builtins
import dis
import functools
import gc
import sys
import traceback
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.core import DEVICES, OPS, Call, Op
from minigrad.jit.proof import allowed
from minigrad.jit.proof.allowed import trust_in
from minigrad.jit.proof.bytecode import codes_in, names_in, uses_by_line
from minigrad.plugins import Kernel
from minigrad.plugins.ops import BUILT_IN_NAMES

_NUMERICAL = ("numpy", "cupy", "ml_dtypes", "math", "cmath")
#: Names in those modules that begin like this have state, as `np.random` does.
_STATEFUL = ("random", "load", "fromfile", "genfromtxt", "memmap", "save", "seterr", "geterr", "set_", "testing")


def state_of(call: Call, code: Any) -> str:
    """The name of a variable or an attribute through which the user's code for the call may have state."""
    changeable = (name for name, x in call.attrs.items() if not (call.op.built_in or _is_constant(x)))
    return _state_in(code) or next(changeable, "")


def users_code(call: Call) -> Any:
    """The user's Python that must run for the call, if any. Generated code may stand in for a kernel without state."""
    op, kernel = call.op, call.kernel
    if kernel is not None and kernel.run is not None:
        if kernel.run not in kernel.users_python:
            return None
        is_called = kernel.in_compiled == "always" or (op.kind == "opaque" and not op.composite)
        return kernel.run if is_called or (kernel.in_compiled == "alone" and _state_in(kernel.run)) else None
    return op.forward if op.kind == "opaque" and not (op.built_in or op.composite) else None


def array_code() -> Iterator[tuple[Kernel | Op, Any]]:
    """The user's functions that a plan may call or that choose its kernels, each with its op or kernel."""
    ops = (op for op in OPS.values() if not (op.built_in or op.composite) and op.kind == "opaque")
    yield from ((op, _unwrapped(op.forward)) for op in ops)
    for device in DEVICES.values():
        for kernel in (x for listed in device.kernels.values() for x in listed if x.users_python):
            yield from ((kernel, _unwrapped(code)) for code in kernel.users_python)


def traced_code() -> Iterator[tuple[str, Any]]:
    """The user's functions that the engine calls while it traces, each with the name of its op or kernel."""
    for op in [op for op in OPS.values() if not op.built_in]:
        parts = op.infer_meta, op.casts, op.saves, op.backward, op.forward if op.composite else None
        yield from ((op.name, part) for part in parts)
    for kernel in [x for device in DEVICES.values() for listed in device.kernels.values() for x in listed]:
        conditions = (x for x in kernel.conditions if not str(getattr(x, "__module__", "")).startswith("minigrad."))
        yield from ((kernel.name, accepts) for accepts in conditions)


def hidden_plug_ins() -> dict[Kernel | Op, bool]:
    """The plug-ins that a built-in composite or backward rule may call, and whether each may have state."""
    found: dict[Kernel | Op, bool] = {}
    for x, code in array_code():
        if (x.op if isinstance(x, Kernel) else x.name) in BUILT_IN_NAMES:
            found[x] = found.get(x) or bool(_state_in(code))
    return found


def is_from_plug_in(error: Exception) -> bool | None:
    """Was the innermost function of the user's, when the error was raised, part of an op or a kernel?

    None if no function of the user's was running. An op with an expression counts, since not every device fuses it.
    """
    users = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__) if allowed.trust_at(frame) == "user"]
    if not users:
        return None
    functions = [*(x for _, x in array_code()), *(_unwrapped(op.forward) for op in OPS.values() if op.expression)]
    return any(users[-1] in codes_in(x.__code__) for x in functions if type(x) is FunctionType)


def _is_constant(x: Any) -> bool:
    return all(map(_is_constant, x)) if type(x) is tuple else allowed.is_fixed(x) or allowed.is_pure(x)


def _module_of(x: Any) -> str:
    """Where a function, or the class of another object, was written. `functools.wraps` does not change that."""
    return str(x.__globals__.get("__name__") if type(x) is FunctionType else type(x).__module__)


def _unwrapped(code: Any) -> Any:
    """The function inside a `partial` with fixed arguments, or inside one of the engine's wrappers."""
    if type(code) is functools.partial and _is_constant((*code.args, *code.keywords.values())):
        return _unwrapped(code.func)
    is_wrapper = trust_in(_module_of(code)) == "engine" and hasattr(code, "__wrapped__")
    return _unwrapped(code.__wrapped__) if is_wrapper else code


def _state_in(function: Any) -> str:
    """The name of something that the function uses, other than its arguments, Python's built-ins, NumPy and `math`.

    Even a number or a helper function counts, since the variable that holds it may change before a plan runs.
    """
    if type(function := _unwrapped(function)) is not FunctionType:
        return "" if allowed.is_pure(function) else getattr(function, "__name__", type(function).__name__)
    if not _is_constant((function.__defaults__, *(function.__kwdefaults__ or {}).values())):
        return f"{function.__name__}.__defaults__"
    numerical = (vars(x) for x in modules_of(function) if x.__name__ != "minigrad")
    patched = (name for x in numerical for name in names_in(function.__code__) if _is_users(x.get(name)))
    return next((name for name, value in _used_by(function) if not _is_stateless(name, value)), next(patched, ""))


def modules_of(function: FunctionType) -> list[ModuleType]:
    """The modules and submodules that the function names, and NumPy, which it may be given as `xp`."""
    names = names_in(function.__code__)
    modules = [*dict.fromkeys([np, *(x for x in map(function.__globals__.get, names) if type(x) is ModuleType)])]
    for module in modules:  # which grows
        modules += {x for x in map(vars(module).get, names) if type(x) is ModuleType and x not in modules}
    return modules


def _is_users(x: Any) -> bool:
    """Is this entry of a numerical module one that the user has put there?"""
    is_theirs = _module_of(x).partition(".")[0] in (*_NUMERICAL, "builtins", "cupy_backends", "cupyx")
    return not is_theirs or type(x) in (list, dict, set)


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables from outside that the function's code names. None stands for what cannot be told from the code."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for code in codes_in(function.__code__):
        if dis.opmap["RAISE_VARARGS"] in code.co_code[::2]:  # the error must come at the line of the call
            yield "raise", None
        for kind, name, _, attributes in (use for uses in uses_by_line(code).values() for use in uses):
            is_ours = kind == "global" and (module := function.__globals__.get(name)) is sys.modules["minigrad"]
            if is_ours and attributes and type(vars(module).get(attributes[0])) is dtypes.DType:
                continue  # a look-up such as `mg.float32`
            if kind == "attribute" and name == "load" and function.__code__.co_varnames[:1] == ("cores",):
                continue  # a core program loads tiles, not files
            is_harmless = kind == "attribute" and allowed.is_safe_name(name) and not name.startswith(_STATEFUL)
            if kind in ("global", "builtin"):
                yield name, function.__globals__.get(name, getattr(builtins, name, None))
            elif kind == "import":
                yield name, sys.modules.get(name)
            elif kind == "cell" and name in cells:
                yield name, next(iter(gc.get_referents(cells[name])), None)  # it may be empty
            elif kind != "cell" and not is_harmless:
                yield name, None


def _is_stateless(name: str, x: Any) -> bool:
    if type(x) is ModuleType:
        return x.__name__.partition(".")[0] in _NUMERICAL and not any(part in x.__name__ for part in _STATEFUL)
    is_built_in = x is not None and x is getattr(builtins, name, None) and name not in allowed.READS_ANY_ATTRIBUTE
    return is_built_in and (allowed.may_call(x) if isinstance(x, type) else allowed.is_pure(x))

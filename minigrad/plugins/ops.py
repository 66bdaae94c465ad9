"""`register_op`: check what the user gave, and add the op to the table."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, get_args

from minigrad.base import dtypes as types
from minigrad.core import DEVICES, OPS, Op, modes
from minigrad.core.op import Kind, parameters_of
from minigrad.plugins import tracing
from minigrad.plugins.signature import OpFunction, regrouped, regrouped_backward

BUILT_IN_NAMES: set[str] = set()  # even where a user has replaced the op


def register_op(
    name: str,
    *,
    infer_meta: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    replace: bool = False,
    **traits: Any,
) -> OpFunction:
    """Add an op, and return the function that calls it. `traits` are the other fields of `Op`.

    With `replace`, it takes the place of any op of that name, whose kernels are removed.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"register_op: the name must be an ASCII identifier, got {name!r}")
    if name in OPS and not replace:
        raise ValueError(f"register_op: there already is an op named {name!r}; replace=True takes its place")
    if unknown := traits.keys() - (Op.__annotations__.keys() - {"built_in", "prepared"}):
        raise TypeError(f"register_op: got an unexpected keyword argument {unknown.pop()!r}")
    built_in = sys._getframe(1).f_globals.get("__name__", "").startswith("minigrad.ops.")
    op = _checked(Op(name, infer_meta, forward, backward, built_in=built_in, **traits))
    function = OpFunction(op)
    if op.built_in:
        BUILT_IN_NAMES.add(name)
    elif name in OPS:
        tracing.stop("register_op")
    OPS[name] = dataclasses.replace(
        op,
        infer_meta=regrouped(op, infer_meta),
        forward=regrouped(op, forward, skip=op.takes_xp and not op.composite),
        backward=regrouped_backward(op, backward) if backward and op.lists else backward,
        flops=op.flops and regrouped(op, op.flops),
        dtypes=types.checked_list("register_op", op.dtypes),
    )
    for device in DEVICES.values():
        device.kernels.pop(name, None)
    modes.kernels_changed()
    return function


def known_op(caller: str, op: str | Callable[..., Any]) -> Op:
    """By its name, or by the function of minigrad's that has that name."""
    name: Any = getattr(op, "__name__", op) if getattr(op, "__module__", "").startswith("minigrad.") else op
    if not isinstance(name, str):
        raise TypeError(f"{caller}: expected an op or its name, got {op!r}")
    if name not in OPS:
        raise ValueError(f"{caller}: there is no op named {name!r}; `minigrad devices --ops` lists them")
    return OPS[name]


def _checked(op: Op) -> Op:
    for role in ("infer_meta", "forward", *(role for role in ("backward", "flops") if getattr(op, role) is not None)):
        if not callable(getattr(op, role)):
            raise TypeError(f"register_op: {role} must be a function, got {getattr(op, role)!r}")
    choices = {
        "kind": get_args(Kind),
        "saves": (op.saves,) if callable(op.saves) else ("nothing", "inputs", "outputs", "both"),
        "autocast": ("lower", "float32", "promote", None),
    }
    for trait, allowed in choices.items():
        if getattr(op, trait) not in allowed:
            raise ValueError(f"register_op: {trait} must be one of {allowed}, got {getattr(op, trait)!r}")
    if (op.kind in ("elementwise", "reduction")) != (op.expression is not None) or (op.composite and op.expression):
        raise ValueError("register_op: kind='elementwise' and expression go together, and not with composite=True")
    if op.lists:
        positional = [x.name for x in parameters_of(op.infer_meta).values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        if isinstance(op.lists, str) or not set(op.lists) <= set(positional):
            raise ValueError(f"register_op: lists must be a list of names among {positional}, got {op.lists!r}")
    return op

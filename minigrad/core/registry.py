"""The op registry. An op is a triple:

`infer_meta(*metas, **attrs)` checks a call and gives the Meta of its output (or a tuple of them) without
touching data, so a bad call gets the same error on every device, eager or traced.

`forward` is the reference. A primitive's is array code, `forward(xp, *arrays, **attrs)`, where `xp` is
NumPy or CuPy; without a first parameter called `xp` it is NumPy code, and runs on the host. A composite's is
Tensor code, `forward(*tensors, **attrs)`.

`backward(ctx, *grads)` gives a gradient (or None) for each input. It is Tensor code, so one rule serves
every device, fuses, and differentiates again. A composite without one is taped op by op.

Inputs are positional: tensors, numbers or None. Everything else is a keyword attribute.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from minigrad.core import dtypes as types
from minigrad.core.device import DEVICES
from minigrad.core.layout import Layout
from minigrad.core.meta import Meta
from minigrad.core.modes import changing_kernels, modes
from minigrad.core.signature import OpFunction, regrouped, regrouped_backward

Kind = Literal["elementwise", "reduction", "view", "concat", "fill", "index", "constant", "transfer", "opaque"]
Saves = Literal["nothing", "inputs", "outputs", "both"] | Callable[[tuple[bool, ...]], Container[int]]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    infer_meta: Callable[..., Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    composite: bool = False
    #: All that the compiler knows about a primitive. It calls opaque ops and fuses the others.
    kind: Kind = "opaque"
    #: What backward reads. A function is told which inputs need a gradient, and names the inputs to keep.
    saves: Saves = "inputs"
    #: Under autocast: cast the inputs to the half type, to float32, or to the widest among them.
    autocast: Literal["lower", "float32", "promote"] | None = None
    #: Rewrites the inputs before `infer_meta`; this is where type promotion inserts its casts.
    prepare: Callable[..., tuple[Any, ...]] | None = None
    #: Elementwise and reduction: scalar C over `{0}`, `{1}` and attributes. `{f}` is "f" in float32.
    expression: str | None = None
    #: The same for integer and bool operands, where it differs.
    integer_expression: str | None = None
    #: Reduction: its result over no elements, for a given dtype.
    identity: Callable[..., Any] | None = None
    #: View: `relayout(layout, input_shape, **attrs)` gives the output's layout.
    relayout: Callable[..., Layout] | None = None
    #: View: `write_back(base, new, **attrs)` gives `base` with the viewed elements replaced.
    write_back: Callable[..., Any] | None = None
    #: The parameters of `infer_meta` that are lists of tensors.
    lists: tuple[str, ...] = ()
    #: The dtypes that it computes in, for `minigrad devices --ops`. It is `infer_meta` that refuses the others.
    dtypes: tuple[types.DType, ...] = types.ALL
    #: Array code that only moves elements gets halves as they are. Any other gets them as float32.
    only_moves: bool = False
    #: Does backward take None, instead of zeros, for an output that nobody used?
    skips_unused: bool = False
    #: `flops(*metas, **attrs)` counts a call's floating-point operations, for reports. Without it, an elementwise op
    #: or a reduction has one for each element, and any other op has none.
    flops: Callable[..., int] | None = None
    #: Did minigrad register it? Then its code has no state, and its checks may be remembered.
    built_in: bool = False

    def count_bytes(self, read: Sequence[int], written: int) -> int:
        """Given each operand's bytes. An op that only moves elements reads no more of the first than it writes."""
        return sum(read) + written - (max(0, read[0] - written) if self.only_moves and read else 0)

    def count_flops(self, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Meta]) -> int:
        if self.flops is not None:
            return int(self.flops(*inputs, **attrs))
        meta = inputs[0] if self.kind == "reduction" else outputs[0]
        return meta.numel if self.expression not in (None, "{0}") and meta.dtype.is_floating_point else 0

    @functools.cached_property
    def takes_xp(self) -> bool:
        return next(iter(parameters_of(self.forward)), None) == "xp"

    @functools.cached_property
    def as_opaque(self) -> Op:
        """The op as the compiler sees it where a kernel must be called."""
        hidden: dict[str, Any] = {"kind": "opaque", "expression": None, "relayout": None}
        return self if self.kind == "opaque" else dataclasses.replace(self, **hidden)


OPS: dict[str, Op] = {}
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
    if unknown := traits.keys() - {field.name for field in dataclasses.fields(Op) if field.name != "built_in"}:
        raise TypeError(f"register_op: got an unexpected keyword argument {unknown.pop()!r}")
    built_in = sys._getframe(1).f_globals.get("__name__", "").startswith("minigrad.ops.")
    op = _checked(Op(name, infer_meta, forward, backward, built_in=built_in, **traits))
    function = OpFunction(op)
    if op.built_in:
        BUILT_IN_NAMES.add(name)
    elif name in OPS:
        changing_kernels("register_op")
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


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # written in C
        return {}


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

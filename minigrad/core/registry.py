"""The op registry. An op is a triple:

`infer_meta(*metas, **attrs)` checks a call and gives the Meta of its output (or a tuple of them) without
touching data, so a bad call gets the same error on every device, eager or traced.

`forward` is the reference. A primitive's is array code, `forward(xp, *arrays, **attrs)`, where `xp` is
NumPy or CuPy. A composite's is Tensor code, `forward(*tensors, **attrs)`.

`backward(ctx, *grads)` gives a gradient (or None) for each input. It is Tensor code, so one rule serves
every device, fuses, and differentiates again. A composite without one is taped op by op.

Inputs are positional: tensors, numbers or None. Everything else is a keyword attribute.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Literal

from minigrad.core.layout import Layout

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


OPS: dict[str, Op] = {}


def register_op(
    name: str,
    *,
    infer_meta: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    **traits: Any,
) -> Callable[..., Any]:
    """Add an op, and return the function that calls it. `traits` are the other fields of `Op`."""
    from minigrad.core.dispatch import apply  # dispatch looks ops up here

    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"register_op: the name must be an ASCII identifier, got {name!r}")
    if name in OPS:
        raise ValueError(f"register_op: there already is an op named {name!r}")
    OPS[name] = Op(name, infer_meta, forward, backward, **traits)
    return lambda *inputs, **attrs: apply(name, *inputs, **attrs)

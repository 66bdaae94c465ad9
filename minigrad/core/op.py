"""An op is three functions, and `OPS` holds all the ops by name.

`infer_meta(*metas, **attrs)` checks a call and gives the Meta of its output, or a tuple of them. It sees no data, so a
bad call gets the same error on every device, compiled or not.

`forward` computes the output. For a *primitive* it is array code, `forward(xp, *arrays, **attrs)`, where `xp` is NumPy
or CuPy. Without a first parameter called `xp` it is NumPy code, and runs on the host. For a *composite* it is Tensor
code, `forward(*tensors, **attrs)`, which calls other ops.

`backward(ctx, *grads)` turns the gradients of the outputs into those of the inputs. It is Tensor code, so one rule
serves every device, and can itself be differentiated. A composite needs no rule: its parts go on the tape instead.
The rule of `sin`, for example, is `lambda ctx, g: g * ctx.inputs[0].cos()`.

*Inputs* are positional: tensors, numbers or None. Everything else, such as an axis, is a keyword *attribute*.

>>> import numpy as np
>>> from minigrad.core import OPS
>>> OPS["mul"].forward(np, np.array([2.0, 3.0]), 10.0)
array([20., 30.])
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from minigrad.base import dtypes as types
from minigrad.base.layout import Layout

Kind = Literal["elementwise", "reduction", "view", "concat", "fill", "index", "constant", "transfer", "opaque"]
Saves = Literal["nothing", "inputs", "outputs", "both"] | Callable[[tuple[bool, ...]], Container[int]]


@dataclass(frozen=True, eq=False)
class Op:
    """The three functions, and the op's *traits*. For autograd, only `composite` and `saves` matter among those."""

    name: str
    infer_meta: Callable[..., Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    composite: bool = False
    #: All that the compiler knows about a primitive. It calls opaque ops and fuses the others.
    kind: Kind = "opaque"
    #: What backward reads. A function is told which inputs need a gradient, and names the inputs to keep.
    saves: Saves = "inputs"
    #: Under autocast: cast the inputs to the 16-bit type, to float32, or to the widest among them.
    autocast: Literal["lower", "float32", "promote"] | None = None
    #: Type promotion. `casts(*metas)` gives, for each input, None, a dtype to cast it to, or a function to apply to it.
    casts: Callable[..., Sequence[Any]] | None = None
    #: Does it work element by element, although its kind is not "elementwise"? Its result is laid out like its inputs.
    pointwise: bool = False
    #: Composite: `short_exp(*metas)` says if its parts may use a quicker `exp`, whose last bits would not count.
    short_exp: Callable[..., bool] | None = None
    #: The position of an input of which it reads only a few elements, as a lookup does of its table.
    picks_from: int | None = None
    #: Elementwise and reduction: scalar C over `{0}`, `{1}` and attributes. `{f}` is "f" in float32.
    expression: str | None = None
    #: If `forward` only calls a function of `xp`: the name of that function.
    ufunc: str = ""
    #: The same as `expression`, for integer and bool operands, where it differs.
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
    #: Array code that only moves elements gets 16-bit floats as they are. Any other gets them as float32.
    only_moves: bool = False
    #: Does backward take None, instead of zeros, for an output that nobody used?
    skips_unused: bool = False
    #: `flops(*metas, **attrs)` counts a call's floating-point operations, for reports. Without it, an elementwise op
    #: or a reduction has one for each element, and any other op has none.
    flops: Callable[..., int] | None = None
    #: What the compiler may assume that it computes: its operand in another dtype; one of two operands, unchanged; the
    #: sum of two operands; its operand, after a check that can raise IndexError; one or more products of matrices.
    is_cast: bool = False
    is_select: bool = False
    is_add: bool = False
    checks_indices: bool = False
    multiplies_matrices: bool = False
    #: Small calls of it, for `mg.check_device` and the tests. ops/define.py has their class.
    samples: Sequence[Any] = ()
    #: Did minigrad register it? Then its code has no state, and its checks may be remembered.
    built_in: bool = False
    #: What dispatch has decided about each kind of call so far. See prepare.py.
    prepared: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def takes_xp(self) -> bool:
        """Can `forward` run on any array module?"""
        return next(iter(parameters_of(self.forward)), None) == "xp"

    @functools.cached_property
    def as_opaque(self) -> Op:
        """The op as the compiler sees it where a kernel must be called."""
        hidden: dict[str, Any] = {"kind": "opaque", "expression": None, "relayout": None}
        hidden |= dict.fromkeys(("is_cast", "is_select", "is_add", "checks_indices"), False)
        return self if self.kind == "opaque" else dataclasses.replace(self, **hidden)


OPS: dict[str, Op] = {}


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # written in C
        return {}

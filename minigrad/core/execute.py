"""Computing one op on arrays. There are several ways, and `route` chooses among them.

The plain way is the op's own `forward`. A *kernel* is a faster way that a device may have, such as C code for matmul.

>>> import minigrad as mg
>>> from minigrad.core.op import OPS
>>> x = mg.tensor([1.0, 4.0])._cell.value
>>> route(OPS["sqrt"], x.meta.device, kernel=None)
'array code'
>>> (y,) = execute(Call(OPS["sqrt"], None, {}, (x.meta,)), [x])
>>> y.data
array([1., 2.], dtype=float32)
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from minigrad.base.dtypes import FLOATS16, QUIET
from minigrad.base.errors import LESS_MEMORY, broken_promise, conformed
from minigrad.base.meta import Meta
from minigrad.core.device import Device
from minigrad.core.op import Op
from minigrad.core.value import Placeholder, Value

if TYPE_CHECKING:
    from minigrad.plugins.kernel import Kernel

Route = Literal["kernel", "array code", "decomposition", "copy", "fallback"]


@dataclass(eq=False, slots=True)
class Call:
    """A call that has been checked, without its inputs."""

    op: Op
    kernel: Kernel | None  # the one that takes it
    attrs: dict[str, Any]
    metas: tuple[Meta, ...]  # of the outputs
    # Set when it first runs: the function on arrays, and the class of the arrays that it must give.
    run: Any = field(default=None, init=False)
    array_type: Any = field(default=None, init=False)
    is_quiet: bool = field(default=False, init=False)  # are NumPy's warnings switched off for it?
    is_trusted: bool = field(default=False, init=False)  # have its results been right, and will they always be?


def route(op: Op, device: Device, kernel: Kernel | None) -> Route:
    """How a call is computed, given the kernel that has accepted it, if any."""
    if kernel is not None:
        return "kernel" if kernel.run is not None else "fallback"
    if op.composite:
        return "decomposition"  # which is Tensor code, so dispatch runs it
    if op.kind in ("constant", "transfer"):
        return "copy"
    has_arrays = type(device).xp is not Device.xp
    can_run = has_arrays and (op.takes_xp or (not device.why_unavailable() and device.xp is np))
    return "array code" if can_run or not device.holds_data else "fallback"


def execute(call: Call, inputs: Sequence[Any]) -> list[Value]:
    """The outputs of a call whose route is not "decomposition". `inputs` are Values, numbers and Nones."""
    arrays, static = [], None
    for x in inputs:
        if type(x) is Value:
            if isinstance(x.data, Placeholder):
                x.computed()
            static, x = static or x.static, x.data
        arrays.append(x)
    if static is not None:  # memory that is used again needs more care
        return static.execute(call, inputs)
    if call.run is None:
        _bind(call, [x.meta if type(x) is Value else x for x in inputs])
    try:
        results = QUIET.copy().run(call.run, *arrays) if call.is_quiet else call.run(*arrays)
    except MemoryError as error:
        error.add_note(LESS_MEMORY)
        raise
    if not call.is_trusted:
        results = _checked(call, as_tuple(results))
    return [Value(results, call.metas[0])] if type(results) is call.array_type else [*map(Value, results, call.metas)]


def _checked(call: Call, results: tuple[Any, ...]) -> list[Any]:
    if len(results) != len(call.metas):
        raise broken_promise(call, f"{len(call.metas)} results", len(results))
    arrays = [conformed(call, array, meta) for array, meta in zip(results, call.metas, strict=True)]
    is_own = call.op.built_in and call.metas[0].device.steady and not (call.kernel and call.kernel.users_python)
    call.is_trusted = is_own and all(map(operator.is_, arrays, results))
    return arrays


def _bind(call: Call, inputs: list[Any]) -> None:
    device = call.metas[0].device
    if not device.holds_data:
        nothing = [None] * len(call.metas)
        call.run = lambda *arrays: nothing
    else:
        call.array_type = device.array_type if device.xp is None else device.xp.ndarray
        call.run = ROUTES[route(call.op, device, call.kernel)](call, inputs)


def _array_code(call: Call, inputs: list[Any]) -> Callable[..., Any]:
    """Arithmetic on 16-bit floats runs in float32, and `conformed` rounds the result once."""
    op, xp = call.op, call.metas[0].device.xp
    forward = functools.partial(op.forward, *([xp] if op.takes_xp else []), **call.attrs)
    if op.ufunc:
        forward = getattr(xp, op.ufunc)
    computes = op.kind in ("elementwise", "reduction", "opaque") and not op.only_moves
    widened = [computes and type(x) is Meta and x.dtype in FLOATS16 for x in inputs]

    def run(*arrays: Any) -> Any:
        wide = [x.astype(np.float32) if widens else x for x, widens in zip(arrays, widened, strict=True)]
        try:
            with np.errstate(all="ignore"):
                return forward(*wide)
        except (AttributeError, TypeError) as error:
            error.add_note(f"{op.name}'s forward gets arrays. If it is Tensor code, register it with composite=True.")
            raise

    call.is_quiet = op.built_in and op.kind != "view"
    return run if any(widened) or not op.built_in else forward


#: For each route: what makes the function on arrays, from the call and its inputs' Metas. plugins/ adds the rest.
ROUTES: dict[Route, Callable[[Any, list[Any]], Callable[..., Any]]] = {
    "kernel": lambda call, inputs: call.kernel.prepare(inputs, call.attrs),
    "array code": _array_code,
}


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op gives one result, or a plain tuple or list of them."""
    return tuple(results) if type(results) in (tuple, list) else (results,)

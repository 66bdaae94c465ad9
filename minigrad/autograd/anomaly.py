"""Anomaly detection: stop at the first value that is not finite, and say which op made it.

A mask is no anomaly. So an infinity that the user wrote as a number is let through, with the infinities that come of
it; and so is any -inf that an op got and passes on, since a mask is often made in advance.
"""

import math
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from minigrad.autograd.nodes import is_in_rule
from minigrad.base import dtypes
from minigrad.core import Call, Edge, Node, Observer, Value, intercepting, modes, user_line
from minigrad.memory.static import steady_data
from minigrad.plugins import Profiler, tracing

KINDS = ("NaN", "inf", "-inf")


class AnomalyError(RuntimeError):
    """An op or a backward rule gave a value that is not finite."""


def array_of(value: Value) -> tuple[Any, Any]:
    """An array module, and the value's data as one of its arrays. 16-bit floats come as float32."""
    device = value.meta.device
    with intercepting({Profiler: None}):  # this copy is not the user's work
        data = steady_data(value)
        xp, array = (np, device.to_numpy(data)) if device.xp is None else (device.xp, data)
    return xp, array.astype(np.float32) if value.meta.dtype in dtypes.FLOATS16 else array


def non_finite(x: Any) -> tuple[str, ...]:
    """Which of KINDS a Value or a number holds."""
    if type(x) is Value and x.data is not None and x.meta.dtype.category >= dtypes.FLOATING:
        xp, array = array_of(x)
    elif isinstance(x, (float, complex, np.inexact)):
        xp, array = np, np.asarray(x)
    else:
        return ()
    if xp.isfinite(array).all():
        return ()
    negative = array.real == -math.inf
    tests = xp.isnan(array), xp.isinf(array) & ~negative, negative
    return tuple(kind for kind, found in zip(KINDS, tests, strict=True) if found.any())


def writes_infinity(inputs: Iterable[Any], attrs: dict[str, Any]) -> bool:
    return any(isinstance(x, (float, np.floating)) and math.isinf(x) for x in (*inputs, attrs.get("value")))


def anomaly(made: Collection[str], given: Iterable[Collection[str]], written: bool) -> str | None:
    """What is wrong with an op's result, which holds the kinds `made`. `given` has the kinds of each input."""
    given = list(given)
    is_mask = not given or any("-inf" in kinds for kinds in given)
    allowed = ("inf", "-inf") if written else ("-inf",) if is_mask else ()
    return next((kind for kind in KINDS if kind in made and kind not in allowed), None)


class _Detector(Observer):
    def __init__(self, kinds: list[str]) -> None:
        self._kinds = kinds
        self._written: weakref.WeakSet[Value] = weakref.WeakSet()  # their infinities come of one that the user wrote

    def _found(self, value: Value) -> list[str]:
        return [kind for kind in non_finite(value) if kind in self._kinds]

    def after(self, call: Call, inputs: list[Any], outputs: list[Value], node: Node | None) -> None:
        for output in () if is_in_rule() else outputs:  # only what a rule gives counts
            if not (made := self._found(output)):
                continue
            given = [*map(non_finite, inputs)]
            inherits = any(type(x) is Value and x in self._written for x in inputs)
            written = inherits or writes_infinity(inputs, call.attrs)
            if kind := anomaly(made, given, written):
                inside = modes.within or next((scope.name for scope in modes.scope if scope.module is None), None)
                operands = ", ".join(str(x.meta if type(x) is Value else x) for x in inputs if x is not None)
                what = f"{call.op.name} (in {inside})" if inside else call.op.name
                when, made_of = " in the forward pass" if modes.grad else "", f", from {operands}" if inputs else ""
                held = "".join(f" Its input {i} already held {kinds[0]}." for i, kinds in enumerate(given) if kinds)
                raise AnomalyError(f"{user_line()}: {what} gave {kind}{when}{made_of}.{held}")
            if written:
                self._written.add(output)

    def sent(self, node: Node | None, edge: Edge, gradient: Value, total: Value) -> None:
        if not (kinds := self._found(total)):
            return
        if node is None or node.op is None:
            raise AnomalyError(f"{user_line()}: the gradient that was given to backward holds {kinds[0]}.")
        what = "a gradient" if self._found(gradient) else "the sum of the gradients"
        raise AnomalyError(
            f"{node.source}: the backward of {node.op.name} gave {kinds[0]}, "
            f"in {what} for its input {node.edges.index(edge)}, {gradient.meta}."
        )


def _detector(wanted: bool, check_nan: bool, check_inf: bool) -> Any:
    if wanted:
        tracing.stop("detect_anomaly")
    if tracing.is_tracing():  # nothing is wanted, or this trace is only for a picture or a report
        return Observer.current()
    kinds = [kind for kind in KINDS if (check_nan if kind == "NaN" else check_inf)]
    return _Detector(kinds) if wanted and kinds else None


class detect_anomaly(intercepting):
    """Raise AnomalyError at the first NaN or infinity, forward or backward. A context manager or a decorator.

    Every result is looked at, which is slow, and compiled functions run op by op. It holds for this thread.
    """

    def __init__(self, check_nan: bool = True, *, check_inf: bool = True) -> None:
        if callable(check_nan):
            raise TypeError("detect_anomaly: as a decorator it needs parentheses: @detect_anomaly()")
        super().__init__({})
        self._checks = check_nan, check_inf

    def __enter__(self) -> None:
        self._swaps = {Observer: _detector(True, *self._checks)}
        super().__enter__()


class set_detect_anomaly:
    """Switch `detect_anomaly` on or off from here on, or for a `with` block."""

    def __init__(self, mode: bool, check_nan: bool = True, *, check_inf: bool = True) -> None:
        self._before = Observer.swap(_detector(mode, check_nan, check_inf))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        Observer.swap(self._before)

"""Most of the work in a call needs no data: promoting types, checking shapes, choosing a kernel, deciding what to save.

A training loop makes the same calls at every step. So this work is done once for each kind of call, and its result, a
`Prepared`, is kept in the op's table.

>>> import minigrad as mg
>>> from minigrad.core.op import OPS
>>> w, ids = mg.ones(2, 1, requires_grad=True), mg.arange(3)
>>> find_casts(OPS["mul"], (w, ids))  # input 1 must become float32
[(1, float32)]
>>> prepared = prepare(OPS["mul"], (w, ids.float()), {})
>>> str(prepared.call.metas[0]), prepared.is_taped, prepared.unsaved  # the gradient of w needs ids, and not w
('float32[2, 3]', True, [0])
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.errors import checked_metas
from minigrad.base.layout import Layout
from minigrad.base.meta import Meta, autocasts
from minigrad.base.missing import not_an_input
from minigrad.core.device import Device
from minigrad.core.execute import Call
from minigrad.core.op import Op
from minigrad.core.switches import modes
from minigrad.core.tensor import Tensor

MAX_PREPARED = 512  # for each op
# The most bytes that the tape keeps alive for pictures. A leaf is likely to be a weight, which each step replaces.
KEPT_BYTES, KEPT_LEAF_BYTES = 4096, 64
_EXACT = frozenset([int, bool, str, tuple, type(None), Meta, dtypes.DType])  # two of one type are alike if equal
_INPUTS = Tensor, dtypes.Number, np.generic, type(None)
UNREPEATABLE = object()  # in a key, for an attribute that may change or be large: prepare such a call each time


@dataclass(eq=False, slots=True)
class Prepared:
    """All that dispatch needs to know about one kind of call."""

    call: Call
    is_single: bool  # does the op return a tensor, and not a tuple?
    layout: Layout | None  # of that tensor
    casts: Sequence[tuple[int, Any]]  # see `find_casts`
    is_decomposed: bool  # is it a composite that no kernel takes?
    is_taped: bool  # does it go on the tape?
    tapes_parts: bool  # or rather its parts, since it is a composite without a rule?
    # For the Node:
    input_metas: tuple[Meta | None, ...] = ()
    unsaved: Sequence[int] = ()  # the positions of the tensors that the backward rule does not read
    saves_outputs: bool = False
    outside: Sequence[tuple[int, bool]] = ()  # the positions of those that no taped op made, and are they small?


def key_of_attrs(op: Op, attrs: dict[str, Any]) -> tuple[Any, ...]:
    """Their part of a call's key. It tells 1 from 1.0, and 0.0 from -0.0."""
    key: tuple[Any, ...] = ()
    for name, x in attrs.items():
        kind = type(x)
        if kind not in _EXACT and not (kind is float and x):
            if isinstance(x, (Tensor, np.ndarray)) and op.built_in and name not in ("index", "array"):
                attrs[name] = _as_it_is_now(op, name, x)
            is_number = isinstance(x, (dtypes.Number, np.generic))
            x = repr(x) if is_number else x if isinstance(x, (Device, tuple)) else UNREPEATABLE
        elif kind is float and op.kind == "fill":  # such as a learning rate, which is new at each step
            x = UNREPEATABLE
        key += name, kind, x
    return key


def _as_it_is_now(op: Op, name: str, x: Any) -> Any:
    """A setting such as `eps` may be given as a tensor or an array. A later write to that must not reach backward."""
    if isinstance(x, np.ndarray):
        return x.item() if x.size == 1 and (not x.ndim or x.dtype.kind == "f") else x.copy()
    if x.requires_grad or x.numel() != 1:
        raise TypeError(f"{op.name}: {name} must be one number, and gets no gradient")
    return x.item()


def find_casts(op: Op, inputs: Sequence[Any]) -> list[tuple[int, Any]]:
    """What must be done to the inputs first: pairs of a position, and a dtype to cast to or a function to apply."""
    for x in inputs:
        if not isinstance(x, _INPUTS):
            raise not_an_input(op.name, x, Tensor)
    metas = metas_of(inputs)
    casts = autocasts(op.autocast, dict(modes.autocast), metas) if op.autocast and modes.autocast else []
    for i, dtype in casts:
        metas[i] = metas[i].with_dtype(dtype)
    if op.casts is not None:
        casts += [(i, cast) for i, cast in enumerate(op.casts(*metas)) if cast is not None]
    return casts


def prepare(op: Op, inputs: Sequence[Any], attrs: dict[str, Any], casts: Any = ()) -> Prepared:
    """Check a call whose inputs have been cast, and decide how it goes."""
    metas, tensors = metas_of(inputs), [x for x in inputs if isinstance(x, Tensor)]
    for x in tensors[1:]:
        if x.device is not tensors[0].device:
            raise ValueError(f"{op.name}: tensors are on {tensors[0].device} and on {x.device}; move one with .to()")
    inferred = op.infer_meta(*metas, **attrs)
    outputs = checked_metas(op.name, inferred)
    needs = tuple([isinstance(x, Tensor) and x._edge is not None for x in inputs])
    is_taped = modes.grad and any(needs) and any(meta.dtype.category >= dtypes.FLOATING for meta in outputs)

    tapes_parts = is_taped and op.composite and op.backward is None
    kernel = None if tapes_parts else outputs[0].device.find_kernel(op.name, metas, attrs)
    layout = None
    if modes.within is None and (op.kind == "elementwise" or op.pointwise):
        layout = layout_like(tensors, outputs[0])
    call, is_decomposed = Call(op, kernel, attrs, outputs), op.composite and kernel is None
    prepared = Prepared(call, type(inferred) is Meta, layout, casts, is_decomposed, is_taped, tapes_parts)
    if is_taped:
        saved: Container[int] = range(len(inputs)) if op.saves in ("inputs", "both") else ()
        if callable(op.saves):
            saved = op.saves(needs)
        prepared.input_metas = tuple([x if type(x) is Meta else None for x in metas])
        prepared.unsaved = [i for i, x in enumerate(metas) if type(x) is Meta and i not in saved]
        prepared.saves_outputs = op.saves in ("outputs", "both")
        outside = [(i, x) for i, x in enumerate(inputs) if isinstance(x, Tensor) and not (x._edge and x._edge.node.op)]
        prepared.outside = [(i, is_worth_keeping(x, x.meta)) for i, x in outside]
    return prepared


def remember(key: tuple[Any, ...], prepared: Prepared) -> None:
    """Keep it for later calls, unless the user's code took part in the decisions: that may decide otherwise then."""
    op, device = prepared.call.op, prepared.call.metas[0].device
    is_own = op.built_in and all(kernel.is_steady for kernel in device.kernels.get(op.name, ()))
    if is_own and device.steady and UNREPEATABLE not in key:
        if len(op.prepared) >= MAX_PREPARED:
            op.prepared.clear()
        op.prepared[key] = prepared


def metas_of(inputs: Sequence[Any]) -> list[Any]:
    return [x._cell.value.meta if isinstance(x, Tensor) else x for x in inputs]


def layout_like(tensors: Sequence[Tensor], result: Meta) -> Layout | None:
    """In PyTorch, an elementwise result keeps the order of its inputs' axes. None stands for row by row.

    No data moves because of this. It only decides whether a later `reshape` or `contiguous` gives a view or a copy.
    """
    if not any(x._layout for x in tensors):
        return None
    return Layout.ordered_as(tuple((x._layout, x.meta.shape) for x in tensors), result.shape)


def is_worth_keeping(x: Tensor, held: Meta | None = None) -> bool:
    """Is it small enough for the tape to keep it alive, only so that a picture can show its value?"""
    held = held or (x._view.value if x._view else x._cell.value).meta  # a view holds all of its base
    return held.nbytes <= (KEPT_BYTES if x._edge is None else KEPT_LEAF_BYTES)

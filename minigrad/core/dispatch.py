"""The one door that every op passes: cast, check, run (or trace), and record on the tape."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.base.missing import type_name
from minigrad.core import aliasing
from minigrad.core import tensor as tensors
from minigrad.core.check import check
from minigrad.core.execute import as_tuple, broken_promise, execute
from minigrad.core.modes import Dispatched, Scope, modes, user_line
from minigrad.core.op import OPS, Op
from minigrad.core.tape import Edge, Node

_PLAIN = (type(None), dtypes.Number, np.generic)  # the inputs that are not tensors
# These also work element by element, although their kind is not "elementwise".
_POINTWISE = {"relu", "silu", "gelu", "integer_power", "bitwise_not", "dropout", "clip", "transfer"}
_TABLES = {"take_rows": 0, "gather": 0, "embedding": 1}  # the input of which each of these reads only a few elements


def apply(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Call the op `name`. It returns a tensor, or a tuple of them if `infer_meta` does."""
    op, Tensor = OPS[name], tensors.Tensor
    for x in inputs:
        if not isinstance(x, (Tensor, _PLAIN)):
            raise TypeError(f"{name}: expected a tensor, got {type_name(x)}; {_advice(x)}")
    for key, x in attrs.items():
        if isinstance(x, (Tensor, np.ndarray)) and op.built_in and key not in ("index", "array"):
            attrs[key] = _setting(name, key, x)
    if (table := _TABLES.get(name)) is not None and op.built_in and isinstance(inputs[table], Tensor):
        backing = aliasing.backing_of(inputs[table])
        if backing is not None and (picked := backing.pick(name, inputs, attrs, table)) is not None:
            return picked
    if modes.region is not None:
        modes.region.uses(inputs)
    given = inputs
    if op.autocast and modes.autocast:
        inputs = _autocast(op, inputs)
    if op.prepare is not None:
        inputs = op.prepare(*inputs)
    if (trace := modes.trace) is not None and name in trace.lifts:
        inputs, result = trace.lift(op, given, inputs, attrs)
        if result is not None:
            return aliasing.laid_out_like(result, given) if name in _POINTWISE else result

    values, in_metas, edges = _look_up(name, inputs)
    metas, single, differentiable, kernel = check(op, in_metas, attrs)
    taped = differentiable and modes.grad and any(edges)
    if tape_inside := taped and op.composite and op.backward is None:
        kernel = None
    if modes.watch is not None:
        modes.watch(Dispatched(op, kernel, attrs, metas), in_metas)
    if trace is not None and not tape_inside:
        results = trace.record(Dispatched(op, kernel, attrs, metas), values)
    elif op.composite and kernel is None:
        parts = decompose(op, inputs, attrs, metas, tape_inside)
        results = [part._cell.value for part in parts]
    else:
        results = execute(op, kernel, values, attrs, metas)

    out_edges: list[Edge | None] = [None] * len(metas)
    node = None
    if tape_inside:
        out_edges = [part._edge for part in parts]
    elif taped:
        node = Node.of_call(op, attrs, tuple(edges), values, results, metas)
        for i, edge in enumerate(edges):
            if (edge is None or edge.node.op is None) and isinstance(inputs[i], Tensor):
                node.note_outside(i, aliasing.current(inputs[i], reads=False))
        for i, meta in enumerate(metas):
            if meta.dtype.category >= dtypes.FLOATING:
                out_edges[i] = Edge(node, i)
    if modes.observer is not None and not tape_inside:
        modes.observer.called(Dispatched(op, kernel, attrs, metas), values, results, node)
    if single:
        result = Tensor._of(results[0], out_edges[0])
        is_pointwise = modes.within is None and (op.kind == "elementwise" or name in _POINTWISE)
        return aliasing.laid_out_like(result, inputs) if is_pointwise else result
    return tuple(map(Tensor._of, results, out_edges))


def _setting(name: str, key: str, x: Any) -> Any:
    """A setting such as `eps` counts as it is at the call, also in backward and in a plan."""
    if isinstance(x, np.ndarray):
        return x.item() if x.size == 1 and (not x.ndim or x.dtype.kind == "f") else x.copy()
    if x.requires_grad or x.numel() != 1:
        raise TypeError(f"{name}: {key} must be one number, and gets no gradient")
    return x.item()


def _advice(x: object) -> str:
    if isinstance(x, (list, tuple)) and x and isinstance(x[0], tensors.Tensor):
        return "an op that takes a list names it in register_op(lists=...)"
    return "an op's attributes are keyword-only" if isinstance(x, str) else "mg.tensor() makes one"


def _look_up(name: str, inputs: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Edge | None]]:
    """Each tensor's Value, Meta and Edge. Numbers and Nones stand for themselves."""
    values, metas, edges, device = [], [], [], None
    for x in inputs:
        value, meta, edge = x, x, None
        if isinstance(x, tensors.Tensor):
            x = aliasing.current(x)
            value, edge = x._cell.value, x._edge
            meta = value.meta
            if device is not None and device is not meta.device:
                raise ValueError(f"{name}: tensors are on {device} and on {meta.device}; move one with .to()")
            device = meta.device
        values.append(value)
        metas.append(meta)
        edges.append(edge)
    return values, metas, edges


def decompose(
    op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any], metas: tuple[Meta, ...], taped: bool
) -> list[tensors.Tensor]:
    """Run a composite's forward, and check its results against `metas`."""
    before = modes.grad, modes.autocast, modes.within, modes.source, modes.scope, modes.observer
    try:  # a Switch would do the same more slowly
        modes.grad, modes.autocast, modes.within, modes.source = taped, (), modes.within or op.name, user_line()
        if taped:
            modes.scope += (Scope(op.name),)
        else:
            modes.observer = None
        parts = as_tuple(op.forward(*inputs, **attrs))
    finally:
        modes.grad, modes.autocast, modes.within, modes.source, modes.scope, modes.observer = before
    got = tuple([part.meta if isinstance(part, tensors.Tensor) else f"a {type(part).__name__}" for part in parts])
    if got != metas:
        raise broken_promise(op, None, *(", ".join(map(str, group)) for group in (metas, got)))
    return [*map(aliasing.current, parts)]


def _autocast(op: Op, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The casts are ordinary ops, so gradients come back in each input's own type. float64 is left alone."""
    halves, cast, chosen = dict(modes.autocast), [*inputs], {}
    for i, x in enumerate(inputs):
        if isinstance(x, tensors.Tensor):
            _, dtype, device = x.meta
            if device.type in halves and (dtype is dtypes.float32 or dtype in dtypes.HALVES):
                chosen[i] = dtype, halves[device.type]
    if op.autocast == "promote" and len({dtype for dtype, _ in chosen.values()}) == 1:
        return inputs
    for i, (dtype, half) in chosen.items():
        if dtype is not (target := half if op.autocast == "lower" else dtypes.float32):
            cast[i] = apply("cast", inputs[i], dtype=target)
    return tuple(cast)

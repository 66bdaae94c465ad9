"""The one door that every op passes: cast, check, run (or trace), and record on the tape."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.core import aliasing, dtypes
from minigrad.core import tensor as tensors
from minigrad.core.execute import MetaError, as_tuple, broken_promise, execute
from minigrad.core.meta import Meta
from minigrad.core.modes import Dispatched, Scope, Switch, Tracer, modes, user_line
from minigrad.core.registry import OPS, Op
from minigrad.core.tape import Edge, Node


def apply(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Call the op `name`. It returns a tensor, or a tuple of them if `infer_meta` does."""
    op, Tensor = OPS[name], tensors.Tensor
    for x in inputs:
        if not (isinstance(x, Tensor) or x is None or isinstance(x, (dtypes.Number, np.generic))):
            raise TypeError(f"{name}: expected a tensor, got {type(x).__name__}; {_advice(x)}")
    if modes.autocast and op.autocast:
        inputs = _autocast(op, inputs)
    if op.prepare is not None:
        inputs = op.prepare(*inputs)

    values, in_metas, edges = _look_up(name, inputs)
    inferred = op.infer_meta(*in_metas, **attrs)
    metas = (inferred,) if type(inferred) is Meta else _several_metas(name, inferred)
    if type(metas[0].shape) is not tuple or type(metas[0].device) is str:
        raise MetaError(f"{name}: a Meta needs a tuple and an input's device; x.with_shape(shape) makes one")

    taped = any(edges) and modes.grad and any(meta.dtype.category >= dtypes.FLOATING for meta in metas)
    tape_inside = taped and op.composite and op.backward is None
    kernel = None if tape_inside else metas[0].device.find_kernel(name, in_metas, attrs)
    if modes.watch is not None:
        modes.watch(Dispatched(op, kernel, attrs, metas), in_metas)
    if op.composite and kernel is None:
        parts = _decompose(op, inputs, attrs, metas, tape_inside)
        results = [part._cell.value for part in parts]
    elif modes.trace is None:
        results = execute(op, kernel, values, attrs, metas)
    else:
        results = _trace(modes.trace, Dispatched(op, kernel, attrs, metas), inputs, values)

    out_edges: list[Edge | None] = [None] * len(metas)
    node = None
    if tape_inside:
        out_edges = [part._edge for part in parts]
    elif taped:
        node = Node.of_call(op, attrs, tuple(edges), values, results)
        for i, edge in enumerate(edges):
            if (edge is None or edge.node.op is None) and isinstance(inputs[i], Tensor):
                node.note_outside(i, aliasing.current(inputs[i]))
        out_edges = [Edge(node, i) if meta.dtype.category >= dtypes.FLOATING else None for i, meta in enumerate(metas)]
    if modes.observer is not None and not tape_inside:
        modes.observer.called(Dispatched(op, kernel, attrs, metas), values, results, node)
    if type(inferred) is Meta:
        return Tensor._of(results[0], out_edges[0])
    return tuple(map(Tensor._of, results, out_edges))


def _advice(x: object) -> str:
    if isinstance(x, (list, tuple)) and x and isinstance(x[0], tensors.Tensor):
        return "an op that takes a list names it in register_op(lists=...)"
    return "an op's attributes are keyword-only" if isinstance(x, str) else "mg.tensor() makes one"


def _several_metas(name: str, inferred: Any) -> tuple[Meta, ...]:
    if type(inferred) not in (tuple, list) or set(map(type, inferred)) != {Meta}:
        raise MetaError(f"{name}: infer_meta must give a Meta or a tuple of them, got {inferred!r:.80}")
    return tuple(inferred)


def _trace(trace: Tracer, call: Dispatched, inputs: tuple[Any, ...], values: list[Any]) -> list[Any]:
    """Record the kernel's call, what the compiler could fuse in its place, or both."""
    op, kernel, attrs, metas = call
    if kernel is None or (not op.composite and (op.kind == "opaque" or kernel.in_compiled == "never")):
        return trace.record(call, values)
    called = call._replace(op=op.as_opaque)
    if kernel.in_compiled == "always":
        return trace.record(called, values)

    def fusible() -> list[Any]:
        if op.composite:
            return [part._cell.value for part in _decompose(op, inputs, attrs, metas, taped=False)]
        return trace.record(call, values)

    by_kernel, fused = trace.record_both(called, values, fusible)
    return fused if kernel.in_compiled == "never" else by_kernel


def _look_up(name: str, inputs: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Edge | None]]:
    """Each tensor's Value, Meta and Edge. Numbers and Nones stand for themselves."""
    values, metas, device = [*inputs], [*inputs], None
    edges: list[Edge | None] = [None] * len(inputs)
    for i, x in enumerate(inputs):
        if isinstance(x, tensors.Tensor):
            x = aliasing.current(x)
            values[i] = value = x._cell.value
            metas[i], edges[i] = value.meta, x._edge
            if device is not None and device is not value.meta.device:
                raise ValueError(f"{name}: tensors are on {device} and on {value.meta.device}; move one with .to()")
            device = value.meta.device
    return values, metas, edges


def _decompose(
    op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any], metas: tuple[Meta, ...], taped: bool
) -> list[tensors.Tensor]:
    seen: dict[str, Any] = {"scope": (*modes.scope, Scope(op.name))} if taped else {"observer": None}
    with Switch(grad=taped, autocast=(), within=modes.within or op.name, source=user_line(), **seen):
        parts = [*as_tuple(op.forward(*inputs, **attrs))]
    got = tuple(part.meta if isinstance(part, tensors.Tensor) else f"a {type(part).__name__}" for part in parts)
    if got != metas:
        raise broken_promise(op, None, *(", ".join(map(str, group)) for group in (metas, got)))
    return [*map(aliasing.current, parts)]


def _autocast(op: Op, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The casts are ordinary ops, so gradients come back in each input's own type. float64 is left alone."""
    halves = dict(modes.autocast)

    def eligible(x: Any) -> bool:
        return isinstance(x, tensors.Tensor) and x.device.type in halves and dtypes.widened(x.dtype) is dtypes.float32

    chosen = [x for x in inputs if eligible(x)]
    if not chosen or (op.autocast == "promote" and len({x.dtype for x in chosen}) == 1):
        return inputs
    target = halves[chosen[0].device.type] if op.autocast == "lower" else dtypes.float32
    return tuple(x.to(target) if eligible(x) else x for x in inputs)

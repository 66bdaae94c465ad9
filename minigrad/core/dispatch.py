"""The one door that every op passes. `a * b` is `apply("mul", a, b)`, which takes four steps:

1. Read the inputs, and make a key of all that matters about them except their data.
2. Look up the prepared call for that key, or prepare it now.
3. Run it: a kernel, the op's array code, or the parts of a composite.
4. If an input requires grad, record a Node on the tape, and give each output an Edge to it.

>>> import minigrad as mg
>>> a = mg.tensor([1.0, 2.0], requires_grad=True)
>>> apply("mul", a, 3)
tensor([3., 6.], grad_fn=<mul>)
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from minigrad.base.dtypes import FLOATING, DType
from minigrad.base.meta import Meta
from minigrad.base.source import Scope, calling_line
from minigrad.core.execute import Call, as_tuple, broken_promise, execute
from minigrad.core.intercept import Observer
from minigrad.core.modes import modes, user_line
from minigrad.core.op import OPS, Op
from minigrad.core.prepare import Prepared, find_casts, is_worth_keeping, prepare, remember
from minigrad.core.tape import Edge, Node
from minigrad.core.tensor import Tensor
from minigrad.core.value import Placeholder, Value

_EXACT = frozenset([int, bool, str, tuple, type(None), Meta, DType])  # two of one such type are alike if they are equal


def apply(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Call the op `name`. It returns a tensor, or a tuple of them if its `infer_meta` does."""
    op, interceptors, given = OPS[name], modes.interceptors, inputs
    if op.picks_from is not None and (picked := _pick_from_backing(op, inputs, attrs)) is not None:
        return picked

    key = [modes.grad, modes.autocast, modes.within is None, modes.disabled, modes.kernel_generation]
    for setting, x in attrs.items():
        key += setting, type(x), (x if type(x) in _EXACT else _key_of_attribute(op, attrs, setting))
    for x in inputs:
        if isinstance(x, Tensor):
            cell = x._cell
            if interceptors or x._view or cell.backing or isinstance(cell.value.data, Placeholder):
                cell = x._now()._cell
            shape, dtype, device = cell.value.meta
            key += shape, dtype, id(device), x._layout, x._edge is None
        else:  # the size of a number makes no difference to an elementwise op
            key += type(x), (None if x is None or op.kind == "elementwise" else repr(x))
    try:
        prepared = op.prepared.get(tuple(key))
    except TypeError:  # an attribute has no hash
        prepared, key = None, []

    if casts := prepared.casts if prepared else find_casts(op, inputs):
        changed = [*inputs]
        for i, cast in casts:  # a cast is an op like any other, so the gradient comes back in the input's own dtype
            changed[i] = apply("cast", changed[i], dtype=cast) if type(cast) is DType else cast(changed[i])
        inputs = tuple(changed)
    if prepared is None:
        prepared = prepare(op, inputs, attrs)
        prepared.casts = casts
        if key:
            remember(tuple(key), prepared)
    for each in interceptors:
        if (result := each.before(prepared.call, given, inputs)) is not None:
            return result
    return run_and_record(prepared, inputs)


def run_and_record(prepared: Prepared, inputs: tuple[Any, ...]) -> Any:
    """Steps 3 and 4."""
    call, node = prepared.call, None
    values = []
    for x in inputs:
        values.append(x._cell.value if isinstance(x, Tensor) else x)
    if prepared.is_taped and call.op.composite and call.op.backward is None:  # its parts record themselves
        outputs = [Tensor._of(part._cell.value, part._edge) for part in decompose(call, inputs, taped=True)]
    else:
        is_plain = not (modes.interceptors or (call.op.composite and call.kernel is None))
        results = execute(call, values) if is_plain else run(call, values, inputs)
        if prepared.is_taped:
            node = _record(prepared, inputs, values, results)
        for each in modes.interceptors:
            each.after(call, values, results, node)
        outputs = []
        for i, result in enumerate(results):
            has_gradient = node is not None and result.meta.dtype.category >= FLOATING
            outputs.append(Tensor._of(result, tuple.__new__(Edge, (node, i)) if has_gradient else None))
    outputs[0]._layout = prepared.layout
    return outputs[0] if prepared.is_single else tuple(outputs)


def run(call: Call, values: list[Any], inputs: tuple[Any, ...] = ()) -> list[Value]:
    """The outputs of a call, off the tape. `inputs` are the tensors that hold the Values, if they are at hand."""
    for each in modes.interceptors:
        if (results := each.run(call, values)) is not None:
            return results
    if call.op.composite and call.kernel is None:
        return [part._cell.value for part in decompose(call, inputs or as_tensors(values), taped=False)]
    return execute(call, values)


def _record(prepared: Prepared, inputs: tuple[Any, ...], values: list[Any], results: list[Value]) -> Node:
    call, edges, outside = prepared.call, [], dict[int, Any]()
    for i, x in enumerate(inputs):
        is_tensor = isinstance(x, Tensor)
        edges.append(edge := x._edge if is_tensor else None)
        if is_tensor and (edge is None or edge.node.op is None):
            is_kept = prepared.is_small[i] and (x._view is None or is_worth_keeping(x))
            outside[i] = values[i] if is_kept else weakref.ref(values[i])
    saved_inputs, saved_outputs = [*values], results if call.op.saves in ("outputs", "both") else ()
    for i in prepared.unsaved:
        saved_inputs[i] = None
    metas, source = (prepared.input_metas, call.metas), modes.source or calling_line()
    node = Node(call.op, call.attrs, tuple(edges), *metas, saved_inputs, saved_outputs, source, modes.scope, outside)
    for each in modes.interceptors:
        each.recorded(node)
    return node


def decompose(call: Call, inputs: tuple[Any, ...], taped: bool) -> list[Tensor]:
    """Run a composite's forward, and check its results. Each op that it calls comes back to `apply`."""
    op, before = call.op, (modes.grad, modes.autocast, modes.within, modes.source, modes.scope)
    observer = Observer.swap(None) if modes.interceptors and not taped else None
    try:  # a Switch would do the same more slowly
        modes.grad, modes.autocast, modes.within, modes.source = taped, (), modes.within or op.name, user_line()
        if taped:
            modes.scope += (Scope(op.name),)
        parts = as_tuple(op.forward(*inputs, **call.attrs))
    finally:
        modes.grad, modes.autocast, modes.within, modes.source, modes.scope = before
        if observer is not None:
            Observer.swap(observer)
    got = tuple([x._now()._cell.value.meta if isinstance(x, Tensor) else f"a {type(x).__name__}" for x in parts])
    if got != call.metas:
        raise broken_promise(Call(op, None, {}, ()), ", ".join(map(str, call.metas)), ", ".join(map(str, got)))
    return [*parts]


def as_tensors(values: list[Any]) -> tuple[Any, ...]:
    """A tensor off the tape for each Value. Numbers and Nones stay."""
    return tuple([Tensor._of(x, None) if type(x) is Value else x for x in values])


def _key_of_attribute(op: Op, attrs: dict[str, Any], name: str) -> Any:
    """A list has no hash, so it keeps a call out of the table. That table must not keep data alive."""
    x = attrs[name]
    if not isinstance(x, (Tensor, np.ndarray)):
        return repr(x) if isinstance(x, (float, complex, np.generic)) and not (x and x.imag == 0) else x  # 0.0 == -0.0
    if op.built_in and name not in ("index", "array"):  # a setting such as `eps` counts as it is now, also in backward
        if isinstance(x, np.ndarray):
            attrs[name] = x.item() if x.size == 1 and (not x.ndim or x.dtype.kind == "f") else x.copy()
        elif x.requires_grad or x.numel() != 1:
            raise TypeError(f"{op.name}: {name} must be one number, and gets no gradient")
        else:
            attrs[name] = x.item()
    return []


def _pick_from_backing(op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Tensor | None:
    """Picking a few elements from a tensor that shares memory with an array need not bring all of it up to date."""
    assert op.picks_from is not None
    table = inputs[op.picks_from]
    if isinstance(table, Tensor) and (table._view.cell if table._view else table._cell).backing is not None:
        backing = table._now(reads=False)._cell.backing
        return None if backing is None else backing.pick(op.name, inputs, attrs, op.picks_from)
    return None

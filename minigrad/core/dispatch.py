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

import weakref
from collections.abc import Sequence
from typing import Any

from minigrad.base.dtypes import FLOATING, DType
from minigrad.base.errors import broken_promise
from minigrad.base.source import Scope, calling_line
from minigrad.core.execute import Call, as_tuple, execute
from minigrad.core.intercept import Observer
from minigrad.core.op import OPS, Op
from minigrad.core.prepare import UNREPEATABLE, Prepared, find_casts, is_worth_keeping, key_of_attrs, prepare, remember
from minigrad.core.switches import Modes, modes, user_line
from minigrad.core.tape import Edge, Node
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value


def apply(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Call the op `name`. It returns a tensor, or a tuple of them if its `infer_meta` does."""
    op, state = OPS[name], modes.__dict__  # one look at the thread's variables is quicker than many
    if op.picks_from is not None and (picked := _pick_from_backing(op, inputs, attrs)) is not None:
        return picked

    key: Any = [state["grad"], state["autocast"], state["within"] is None, state["disabled"], Modes.kernel_generation]
    values, edges, interceptors = [], [], state["interceptors"]
    for x in inputs:
        if isinstance(x, Tensor):
            cell = x._cell
            if x._view or cell.backing or interceptors:
                cell = x._now()._cell
            value, edge = cell.value, x._edge
            meta = value.meta
            # The last item is None without an Edge, True for a leaf, and False for the result of a taped op.
            key += meta.shape, meta.dtype, id(meta.device), x._layout, edge and edge.node.op is None
        else:  # a number or None. Its value makes no difference to an elementwise op.
            value, edge = x, None
            key += type(x), (None if x is None or op.kind == "elementwise" else repr(x))
        values.append(value)
        edges.append(edge)
    if attrs:
        key += key_of_attrs(op, attrs)

    try:
        prepared = op.prepared[key := tuple(key)]
    except KeyError:
        prepared = None
    except TypeError:  # an attribute is a tuple that holds a list
        prepared, key = None, (UNREPEATABLE,)
    if prepared is None or prepared.casts or interceptors:
        return _cast_and_intercept(op, inputs, attrs, key, prepared)
    return _run_and_record(prepared, inputs, values, edges, state)


def _cast_and_intercept(op: Op, given: tuple[Any, ...], attrs: dict[str, Any], key: Any, prepared: Any) -> Any:
    """The longer way: for the first call of its kind, for inputs that need a cast, and under interceptors."""
    inputs, casts = [*given], prepared.casts if prepared else find_casts(op, given)
    for i, cast in casts:  # a cast is an op like any other, so the gradient comes back in the input's own dtype
        inputs[i] = apply("cast", inputs[i], dtype=cast) if type(cast) is DType else cast(inputs[i])
    if prepared is None:
        prepared = prepare(op, inputs, attrs, casts)
        remember(key, prepared)
    for each in modes.interceptors:
        if (result := each.before(prepared.call, given, inputs)) is not None:
            return result
    return finish(prepared, inputs)


def finish(prepared: Prepared, inputs: Sequence[Any]) -> Any:
    """Run and record a call whose inputs are up to date and need no cast."""
    values = [x._cell.value if isinstance(x, Tensor) else x for x in inputs]
    edges = [x._edge if isinstance(x, Tensor) else None for x in inputs]
    return _run_and_record(prepared, inputs, values, edges, modes.__dict__)


def _run_and_record(prepared: Prepared, inputs: Any, values: list[Any], edges: list[Any], state: dict[str, Any]) -> Any:
    """Steps 3 and 4. `values` and `edges` are those of the `inputs`, and `state` holds the thread's modes."""
    call, interceptors, node = prepared.call, state["interceptors"], None
    if not (interceptors or prepared.is_decomposed):
        results = execute(call, values)
    elif not prepared.tapes_parts:
        results = run(call, values, inputs)
    else:  # a composite without a rule gets no Node: the ops inside it have theirs
        outputs = [Tensor._of(part._cell.value, part._edge) for part in decompose(call, inputs, taped=True)]
        outputs[0]._layout = prepared.layout
        return outputs[0] if prepared.is_single else tuple(outputs)

    if prepared.is_taped:
        saved, outside = values.copy() if prepared.unsaved else values, {}
        for i in prepared.unsaved:
            saved[i] = None
        for i, is_small in prepared.outside:  # only for pictures of the tape
            is_kept = is_small and (inputs[i]._view is None or is_worth_keeping(inputs[i]))
            outside[i] = values[i] if is_kept else weakref.ref(values[i])
        kept, source = results if prepared.saves_outputs else (), state["source"] or calling_line(3)
        metas, scope = prepared.input_metas, state["scope"]
        node = Node(call.op, call.attrs, tuple(edges), metas, call.metas, saved, kept, source, scope, outside)
        for each in interceptors:
            each.recorded(node)
    for each in interceptors:
        each.after(call, values, results, node)

    if prepared.is_single:
        output = Tensor._of(results[0], tuple.__new__(Edge, (node, 0)) if node else None)  # a quick Edge(node, 0)
        output._layout = prepared.layout
        return output
    edges = [Edge(node, i) if node and x.meta.dtype.category >= FLOATING else None for i, x in enumerate(results)]
    return tuple(map(Tensor._of, results, edges))


def run(call: Call, values: list[Any], inputs: Sequence[Any] = ()) -> list[Value]:
    """The outputs of a call, off the tape. `inputs` are the tensors that hold the Values, if they are at hand."""
    for each in modes.interceptors:
        if (results := each.run(call, values)) is not None:
            return results
    if call.op.composite and call.kernel is None:
        return [part._cell.value for part in decompose(call, inputs or as_tensors(values), taped=False)]
    return execute(call, values)


def decompose(call: Call, inputs: Sequence[Any], taped: bool) -> list[Tensor]:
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


def _pick_from_backing(op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Tensor | None:
    """Picking a few elements from a tensor that shares memory with an array need not bring all of it up to date."""
    assert op.picks_from is not None
    table = inputs[op.picks_from]
    if isinstance(table, Tensor) and (table._view.cell if table._view else table._cell).backing is not None:
        backing = table._now(reads=False)._cell.backing
        return None if backing is None else backing.pick(op.name, inputs, attrs, op.picks_from)
    return None

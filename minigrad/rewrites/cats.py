"""A cat of neighbouring slices of one tensor is a view of that tensor.

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.lower import lower
>>> g = Builder()
>>> x = g.input(4, 6)
>>> parts = [g.call("exp", g.call("slice", x, dim=1, start=start, length=2, step=1)) for start in (0, 2, 4)]
>>> [loop.expr.text(lambda buffer: "x") for loop in lower(view_cats(g.graph(g.call("cat", *parts, dim=0)))).work]
['exp(x)']

The same views and elementwise ops may follow each slice. They are then applied once, to a *stack*: a tensor that has
all the parts along a new first axis. That is what `vmap` does in JAX and PyTorch.
"""

from collections.abc import Sequence
from typing import Any

from minigrad.base import Layout, NotStridedError, replaced
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.graph import Decompose, Graph, Node, Var
from minigrad.rewrites.siblings import Editor

DEPTH, ELEMENTWISE = 40, 5  # the most views between the slices and the cat, and how many an elementwise op counts as
SMALL = 4  # an input that is broadcast at least this often costs little to copy


def view_cats(graph: Graph, backends: Backends = own_backend, decompose: Decompose | None = None) -> Graph:
    """In each cat, replace each run of neighbouring slices by one part."""
    cats = [node for node in graph.nodes if node.op.name == "cat" and node.op.kind == "concat"]
    if not cats:
        return graph
    g = Editor(graph, backends, decompose)
    for node in cats:
        g.origin, dim = node.origin, node.attrs["dim"]
        runs = [[node.inputs[0]]]
        for var in node.inputs[1:]:
            if _stack([runs[-1][-1], var], g):
                runs[-1].append(var)
            else:
                runs.append([var])
        parts = [part for run in runs for part in _joined(run, dim, g)]
        if len(parts) < len(node.inputs):
            g.define(node.outputs[0], g.call("cat", *parts, dim=dim) if len(parts) > 1 else parts[0])
    return g.finish()


def _joined(run: list[Var], dim: int, g: Editor) -> list[Var]:
    """One part in place of these, if they have a stack."""
    if len(run) == 1 or (stack := _stack(run, g)) is None:
        return run
    shape = run[0].meta.shape
    ordered = _one_permute(_move_axis(stack, 0, dim, g), g)
    return [g.call("reshape", ordered, shape=replaced(shape, dim, len(run) * shape[dim]))]


def _one_permute(var: Var, g: Editor) -> Var:
    """The same elements in the same order, with one permute in place of the many that a stack goes through.

    The order in which a value is saved for the backward pass is read off that permute.
    """
    views, source = list[Node](), var
    while (node := g.producer(source)) and (node.op.name == "permute" or node.only_reshapes):
        views, source = [node, *views], node.inputs[0]
    layout = Layout.contiguous(var.meta.numel)
    try:
        for node in views:
            layout = node.relayout(layout) if node.op.name == "permute" else layout
    except NotStridedError:
        return var
    runs = sorted(layout.runs, key=lambda run: -run[1])
    source = g.call("reshape", source, shape=tuple(size for size, _ in runs))
    return g.call("permute", source, dims=tuple(map(runs.index, layout.runs)))


def _stack(parts: Sequence[Any], g: Editor, depth: int = DEPTH) -> Var | None:
    """The stack of the parts, if it can be made from one slice of the tensor that they come from."""
    meta, count, nodes = parts[0].meta, len(parts), [node for var in parts if (node := g.producer(var))]
    if depth < 0 or len(nodes) < count or not meta.numel or any(var.meta != meta for var in parts):
        return None
    first, name = nodes[0], nodes[0].op.name
    if any(node.op is not first.op for node in nodes) or first.body or not first.op.built_in:
        return None
    if name == "slice" and _are_neighbours(nodes, g):
        dim = first.attrs["dim"]
        whole = g.slice(first.inputs[0], dim, first.attrs["start"], count * meta.shape[dim])
        whole = g.call("reshape", whole, shape=(*meta.shape[:dim], count, *meta.shape[dim:]))
        return _move_axis(whole, dim, 0, g)
    if len({fingerprint(node.attrs) for node in nodes}) > 1:
        return None
    if first.op.kind == "elementwise":
        return _stack_elementwise(nodes, g, depth - ELEMENTWISE)
    sources = [var for node in nodes for var in node.operands if var.meta.numel]  # the gradient of x[:, 0] pads nothing
    if first.op.kind not in ("view", "concat") or len(sources) > count or not (stack := _stack(sources, g, depth - 1)):
        return None
    if name == "cat" or first.only_reshapes:
        return g.call("reshape", stack, shape=(count, *meta.shape))
    if name == "permute":
        return g.call(name, stack, dims=(0, *(dim + 1 for dim in first.attrs["dims"])))
    return g.call(name, stack, **first.attrs | {"dim": first.attrs["dim"] + 1}) if name == "slice" else None


def _are_neighbours(slices: list[Node], g: Editor) -> bool:
    first = slices[0]
    return all(
        g.first(node.inputs[0]) is g.first(first.inputs[0])
        and node.attrs == first.attrs | {"start": first.attrs["start"] + i * first.attrs["length"], "step": 1}
        for i, node in enumerate(slices)
    )


def _stack_elementwise(nodes: list[Node], g: Editor, depth: int) -> Var | None:
    """An input that all the nodes share is broadcast along the stack. One that is broadcast anyway may be copied.

    The op sees the stack's axis just before the last one. So if it stores a q, the heads stay side by side.
    """
    meta, columns = nodes[0].outputs[0].meta, [*zip(*(node.inputs for node in nodes), strict=True)]
    stacks: dict[int, Var | None] = {}
    for i, parts in enumerate(columns):
        if len({g.first(x) if type(x) is Var else fingerprint(x) for x in parts}) > 1:
            if any(type(x) is not Var or x.meta != parts[0].meta for x in parts):
                return None
            if (stack := _stack(parts, g, depth)) is None and parts[0].meta.numel * SMALL > meta.numel:
                return None
            stacks[i] = stack
    if not (meta.ndim and any(stacks.values())):
        return None

    def moved(i: int, parts: Sequence[Var]) -> Var:
        shape = (-1, *(1,) * (meta.ndim - parts[0].meta.ndim), *parts[0].meta.shape)
        if i not in stacks:
            stack = g.call("reshape", parts[0], shape=replaced(shape, 0, 1))
        elif (found := stacks[i]) is not None:
            stack = g.call("reshape", found, shape=replaced(shape, 0, len(parts)))
        else:
            stack = g.call("cat", *(g.call("reshape", x, shape=replaced(shape, 0, 1)) for x in parts), dim=0)
        return _move_axis(stack, 0, meta.ndim - 1, g)

    inputs = [moved(i, parts) if type(parts[0]) is Var else parts[0] for i, parts in enumerate(columns)]
    return _move_axis(g.call(nodes[0].op.name, *inputs, **nodes[0].attrs), meta.ndim - 1, 0, g)


def _move_axis(var: Var, source: int, target: int, g: Editor) -> Var:
    dims = [dim for dim in range(var.meta.ndim) if dim != source]
    return g.call("permute", var, dims=(*dims[:target], source, *dims[target:]))

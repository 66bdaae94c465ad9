"""Attention whose keys and values are repeated for each group of heads, as by `repeat_interleave`.

The `attention` op lets several heads read one key head. So the copies need not be made, and the gradients of the
copies need not be added up afterwards: the op's own are the sums already.
"""

import contextlib
import math

from minigrad.base import Layout, NotStridedError
from minigrad.compiler.graph import Node, Var
from minigrad.compiler.rewrite import Rewriter, rewrite


@rewrite
def group_heads(node: Node, g: Rewriter) -> list[Var] | Var | None:
    """Give an `attention` or `attention_grad` one of each group of equal key heads."""
    if node.outputs[0] in g.memo:  # it adds up a group's gradients, and each of them now holds the sum
        x = node.inputs[0]
        for dim in node.attrs["dims"]:
            x = g.slice(x, dim, 0, 1)
        return x
    if node.op.name not in ("attention", "attention_grad") or node.kernel is None or node.body:
        return None
    *before, k, v, mask, key = node.inputs
    (repeats, k_views), (v_repeats, v_views) = _repeated(k, g), _repeated(v, g)
    sums = [_sum_of_repeats(x, repeats, g) for x in node.outputs[1:3] if node.op.name != "attention" and g.readers[x]]
    if repeats == 1 or repeats != v_repeats or None in sums or k.meta.shape[-3] != before[-1].meta.shape[-3]:
        return None
    g.memo.update(dict.fromkeys(sums))
    for x, views in ((k, k_views), (v, v_views)):
        if (x, repeats) not in g.memo:  # forward and backward share it
            g.memo[x, repeats] = _first_of_each(views, repeats, g)
    k, v = g.memo[k, repeats], g.memo[v, repeats]
    results = [*g.call(node.op.name, *before, k, v, mask, key, **node.attrs)]
    for i in (1, 2) if node.op.name == "attention_grad" else ():
        *batch, groups, keys, width = results[i].meta.shape
        spread = g.call("reshape", results[i], shape=(*batch, groups, 1, keys, width))
        spread = g.call("expand", spread, shape=(*batch, groups, repeats, keys, width))
        results[i] = g.call("reshape", spread, shape=node.outputs[i].meta.shape)
    return results


def _repeated(x: Var, g: Rewriter) -> tuple[int, list[Node]]:
    """How many heads in a row are the same, and the views and casts that make them so."""
    views, source = list[Node](), x
    while (node := g.producer(source)) and (node.op.name in ("reshape", "permute", "expand") or node.op.is_cast):
        views, source = [node, *views], node.inputs[0]
        if source.meta.numel < x.meta.numel:
            with contextlib.suppress(NotStridedError):
                layout = Layout.row_major(source.meta.shape)
                for view in views:
                    layout = view.relayout(layout)
                *_, (size, stride) = layout.split(x.meta.shape)[-3] or [(1, 1)]
                return 1 if stride else size, views
            break
    return 1, []


def _first_of_each(views: list[Node], repeats: int, g: Rewriter) -> Var:
    """The result of the views, with one head of each group. Casts come first, while the heads are few."""
    x, (*batch, heads, keys, width) = views[0].inputs[0], views[-1].outputs[0].meta.shape
    only_repeats = x.meta.numel * repeats == views[-1].outputs[0].meta.numel
    if only_repeats and all(node.op.name != "permute" for node in views):  # then x itself has one head of each group
        views, heads, repeats = [node for node in views if node.op.is_cast], heads // repeats, 1
    for node in sorted(views, key=lambda node: not node.op.is_cast):
        x = g.call(node.op.name, x, **node.attrs)
    x = g.call("reshape", x, shape=(*batch, heads // repeats, repeats, keys, width))
    x = g.slice(x, len(batch) + 1, 0, 1)
    return g.call("reshape", x, shape=(*batch, heads // repeats, keys, width))


def _sum_of_repeats(gradient: Var, repeats: int, g: Rewriter) -> Var | None:
    """The result of the sum that adds up each group of heads, if that is the gradient's only use."""
    *batch, heads, keys, width = gradient.meta.shape
    runs = (math.prod(batch) * heads // repeats, keys * width), (repeats, 0), (keys * width, 1)
    layout = Layout.of(runs)
    with contextlib.suppress(NotStridedError):
        while (node := g.only_reader(gradient)) and (node.op.name in ("reshape", "permute") or node.op.is_cast):
            layout, gradient = node.relayout(layout), node.outputs[0]
        if node and node.op.name == "sum":
            summed = [run for dim in node.attrs["dims"] for run in layout.split(gradient.meta.shape)[dim]]
            return node.outputs[0] if summed == [(repeats, 0)] else None
    return None

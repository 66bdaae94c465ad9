"""Attention calls for single heads become one call for all of them, and so do their gradients.

A model may have a module for each head, which makes its own q, k and v and has its own mask. `merge_products` has by
now made these slices of one result. This pass joins them along the head axis with `cat`, and `view_cats` then finds
that such a cat moves nothing.

Calls with dropout stay apart. Each has its own random key, and has to draw the bits that eager mode would.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from minigrad.base import replaced
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.graph import Decompose, Graph, Node, Var
from minigrad.rewrites.siblings import Editor, grouped, origin_of_all


def join_heads(graph: Graph, backends: Backends = own_backend, decompose: Decompose | None = None) -> Graph:
    """Join the sibling calls of attention that have equal shapes and settings, and whose values lie in one tensor."""
    calls = [node for node in graph.nodes if node.op.name in ("attention", "attention_grad")]
    if len(calls) < 2:
        return graph
    g = Editor(graph, backends, decompose)
    levels = g.levels({node.outputs[0] for node in calls})

    def kinship(node: Node) -> Hashable:
        return node.kernel, *node.metas, fingerprint(node.attrs), levels[node.outputs[0]]

    gradients = grouped([node for node in calls if node.op.name == "attention_grad"], lambda node: node.inputs[2])
    forwards = [node for node in calls if node.op.name == "attention" and _can_join(node)]
    for heads in grouped(forwards, lambda node: (g.base(node.inputs[2]), kinship(node))).values():
        if not 1 < len(heads) == len({g.first(node.inputs[2]) for node in heads}):  # shared values would be repeated
            continue
        g.origin = origin_of_all(heads)
        q, k, v, masks, _ = zip(*(node.inputs for node in heads), strict=True)
        inputs = [_cat(q, g), _cat(k, g), _cat(v, g), _joined_mask(masks, q[0], g), None]
        if (outputs := _call(heads, inputs, g)) is None:
            continue
        backwards = [node for head in heads for node in gradients[head.outputs[0]] if _belongs_to(node, head)]
        for siblings in grouped(backwards, kinship).values():
            if [node.inputs[2] for node in siblings] == [head.outputs[0] for head in heads]:
                g.origin = origin_of_all(siblings)
                given = ([node.inputs[i] for node in siblings] for i in (0, 1, 3))
                *upstream, log_total = (parts[0] and _cat(parts, g, q[0]) for parts in given)
                _call(siblings, [*upstream, outputs[0], log_total, *inputs], g)
    return g.finish()


def _can_join(node: Node) -> bool:
    is_users = node.kernel is not None and node.kernel.users_python
    return not (is_users or node.attrs["dropout"]) and all(var.meta.numel for var in node.operands)


def _belongs_to(gradient: Node, head: Node) -> bool:
    return gradient.inputs[4:] == head.inputs and _can_join(gradient)


def _cat(parts: Sequence[Var], g: Editor, q: Var | None = None) -> Var:
    """Along the head axis of `q`, or else of the parts."""
    return g.call("cat", *parts, dim=(q or parts[0]).meta.ndim - 3)


def _joined_mask(masks: Sequence[Any], q: Var, g: Editor) -> Var | None:
    """The calls' one mask, if it is the same for all heads. Otherwise one for each head."""
    if masks[0] is None:
        return None
    shape = (1,) * (q.meta.ndim - masks[0].meta.ndim) + masks[0].meta.shape
    if shape[-3] == 1 and len({g.first(mask) for mask in masks}) == 1:
        return masks[0]
    return _cat([g.call("expand", mask, shape=replaced(shape, len(shape) - 3, q.meta.shape[-3])) for mask in masks], g)


def _call(nodes: list[Node], inputs: list[Any], g: Editor) -> tuple[Var, ...] | None:
    """One call in place of these, unless another kernel would run it."""
    first = nodes[0]
    outputs = g.call(first.op.name, *inputs, **first.attrs)
    if g.nodes[-1].kernel is not first.kernel:
        return None
    dim = first.outputs[0].meta.ndim - 3
    for i, whole in enumerate(outputs):
        g.define_parts([node.outputs[i] for node in nodes], whole, dim, [first.outputs[i].meta.shape[dim]] * len(nodes))
    return outputs

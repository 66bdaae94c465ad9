"""Graph to graph: drop ops that change nothing, share common subexpressions, and remove dead code."""

from __future__ import annotations

from collections.abc import Hashable

from minigrad.compiler.choose import chosen_kernels
from minigrad.compiler.graph import Graph, Node, Var


def simplify(graph: Graph) -> Graph:
    """The result has the same inputs, and an output for each output, in order."""
    return remove_dead_code(share_subexpressions(graph, chosen_kernels(remove_dead_code(graph))))


def share_subexpressions(graph: Graph, kernels: set[int]) -> Graph:
    """Every op is pure, random ones included, so equal ops on equal inputs give equal results. So do an op and its
    decomposition, which replaces it unless its position is among `kernels`.
    """
    renamed: dict[Var, Var] = {}
    seen: dict[Hashable, Node] = {}
    for original in graph.nodes:
        node = original._replace(inputs=tuple(renamed.get(x, x) if type(x) is Var else x for x in original.inputs))
        if node.decomposed and node.origin.position not in kernels:
            same = tuple(renamed.get(var, var) for var in node.decomposed)
        else:
            same = node.inputs if _is_identity(node) else seen.setdefault(node.key(), node).outputs
        renamed.update(zip(node.outputs, same, strict=True))
    return Graph(graph.inputs, list(seen.values()), [renamed.get(var, var) for var in graph.outputs])


def _is_identity(node: Node) -> bool:
    if len(node.inputs) != 1 or [var.meta for var in node.outputs] != [var.meta for var in node.operands]:
        return False
    return node.only_reshapes or node.op.is_cast or node.op.kind == "concat"


def remove_dead_code(graph: Graph) -> Graph:
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if live.intersection(node.outputs):
            live.update(node.operands)
            kept.append(node)
    return Graph(graph.inputs, kept[::-1], graph.outputs)

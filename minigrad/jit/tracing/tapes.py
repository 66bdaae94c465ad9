"""The part of the tape that a traced call has recorded, taken as a whole.

A call's backward pass follows from this part. So it need be traced only once for all calls with the same part, and the
whole part can be replaced by one node.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from minigrad.base import DType, Meta
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler import Var
from minigrad.core import Device, Edge, Node, Value

_EXACT = frozenset([int, bool, str, tuple, type(None), Meta, DType, Device])


def attrs_key(attrs: dict[str, Any]) -> tuple[Any, ...]:
    """A quick `fingerprint`. It is enough for built-in ops, to which 1 and True are the same."""
    return *attrs, *[x if type(x) in _EXACT else fingerprint(x) for x in attrs.values()]


class Subtape:
    """The `nodes` that lie behind the `roots`, as far back as they are the call's own. There it has its `sources`."""

    def __init__(self, roots: Sequence[Edge], is_own: Callable[[Node], bool]) -> None:
        self.roots, sources, nodes = roots, dict[Edge, None](), dict[Node, None]()
        edges: list[Edge | None] = [*roots]
        for edge in edges:  # which grows
            if edge is not None and (node := edge.node) not in nodes:
                if is_own(node):
                    nodes[node] = None
                    edges += node.edges
                else:
                    sources[edge] = None
        self.sources, self.nodes = [*sources], sorted(nodes, key=operator.attrgetter("time"))

    @property
    def root_metas(self) -> tuple[Meta, ...]:
        return tuple(edge.node.output_metas[edge.output] for edge in self.roots)

    @property
    def is_plain(self) -> bool:
        """Would the backward pass run nothing but the rules of built-in ops?"""
        is_of_ops = all(type(x) is Node and x.edges and not (x.hooks or x.wrapper) for x in self.nodes)
        return is_of_ops and all(x.op and x.op.built_in and x.op.backward for x in self.nodes)

    @property
    def is_freed(self) -> bool:
        return any(node.released and node.op and node.op.saves != "nothing" for node in self.nodes)

    def key(self, number: Callable[[Any], int]) -> Hashable:
        """Equal for two subtapes whose backward passes are the same ops. `number` tells the saved values apart."""
        places: dict[Any, int] = {node: i for i, node in enumerate(self.nodes)}
        ends = {edge: -1 - i for i, edge in enumerate(self.sources)}

        def where(edge: Edge | None) -> Any:
            return edge and (ends.get(edge) or (places[edge.node], edge.output))

        def what(x: Any) -> Any:
            return x if x is None else number(x) if type(x) in (Value, Var) else fingerprint(x)

        calls = [(x.op, x.input_metas, x.output_metas, attrs_key(x.attrs), *map(where, x.edges)) for x in self.nodes]
        saved = [(*map(what, x.saved_inputs), *map(what, x.saved_outputs)) for x in self.nodes]
        return tuple(map(where, self.roots)), tuple(calls), tuple(saved)

    def replace_saved(self, kind: type, replace: Callable[[Any], Any]) -> None:
        """Exchange Values for their Vars, so that the tape does not keep them alive, or the other way round."""
        for node in self.nodes:
            node.saved_inputs = [replace(x) if type(x) is kind else x for x in node.saved_inputs]
            node.saved_outputs = [replace(x) if type(x) is kind else x for x in node.saved_outputs]

    def cut_off(self) -> list[Edge]:
        """Put new leaves in place of the sources, so that a backward pass stops there. Returns the leaves."""
        leaves = {edge: Edge(Node(time=edge.node.time), edge.output) for edge in self.sources}
        self._redirect(leaves)
        return [*leaves.values()]

    def rejoin(self, leaves: list[Edge]) -> None:
        """Undo the `cut_off` that returned these leaves."""
        self._redirect(dict(zip(leaves, self.sources, strict=True)))

    def _redirect(self, edges: dict[Edge, Edge]) -> None:
        for node in self.nodes:
            node.edges = tuple([edge and edges.get(edge, edge) for edge in node.edges])

    def downstream(self) -> list[frozenset[int]]:
        """For each root, the others that were computed from it."""
        reached: dict[Edge | Node, frozenset[int]] = defaultdict(frozenset)
        for i, edge in enumerate(self.roots):
            reached[edge.node] |= {i}
        for node in reversed(self.nodes):
            for edge in filter(None, node.edges):
                reached[edge] |= reached[node]
                reached[edge.node] |= reached[node]
        return [reached[edge] for edge in self.roots]

"""Half-precision copies of the weights.

Under autocast a step begins by rounding every weight, and ends by updating it. So the kernel of the update, which has
the new weight in a register, also stores it rounded, and the next step starts from that copy.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from minigrad.base import dtypes
from minigrad.compiler.graph import Capture, Graph, State, Var


class Copy(NamedTuple):
    state: State
    before: Var
    after: Var


def keep_copies(graph: Graph, capture: Capture) -> tuple[Graph, list[Copy]]:
    """`graph` is the capture's, simplified. Each copy becomes one more input and one more output."""
    outputs = dict(zip(capture.graph.outputs, graph.outputs, strict=True))
    updated = {state.before: (state, outputs[state.after]) for state in capture.states if state.after is not None}
    variables = [*graph.inputs, *(node.outputs[-1] for node in capture.graph.nodes)]
    number = max((var.number for var in variables), default=0)
    nodes, moved, copies = [], [], list[Copy]()
    for node in graph.nodes:
        rounded = node.outputs[0]
        rounds = node.op.is_cast and rounded.meta.dtype in dtypes.HALVES and rounded.meta.numel
        if rounds and node.inputs[0] in updated and node.metas[0].dtype is dtypes.float32:
            state, new = updated[node.inputs[0]]
            copies.append(Copy(state, rounded, replace(rounded, number=number + 1 + len(copies))))
            moved.append(node._replace(inputs=(new,), outputs=(copies[-1].after,)))
        else:
            nodes.append(node)
    inputs = graph.inputs + [copy.before for copy in copies]
    return Graph(inputs, nodes + moved, graph.outputs + [copy.after for copy in copies]), copies

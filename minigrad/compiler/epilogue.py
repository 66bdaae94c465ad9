"""Epilogues: a matmul adds a bias, a residual or another gradient to its result as it stores it.

The sum then costs no pass over memory. This is done only where it rounds as eager mode does: in float32 and float64,
and where a product of halves stays `wide` until after the addition, as in `linear`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from minigrad.base import dtypes
from minigrad.base.window import Window
from minigrad.compiler.backend import Backends
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.graph import Graph, Node, Origin, Var


class Epilogue(NamedTuple):
    matmul: Node  # with a result of the final dtype
    addend: Var
    window: Window  # the addend, in the shape of the product
    result: Var
    inner: list[Var]  # the values on the way, which then never exist
    origins: frozenset[Origin]


def find_epilogues(graph: Graph, backends: Backends) -> dict[Var, Epilogue]:
    """By their results."""
    flow = _Flow(graph)
    for node in graph.nodes:
        if (
            node.op.multiplies_matrices
            and not node.op.composite
            and node.outputs[0].meta.ndim == 2
            and (epilogue := flow.epilogue_of(node))
        ):
            backend, metas = backends(epilogue.result.meta.device), node.metas
            kernel = backend.kernel_for(node)
            if kernel and kernel.adds and kernel.adds(*metas):
                flow.found[epilogue.result] = epilogue
    return flow.found


class _Flow:
    def __init__(self, graph: Graph) -> None:
        self.found: dict[Var, Epilogue] = {}
        self.makers = {var: node for node in graph.nodes for var in node.outputs}
        self.readers: dict[Var, list[Node | None]] = defaultdict(list, {var: [None] for var in set(graph.outputs)})
        for node in graph.nodes:
            for var in node.operands:
                self.readers[var].append(node)
        calls = itertools.accumulate(node.op.kind == "opaque" for node in graph.nodes)
        self.calls_until = {node.outputs[0]: count for node, count in zip(graph.nodes, calls, strict=True)}

    def only_reader(self, var: Var) -> Node | None:
        return self.readers[var][0] if len(self.readers[var]) == 1 else None

    def is_stored_anyway(self, var: Var) -> bool:
        while (maker := self.makers.get(var)) and maker.only_reshapes and self.only_reader(var):
            var = maker.inputs[0]
        if maker is None or maker.op.kind == "opaque" or var in self.found:
            return True
        return maker.op.kind != "view" and not self.only_reader(var)

    def epilogue_of(self, matmul: Node) -> Epilogue | None:
        inner, dtype = [matmul.outputs[0]], matmul.metas[0].dtype
        while (add := self.only_reader(inner[-1])) and add.only_reshapes:
            inner.append(add.outputs[0])
        if add is None or not add.op.is_add or len(add.operands) != 2:
            return None
        (addend,), last = [var for var in add.operands if var is not inner[-1]], add
        if dtype in dtypes.HALVES:
            rounding, widening = self.only_reader(add.outputs[0]), self.makers.get(addend)
            if not (rounding and widening and _is_cast(rounding, to=dtype) and _is_cast(widening, to=dtypes.float32)):
                return None
            addend, last = widening.inputs[0], rounding
        product, result = inner[0].meta.with_dtype(dtype), last.outputs[0]
        is_bias = addend.meta.shape[-1:] == result.meta.shape[-1:] == product.shape[1:] == (addend.meta.numel,)
        fits = is_bias or (addend.meta.shape == inner[-1].meta.shape and self.is_stored_anyway(addend))
        adjacent = self.calls_until[result] == self.calls_until[inner[0]]  # or the matmul would have to be put off
        if not (fits and adjacent and addend.meta.dtype is dtype and result.meta.numel == product.numel):
            return None
        window = Window(GraphBuffer(addend.meta), product.shape, dtype, (0 if is_bias else product.shape[1], 1))
        node = matmul._replace(outputs=(replace(inner[0], meta=product),))
        return Epilogue(node, addend, window, result, [*inner, add.outputs[0]], frozenset([add.origin, last.origin]))


def _is_cast(node: Node, to: dtypes.DType) -> bool:
    return node.op.is_cast and node.outputs[0].meta.dtype is to

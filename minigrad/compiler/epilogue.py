"""Epilogues: a matmul adds a bias, a residual or another gradient to its result as it stores it.

The sum then costs no trip to memory. The matmul gets the addend as a third input, and its body says what it stands for.

>>> from minigrad.compiler.graph import Builder
>>> g = Builder()
>>> x, weight, bias = g.input(4, 16), g.input(16, 8), g.input(8)
>>> print(add_epilogues(g.graph(g.call("add", g.call("matmul", x, weight), bias))))
%0...
%4: float32[4, 8] = matmul(%0, %1, %2)
    %3: float32[4, 8] = matmul(%0, %1)
    %4: float32[4, 8] = add(%3, %2)
return %4

This is done only where it rounds as eager mode does: in float32 and float64, and where a product of 16-bit floats stays
in float32 until after the addition, as it does in `linear`.
"""

from __future__ import annotations

from minigrad.base import dtypes
from minigrad.compiler.graph import Node, Var
from minigrad.compiler.rewrite import Rewriter, rewrite


@rewrite
def add_epilogues(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Replace the last op of a sum by the matmul that can do all of it.

    Only the latest call is a candidate. An earlier matmul would have to be put off until after that one.
    """
    if node.op.kind == "opaque":
        g.memo["candidate"] = _with_epilogue(node, g)
    elif (fused := g.memo.get("candidate")) is not None and node is fused.body[-1]:
        g.add(fused)
        g.memo[node.outputs[0]] = "is stored by a matmul"
        return node.outputs
    return None


def _with_epilogue(matmul: Node, g: Rewriter) -> Node | None:
    """One node for a matmul, any reshapes of its product and the add that follows, if the backend can run that."""
    if not matmul.op.multiplies_matrices or matmul.op.composite or matmul.outputs[0].meta.ndim != 2:
        return None
    body, dtype = [matmul], matmul.metas[0].dtype
    while (add := g.only_reader(body[-1].outputs[0])) and add.only_reshapes:
        body.append(add)
    if add is None or not add.op.is_add or len(add.operands) != 2:
        return None
    product = body[-1].outputs[0]
    (addend,) = [var for var in add.operands if var is not product]
    body.append(add)
    if dtype in dtypes.HALVES:
        widening, rounding = g.producer(addend), g.only_reader(add.outputs[0])
        casts = [node.outputs[0].meta.dtype for node in (widening, rounding) if node and node.op.is_cast]
        if not (widening and rounding and casts == [dtypes.float32, dtype]):
            return None
        addend, body = widening.inputs[0], [widening, *body, rounding]
    last = body[-1]
    fused = matmul._replace(inputs=(*matmul.inputs, addend), outputs=last.outputs, origin=last.origin, body=(*body,))
    fits = adds_bias(fused) or (addend.meta.shape == product.meta.shape and _is_stored_anyway(addend, g))
    if not (fits and addend.meta.dtype is dtype and last.outputs[0].meta.numel == product.meta.numel):
        return None
    kernel = g.backends(addend.meta.device).kernel_for(matmul)
    return fused if kernel and kernel.adds and kernel.adds(*matmul.metas) else None


def adds_bias(fused: Node) -> bool:
    """Is the addend one row, which is added to each row of the product?"""
    _, weight, addend = fused.metas
    return addend.shape[-1:] == fused.outputs[0].meta.shape[-1:] == weight.shape[-1:] == (addend.numel,)


def _is_stored_anyway(var: Var, g: Rewriter) -> bool:
    """If it is not, the add is better off in the kernel that computes `var`."""
    while (producer := g.producer(var)) and producer.only_reshapes and g.only_reader(var):
        var = producer.inputs[0]
    if producer is None or producer.op.kind == "opaque" or var in g.memo:
        return True
    return producer.op.kind != "view" and not g.only_reader(var)

"""Opening composites: each becomes either its body, which can fuse with its neighbours, or a call of its kernel.

Most composites have no kernel that a compiled step may call, and `open_composites` puts their bodies in their place.

>>> from minigrad.compiler.builder import Builder
>>> g = Builder()
>>> y = g.call("silu", g.input(8), body=lambda x: g.call("mul", x, g.call("sigmoid", x)))
>>> print(open_composites(g.graph(y)))
%0: float32[8] = input
%1: float32[8] = sigmoid(%0)
%2: float32[8] = mul(%0, %1)
return %2

That leaves the ops whose kernel is registered with `in_compiled="alone"`. Such a kernel moves its bytes faster than
generated code does, but it needs its operands in memory and leaves its results there. A body shares those trips to
memory with its neighbours, which is worth more. So `choose_kernels` calls the kernel only where the op has next to
nothing to fuse with.
"""

from __future__ import annotations

from minigrad.compiler.graph import Node, Var, opened
from minigrad.compiler.rewrite import Rewriter, rewrite

WORTH_FUSING = 1 / 8  # of the op's bytes; a small table or a list of ids does not decide


@rewrite
def open_composites(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Replace a composite by its body, unless its kernel may be called instead."""
    if not node.body:
        return None
    for part in opened([node], Node.must_open):
        g.add(part)
    return node.outputs


@rewrite
def choose_kernels(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Keep only the kernel of a node that has both a kernel and a body, or only the body."""
    if not node.body:
        return None
    shared = [var for var in node.operands if not _is_in_memory(var, g)]
    shared += [var for var in node.outputs if not _is_wanted_in_memory(var, g)]
    if _bytes(shared) < WORTH_FUSING * _bytes([*node.operands, *node.outputs]):
        g.add(node._replace(body=()))
    else:
        for part in opened(node.body):
            g.add(part)
    return node.outputs


def _is_in_memory(var: Var, g: Rewriter) -> bool:
    """Is it an input or the result of a call, or a view of one?"""
    while (producer := g.producer(var)) and producer.op.kind == "view":
        var = producer.operands[0]
    return producer is None or not _can_fuse(producer)


def _is_wanted_in_memory(var: Var, g: Rewriter) -> bool:
    """Is it used, and only by calls and as an output? Reshapes on the way do not matter."""
    pending = [var]
    for each in pending:  # which grows
        for reader in filter(None, g.readers(each)):
            if reader.only_reshapes:
                pending += reader.outputs
            elif _can_fuse(reader):
                return False
    return bool(g.readers(var))


def _can_fuse(node: Node) -> bool:
    return bool(node.body) or node.op.kind not in ("opaque", "transfer", "constant")


def _bytes(variables: list[Var]) -> int:
    return sum(var.meta.nbytes for var in variables)

"""The list of the passes that a graph goes through before it is lowered, and the two smallest of them.

>>> from minigrad.compiler.builder import Builder
>>> g = Builder()
>>> x = g.input(8)
>>> graph = g.graph(g.call("add", g.call("exp", x), g.call("exp", g.call("reshape", x, shape=(8,)))))
>>> print(share_subexpressions(drop_identities(graph)))
%0: float32[8] = input
%1: float32[8] = exp(%0)
%4: float32[8] = add(%1, %1)
return %4

To add a pass, write a rule and put it in `PASSES`. At the front, it sees composites as single nodes.
"""

from __future__ import annotations

from minigrad.compiler.composites import choose_kernels, open_composites
from minigrad.compiler.epilogue import add_epilogues
from minigrad.compiler.graph import Node, Var
from minigrad.compiler.half_weights import keep_half_weights
from minigrad.compiler.rewrite import Pass, Rewriter, rewrite


@rewrite
def drop_identities(node: Node, g: Rewriter) -> list[Var] | None:
    """Skip an op that changes nothing: a cast to the same dtype, a reshape to the same shape, a cat of one piece."""
    only_copies = node.op.is_cast or node.op.kind in ("view", "concat")
    if not only_copies or len(node.inputs) != 1 or node.metas != [var.meta for var in node.outputs]:
        return None
    return node.operands if node.op.kind != "view" or node.only_reshapes else None


@rewrite
def share_subexpressions(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Reuse the results of an equal node. That is right because every op is pure; a random one is given its key."""
    first = g.memo.setdefault(node.reading(g.replaced).key(), node)
    return None if first is node else first.outputs


PASSES: list[Pass] = [
    open_composites,
    choose_kernels,
    drop_identities,
    share_subexpressions,
    keep_half_weights,
    add_epilogues,
]

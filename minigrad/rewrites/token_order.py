"""Queries and keys that are computed after the heads have been moved to the front, as most code applies RoPE.

A projection gives [tokens, heads, features], and such code works on its transpose. Stored that way, the result has
other rows than the projection, so its kernel cannot be the matmul's epilogue. Attention's result is laid out like the
queries, so it would need a copy too. But attention reads any strides, so they can be stored token by token.
"""

from minigrad.compiler.graph import Node, Var
from minigrad.compiler.rewrite import Rewriter, rewrite

_CALLS = ("attention", "attention_grad")


@rewrite
def keep_token_order(node: Node, g: Rewriter) -> list[Var] | None:
    """Give attention a transposed view of each such operand, which is computed in the order of its projection."""
    if node.op.name not in _CALLS or node.kernel is None or node.body:
        return None
    if not (kernel := g.backends(node.outputs[0].meta.device).kernel_for(node)) or not kernel.follows:
        return None
    *before, q, k, v, mask, key = node.inputs
    if not any(chosen := [_is_computed_from_a_transpose(x, g) for x in (q, k, v)]):
        return None
    operands = (_by_tokens(x, g) if is_chosen else x for x, is_chosen in zip((q, k, v), chosen, strict=True))
    return [*g.call(node.op.name, *before, *operands, mask, key, **node.attrs)]


def _is_computed_from_a_transpose(x: Var, g: Rewriter) -> bool:
    """Follow each op's largest operand back to a transpose of heads and tokens. Only attention may use the result."""
    base = source = g.base(x)
    readers = g.readers_past(base, lambda node: node.op.kind == "view")
    is_private = all(node.op.name in _CALLS for node in readers) and {base, x}.isdisjoint(g.old.outputs)
    if x.meta.ndim < 3 or 1 in x.meta.shape[-3:-1] or base.meta.numel < x.meta.numel or not is_private:
        return False
    computes = False  # does any op on the way change the values? A clone does not, and a later pass drops it.
    while (node := g.producer(source)) and node.op.kind in ("elementwise", "concat", "view") and node.operands:
        if node.op.name == "permute" and source.meta.shape[-3:-1] == x.meta.shape[-3:-1]:
            *_, heads, tokens, features = node.attrs["dims"]
            return computes and tokens < heads < features
        computes |= node.op.kind != "view" and not (node.op.is_cast and node.metas == [source.meta])
        source = max(node.operands, key=lambda var: var.meta.numel)
    return False


def _by_tokens(x: Var, g: Rewriter) -> Var:
    """A view is never stored, so a multiplication by 1 makes a new value of it, whose axes are in the wanted order."""
    if x not in g.memo:  # forward and backward share it
        dims = (*range(x.meta.ndim - 3), x.meta.ndim - 2, x.meta.ndim - 3, x.meta.ndim - 1)
        base, attention = g.base(x), g.origin
        g.origin = (g.producer(base) or g).origin  # reports then count the new nodes as part of the op that made x
        stored = g.call("mul", g.call("permute", x, dims=dims), 1)
        stored.name = base.name
        g.memo[x] = g.call("permute", stored, dims=dims)
        g.origin = attention
    return g.memo[x]

"""16-bit copies of the weights, which are kept from one step to the next.

Under autocast a step begins by rounding every weight to 16 bits, and ends by updating it. This pass moves the rounding
to the end, where the kernel of the update has the new weight in a register anyway. The copy becomes one more input that
the step updates, and the next step starts from it. The caller makes the first copy, and another after any other write.

>>> from minigrad.compiler.builder import Builder
>>> g = Builder()
>>> weight = g.input(8, name="weight")
>>> y = g.call("exp", g.call("cast", weight, dtype=dtypes.bfloat16))
>>> g.update(weight, g.call("mul", weight, 0.9))
>>> print(keep_half_weights(g.graph(y)))
%weight.0: float32[8] = input
%1: bfloat16[8] = input
%2: bfloat16[8] = exp(%1)
%3: float32[8] = mul(%weight.0, 0.9)
%4: bfloat16[8] = cast(%3, dtype=bfloat16)
return %3, %2, %4
then %weight.0 = %3
then %1 = %4
"""

from __future__ import annotations

from minigrad.base import dtypes
from minigrad.compiler.graph import Node, Var
from minigrad.compiler.rewrite import Rewriter, rewrite


@rewrite
def keep_half_weights(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Turn the rounding of a float32 input that the graph updates into an input of its own."""
    if not (node.op.is_cast and node.inputs[0] in g.updates):
        return None
    (weight,), (rounded,) = node.inputs, node.outputs
    if not (weight.meta.dtype is dtypes.float32 and rounded.meta.dtype in dtypes.HALVES and rounded.meta.numel):
        return None
    new_weight, new_rounded = g.outputs[g.updates[weight].output], g.new_var(rounded.meta, rounded.name)
    g.last.append(node._replace(inputs=(new_weight,), outputs=(new_rounded,)))
    g.inputs.append(rounded)
    g.update(rounded, new_rounded, rounds=weight)
    return node.outputs

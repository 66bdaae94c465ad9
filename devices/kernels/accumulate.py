"""The end of a backward pass with many leaves: what `accumulate` does for each of them, in fewer steps."""

from minigrad.core import Edge, Tensor, backward, modes
from minigrad.devices.kernels.multi_tensor import MANY_TENSORS, for_each, wants_each_op


def _accumulate(total: Tensor, gradient: Tensor) -> None:
    total.add_(gradient)


def _accumulate_many(found: dict[Edge, Tensor]) -> dict[Edge, Tensor]:
    """Set or add to each `.grad` where that is all there is to do. Returns the other gradients."""
    if len(found) < MANY_TENSORS or modes.grad or wants_each_op() or any(node.hooks for node, _ in found):
        return found
    others, totals, parts = {}, [], []
    for edge, gradient in found.items():
        x, value = edge.node.leaf() if edge.node.leaf else None, gradient._now()._cell.value
        if x is None or x._edge is None or x._view or x._layout or x._cell.value.meta != value.meta:
            others[edge] = gradient
        elif x._grad is None:
            x._grad = Tensor._of(value, None)
        else:  # as for each micro-batch but the first
            totals.append(x._grad)
            parts.append(Tensor._of(value, None))
    for_each(_accumulate, totals, parts)
    return others


backward.SHORTCUTS.append(_accumulate_many)

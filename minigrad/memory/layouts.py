"""Where PyTorch would keep a tensor's elements.

minigrad stores its arrays as it likes. But in PyTorch the layout decides whether `reshape` and `contiguous` give a view
or a copy, and a later write can tell the two apart. So each tensor knows the layout that it would have there.
"""

import math
from collections.abc import Sequence
from typing import Any

from minigrad.base import Layout, NotStridedError, Shape
from minigrad.core import OPS, Tensor, modes
from minigrad.core.aliasing import base_of, snapshot
from minigrad.core.prepare import layout_like


def layout(x: Tensor) -> Layout:
    """Unlike `x._layout`, it has a view's offset in its base."""
    try:
        return layout_from(base_of(x._now(reads=False))[0]._layout, x)
    except NotStridedError:  # a view that PyTorch would have refused; see `Tensor.view`
        return Layout.contiguous(x.numel())


def layout_from(start: Layout | None, x: Tensor) -> Layout:
    """The layout of `x` if its base has this one. None stands for row by row."""
    if 0 in x.shape:
        return Layout.contiguous(0)
    base, steps = base_of(x)
    result = start or Layout.contiguous(base.numel())
    for step in steps:
        result = OPS[step.op].relayout(result, step.input_shape, **step.attrs)  # type: ignore[misc]
    if start is not None:
        result.strides(x.shape)  # which raises if there are none
    return result


def laid_out_like(result: Tensor, inputs: Sequence[Any]) -> Tensor:
    """Give `result` the layout of an elementwise op on `inputs`."""
    result._layout = layout_like([x for x in inputs if isinstance(x, Tensor)], result.meta)
    return result


def row_major(result: Tensor) -> Tensor:
    """For a result that PyTorch stores row by row, however its inputs lie."""
    return snapshot(result, modes.grad)


def can_view(x: Tensor, shape: Shape, if_row_major: bool = False) -> bool:
    """Can strides describe `x` in this shape? Or could they, if its base lay row by row?"""
    try:
        if x._layout and x.numel() == math.prod(shape) > 0:
            (layout_from(None, x) if if_row_major else x._layout).strides(shape)
    except NotStridedError:
        return False
    return True

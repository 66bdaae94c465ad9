"""All that the definition of a built-in op is written with, in one import. core/op.py explains its fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta, Shape
from minigrad.core.backward import Context
from minigrad.core.dispatch import apply
from minigrad.core.tensor import Tensor
from minigrad.plugins.ops import register_op

__all__ = ["Context", "IDS", "Meta", "Sample", "Shape", "Tensor", "apply", "composite", "register_op"]

IDS = np.array([[2, 0], [2, 1]])  # for samples: row numbers, of which one repeats


def composite(name: str, infer_meta: Any, forward: Any, backward: Any = None, **traits: Any) -> None:
    """Register an op whose forward is Tensor code. It computes in floats, unless it names its `dtypes`."""
    traits.setdefault("dtypes", dtypes.FLOATS)
    register_op(name, composite=True, infer_meta=infer_meta, forward=forward, backward=backward, **traits)


class Sample:
    """A small call of an op, which `mg.check_device` and the tests make in each of the op's dtypes.

    `Sample((2, 3), None, dim=0)` stands for `apply(name, x, None, dim=0)`, where `x` is a random 2 by 3 tensor. A list
    stands for a tensor of just those floats, and an array for a tensor like it. `call` takes the place of `apply`.
    """

    def __init__(self, *inputs: Any, call: Any = None, positive: bool = False, **attrs: Any) -> None:
        self.inputs, self.call, self.positive, self.attrs = inputs, call, positive, attrs
        self.tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, (tuple, list, np.ndarray))}

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with this sample's numbers and attributes filled in, so that it takes only the tensors."""

        def call(*tensors: Any) -> Any:
            given = dict(zip(self.tensors, tensors, strict=True))
            return function(*(given.get(i, x) for i, x in enumerate(self.inputs)), **self.attrs)

        return call

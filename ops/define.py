"""All that the definition of a built-in op is written with, in one import. core/op.py explains its fields.

An op is a class under `@primitive` or `@composite`, which hand what it defines to `register_op`. The class only keeps
an op's parts together. It has no instances, so its functions take no `self`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from minigrad.base import Meta, Shape, dtypes
from minigrad.core import Tensor, apply
from minigrad.core.backward import Context
from minigrad.ops.common import where, wide
from minigrad.plugins.ops import register_op

__all__ = ["Context", "IDS", "Meta", "Sample", "Shape", "Tensor", "apply", "register_op", "where", "wide"]

IDS = np.array([[2, 0], [2, 1]])  # for samples: row numbers, of which one repeats
Class = TypeVar("Class", bound=type)


def primitive(name: str, **traits: Any) -> Callable[[Class], Class]:
    """Register a class as an op. What the class defines, and `traits`, are the keywords of `register_op`."""

    def register(op: Class) -> Class:
        register_op(name, **traits, **{key: x for key, x in vars(op).items() if not key.startswith("_")})
        return op

    return register


# For an op whose forward is Tensor code. It computes in floats, unless it names its `dtypes`.
composite = functools.partial(primitive, composite=True, dtypes=dtypes.FLOATS)


def inputs_at(*positions: int) -> Callable[..., tuple[int, ...]]:
    """The `saves` of an op whose backward always reads just these inputs."""
    return lambda needs: positions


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

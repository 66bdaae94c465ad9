"""What the layers and losses that are plain Tensor code share. Each widens its inputs, and rounds once at the end."""

from minigrad.base import dtypes
from minigrad.core import Tensor, modes
from minigrad.ops.common import require_floating, wide


def floats(op: str, input: Tensor) -> Tensor:
    """`input`, which must be floating-point, in the type to compute in."""
    require_floating(op, input=input)
    return wide(input)


def precise_type(*inputs: Tensor) -> dtypes.DType:
    """The type of a loss or a norm of these inputs: under autocast, float32 for a 16-bit float."""
    dtype = dtypes.result_type(*inputs)
    return dtypes.widened(dtype) if inputs[0].device.type in dict(modes.autocast) else dtype


def returned(input: Tensor, result: Tensor, inplace: bool = False) -> Tensor:
    """`result` in the type of `input`, or written into it."""
    return input.copy_(result) if inplace else result if result.dtype is input.dtype else result.to(input.dtype)


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    """[C], ready to broadcast against x of shape [N, C, ...]."""
    return values.reshape(-1, *[1] * (x.ndim - 2))

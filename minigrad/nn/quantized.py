"""Linear layers whose weights are int8 or int4, made from float ones. PyTorch has no such functions or module."""

import math

from minigrad.autograd.grad_mode import no_grad
from minigrad.base import DType, dtypes
from minigrad.core import Tensor, apply
from minigrad.nn.module import Module
from minigrad.nn.parameter import Parameter
from minigrad.ops.common import checked_ids
from minigrad.ops.indexing import take_rows
from minigrad.ops.quantize import BITS, dequantize


@no_grad
def weight_quantize(w: Tensor, bits: int = 8, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """`qweight` and `scale` for a weight [out, in]. Each row has a scale, or each `group_size` inputs of a row."""
    return apply("weight_quantize", w, bits=bits, group_size=group_size)


def weight_only_linear(
    x: Tensor,
    qweight: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    """`linear` with the results of `weight_quantize`. They show `bits` and `group_size`, which are only checked."""
    if not (isinstance(x, Tensor) and x.dtype.is_floating_point):
        raise TypeError(f"weight_only_linear: x must be a floating-point tensor, got {getattr(x, 'meta', type(x))}")

    def computed(given: Tensor | None) -> Tensor | None:
        is_float = isinstance(given, Tensor) and given.dtype.is_floating_point
        return given.to(dtypes.widened(x.dtype)) if given is not None and is_float else given

    y = apply("weight_only_linear", computed(x), qweight, computed(scale), computed(bias))
    actual = {"bits": BITS[qweight.dtype], "group_size": x.shape[-1] // math.prod(scale.shape[1:])}
    for (name, value), given in zip(actual.items(), (bits, group_size), strict=True):
        if given not in (None, value):
            raise ValueError(f"weight_only_linear: these weights have {name} {value}, not {given!r}")
    return y.to(x.dtype)


class WeightOnlyLinear(Module):
    """Stands in for a `Linear` with this weight and bias. Its `qweight` and `scale` are buffers."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, bits: int = 8, group_size: int | None = None
    ) -> None:
        super().__init__()
        qweight, scale = weight_quantize(weight, bits, group_size)
        (self.out_features, self.in_features), self.bits = weight.shape, BITS[qweight.dtype]
        self.register_buffer("qweight", qweight)
        self.register_buffer("scale", scale)
        self.bias = None if bias is None else Parameter(bias.detach(), bias.requires_grad)

    def forward(self, input: Tensor) -> Tensor:
        return weight_only_linear(input, self.qweight, self.scale, self.bias)

    def rows(self, ids: Tensor, dtype: DType) -> Tensor:
        """These rows of the float weight, which is what an embedding gives."""
        ids = checked_ids(ids, self.out_features)
        return dequantize(take_rows(self.qweight, ids), take_rows(self.scale, ids), self.in_features).to(dtype)

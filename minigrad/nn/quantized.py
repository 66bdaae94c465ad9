"""Layers whose weights are int8 or int4, made from float ones."""

from __future__ import annotations

from minigrad.base.dtypes import DType
from minigrad.core.tensor import Tensor
from minigrad.nn.fused import weight_only_linear, weight_quantize
from minigrad.nn.module import Module
from minigrad.nn.parameter import Parameter
from minigrad.ops.common import checked_ids
from minigrad.ops.indexing import take_rows
from minigrad.ops.quantize import BITS, dequantize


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

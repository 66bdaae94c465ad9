"""Linear, embedding, dropout and reshaping, as functions and then as modules."""

import math
from collections.abc import Sequence
from typing import Any, Self

from minigrad.autograd.grad_mode import no_grad
from minigrad.base import DType, integers
from minigrad.core import Tensor, apply
from minigrad.nn import init
from minigrad.nn.module import Module
from minigrad.nn.parameter import Parameter
from minigrad.ops import matmul, random
from minigrad.ops.common import require_tensors
from minigrad.ops.functions import Where, zeros


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, for a weight of shape [out, in]."""
    return matmul.linear(input, weight, bias)


def _refuse_options(op: str, max_norm: float | None, scale_grad_by_freq: bool, sparse: bool) -> None:
    if max_norm is not None or scale_grad_by_freq or sparse:
        name = "sparse" if sparse else "scale_grad_by_freq" if scale_grad_by_freq else "max_norm"
        raise NotImplementedError(f"{op}: {name} is not supported")


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the ids in `input`. Row `padding_idx` gets no gradient."""
    _refuse_options("embedding", max_norm, scale_grad_by_freq, sparse)
    return apply("embedding", input, weight, padding_idx=padding_idx)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability p, and divide the rest by 1 - p so that the mean stays."""
    random.check_probability("dropout", p)
    if not (training and p):
        return input
    result = apply("dropout", input, random.next_key(input.device), p=p)
    return input.copy_(result) if inplace else result


class Linear(Module):
    """`linear` with a learned weight [out_features, in_features] and bias."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Where = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(zeros(out_features, in_features, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(zeros(out_features, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly between ±1 / sqrt(in_features)."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features > 0 else 0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Embedding(Module):
    """A table with a learned vector for each id. Calling it looks up a tensor of ids."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        _refuse_options("Embedding", max_norm, scale_grad_by_freq, sparse)
        shape = num_embeddings, embedding_dim
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"Embedding: padding_idx {padding_idx} is not one of the {num_embeddings} rows")
        if _weight is not None and _weight.shape != shape:
            raise ValueError(f"Embedding: the weight must have shape {shape}, got {_weight.shape}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.weight = Parameter(zeros(shape, device=device, dtype=dtype) if _weight is None else _weight, not _freeze)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """An Embedding whose table is `embeddings`. With `freeze`, it is not trained."""
        require_tensors("from_pretrained", embeddings=embeddings)
        if embeddings.ndim != 2:
            raise ValueError(f"from_pretrained: embeddings must be [count, width], got shape {embeddings.shape}")
        count, width = embeddings.shape
        return cls(count, width, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, embeddings, freeze)

    @no_grad
    def reset_parameters(self) -> None:
        """Draw the table from a standard normal distribution, with zeros in the row `padding_idx`."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)


class Dropout(Module):
    """`dropout` as a layer. After `eval()` it returns its input."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        random.check_probability("Dropout", p)
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`. By default it keeps the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits the axis `dim` into axes of these sizes."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, integers("Unflatten", [unflattened_size])

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


class Identity(Module):
    """Returns its input. It ignores the constructor's arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input

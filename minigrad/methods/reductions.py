"""The methods that work along axes. `dim` names one axis or several, and None means all of them.

A reduction op keeps the reduced axes with size 1. The method drops them, unless `keepdim` is set.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.base import Dims, DType, accepts_axis, dtypes, integers, wrap_dim
from minigrad.base.meta import is_no_axis, merged, wrap_dims
from minigrad.core import Tensor, apply
from minigrad.methods.publish import extends_tensor, named


class ValuesIndices(NamedTuple):
    """Some elements, and their positions along an axis."""

    values: Tensor
    indices: Tensor


def _reduce(op: str, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    shape = x.meta.shape
    dims = wrap_dims(op, dim, len(shape))
    result = apply(op, x, dims=dims)
    if keepdim:
        return result
    return apply("reshape", result, shape=tuple([size for d, size in enumerate(shape) if d not in dims]))


def _plain(op: str, doc: str) -> Callable[..., Tensor]:
    def method(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return _reduce(op, self, dim, keepdim)

    return accepts_axis(named(method, op, doc))


def _picked(x: Tensor, indices: Tensor, dim: int, keepdim: bool) -> ValuesIndices:
    values = x.gather(dim, indices)
    return ValuesIndices(values, indices) if keepdim else ValuesIndices(values.squeeze(dim), indices.squeeze(dim))


@extends_tensor
class Reductions:
    # `sum` and `mean` are called so often that they take NumPy's names themselves, and save the call of a wrapper.

    def sum(
        x: Tensor, dim: Any = None, keepdim: Any = False, *, dtype: Any = None, axis: Any = None, keepdims: Any = None
    ) -> Tensor:
        """The sum along `dim`. Integers and bools add up as int64, unless a `dtype` is given."""
        if axis is not None or keepdims is not None:
            dim, keepdim = merged("sum", dim, axis, keepdim, keepdims)
        if dtype is None:
            return _reduce("sum", x, dim, keepdim)
        return _reduce("sum", x.to(dtype), dim, keepdim).to(dtype)

    def mean(
        x: Tensor, dim: Any = None, keepdim: Any = False, *, dtype: Any = None, axis: Any = None, keepdims: Any = None
    ) -> Tensor:
        """The average along `dim`."""
        if axis is not None or keepdims is not None:
            dim, keepdim = merged("mean", dim, axis, keepdim, keepdims)
        return _reduce("mean", x if dtype is None else x.to(dtype), dim, keepdim)

    amax = _plain("amax", "The largest element along `dim`. Ties share the gradient.")
    amin = _plain("amin", "The smallest element along `dim`. Ties share the gradient.")
    argmax = _plain("argmax", "The first position of the largest element along `dim`, or in the flattened tensor.")
    argmin = _plain("argmin", "The first position of the smallest element along `dim`, or in the flattened tensor.")

    @accepts_axis
    def any(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Whether some element along `dim` is not zero."""
        found = self.bool().clone() if is_no_axis(dim) else self.bool().sum(dim, keepdim) > 0
        return found.byte() if self.dtype is dtypes.uint8 else found

    @accepts_axis
    def all(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Whether no element along `dim` is zero."""
        found = ~(~self.bool()).any(dim, keepdim)
        return found.byte() if self.dtype is dtypes.uint8 else found

    @accepts_axis
    def max(self: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        """The largest element; along `dim`, values and indices; with a tensor, the elementwise maximum."""
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        return self.amax(None, keepdim) if dim is None else _picked(self, self.argmax(dim, True), dim, keepdim)

    @accepts_axis
    def min(self: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        """The smallest element; along `dim`, values and indices; with a tensor, the elementwise minimum."""
        if isinstance(dim, Tensor):
            return self.minimum(dim)
        return self.amin(None, keepdim) if dim is None else _picked(self, self.argmin(dim, True), dim, keepdim)

    @accepts_axis
    def topk(self: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesIndices:
        """The k largest (or smallest) along `dim`. Ties go to the lower index; NaN is above infinity."""
        k, dim = integers("topk", (k, dim))
        return ValuesIndices(*apply("topk", self, k=k, dim=wrap_dim("topk", dim, self.ndim), largest=bool(largest)))

    @accepts_axis
    def softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
        """exp(x), scaled so that it sums to 1 along `dim`."""
        return apply("softmax", self.to(dtype), dim=wrap_dim("softmax", dim, self.ndim))

    @accepts_axis
    def log_softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
        """The logarithm of `softmax`, which stays finite where `softmax` rounds to 0."""
        return apply("log_softmax", self.to(dtype), dim=wrap_dim("log_softmax", dim, self.ndim))

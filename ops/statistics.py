"""Derived reductions: running sums and products, variance, norms and log-sum-exp. Each rounds once, at the end."""

import math
from collections.abc import Callable
from typing import Any

from minigrad.base import Dims, DType, dtypes, integers, wrap_dim
from minigrad.base.meta import wrap_dims
from minigrad.core import Tensor, modes
from minigrad.methods.publish import derived
from minigrad.ops.arrange import pad
from minigrad.ops.common import accumulator, floating, require_floating, where, wide
from minigrad.ops.views import cat


def _rounded(result: Tensor, x: Tensor, dtype: DType | None = None) -> Tensor:
    """To the dtype asked for. Else as `sum` does: back to a 16-bit type, except under autocast."""
    if dtype is None and x.dtype in dtypes.FLOATS16 and x.device.type not in dict(modes.autocast):
        dtype = x.dtype
    return result.to(dtype)


def _scan(op: str, x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """After each round an element covers twice as many of those before it, so log2(n) rounds cover them all."""
    dim, reach = wrap_dim(op, dim, x.ndim), 1
    while x.ndim and (rest := x.shape[dim] - reach) > 0:
        done, others = x.split([reach, rest], dim)
        x, reach = cat([done, combine(x.narrow(dim, 0, rest), others)], dim), 2 * reach
    return x


@derived(in_place=True)
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sums along `dim`."""
    return _rounded(_scan("cumsum", accumulator(input.to(dtype)), dim, Tensor.add), input, dtype)


@derived()
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running products along `dim`."""
    return _rounded(_scan("cumprod", accumulator(input.to(dtype)), dim, Tensor.mul), input, dtype)


@derived()
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product along `dim`. It multiplies halves and never divides, so the gradient is right at zeros."""
    x, dims = accumulator(input.to(dtype)), wrap_dims("prod", dim, input.ndim)
    x = x.flatten() if dim is None or not x.ndim else x.movedim(dim, -1)
    while (size := x.shape[-1]) != 1:
        x = pad(x, (0, size % 2 if size else 2), value=1)
        x = Tensor.mul(*x.chunk(2, -1))
    shape = [1 if d in dims else size for d, size in enumerate(input.shape) if keepdim or d not in dims]
    return _rounded(x.reshape(shape), input, dtype)


def _root(x: Tensor, degree: float = 2) -> Tensor:
    """Its slope at 0 is infinite, and is taken as 0, as in PyTorch."""
    return where(x == 0, 0, where(x == 0, 1, x) ** (1 / degree))


def _variance(op: str, x: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: float | None) -> Tensor:
    require_floating(op, input=x)
    if isinstance(dim, bool):  # x.var(False)
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise TypeError(f"{op}: got both unbiased and correction")
    dims, x = wrap_dims(op, dim, x.ndim), wide(x)
    freedom = max(math.prod(x.shape[d] for d in dims) - correction, 0)
    return (x - x.mean(dims, True)).square().sum(dims, keepdim) / freedom


@derived()
def var(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    """The variance along `dim`. The sum of squares is divided by n - `correction`, which is 1 by default."""
    return _variance("var", input, dim, unbiased, keepdim, correction).to(input.dtype)


@derived()
def std(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    """The standard deviation: the square root of `var`."""
    return _root(_variance("std", input, dim, unbiased, keepdim, correction)).to(input.dtype)


@derived(method=False)
def var_mean(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Tensor, Tensor]:
    """Both `var` and `mean`."""
    variance = var(input, dim, unbiased, keepdim, correction=correction)
    return variance, input.mean(None if isinstance(dim, bool) else dim, keepdim)


@derived()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(Σ exp(x)) along `dim`. The largest element is taken out first, so that no `exp` overflows."""
    x = wide(floating(input))
    if not x.numel():
        return _rounded(x.sum(dim, keepdim).log(), input)
    peak = x.detach().amax(dim, True)
    peak = where(peak.isfinite(), peak, 0)
    total = (x - peak).exp().sum(dim, keepdim)
    return _rounded(total.log() + peak.reshape(total.shape), input)


@derived(function=False, method=False)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """(Σ |x|^ord)^(1/ord). Order 0 counts the nonzero elements, and ±inf gives the largest or smallest size."""
    require_floating("norm", input=x.meta.with_dtype(dtypes.checked("norm", dtype or x.dtype)))
    if not isinstance(ord, (int, float)):
        raise ValueError(f"norm: the order of a vector norm must be a number, got {ord!r}")
    h = wide(x.to(dtype))
    if ord == 2:
        result = _root(h.square().sum(dim, keepdim))
    elif ord in (0, 1):
        result = (h if ord else h.sign()).abs().sum(dim, keepdim)
    elif math.isinf(ord):
        result = h.abs().amax(dim, keepdim) if ord > 0 else h.abs().amin(dim, keepdim)
    else:
        result = _root((h.abs() ** ord).sum(dim, keepdim), ord)
    return _rounded(result, x, dtype)


@derived()
def norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The norm of order `p` of the elements along `dim`, taken as one vector."""
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@derived(function=False, method=False)
def linalg_norm(
    input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """A vector norm over one axis, and a matrix norm over two: "fro", ±1 (column sums) or ±inf (row sums)."""
    dims = tuple(range(input.ndim)) if dim is None else integers("norm", [dim])
    if ord is None or len(dims) == 1 or (ord == "fro" and len(dims) == 2):
        return vector_norm(input, 2 if ord is None or len(dims) == 2 else ord, dim, keepdim, dtype=dtype)
    if len(dims) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f"norm: order {ord!r} over {len(dims)} axes is not supported; see linalg.vector_norm")
    sums = vector_norm(input, 1, dims[0] if abs(ord) == 1 else dims[1], True, dtype=dtype)
    return sums.amax(dims, keepdim) if ord > 0 else sums.amin(dims, keepdim)


@derived()
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements along `dim` are not zero."""
    return input.bool().sum(dim)

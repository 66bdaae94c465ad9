"""Derived functions that pick, place and sort elements. The row ops of indexing.py and `topk` do the work."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from minigrad.base import Shape, broadcast_shapes, dtypes, replaced, wrap_dim
from minigrad.core import modes
from minigrad.methods.indexing import row_numbers
from minigrad.methods.publish import add_method, derived, in_place_form
from minigrad.methods.reductions import ValuesIndices
from minigrad.methods.writes import filler
from minigrad.ops.arrange import pad
from minigrad.ops.common import checked_ids, factor_for, positions, require_ids, require_same_dtype, zeros
from minigrad.ops.define import Tensor, apply, where
from minigrad.ops.indexing import add_rows, added, flat_ids, put_rows, take_rows


def _added(table: Tensor, ids: Tensor, rows: Tensor, alpha: float = 1) -> Tensor:
    """`table`, with each of `rows` added at its id."""
    return apply("index_add", table, ids, rows) if alpha == 1 else added(table, ids, rows, alpha)


# Whole slices along an axis. The axis moves to the front, where its slices are rows.


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return x if source == destination else x.movedim(source, destination)


def _vector_of_ids(op: str, x: Tensor, index: Tensor) -> Tensor:
    require_ids(op, index=index)
    if index.ndim > 1 or not x.ndim:
        raise ValueError(f"{op}: expected a tensor with axes and a vector of indices, got {x.shape} and {index.shape}")
    return (index if index.ndim else index.flatten()).to(x.device)


def _as_rows(op: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (shape, dtype, _), ids = x.meta, _vector_of_ids(op, x, index)
    dim = wrap_dim(op, dim, len(shape))
    if not isinstance(source, Tensor) or source.dtype is not dtype:
        raise TypeError(f"{op}: the source must be a {dtype} tensor, got {getattr(source, 'dtype', source)}")
    if source.meta.shape != (expected := replaced(shape, dim, len(ids))):
        raise ValueError(f"{op}: the source must have shape {expected}, got {source.shape}")
    return _moved(x, dim, 0), checked_ids(ids, shape[dim]), _moved(source, dim, 0)


@derived()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` at the positions in the vector `index`."""
    ids = checked_ids(_vector_of_ids("index_select", input, index), input.size(dim))
    return _moved(take_rows(_moved(input, dim, 0), ids), 0, dim)


@derived()
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """`input`, with slice `i` of `source` added to slice `index[i]` along `dim`."""
    alpha = factor_for("index_add", input.dtype, alpha)
    return _moved(_added(*_as_rows("index_add", input, dim, index, source), alpha), 0, dim)


_index_add_to_copy = in_place_form(index_add)
_SLOW_TO_COPY = {"cpu": 1 << 22, "cuda": 1 << 28}  # bytes: copying these takes longer than sorting the indices


@add_method
@functools.wraps(_index_add_to_copy)
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    is_large = input.meta.nbytes >= _SLOW_TO_COPY.get(input.device.type, math.inf) and not modes.interceptors
    is_few = is_large and isinstance(source, Tensor) and 0 < 16 * source.numel() <= input.numel()
    if not is_few or (modes.grad and (input.requires_grad or source.requires_grad)):
        return _index_add_to_copy(input, dim, index, source, alpha=alpha)
    # Add to a table of only the slices that change, and assign that, which happens in place.
    distinct, places = unique(_as_rows("index_add", input, dim, index, source)[1], return_inverse=True)
    key = (slice(None),) * wrap_dim("index_add", dim, input.ndim) + (distinct,)
    input[key] = input[key].index_add(dim, places, source, alpha=alpha)
    return input


@derived(in_place=True)
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`input`, with slice `index[i]` along `dim` replaced by slice `i` of `source`."""
    return _moved(put_rows(*_as_rows("index_copy", input, dim, index, source)), 0, dim)


@derived(in_place=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """`input`, with `value` in the slices at `index` along `dim`."""
    ids, size = _vector_of_ids("index_fill", input, index), input.size(dim)
    chosen = put_rows(ids.new_zeros(size).bool(), row_numbers(ids, size), ids.new_ones(len(ids)).bool())
    mask = chosen.reshape(replaced((1,) * input.ndim, wrap_dim("index_fill", dim, input.ndim), size))
    return where(mask, filler("index_fill", input, value), input)  # so a repeated index counts once in the gradient


# Single elements. The tensor is flattened, and its elements are rows.


@derived()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other axes broadcast."""
    require_ids("take_along_dim", indices=indices)
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    if input.ndim != indices.ndim:
        raise ValueError(f"take_along_dim: ranks must match, got shapes {input.shape} and {indices.shape}")
    dim = wrap_dim("take_along_dim", dim, input.ndim)
    common = broadcast_shapes("take_along_dim", replaced(input.shape, dim, 1), replaced(indices.shape, dim, 1))
    shape = replaced(common, dim, -1)
    return input.expand(shape).gather(dim, row_numbers(indices, input.size(dim)).expand(shape))


@derived()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where `mask` holds. Its length depends on the data, so a compiled function pauses."""
    if not isinstance(mask, Tensor) or mask.dtype is not dtypes.bool_:
        raise TypeError(f"masked_select: the mask must be a bool tensor, got {getattr(mask, 'dtype', mask)}")
    shape = broadcast_shapes("masked_select", input.shape, mask.shape)
    return input.expand(shape).flatten()[mask.expand(shape).flatten()]


def _fits(inner: Shape, outer: Shape, but: int | None = None) -> bool:
    return len(inner) == len(outer) and all(d == but or inner[d] <= outer[d] for d in range(len(inner)))


def _as_elements(op: str, x: Tensor, dim: int, index: Tensor, source: Any) -> tuple[Tensor, Tensor, Tensor]:
    require_ids(op, index=index)
    index = index if index.ndim else index.unsqueeze(0)  # a 0-d tensor counts as one element
    x = x if x.ndim else x.unsqueeze(0)
    source = source if isinstance(source, Tensor) else filler(op, x, source).expand(index.shape)
    source = source if source.ndim else source.unsqueeze(0)
    require_same_dtype(op, x.meta, source.meta)
    dim = wrap_dim(op, dim, x.ndim)
    if not _fits(index.shape, x.shape, but=dim) or not _fits(index.shape, source.shape):
        raise ValueError(f"{op}: an index of shape {index.shape} does not fit {x.shape} and a source {source.shape}")
    return x.flatten(), flat_ids(index, x.shape, dim), source[tuple(map(slice, index.shape))]


@derived(in_place=True)
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """The inverse of `gather`. Where an index repeats, one of its elements wins."""
    if (src is None) == (value is None):
        raise TypeError("scatter: expected either src or value")
    if reduce not in (None, "add"):
        raise ValueError(f"scatter: reduce must be None or 'add', got {reduce!r}")
    place = _added if reduce else put_rows
    return place(*_as_elements("scatter", input, dim, index, value if src is None else src)).reshape(input.shape)


@derived(in_place=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter`, but it adds. Where an index repeats, all of its elements count."""
    return _added(*_as_elements("scatter_add", input, dim, index, src)).reshape(input.shape)


@derived(in_place=True)
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`input[indices] = values`; with `accumulate`, a `+=` in which repeated indices all count."""
    if not isinstance(indices, (tuple, list)) or not isinstance(values, Tensor):
        raise TypeError("index_put: expected a tuple of index tensors, and a tensor of values")
    if not accumulate:
        result = input.clone()
        result[tuple(indices)] = values
        return result
    ids = positions((input.numel(),), 0, input.device).reshape(input.shape)[tuple(indices)]
    return _added(input.flatten(), ids, values.to(input).expand(ids.shape)).reshape(input.shape)


# Sorting and counting


@derived()
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> ValuesIndices:
    """The elements in order along `dim`, and their positions. It is always stable. NaN is above infinity."""
    keys = input.byte() if input.dtype is dtypes.bool_ else input
    values, indices = keys.topk(input.size(dim) if input.ndim else 1, dim, largest=descending)
    return ValuesIndices(values.to(input.dtype), indices)


@derived()
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that would sort the elements along `dim`."""
    return sort(input.detach(), dim, descending).indices


@derived()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each number occurs. The largest decides the shape, so a compiled function pauses here."""
    require_ids("bincount", input=input)
    if input.ndim != 1 or minlength < 0 or (weights is not None and weights.shape != input.shape):
        expected = "a vector, weights like it, and a minlength of 0 or more"
        raise ValueError(f"bincount: expected {expected}, got {input.meta}")
    count = max(int(input.amax()) + 1 if len(input) else 0, minlength)
    if weights is None:
        weights = input.new_ones(input.shape, dtype=dtypes.int64)
    elif weights.dtype is not dtypes.float32:
        weights = weights.double()
    return add_rows(weights, checked_ids(input, count), count=count)


@derived()
def unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: None = None
) -> Any:
    """The distinct elements, in order. Their number decides the shape, so a compiled function pauses here."""
    if dim is not None:
        raise TypeError("unique: dim is not supported")
    values, order = sort(input.detach().flatten())
    is_new = pad(values[1:] != values[:-1], (min(len(values), 1), 0), value=True)
    group = is_new.cumsum(0) - 1
    extras = [put_rows(zeros(group.meta), order, group).reshape(input.shape)] if return_inverse else []
    extras += [bincount(group)] if return_counts else []
    return (values[is_new], *extras) if extras else values[is_new]

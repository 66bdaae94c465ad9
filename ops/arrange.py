"""Derived functions that rearrange or repeat elements: views, `cat` and `where` do the work."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.base import Dims, dtypes, integers, replaced, wrap_dim
from minigrad.core import Tensor
from minigrad.memory.copying import from_data
from minigrad.methods.publish import derived, public
from minigrad.methods.writes import filler
from minigrad.ops.common import checked_ids, positions, require_ids, where
from minigrad.ops.views import cat, tensor_list


@derived(function=False, method=False)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds a (before, after) pair for each axis, from the last one backwards. A negative amount crops."""
    amounts, x = integers("pad", [pad]), input
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ValueError(f"pad: expected a pair of amounts for at most {x.ndim} axes, got {amounts}")
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise ValueError(f"pad: mode must be 'constant', 'reflect', 'replicate' or 'circular', got {mode!r}")
    if mode != "constant" and value:
        raise ValueError(f"pad: mode {mode!r} takes no value, got {value}")
    for dim, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
        start, length = max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0)
        if length < 0:
            raise ValueError(f"pad: {before} and {after} crop more than axis {dim} of shape {input.shape} holds")
        kept = x.narrow(dim, start, length)
        source = kept if mode == "circular" else x
        left = [_border(source, dim, before, mode, value, at_end=False)] if before > 0 else []
        right = [_border(source, dim, after, mode, value, at_end=True)] if after > 0 else []
        x = cat([*left, kept, *right], dim)
    return x


def _border(x: Tensor, dim: int, width: int, mode: str, value: float | None, *, at_end: bool) -> Tensor:
    size, shape = x.shape[dim], replaced(x.shape, dim, width)
    if mode == "constant":
        return filler("pad", x, 0 if value is None else value).expand(shape)
    if size < {"replicate": 1, "circular": width, "reflect": width + 1}[mode]:
        raise ValueError(f"pad: axis {dim} of shape {x.shape} is too short to pad by {width} in mode {mode!r}")
    if mode == "replicate":
        return x.narrow(dim, size - 1 if at_end else 0, 1).expand(shape)
    if mode == "circular":
        return x.narrow(dim, 0 if at_end else size - width, width)
    return x.narrow(dim, size - 1 - width if at_end else 1, width).flip(dim)


@derived(function=False, method=False)
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """int64, with a new last axis. Without `num_classes` the data decides the shape, so a compiled call pauses."""
    require_ids("one_hot", tensor=tensor)
    (count,) = integers("one_hot", [num_classes])
    if count == -1 and tensor.numel():
        count = max(int(tensor.amax()), 0) + 1
    if count < 1:
        raise ValueError(f"one_hot: num_classes must be positive, or -1 for a tensor that is not empty, got {count}")
    return (checked_ids(tensor, count).unsqueeze(-1) == positions((count,), 0, tensor.device)).long()


@derived(function=False)
def repeat(input: Tensor, *repeats: Any) -> Tensor:
    """Copies of the whole tensor, so many along each axis. Extra counts add leading axes."""
    counts = integers("repeat", repeats)
    if len(counts) < input.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeat: expected a count of 0 or more for each axis of {input.shape}, got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spread = input.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


@derived()
def tile(input: Tensor, *counts: Any, dims: Sequence[int] = ()) -> Tensor:
    """`repeat`, with 1 for the leading axes that have no count."""
    counts = integers("tile", counts or dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


@derived()
def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """Shift the elements along `dims`, or along the flattened tensor. Those that pass the end come back in front."""
    if dims is None or not input.ndim:
        return roll(input.flatten(), shifts, 0).reshape(input.shape)
    steps, axes, x = integers("roll", [shifts]), integers("roll", [dims]), input
    if len(steps) != len(axes):
        raise ValueError(f"roll: expected a shift for each axis, got shifts {steps} and dims {axes}")
    for step, dim in zip(steps, axes, strict=True):
        cut = -step % max(x.size(dim), 1)
        x = cat(x.split([cut, x.size(dim) - cut], dim)[::-1], dim)
    return x


def _diagonal_numbers(op: str, x: Tensor) -> Tensor:
    """Column minus row: 0 on the main diagonal, and positive above it."""
    if x.ndim < 2:
        raise ValueError(f"{op}: expected at least two axes, got shape {x.shape}")
    return positions(x.shape[-2:], 1, x.device) - positions(x.shape[-2:], 0, x.device)


@derived(in_place=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The lower triangle of the last two axes, with zeros above it. A positive `diagonal` keeps more."""
    return where(_diagonal_numbers("tril", input) <= integers("tril", [diagonal])[0], input, False)


@derived(in_place=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The upper triangle of the last two axes, with zeros below it. A positive `diagonal` keeps less."""
    return where(_diagonal_numbers("triu", input) >= integers("triu", [diagonal])[0], input, False)


@derived()
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix from its diagonal, or a diagonal from its matrix."""
    if input.ndim == 2:
        x = input[max(-diagonal, 0) :, max(diagonal, 0) :]
        return x.flatten()[:: x.shape[1] + 1][: min(x.shape)]  # in row-major order, a diagonal is a slice with a step
    if input.ndim != 1:
        raise ValueError(f"diag: expected one or two axes, got shape {input.shape}")
    columns = pad(input, (max(diagonal, 0), max(-diagonal, 0)))
    square = columns.expand(len(columns), -1)
    return where(_diagonal_numbers("diag", square) == diagonal, square, False)


@derived()
def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None) -> Tensor:
    """Each element `repeats` times in a row. A tensor of counts decides the shape, so a compiled call pauses."""
    x, dim = (input.flatten(), 0) if dim is None else (input, wrap_dim("repeat_interleave", dim, input.ndim))
    size = x.size(dim)
    if isinstance(repeats, Tensor):
        require_ids("repeat_interleave", repeats=repeats)
        counts = repeats._host("a shape that depends on data (repeat_interleave)")
    else:
        counts = np.array(integers("repeat_interleave", [[repeats]]))
    if counts.shape not in ((), (1,), (size,)) or (counts < 0).any():
        raise ValueError(f"repeat_interleave: expected one count of 0 or more, or {size} of them, got {repeats}")
    if counts.size == 1:
        result = x.unsqueeze(dim + 1).expand(replaced(x.shape, dim, size, counts.item())).flatten(dim, dim + 1)
    else:
        result = x.index_select(dim, from_data(np.repeat(np.arange(size), counts), dtypes.int64, x.device))
    if output_size not in (None, result.shape[dim]):
        raise ValueError(f"repeat_interleave: output_size is {output_size}, but the counts give {result.shape[dim]}")
    return result


@public
def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector, expanded along the axes of all the others. "xy" swaps the first two axes."""
    vectors = tensor_list("meshgrid", tensors[0] if tensors and not isinstance(tensors[0], Tensor) else tensors)
    if indexing not in ("ij", "xy") or any(vector.ndim > 1 for vector in vectors):
        raise ValueError(f"meshgrid: expected vectors, and indexing 'ij' or 'xy', got {indexing!r}")
    shape = tuple(vector.numel() for vector in vectors)
    grids = [x.reshape(replaced((1,) * len(shape), d, shape[d])).expand(shape) for d, x in enumerate(vectors)]
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(shape) > 1 else grid for grid in grids)

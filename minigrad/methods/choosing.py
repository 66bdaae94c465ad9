"""The methods that choose among elements: by bounds, by a mask or by position."""

import math
from typing import Any

import numpy as np

from minigrad.base import accepts_axis, dtypes, wrap_dim
from minigrad.core import Tensor, apply
from minigrad.memory import layouts
from minigrad.memory.copying import from_data
from minigrad.methods import bounds
from minigrad.methods.publish import extends_tensor, in_place_form
from minigrad.methods.writes import filler
from minigrad.plugins.tracing import SHAPE_FROM_DATA


@extends_tensor
class Choosing:
    def clip(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
        """Each element, moved into [min, max]. A bound is a number, a tensor or None."""
        return apply("clip", self, min, max)

    def clamp_min(self: Tensor, min: Any) -> Tensor:
        """`clip` with only a lower bound."""
        return self.clip(min=min)

    def clamp_max(self: Tensor, max: Any) -> Tensor:
        """`clip` with only an upper bound."""
        return self.clip(max=max)

    def where(self: Tensor, condition: Tensor, other: Any) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        return apply("where", condition, self, other)

    def masked_fill(self: Tensor, mask: Tensor, value: Any) -> Tensor:
        """A copy with `value` where `mask` holds."""
        return layouts.row_major(apply("where", mask, filler("masked_fill", self, value), self))

    clamp = clip
    clip_ = clamp_ = in_place_form(clip)
    clamp_min_, clamp_max_ = in_place_form(clamp_min), in_place_form(clamp_max)
    masked_fill_ = in_place_form(masked_fill)

    def isnan(self: Tensor) -> Tensor:
        """A mask of the NaNs."""
        return self.ne(self)

    def isfinite(self: Tensor) -> Tensor:
        """A mask of the elements that are neither infinite nor NaN."""
        if self.dtype.is_complex:
            return self.real.isfinite() & self.imag.isfinite()
        return (self > -math.inf) & (self < math.inf) if self.dtype.is_floating_point else self.eq(self)

    @accepts_axis
    def gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """The elements at the positions `index` along `dim`. For `dim=1`, `y[i, j]` is `x[i, index[i, j]]`."""
        return apply("gather", self, index, dim=wrap_dim("gather", dim, self.ndim))

    def nonzero(self: Tensor, *, as_tuple: bool = False) -> Any:
        """The positions of the nonzero elements. Its shape depends on the data, so a compiled function pauses here."""
        if bounds.has_arrays(self) and (as_tuple or self.ndim):
            found = bounds.nonzero(self.bool())
            return found if as_tuple else apply("cat", *[apply("reshape", x, shape=(len(x), 1)) for x in found], dim=1)
        mask = self.bool()._host(SHAPE_FROM_DATA)
        if as_tuple:
            return tuple(from_data(found, dtypes.int64, self.device) for found in np.atleast_1d(mask).nonzero())
        return from_data(np.argwhere(mask), dtypes.int64, self.device)

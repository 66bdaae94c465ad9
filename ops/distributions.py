"""Derived distributions. Each transforms the uniform draws of random.py, so none reads data and all of them trace."""

import math
from typing import Any

from minigrad.autograd.nodes import scoped
from minigrad.base import Meta, dtypes, integers
from minigrad.core import Tensor
from minigrad.methods.publish import add_method, derived
from minigrad.ops.common import flat_in, require_all, require_floating, where, wide, zeros
from minigrad.ops.random import Generator, next_key, uniform


def unit(meta: Meta, generator: Generator | None) -> Tensor:
    """float32 in [0, 1), with the shape and device of `meta`."""
    return uniform(next_key(meta.device, generator), meta.shape)


def bits(meta: Meta, generator: Generator | None) -> Tensor:
    """int64 in [0, 2^48)."""
    return (unit(meta, generator) * 2**24).long() * 2**24 + (unit(meta, generator) * 2**24).long()


def gaussian(meta: Meta, generator: Generator | None) -> Tensor:
    """Standard normal, by the Box-Muller transform. 16-bit floats are left as float32."""
    dtype = dtypes.widened(meta.dtype)
    radius = (-2 * (1 - unit(meta, generator).to(dtype)).log()).sqrt()
    return radius * (math.tau * unit(meta, generator).to(dtype)).cos()


def _exponential(meta: Meta, generator: Generator | None) -> Tensor:
    """float32, never 0 or infinite. Small values decide a race among many, so they get more than 24 bits."""
    fine = (bits(meta, generator).float() + 0.5) * 2**-48
    return -(-fine.minimum(1 - 2**-24)).log1p()


@add_method
@scoped
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill this tensor with draws from a normal distribution."""
    require_floating("normal_", input=self)
    if not std >= 0:
        raise ValueError(f"normal_: std must not be negative, got {std}")
    return self.copy_((gaussian(self.meta, generator) * std + mean).to(self.dtype))


@add_method
@scoped
def uniform_(self: Tensor, a: float = 0, b: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill this tensor with uniform draws from [a, b)."""
    require_floating("uniform_", input=self)
    if not a <= b:
        raise ValueError(f"uniform_: the lower bound must not exceed the upper, got {a} and {b}")
    values = (unit(self.meta, generator).to(dtypes.widened(self.dtype)) * (b - a) + a).to(self.dtype)
    return self.copy_(where(values == b, a, values))  # rounding can reach the bound


@add_method
@scoped
def exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill this tensor with draws from the exponential distribution whose mean is 1 / `lambd`."""
    require_floating("exponential_", input=self)
    if not lambd > 0:
        raise ValueError(f"exponential_: lambd must be positive, got {lambd}")
    values = _exponential(self.meta, generator) / lambd
    if self.dtype is dtypes.float16:  # in which the smallest draws would round to 0
        values = values.maximum(2**-24)
    return self.copy_(values.to(self.dtype))


@add_method
def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Set each element to 1 with probability `p`, and else to 0."""
    return self.copy_(bernoulli(self, p, generator=generator))


@derived()
def bernoulli(input: Tensor, p: Any = None, *, generator: Generator | None = None) -> Tensor:
    """1 with probability `p`, and else 0, in the dtype of `input`. Without `p`, `input` holds the probabilities."""
    chance, message = input if p is None else p, "bernoulli: probabilities must be between 0 and 1"
    if not isinstance(chance, Tensor):
        if not 0 <= chance <= 1:
            raise ValueError(f"{message}, got {chance}")
        return (unit(input.meta, generator) < chance).to(input.dtype)
    require_floating("bernoulli", p=chance)
    chance = chance.to(input.device).expand(input.shape)
    drawn = require_all((chance >= 0) & (chance <= 1), (unit(input.meta, generator) < chance).to(input.dtype), message)
    return flat_in(drawn, input) if p is None else drawn


@derived()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Positions along the last axis, each drawn in proportion to its weight."""
    require_floating("multinomial", input=input)
    if input.ndim not in (1, 2) or not input.shape[-1]:
        raise ValueError(f"multinomial: expected one row of weights or several, got shape {input.shape}")
    (count,), weights = integers("multinomial", [num_samples]), wide(input.detach())
    if count < 1 or (count > input.shape[-1] and not replacement):
        raise ValueError(f"multinomial: cannot draw {count} of {input.shape[-1]} with replacement={replacement}")
    shares = weights / weights.amax(-1, True)  # NaN in a row of zeros, and beside an infinity
    if replacement and count > 1:
        drawn = _by_running_total(shares, count, generator)
    else:  # a race: each position arrives after an exponential time, sooner for a larger weight
        speed = shares / _exponential(input.meta, generator)
        drawn = speed.argmax(-1, True) if count == 1 else speed.topk(count).indices
    message = "multinomial: weights must be finite and not negative, and a row's must not all be 0"
    return require_all((weights >= 0) & (shares >= 0), drawn, message)


def _by_running_total(shares: Tensor, count: int, generator: Generator | None) -> Tensor:
    """Bisect for where the running total passes a random number. In integers, a weight of 0 is never chosen."""
    size = shares.shape[-1]
    totals = (shares * (2**60 // size)).long().cumsum(-1)
    found = zeros(totals.meta.with_shape((*shares.shape[:-1], count)))
    last = totals[..., -1:]
    targets = _scaled(bits(found.meta, generator), last)
    for bit in reversed(range((size - 1).bit_length())):
        probe = (found + 2**bit).minimum(size - 1)
        found = where(totals.gather(-1, probe - 1) <= targets, probe, found)
    return found


def _scaled(fraction: Tensor, total: Tensor) -> Tensor:
    """About `fraction * total / 2^48`, and below `total`, in 24-bit pieces so that nothing overflows."""
    high, low = fraction // 2**24, fraction % 2**24
    return total // 2**24 * high + total // 2**24 * low // 2**24 + total % 2**24 * high // 2**24

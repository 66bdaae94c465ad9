"""Counter-based random numbers, and dropout.

A counter, held in a 0-d tensor, starts from the seed and goes up by one for each draw. The draw's key is a
hash of it, and an element is a hash of the key and its position. So eager and compiled code, on every
device, get the same bits, and dropout fuses.
"""

from __future__ import annotations

import operator
import os
import threading
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.core import Device, Observer, intercepting
from minigrad.memory.copying import from_data
from minigrad.memory.readers import outside_plans
from minigrad.methods.publish import public
from minigrad.ops.common import require_floating, where, wide
from minigrad.ops.define import IDS, Context, Meta, Sample, Shape, Tensor, apply, composite, inputs_at, primitive
from minigrad.ops.elementwise import broadcast_meta
from minigrad.plugins import get_device, tracing, untraced

_KEY = np.array(-(7**21))  # for the samples


def _scramble(x: Any) -> Any:
    """A 32-bit mix, with the multipliers that Chris Wellons's hash prospector found."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))


@primitive("draw_key", kind="elementwise", expression="mg_draw_key({0})", dtypes=[dtypes.int64], samples=[Sample(_KEY)])
class DrawKey:
    def infer_meta(counter: Meta) -> Meta:
        if counter.dtype is not dtypes.int64:
            raise TypeError(f"draw_key: the counter must be int64, got {counter}")
        return counter

    def forward(xp: Any, counter: Any) -> Any:
        """Keep in step with mg_draw_key in devices/scalar.h."""
        low = _scramble(counter.astype(np.uint32))
        high = _scramble((counter >> 32).astype(np.uint32) + low)
        return high.astype(np.int64) << 32 | _scramble(low + high).astype(np.int64)


@primitive("uniform", kind="elementwise", expression="mg_uniform({0}, {1})", dtypes=[dtypes.int64])
class Uniform:
    def infer_meta(key: Meta, position: Meta) -> Meta:
        if key.dtype is not dtypes.int64 or position.dtype is not dtypes.int64:
            raise TypeError(f"uniform: key and position must be int64, got {key} and {position}")
        return broadcast_meta("uniform", key, position).with_dtype(dtypes.float32)

    def forward(xp: Any, key: Any, position: Any) -> Any:
        """Keep in step with mg_uniform in devices/scalar.h."""
        low, high = key.astype(np.uint32), (key >> 32).astype(np.uint32)
        bits = _scramble(position.astype(np.uint32) + low) ^ (high + (position >> 32).astype(np.uint32))
        return (_scramble(bits) >> np.uint32(8)).astype(np.float32) * np.float32(2**-24)

    samples = [Sample(_KEY, IDS)]


_lock = threading.RLock()  # a forked child starts with a free one
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


class Generator:
    """A stream of random numbers of its own, for `generator=`. It can draw for any device."""

    def __init__(self, device: str | Device = "cpu") -> None:
        self._device = device if device == "cpu" else get_device(device)  # the default one is older than the CPU
        self.counters: dict[Device, Tensor] = {}  # each made at its first use
        self.manual_seed(0)

    @property
    def device(self) -> Device:
        return get_device(self._device)

    @property
    def first_count(self) -> int:
        """Where each counter starts. It is computed when wanted, because `np.random` takes time to import."""
        return int(np.random.SeedSequence(self._seed).generate_state(1, np.uint64)[0] >> 1)

    def manual_seed(self, seed: int) -> Generator:
        """Restart from this seed."""
        self._seed = operator.index(seed) % 2**64
        for counter in self.counters.values():
            if counter.device.holds_data:
                counter.fill_(self.first_count)
        return self

    def seed(self) -> int:
        """Restart from a seed that nobody can foresee, and return it."""
        tracing.must_rerun("it draws a seed")
        return self.manual_seed(int.from_bytes(os.urandom(8)) >> 1).initial_seed()

    def initial_seed(self) -> int:
        """The seed that it last started from."""
        return self._seed

    def counter(self, device: Device) -> Tensor:
        with outside_plans(_lock):
            if device not in self.counters:
                with untraced():  # state, which outlives a trace
                    self.counters[device] = from_data(self.first_count, dtypes.int64, device)
            return self.counters[device]

    def get_state(self) -> Tensor:
        """The counter, which is all the state there is, as a tensor on the CPU."""
        return self.counter(self.device).cpu().clone()

    def set_state(self, new_state: Tensor) -> Generator:
        """Go on from what `get_state` returned."""
        if not isinstance(new_state, Tensor) or new_state.shape or new_state.dtype is not dtypes.int64:
            raise TypeError(f"set_state: expected what get_state returned, got {new_state!r:.60}")
        self.counter(self.device).copy_(new_state)
        return self


# Unlike the others it has a counter on each device, so that no key has to travel.
default_generator = Generator()
default_generator.seed()


@public
def manual_seed(seed: int) -> Generator:
    """Restart the random numbers of every device."""
    return default_generator.manual_seed(seed)


def next_key(device: Device, generator: Generator | None = None) -> Tensor:
    source = default_generator if generator is None else generator
    if not isinstance(source, Generator):
        raise TypeError(f"generator must be an mg.Generator, got {type(source).__name__}")
    with outside_plans(_lock), intercepting({Observer: None}):  # bookkeeping, which pictures leave out
        counter = source.counter(device if source is default_generator else source.device)
        return apply("draw_key", counter.add_(1)).to(device)


def uniform(key: Tensor, shape: Shape) -> Tensor:
    """float32 in [0, 1), with 24 random bits."""
    return apply("uniform", key, apply("iota", meta=Meta(shape, dtypes.int64, key.device)))


def drop(x: Tensor, key: Tensor, p: float) -> Tensor:
    """Zero each element with probability p, and scale the rest to keep the mean. Its own transpose."""
    return where(uniform(key, x.shape) >= p, wide(x) * (1 / (1 - p) if p < 1 else 0), 0).to(x.dtype)


def check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: the dropout probability must be between 0 and 1, got {p}")


@composite("dropout", pointwise=True, saves=inputs_at(1), samples=[Sample((2, 4), _KEY, p=0.4)])
class Dropout:
    def infer_meta(x: Meta, key: Meta, *, p: float) -> Meta:
        require_floating("dropout", x=x)
        check_probability("dropout", p)
        return x

    forward = drop

    def backward(ctx: Context, g: Tensor) -> Tensor:
        """No mask is saved: the key gives it again."""
        return apply("dropout", g, ctx.inputs[1], **ctx.attrs)

"""Counter-based random numbers, and dropout.

A counter, held in a 0-d tensor, starts from the seed and goes up by one for each draw. The draw's key is a
hash of it, and an element is a hash of the key and its position. So eager and compiled code, on every
device, get the same bits, and dropout fuses.
"""

from __future__ import annotations

import operator
import secrets
import threading
from typing import Any

import numpy as np

from minigrad.core import dtypes
from minigrad.core.autograd import Context
from minigrad.core.device import Device
from minigrad.core.dispatch import apply
from minigrad.core.meta import Meta, Shape
from minigrad.core.modes import CompileError, Switch, modes, user_line
from minigrad.core.registry import register_op
from minigrad.core.tensor import Tensor, from_data
from minigrad.ops.common import require_floating, where, wide
from minigrad.ops.elementwise import broadcast_meta


def _scramble(x: Any) -> Any:
    """A 32-bit mix, with the multipliers that Chris Wellons's hash prospector found."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))


def _draw_key(xp: Any, counter: Any) -> Any:
    """Keep in step with mg_draw_key in devices/scalar.h."""
    low = _scramble(counter.astype(np.uint32))
    high = _scramble((counter >> 32).astype(np.uint32) + low)
    return high.astype(np.int64) << 32 | _scramble(low + high).astype(np.int64)


def _draw_key_meta(counter: Meta) -> Meta:
    if counter.dtype is not dtypes.int64:
        raise TypeError(f"draw_key: the counter must be int64, got {counter}")
    return counter


register_op(
    "draw_key",
    kind="elementwise",
    infer_meta=_draw_key_meta,
    forward=_draw_key,
    expression="mg_draw_key({0})",
    dtypes=[dtypes.int64],
)


def _uniform(xp: Any, key: Any, position: Any) -> Any:
    """Keep in step with mg_uniform in devices/scalar.h."""
    low, high = key.astype(np.uint32), (key >> 32).astype(np.uint32)
    bits = _scramble(position.astype(np.uint32) + low) ^ (high + (position >> 32).astype(np.uint32))
    return (_scramble(bits) >> np.uint32(8)).astype(np.float32) * np.float32(2**-24)


def _uniform_meta(key: Meta, position: Meta) -> Meta:
    if key.dtype is not dtypes.int64 or position.dtype is not dtypes.int64:
        raise TypeError(f"uniform: key and position must be int64, got {key} and {position}")
    return broadcast_meta("uniform", key, position).with_dtype(dtypes.float32)


register_op(
    "uniform",
    kind="elementwise",
    infer_meta=_uniform_meta,
    forward=_uniform,
    expression="mg_uniform({0}, {1})",
    dtypes=[dtypes.int64],
)


class _Generator:
    """Each device has a counter of its own, made at its first draw."""

    def __init__(self) -> None:
        self.first_count = secrets.randbits(63)
        self.counters: dict[Device, Tensor] = {}
        self.lock = threading.Lock()


_generator = _Generator()


def manual_seed(seed: int) -> None:
    """Restart the random numbers of every device."""
    if modes.trace is not None:
        raise CompileError(f"{user_line()}: call manual_seed outside the compiled function")
    _generator.first_count = int(
        np.random.SeedSequence(operator.index(seed) % 2**64).generate_state(1, np.uint64)[0] >> 1
    )
    for counter in _generator.counters.values():
        counter.fill_(_generator.first_count)


def next_key(device: Device) -> Tensor:
    with _generator.lock, Switch(observer=None):  # bookkeeping, which pictures leave out
        if device not in _generator.counters:
            with Switch(trace=None):  # state, which outlives a trace
                _generator.counters[device] = from_data(_generator.first_count, dtypes.int64, device)
        return apply("draw_key", _generator.counters[device].add_(1))


def uniform(key: Tensor, shape: Shape) -> Tensor:
    """float32 in [0, 1), with 24 random bits."""
    return apply("uniform", key, apply("iota", meta=Meta(shape, dtypes.int64, key.device)))


def drop(x: Tensor, key: Tensor, p: float) -> Tensor:
    """Zero each element with probability p, and scale the rest to keep the mean. Its own transpose."""
    return where(uniform(key, x.shape) >= p, wide(x) * (1 / (1 - p) if p < 1 else 0), 0).to(x.dtype)


def check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: the dropout probability must be between 0 and 1, got {p}")


def _dropout_meta(x: Meta, key: Meta, *, p: float) -> Meta:
    require_floating("dropout", x=x)
    check_probability("dropout", p)
    return x


def _dropout_backward(ctx: Context, g: Tensor) -> Tensor:
    """No mask is saved: the key gives it again."""
    return apply("dropout", g, ctx.inputs[1], **ctx.attrs)


register_op(
    "dropout",
    composite=True,
    infer_meta=_dropout_meta,
    forward=drop,
    dtypes=dtypes.FLOATS,
    backward=_dropout_backward,
    saves=lambda needs: (1,),
)

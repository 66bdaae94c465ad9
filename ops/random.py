"""Counter-based random numbers, and dropout.

A draw is a hash of a key and the element's position. The key is a 0-d tensor that starts from the seed and
advances with each draw. So eager and compiled code, on every device, get the same bits, and dropout fuses.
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

_STRIDE = 0x9E3779B97F4A7C15 - 2**64  # 2^64 over the golden ratio: keys that follow each other lie far apart


def _scramble(x: Any) -> Any:
    """A 32-bit mix, with the multipliers that Chris Wellons's hash prospector found."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))


def _uniform(xp: Any, key: Any, position: Any) -> Any:
    """Keep in step with mg_uniform in devices/scalar.h."""
    low, high = _scramble(key.astype(np.uint32)), _scramble((key >> 32).astype(np.uint32))
    bits = _scramble(position.astype(np.uint32) + low) ^ (high + (position >> 32).astype(np.uint32))
    return (_scramble(bits) >> np.uint32(8)).astype(np.float32) * np.float32(2**-24)


def _uniform_meta(key: Meta, position: Meta) -> Meta:
    if key.dtype is not dtypes.int64 or position.dtype is not dtypes.int64:
        raise TypeError(f"uniform: key and position must be int64, got {key} and {position}")
    return broadcast_meta("uniform", key, position).with_dtype(dtypes.float32)


register_op(
    "uniform", kind="elementwise", infer_meta=_uniform_meta, forward=_uniform, expression="mg_uniform({0}, {1})"
)


class _Generator:
    """Each device has a key of its own, made at its first draw."""

    def __init__(self) -> None:
        self.first_key = secrets.randbits(63)
        self.keys: dict[Device, Tensor] = {}
        self.lock = threading.Lock()


_generator = _Generator()


def manual_seed(seed: int) -> None:
    """Restart the random numbers of every device."""
    if modes.trace is not None:
        raise CompileError(f"{user_line()}: call manual_seed outside the compiled function")
    _generator.first_key = int(
        np.random.SeedSequence(operator.index(seed) % 2**64).generate_state(1, np.uint64)[0] >> 1
    )
    for key in _generator.keys.values():
        key.fill_(_generator.first_key)


def next_key(device: Device) -> Tensor:
    with _generator.lock:
        if device not in _generator.keys:
            with Switch(trace=None):  # state, which outlives a trace
                _generator.keys[device] = from_data(_generator.first_key, dtypes.int64, device)
        return _generator.keys[device].add_(_STRIDE).clone()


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
    backward=_dropout_backward,
    saves=lambda needs: (1,),
)

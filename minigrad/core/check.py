"""Checking a call: what will it give, and which kernel takes it? Neither answer needs any data.

A training loop makes the same calls at every step, so the answers are remembered. That holds only for minigrad's own
ops and kernels, whose `infer_meta` and `accepts` are known to depend on nothing but their arguments.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.core import tensor as tensors
from minigrad.core.execute import MetaError
from minigrad.core.kernel import Kernel
from minigrad.core.modes import modes
from minigrad.core.op import Op


class Checked(NamedTuple):
    metas: tuple[Meta, ...]  # of the outputs
    single: bool  # did `infer_meta` give one Meta, and not a tuple?
    differentiable: bool  # can any output carry a gradient?
    kernel: Kernel | None


def check(op: Op, inputs: list[Any], attrs: dict[str, Any]) -> Checked:
    """`inputs` are Metas, numbers and Nones."""
    if op.built_in and op.kind != "fill":  # whose value, such as a learning rate, is often new each time
        try:
            if known := _remembered(op, modes.kernel_generation, modes.disabled, *inputs, **attrs):
                return known
        except TypeError:  # an attribute holds data, or the call is bad and will fail again
            pass
    return _check(op, inputs, attrs)


@functools.lru_cache(4096, typed=True)
def _remembered(op: Op, generation: int, disabled: frozenset[Kernel], /, *inputs: Any, **attrs: Any) -> Checked | None:
    if any(isinstance(attr, tensors.Tensor) for attr in attrs.values()):
        raise TypeError("the cache must not keep a tensor alive")
    checked = _check(op, [*inputs], attrs)
    device = checked.metas[0].device
    conditions = (accepts for kernel in device.kernels.get(op.name, ()) for accepts in kernel.conditions)
    own = all(str(getattr(accepts, "__module__", "")).startswith("minigrad.") for accepts in conditions)
    return checked if own and device.steady else None


def _check(op: Op, inputs: list[Any], attrs: dict[str, Any]) -> Checked:
    inferred = op.infer_meta(*inputs, **attrs)
    single = type(inferred) is Meta
    if not single and (type(inferred) not in (tuple, list) or set(map(type, inferred)) != {Meta}):
        raise MetaError(f"{op.name}: infer_meta must give a Meta or a tuple of them, got {inferred!r:.80}")
    metas = (inferred,) if single else tuple(inferred)
    if type(metas[0].shape) is not tuple or type(metas[0].device) is str:
        raise MetaError(f"{op.name}: a Meta needs a tuple and an input's device; x.with_shape(shape) makes one")
    differentiable = any(meta.dtype.category >= dtypes.FLOATING for meta in metas)
    return Checked(metas, single, differentiable, metas[0].device.find_kernel(op.name, inputs, attrs))

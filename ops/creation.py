"""Ops that make a tensor from nothing, or bring one from elsewhere."""

from typing import Any

from minigrad.base import dtypes
from minigrad.core import Device
from minigrad.ops.define import Meta, Sample, apply, primitive, register_op


def _given_meta(*, meta: Meta, **attrs: Any) -> Meta:
    if any(size < 0 for size in meta.shape):
        raise ValueError(f"a tensor's sizes must not be negative, got {meta.shape}")
    return meta


@primitive("full", kind="fill", samples=[Sample((2, 3), call=lambda x: apply("full", value=1, meta=x.meta))])
class Full:
    def infer_meta(*, value: Any, meta: Meta) -> Meta:
        if not isinstance(value, dtypes.Number):
            raise TypeError(f"full: the value must be a number, got {type(value).__name__}")
        dtypes.check_fits("full", value, meta.dtype)
        return _given_meta(meta=meta)

    def forward(xp: Any, *, value: Any, meta: Meta) -> Any:
        carrier = dtypes.widened(meta.dtype)
        return xp.full(meta.shape, dtypes.scalar(value, carrier), carrier.numpy)


# Each element holds its own position in row-major order.
@primitive("iota", kind="index", infer_meta=_given_meta, dtypes=dtypes.REALS)
class Iota:
    forward = lambda xp, *, meta: xp.arange(meta.numel, dtype=meta.dtype.numpy).reshape(meta.shape)
    samples = [Sample((2, 3), call=lambda x: apply("iota", meta=x.meta.with_dtype(dtypes.int64)).to(x.dtype))]


# `array` is a host array that nobody else holds.
register_op("constant", kind="constant", infer_meta=_given_meta, forward=lambda xp, *, array, meta: xp.asarray(array))


# The two devices do the copying themselves, through the host.
@primitive("transfer", kind="transfer", pointwise=True, saves="nothing")
class Transfer:
    def infer_meta(x: Meta, *, device: Device) -> Meta:
        if device.holds_data and not x.device.holds_data:
            raise ValueError(f"to: a tensor on the {x.device} device has no data to move to {device}")
        return Meta(x.shape, x.dtype, device)

    forward = lambda xp, x, *, device: x
    backward = lambda ctx, g: g.to(ctx.metas[0].device)

"""Running one op on arrays: a kernel that accepts the call, else the op's `forward`, else the CPU."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.core.device import DEVICES, Device
from minigrad.core.kernel import Kernel
from minigrad.core.modes import Switch, modes
from minigrad.core.op import Op
from minigrad.core.value import Value
from minigrad.plugins import fallback
from minigrad.plugins.profile import Row, count, count_flops

LESS_MEMORY = "Use a smaller batch or model, drop tensors that are not needed, or try no_grad or checkpoint."


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op gives one result or a plain tuple or list of them."""
    return tuple(results) if type(results) in (tuple, list) else (results,)


def execute(
    op: Op, kernel: Kernel | None, inputs: Sequence[Any], attrs: dict[str, Any], metas: tuple[Meta, ...]
) -> list[Value]:
    """`inputs` are Values, numbers and Nones; `metas` is what `infer_meta` promised."""
    device = metas[0].device
    if not device.holds_data:
        return [Value(None, meta) for meta in metas]
    homes = [x.home for x in inputs if type(x) is Value and x.home is not None and x.meta.device is device]
    may_keep_them = homes and device.xp and (kernel.run in kernel.users_python if kernel else not op.built_in)
    if may_keep_them:
        inputs = [Value(device.copy(x.data), x.meta) if type(x) is Value and x.home in homes else x for x in inputs]
    try:
        arrays = (_profiled if modes.profiles else _compute)(op, kernel, inputs, attrs, metas)
    except MemoryError as error:
        error.add_note(LESS_MEMORY)
        raise
    if not homes:
        return [*map(Value, arrays, metas)]
    return [  # a result may be a view of an input
        Value(array, meta, next((home for home in homes if device.shares_memory(array, home.array)), None))
        for array, meta in zip(arrays, metas, strict=True)
    ]


def _profiled(
    op: Op, kernel: Kernel | None, inputs: Sequence[Any], attrs: dict[str, Any], metas: tuple[Meta, ...]
) -> Sequence[Any]:
    device, operands = metas[0].device, [x.meta for x in inputs if type(x) is Value]
    flops = op.count_flops([x.meta if type(x) is Value else x for x in inputs], attrs, metas)
    if op.kind == "view" or any(meta.device.counts_itself for meta in (*metas, *operands)):
        with Switch(label=op.name):
            arrays = _compute(op, kernel, inputs, attrs, metas)
        count_flops(op.name, flops)
        return arrays
    device.synchronize()
    start = time.perf_counter()
    arrays = _compute(op, kernel, inputs, attrs, metas)
    device.synchronize()
    seconds = time.perf_counter() - start
    moved = op.count_bytes([meta.nbytes for meta in operands], sum(meta.nbytes for meta in metas))
    count(op.name, Row(1, moved, seconds, flops=flops), device.type, start)
    return arrays


def _compute(
    op: Op, kernel: Kernel | None, inputs: Sequence[Any], attrs: dict[str, Any], metas: tuple[Meta, ...]
) -> Sequence[Any]:
    device = metas[0].device
    if kernel is not None and kernel.run is not None:
        run = kernel.prepare([x.meta if type(x) is Value else x for x in inputs], attrs)
        results = as_tuple(run(*[x.data if type(x) is Value else x for x in inputs]))
        return _conform(op, device, results, metas, kernel)
    if op.kind == "view" and op.built_in and kernel is None and device.xp is not None:  # nothing can go wrong
        return [op.forward(device.xp, inputs[0].data, **attrs)]
    if op.kind == "transfer":
        return [device.from_numpy(inputs[0].meta.device.to_numpy(inputs[0].data))]
    if kernel is None and runs_forward(op, device):
        return _reference(op, device, inputs, attrs, metas)
    if op.kind == "constant":
        return [device.from_numpy(attrs["array"])]
    fallback.announce(op.name, device, [x.meta if type(x) is Value else x for x in inputs], attrs)
    cpu = DEVICES["cpu"]
    on_host = [Value(device.to_numpy(x.data), x.meta._replace(device=cpu)) if type(x) is Value else x for x in inputs]
    if op.composite:
        arrays = _conform(op, cpu, _decomposed(op, on_host, attrs), metas)
    else:
        arrays = _reference(op, cpu, on_host, attrs, metas)
    return [device.from_numpy(array) for array in arrays]


def runs_forward(op: Op, device: Device) -> bool:
    """Can the device run this primitive's array code by itself?"""
    return device.xp is np or (device.xp is not None and op.takes_xp)


def _reference(
    op: Op, device: Device, inputs: Sequence[Any], attrs: dict[str, Any], metas: tuple[Meta, ...]
) -> Sequence[Any]:
    """Arithmetic on halves runs in float32, and `_conform` rounds the result once."""
    widen = op.kind in ("elementwise", "reduction", "opaque") and not op.only_moves
    arrays = [
        x if type(x) is not Value else x.data.astype(np.float32) if widen and x.meta.dtype in dtypes.HALVES else x.data
        for x in inputs
    ]
    with np.errstate(all="ignore"):
        try:
            results = op.forward(device.xp, *arrays, **attrs) if op.takes_xp else op.forward(*arrays, **attrs)
        except (AttributeError, TypeError) as error:
            error.add_note(f"{op.name}'s forward gets arrays. If it is Tensor code, register it with composite=True.")
            raise
        return _conform(op, device, as_tuple(results), metas)


def _decomposed(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[Any]:
    from minigrad.core.tensor import Tensor  # whose methods come back here

    with Switch(grad=False, autocast=(), profiles=(), default_devices=(), observer=None):
        parts = op.forward(*(Tensor._of(x, None) if type(x) is Value else x for x in inputs), **attrs)
        return [part._host("a fallback") for part in as_tuple(parts)]


def _conform(
    op: Op, device: Device, results: Sequence[Any], metas: tuple[Meta, ...], kernel: Kernel | None = None
) -> Sequence[Any]:
    if len(results) != len(metas):
        raise broken_promise(op, kernel, f"{len(metas)} results", len(results))
    xp, arrays = device.xp, [*results]
    if (array_type := device.array_type if xp is None else xp.ndarray) is None:
        if modes.watch is not None:  # a check is running, and can afford to look
            for array, meta in zip(map(device.to_numpy, arrays), metas, strict=True):
                if array.shape != meta.shape or array.dtype != meta.dtype.numpy:
                    raise broken_promise(op, kernel, meta, f"{array.dtype}{list(array.shape)}")
        return arrays
    for i, (shape, dtype, _) in enumerate(metas):
        array = arrays[i]
        if type(array) is not array_type:  # NumPy returns scalars where it could return 0-d arrays
            if not issubclass(type(array), (array_type, np.ndarray, np.generic, dtypes.Number) if xp else array_type):
                hint = " (Tensor code needs composite=True)" * (kernel is None and hasattr(array, "requires_grad"))
                raise broken_promise(op, kernel, f"{metas[i]} on {device}", f"a {type(array).__name__}{hint}")
            array = arrays[i] = xp.asarray(array) if xp else array
        if array.dtype is not dtype.numpy or array.shape != shape:
            if xp and dtype in dtypes.HALVES and array.dtype == np.float32:
                array = arrays[i] = array.astype(dtype.numpy)
            if array.shape != shape or array.dtype != dtype.numpy:
                raise broken_promise(op, kernel, metas[i], f"{array.dtype}{list(array.shape)}")
    return arrays


class MetaError(RuntimeError):
    """An op's results are not what its `infer_meta` said."""


def broken_promise(op: Op, kernel: Kernel | None, promised: object, got: object) -> MetaError:
    culprit = "forward" if kernel is None else f"the kernel {kernel.name!r}"
    return MetaError(f"{op.name}: infer_meta promised {promised}, but {culprit} gave {got}")

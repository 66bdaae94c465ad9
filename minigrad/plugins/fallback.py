"""The routes through the host. A fallback computes on the CPU and copies the results back, and is never silent."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.base import Meta
from minigrad.core import DEVICES, Call, Observer, Switch, Value, intercepting, modes, user_line
from minigrad.core.dispatch import run
from minigrad.core.execute import ROUTES
from minigrad.plugins.profile import Profiler, Row, count

_warned: set[tuple[str, str]] = set()


class FallbackError(RuntimeError):
    """In strict mode, a device has no way of its own to compute a call."""


class strict(Switch):
    """Make a fallback to the CPU an error, in this thread. A context manager or a decorator."""

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"strict: enabled must be True or False, got {enabled!r}; a decorator is @mg.strict()")
        super().__init__(strict=enabled)


def _announce(call: Call, metas: Sequence[Any]) -> None:
    """Refuse the fallback, or count it and warn the first time."""
    op, device = call.op.name, call.metas[0].device
    if modes.strict or (op, device.type) not in _warned:
        reasons = ((x.name, x.declines(metas, call.attrs)) for x in device.kernels.get(op, ()) if x.run is not None)
        why = "".join(f" ({name!r} declined: {reason})" for name, reason in reasons if reason)
        problem, source = f"{op}: the {device} device has no kernel for this call{why}", user_line()
        if modes.strict:
            raise FallbackError(f"{source}: {problem}, and strict mode forbids falling back to the CPU")
        warnings.warn_explicit(f"{problem}; using the CPU", UserWarning, *source)
        _warned.add((op, device.type))  # only now, so that a warning that is made an error comes each time
    count(op, Row(fallbacks=1))


def _for_cpu(x: Any) -> Any:
    return x._replace(device=DEVICES["cpu"]) if type(x) is Meta else x


def _on_the_cpu(call: Call, metas: list[Any]) -> Callable[..., Any]:
    device, attrs = call.metas[0].device, {name: _for_cpu(x) for name, x in call.attrs.items()}
    there = Call(call.op, None, attrs, tuple(map(_for_cpu, call.metas)))

    def compute(*arrays: Any) -> list[Any]:
        _announce(call, metas)
        pairs = zip(arrays, map(_for_cpu, metas), strict=True)
        inputs = [Value(device.to_numpy(x), meta) if type(meta) is Meta else x for x, meta in pairs]
        with intercepting({Profiler: None, Observer: None}, default_devices=()):
            results = run(there, inputs)
        return [device.from_numpy(result.data) for result in results]

    return compute


def _copy(call: Call, metas: list[Any]) -> Callable[..., Any]:
    """A transfer between devices, or a constant from the host."""
    device = call.metas[0].device
    if call.op.kind == "transfer":
        return lambda array: device.from_numpy(metas[0].device.to_numpy(array))
    return ROUTES["array code"](call, metas) if device.xp else lambda: device.from_numpy(call.attrs["array"])


ROUTES["fallback"], ROUTES["copy"] = _on_the_cpu, _copy

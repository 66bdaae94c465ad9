"""Watching which way each call goes, for `which_kernel` and for the checks of kernels and devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minigrad.core.execute import Call, broken_promise
from minigrad.core.intercept import Interceptor
from minigrad.core.tape import Node
from minigrad.core.tensor import Tensor
from minigrad.core.value import Placeholder, Value


class Watcher(Interceptor):
    """Calls `see` with each call and its inputs' Metas."""

    def __init__(self, see: Callable[[Call, list[Any]], None]) -> None:
        self._see = see

    def before(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> None:
        self._see(call, [x.meta if isinstance(x, Tensor) else x for x in inputs])

    def after(self, call: Call, inputs: list[Any], outputs: list[Value], node: Node | None) -> None:
        """The engine cannot check the arrays of a device without an `array_type`. Here there is time to copy them."""
        device = call.metas[0].device
        if call.kernel and device.holds_data and device.xp is None and device.array_type is None:
            for value in (value for value in outputs if not isinstance(value.data, Placeholder)):
                array = device.to_numpy(value.data)
                if array.shape != value.meta.shape or array.dtype != value.meta.dtype.numpy:
                    raise broken_promise(call, value.meta, f"{array.dtype}{list(array.shape)}")

"""`mg.xpu`: the emulated accelerator's settings, its errors, and core programs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from minigrad.devices.xpu.launch import CoreProgram
from minigrad.devices.xpu.machine import Machine, machine
from minigrad.devices.xpu.spec import Spec
from minigrad.devices.xpu.status import Error, Status
from minigrad.plugins import get_device, pause

__all__ = ["CoreProgram", "Error", "Status", "configure", "memory_allocated", "settings"]


class configure:
    """Change the machine, for all threads. Tensors keep their values. A `with` or a decorator puts it back after."""

    def __init__(
        self,
        *,
        generation: str | None = None,
        global_bytes: int | None = None,
        l3_bytes: int | None = None,
        local_bytes: int | None = None,
    ) -> None:
        new = {"generation": generation, "global_bytes": global_bytes, "l3_bytes": l3_bytes, "local_bytes": local_bytes}
        self._changes: dict[str, Any] = {name: value for name, value in new.items() if value is not None}
        self._before = _machine().spec
        _become(dataclasses.replace(self._before, **self._changes))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _become(dataclasses.replace(self._before, global_bytes=machine().spec.global_bytes))
        _become(self._before)  # which fails if the block left more tensors than the old size holds

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()

        @functools.wraps(function)
        def configured(*args: Any, **kwargs: Any) -> Any:
            with configure(**self._changes):
                return function(*args, **kwargs)

        return configured


def settings() -> dict[str, Any]:
    """The present value of each of `configure`'s arguments."""
    return dataclasses.asdict(_machine().spec)


def memory_allocated() -> int:
    """The bytes of global memory in use."""
    return _machine().allocated


def _machine() -> Machine:
    get_device("xpu")
    return machine()


def _become(spec: Spec) -> None:
    pause("mg.xpu.configure")
    machine().configure(spec)

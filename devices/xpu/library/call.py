"""What turns a core program into a library call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.devices.xpu.machine import machine
from minigrad.devices.xpu.status import Fault, IndexOutOfRange, Status, check


class Call(NamedTuple):
    name: str
    program: Callable[..., Any]

    def __call__(self, *args: Any, **attrs: Any) -> Status:
        return machine().launch(self.name, self.program, *args, **attrs)

    def checked(self, *args: Any, **attrs: Any) -> None:
        check(self(*args, **attrs), self.name)


def call(program: Callable[..., Any]) -> Call:
    return Call(program.__name__, program)


def check_ids(what: str, ids: Any, low: int, high: int) -> Any:
    if (bad := (ids < low) | (ids >= high)).any():
        detail = f"{what} {int(ids[bad].flat[0])} is out of range: it must be in [{low}, {high - 1}]"
        raise Fault(Status.INVALID_PARAMETER, detail, IndexOutOfRange)
    return ids

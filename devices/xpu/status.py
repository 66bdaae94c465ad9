"""Library calls return a status. One checker turns a bad one into an exception that names the call."""

from __future__ import annotations

import enum
import threading
from typing import Any


class Status(enum.IntEnum):
    """What a call to the machine returns. Anything but SUCCESS becomes an `Error`."""

    SUCCESS = 0
    INVALID_PARAMETER = 1
    RUNTIME_ERROR = 2
    NO_WORKSPACE = 3
    NOT_IMPLEMENTED = 4


class Error(RuntimeError):
    """A library call or a core program did not succeed. `status` says how, and `call` which."""

    status: Status
    call: str


class IndexOutOfRange(Error, IndexError):
    """An invalid parameter, which every device reports as an IndexError."""


class OutOfMemory(Error, MemoryError):
    """No workspace, or no room for a tensor."""


class Fault(Exception):
    """Stops a core program. The call that launched it returns the status, and keeps the rest for the checker."""

    def __init__(self, status: Status, detail: str = "", kind: type[Error] = Error) -> None:
        super().__init__(status, detail, kind)
        self.status, self.detail, self.kind = status, detail, kind


class _Last(threading.local):
    detail: str = ""
    kind: type[Error] = Error


_last = _Last()


def status_of(fault: Fault) -> Status:
    _last.detail, _last.kind = fault.detail, fault.kind
    return fault.status


def check(status: Status, call: str) -> None:
    if status is not Status.SUCCESS:
        kind = OutOfMemory if status is Status.NO_WORKSPACE else _last.kind
        meaning, detail = status.name.lower().replace("_", " "), f": {_last.detail}" if _last.detail else ""
        error = kind(f"xpu: {call} returned status {status.value} ({meaning}){detail}")
        error.status, error.call, _last.detail, _last.kind = status, call, "", Error
        try:
            raise error from None
        finally:
            del error  # or the traceback and this frame would keep each other, and the call's buffers, alive


def check_ids(what: str, ids: Any, low: int, high: int) -> Any:
    """In a core program: the ids, or a fault if one is outside [low, high)."""
    if (bad := (ids < low) | (ids >= high)).any():
        detail = f"{what} {int(ids[bad].flat[0])} is out of range: it must be in [{low}, {high - 1}]"
        raise Fault(Status.INVALID_PARAMETER, detail, IndexOutOfRange)
    return ids


class reported:
    """For the machine's own calls, which run no core program: a fault in this block goes to the checker."""

    def __init__(self, call: str) -> None:
        self._call = call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Fault):
            check(status_of(error), self._call)

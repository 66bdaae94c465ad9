"""Library calls return a status. One checker turns a bad one into an exception that names the call."""

import enum
from typing import Any, NamedTuple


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


class Outcome(NamedTuple):
    """A call's status, with the words and the class of the error that a bad one becomes."""

    status: Status
    detail: str = ""
    kind: type[Error] = Error

    def error(self, call: str) -> Error:
        kind = OutOfMemory if self.status is Status.NO_WORKSPACE else self.kind
        meaning, detail = self.status.name.lower().replace("_", " "), f": {self.detail}" if self.detail else ""
        error = kind(f"xpu: {call} returned status {self.status.value} ({meaning}){detail}")
        error.status, error.call = self.status, call
        return error


class Fault(Exception):
    """Stops a core program. The call that launched it returns the outcome."""

    def __init__(self, status: Status, detail: str, kind: type[Error] = Error) -> None:
        self.outcome = Outcome(status, detail, kind)


def check_ids(what: str, ids: Any, low: int, high: int) -> Any:
    """In a core program: the ids, or a fault if one is outside [low, high)."""
    if (bad := (ids < low) | (ids >= high)).any():
        detail = f"{what} {int(ids[bad].flat[0])} is out of range: it must be in [{low}, {high - 1}]"
        raise Fault(Status.INVALID_PARAMETER, detail, IndexOutOfRange)
    return ids

"""What guards read straight from CPython's structs, because Python does not tell it, or not quickly enough."""

import ctypes
import sys
from types import FunctionType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_size_t)


def addresses(objects: list[Any]) -> bytes:
    """The list's `ob_item` array. Comparing these bytes is `is`, for all its objects at once."""
    return ctypes.string_at(ctypes.c_size_t.from_address(_word(objects, 1)).value, len(objects) * _WORD)


def next_to_pop(items: set[Any]) -> str:
    """The set's `finger`, at which its next `pop` starts. It is an interned string, so equal ones are one object."""
    return sys.intern(str(ctypes.c_ssize_t.from_address(_word(items, 5)).value))


def version_of(cls: type) -> ctypes.c_uint:
    """A live view of the class's `tp_version_tag`. Setting an attribute makes that 0, until a look-up renews it."""
    type.__getattribute__(cls, "__reduce_ex__")
    return ctypes.c_uint.from_address(_word(cls, 46))


def parts_of(function: FunctionType) -> memoryview:
    """A live view of the addresses of the function's parts, without the last word: a version that calls may change."""
    size = FunctionType.__basicsize__ - object.__basicsize__ - _WORD
    return memoryview((ctypes.c_char * size).from_address(_word(function, 0)))


def _word(x: Any, number: int) -> int:
    """The address of a word in the object, counted from the end of the header that all objects have."""
    return id(x) + object.__basicsize__ + number * _WORD

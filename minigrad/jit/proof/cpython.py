"""What guards read straight from CPython's structs, because Python does not tell it, or not quickly enough.

A *place* is the address of one word inside an object. It may be read for as long as the object lives.
"""

import ctypes
import sys
from collections.abc import Callable
from types import FunctionType, GetSetDescriptorType
from typing import Any

import numpy as np

DICTS_HAVE_VERSIONS = sys.version_info < (3, 13)  # later, setting an attribute need not change its dict's version
_WORD = ctypes.sizeof(ctypes.c_size_t)
_ALL_WORDS: Any = ctypes.c_size_t * (sys.maxsize // _WORD)
_SAMPLE = type("name", (), {"__qualname__": "other name"})
_POINTER_AT, _ITEMS = ctypes.POINTER(ctypes.c_char).from_address, object.__basicsize__ + _WORD
_word_at = ctypes.c_size_t.from_address
_dict_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


def reader(places: list[int]) -> Callable[[], bytes]:
    """A function that reads all these words, in about a nanosecond each. The caller keeps their objects alive."""
    if not places:
        return bytes
    numbers = np.array(places) // _WORD
    numbers -= (first := int(numbers.min()))
    # The gaps between the objects must not be read. So no variable holds the array for a debugger to print.
    words_at = np.frombuffer(_ALL_WORDS.from_address(first * _WORD), np.uintp, int(numbers.max()) + 1).__getitem__
    return lambda: words_at(numbers).tobytes()


def addresses(objects: list[Any]) -> bytes:
    """The list's `ob_item` array. Comparing these bytes is `is`, for all its objects at once."""
    return _POINTER_AT(id(objects) + _ITEMS)[: len(objects) * _WORD]  # type: ignore[return-value]


def next_to_pop(items: set[Any]) -> str:
    """The set's `finger`, at which its next `pop` starts. It is an interned string, so equal ones are one object."""
    return sys.intern(str(ctypes.c_ssize_t.from_address(_word(items, 5)).value))


def version_of(cls: type) -> ctypes.c_uint:
    """A live view of the class's `tp_version_tag`. Setting an attribute makes that 0, until a look-up renews it."""
    type.__getattribute__(cls, "__reduce_ex__")
    return ctypes.c_uint.from_address(_word(cls, 46))


def version_of_dict(table: dict[Any, Any]) -> ctypes.c_uint64:
    """A live view of the dict's `ma_version_tag`, which each change sets to a number that it has never had."""
    return ctypes.c_uint64.from_address(_word(table, 1))


def places_of_parts(function: FunctionType) -> range:
    """All the function's words but the last, which is a version that calls may change."""
    return range(_word(function, 0), id(function) + FunctionType.__basicsize__ - _WORD, _WORD)


def place_of_type(x: Any) -> int:
    """The object's `ob_type`."""
    return _word(x, -1)


def place_of_count(x: Any) -> int:
    """The object's `ob_refcnt`."""
    return _word(x, -2)


def place_of_length(items: list[Any]) -> int:
    """The list's `ob_size`."""
    return _word(items, 0)


def places_of_slot(cls: type, name: str, objects: list[Any]) -> list[int]:
    """Where each object keeps this one of the class's `__slots__`. The descriptor's `d_member` has the offset."""
    offset = _word_at(_word_at(_word(vars(cls)[name], 3)).value + 2 * _WORD).value
    return [id(x) + offset for x in objects]


def place_in_class(cls: type, name: str) -> int:
    """Where its `__name__`, `__qualname__` or `__bases__` is kept, or 0 if a metaclass may have its own way."""
    words = (ctypes.c_size_t * (type.__basicsize__ // _WORD)).from_address(id(_SAMPLE))[:]
    return id(cls) + words.index(id(getattr(_SAMPLE, name))) * _WORD if type(cls) is type else 0


def place_of_dict(x: Any) -> int:
    """Where `x.__dict__` is kept, or 0 if its class has its own way to find that."""
    found = next((vars(base)["__dict__"] for base in type(x).__mro__ if "__dict__" in vars(base)), None)
    is_plain = type(found) is GetSetDescriptorType and type(x).__getattribute__ is object.__getattribute__
    return _dict_pointer(x) if is_plain else 0


def _word(x: Any, number: int) -> int:
    """The address of a word in the object, counted from the end of the header that all objects have."""
    return id(x) + object.__basicsize__ + number * _WORD

"""Packing a kernel's argument struct, by the names of its fields.

A hand-written kernel takes one struct, in which every field is a pointer, an int64_t, a double, or a struct or an
array of those. So the struct is a list of 64-bit words. Its declaration is read from the source, and gives their order:

>>> text = "typedef struct { double by; int64_t shape[2]; } Scale; int scale(const Scale* a, int thread, int threads);"
>>> pack(text, "scale", {"shape": (3, 4), "by": 0.5})
[0.5, 3, 4]
>>> pack(text, "scale", {"shape": (3, 4), "factor": 0.5})
Traceback (most recent call last):
TypeError: struct Scale has the fields by, shape, but got shape, factor

The values come in a dict, or as an object's attributes. None stands for zeros. An array of structs or of pointers may
be given in part.
"""

from __future__ import annotations

import array
import functools
import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad.base import Window


class Given(NamedTuple):
    """Stands for an address or a size that comes with each launch, at this place in a list."""

    place: int


Word = int | float | Window | Given | None  # a Window stands for the address of its first element
_SCALARS: dict[str, Callable[[Any], Word]] = {"*": operator.index, "int64_t": operator.index, "double": float}
_UNBOUNDED = -1  # the length of an array that is declared with []


def pack(text: str, function: str, values: Any) -> list[Word]:
    """The words of the struct that `function` takes in this source text."""
    return _words(text, _parameter_type(text, function), values)


def _words(text: str, kind: str, value: Any) -> list[Word]:
    fields, words = _fields(text, kind), list[Word]()
    if not isinstance(value, dict):
        value = {name: None if value is None else getattr(value, name) for name in fields}
    if value.keys() != fields.keys():
        raise TypeError(f"struct {kind} has the fields {', '.join(fields)}, but got {', '.join(value)}")
    for name, (field_kind, length) in fields.items():
        items = [value[name]] if length is None else [*(value[name] or ())]
        if length is not None and length != _UNBOUNDED:
            if (missing := length - len(items)) < 0 or (missing and items and field_kind in ("int64_t", "double")):
                raise TypeError(f"{kind}.{name} has {length} elements, but got {len(items)}")
            items += [None] * missing
        for item in items:
            if field_kind not in _SCALARS:
                words += _words(text, field_kind, item)
            elif item is None or type(item) is Given or (field_kind == "*" and isinstance(item, Window)):
                words.append(item)
            else:
                words.append(_SCALARS[field_kind](item))
    return words


@functools.cache
def _parameter_type(text: str, function: str) -> str:
    return _found(rf"\b{function}\((?:const |MG_ARGUMENTS\()(\w+)", text)[1]


@functools.cache
def _fields(text: str, name: str) -> dict[str, tuple[str, Any]]:
    """Each field's type, which is "*" for any pointer, and its length if it is an array."""
    code = re.sub(r"//.*", "", text)
    code = re.sub(r"union \{[^{}]*(int64_t \w+;) \};", r"\1", code)  # a union is filled through its last member
    base, body = _found(rf"struct (?:{name} (?:: (\w+) )?)?\{{([^{{}}]*)\}}(?: {name})?;", code).groups()
    fields = dict(_fields(text, base)) if base else {}
    for kind, declared in re.findall(r"(?:const )?(\w+)([^;]+);", body):
        for star, field, brackets, size in re.findall(r"(\*?) ?(\w+)(\[(\w*)\])?", declared):
            if size.isidentifier():
                size = _found(rf"#define {size}\b ?(\d*)", code)[1]
            fields[field] = star or kind, int(size or _UNBOUNDED) if brackets else None
    return fields


def _found(pattern: str, text: str) -> re.Match[str]:
    if (match := re.search(pattern, text)) is None:
        raise TypeError(f"cannot pack a kernel's arguments: nothing in its source matches {pattern}")
    return match


def filler(words: Sequence[Word]) -> Callable[[list[int]], array.array[int]]:
    """A function that gives the struct's bytes, given the address of each of the job's arrays and whatever is Given."""
    known, gaps = array.array("q", [0]) * len(words), []
    for at, word in enumerate(words):
        if type(word) is int:
            known[at] = word
        elif isinstance(word, (Window, Given)):
            gaps.append((at, word.place, 0) if isinstance(word, Given) else (at, *word.buffer.locate(word)))
        elif word is not None:
            struct.pack_into("d" if isinstance(word, float) else "q", known, 8 * at, word)

    def fill(addresses: list[int]) -> array.array[int]:
        filled = known[:]
        for at, slot, nbytes in gaps:
            filled[at] = addresses[slot] + nbytes
        return filled

    return fill

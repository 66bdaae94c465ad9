"""A guard remembers one piece of Python state, such as the items of a list or the code of a function.

It can tell how that has changed since, in words such as "`config.scale` from 2 to 3". It can also put the old state
back, which is how a report undoes the call that it describes.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.base import Source, place, printable
from minigrad.base.fingerprint import fingerprint
from minigrad.jit.proof.allowed import PLAIN, is_numpy_number

MISSING: Any = object()  # the value of an entry that is not there
_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__dict__", *_NAMES),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    property: ("fget", "fset", "fdel", "__doc__", "__name__"),
    dataclasses.Field: ("name", "type", "default", "default_factory", "repr", "init", "compare", "metadata"),
    staticmethod: ("__func__", "__dict__"),
    classmethod: ("__func__", "__dict__"),
}


class Path(NamedTuple):
    """How the call gets to a value, such as "model.layers[0]", and the line that does so."""

    text: str
    source: Source
    owner: Literal["user", "library", "foreign"] = "user"  # whose state it is

    def then(self, step: str) -> Path:
        return Path(self.text + step, self.source, self.owner)


class Change(NamedTuple):
    guard: Guard
    key: Any
    path: Path
    old: Any
    new: Any

    def what(self) -> str:
        old, new = _shown(self.old), _shown(self.new)
        return printable(f"`{self.path.text}` from {old} to {new}" if old and new else f"`{self.path.text}`")

    def __str__(self) -> str:
        return f"{place(self.path.source)}: it reads a value that has changed: {self.what()}"


def _shown(x: Any) -> str:
    is_short = type(type(x)) is type and type(x) in PLAIN and not (type(x) is int and x.bit_length() > 128)
    return "nothing" if x is MISSING else f"{x!r:.40}" if is_short or isinstance(x, np.number) else ""


def same(a: Any, b: Any) -> bool:
    """Numbers, strings and tuples of them compare by value, and everything else by identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return (type(a) in PLAIN or is_numpy_number(a)) and type(a) is not range and fingerprint(a) == fingerprint(b)


def as_text(get: Callable[[], Any]) -> str:
    """The getter of a Field on a setting: what `get` returns, as a string that is one object whenever it is equal."""
    return sys.intern(repr(get()))


class Guard:
    path: Path

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        """The changes in what the call has read. With `everywhere`, also in all that it could have written."""
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError


class Table(Guard):
    """Guards a dict, or the attributes of an object or of a class `cls`: the keys, and the entries that are `read`.

    The keys of a module's globals are not guarded, since a notebook adds new ones all the time.
    """

    def __init__(self, table: Any, path: Path, style: Literal["items", "attributes", "globals"], cls: Any = None):
        if cls is not None:
            (table,) = gc.get_referents(table)  # the dict behind the read-only view that `vars` gives for a class
        self.table, self.path, self.style, self.cls = table, path, style, cls
        self.base: Any = OrderedDict if issubclass(type(table), OrderedDict) else dict
        self.before = dict(self.base.items(table))
        self.keys = None if style == "globals" else [*self.before]
        self.read: dict[Any, Source] = {}  # with the line that first read each
        self.prefix = ""  # "np.", for the globals of a module that is reached by its name

    @classmethod
    def whole(cls, table: dict[Any, Any], path: Path) -> Table:
        """Guard every entry, but bring none within reach."""
        guard = cls(table, path, "items")
        guard.read = dict.fromkeys(guard.before, path.source)
        return guard

    def path_to(self, key: Any, source: Source | None = None) -> Path:
        text = self.path.text
        if self.style == "globals":
            text = self.prefix + key
        elif self.style == "attributes" or text.endswith("._members"):
            text = f"{text.removesuffix('._members')}.{key}"
        else:
            text = f"{text}[{_shown(key) or '...'}]"
        return Path(text, source or self.read.get(key, self.path.source), self.path.owner)

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        keys, now = [*(self.before if everywhere and self.keys is not None else self.read)], self.base.get
        if self.keys is not None and not same(tuple(present := [*self.base.keys(self.table)]), tuple(self.keys)):
            old, new = set(self.keys), set(present)
            for key in [key for key in (*present, *self.keys) if (key in old) != (key in new)] or present[:1]:
                yield Change(self, key, self.path_to(key), self.before.get(key, MISSING), now(self.table, key, MISSING))
        for key in keys:
            if not same(old := self.before.get(key, MISSING), new := now(self.table, key, MISSING)):
                yield Change(self, key, self.path_to(key), old, new)

    def undo(self) -> None:
        for change in [*self.changes(everywhere=True)]:
            self.store(change.key, change.old)
        if self.cls is None and self.keys is not None and not same((*self.base.keys(self.table),), (*self.keys,)):
            for key in self.keys:  # their order counts too
                self.store(key, self.base.pop(self.table, key))

    def store(self, key: Any, value: Any) -> None:
        if self.cls is not None:
            type.__delattr__(self.cls, key) if value is MISSING else type.__setattr__(self.cls, key, value)
        elif value is MISSING:
            self.base.pop(self.table, key, None)
        else:
            self.base.__setitem__(self.table, key, value)


class Items(Guard):
    """Guards the items of a list, a set or a deque."""

    def __init__(self, items: Any, path: Path) -> None:
        self.items, self.path = items, path
        self.base: Any = next(x for x in (list, set, deque) if issubclass(type(items), x))
        self.before = [*self.base.__iter__(items)]

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        now = [*self.base.__iter__(self.items)]
        if len(now) != len(self.before):
            yield Change(self, None, self.path._replace(text=f"len({self.path.text})"), len(self.before), len(now))
        for i, (old, new) in enumerate(zip(self.before, now, strict=False)):
            if not same(old, new):
                yield Change(self, i, self.path.then(f"[{i}]"), old, new)

    def undo(self) -> None:
        self.base.clear(self.items)
        (set.update if self.base is set else self.base.extend)(self.items, self.before)


@dataclasses.dataclass(eq=False)
class Field(Guard):
    """Guards what `get(owner)` returns, such as a variable of a closure, a slot, or an object's class."""

    owner: Any
    get: Callable[[Any], Any]
    path: Path
    put: Callable[[Any, Any], None] | None = None
    place: int = 0  # the word in the owner that `get` reads, if that is known; see cpython.py

    def __post_init__(self) -> None:
        self.before = self.now()

    def now(self) -> Any:
        try:
            return self.get(self.owner)
        except (AttributeError, ValueError):  # an empty slot or cell
            return MISSING

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        if not same(self.before, new := self.now()):
            yield Change(self, None, self.path, self.before, new)

    def undo(self) -> None:
        if self.put is not None and self.before is not MISSING:
            self.put(self.owner, self.before)


class Parts(Guard):
    """Guards what a function, a `partial` or a `property` is made of. A notebook's reloading changes that in place."""

    def __init__(self, owner: Any, path: Path) -> None:
        self.owner, self.path = owner, path
        self.before = {name: getattr(owner, name, MISSING) for name in PARTS[type(owner)]}

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        for name, old in self.before.items():
            if not same(old, new := getattr(self.owner, name, MISSING)):
                yield Change(self, name, self.path.then(f".{name}"), old, new)

    def undo(self) -> None:
        for change in [*self.changes()] if type(self.owner) is FunctionType else ():
            setattr(self.owner, change.key, change.old)


class Contents(Guard):
    """Guards the elements of a small NumPy array."""

    def __init__(self, array: np.ndarray, path: Path) -> None:
        self.array, self.path, self.before = array, path, array.copy()
        self.layout = array.strides, array.flags.writeable

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        now, then = ((x.shape, x.dtype, x.tobytes()) for x in (self.array, self.before))
        if now != then or (self.array.strides, self.array.flags.writeable) != self.layout:
            yield Change(self, None, self.path, self.before, self.array)

    def undo(self) -> None:
        if self.array.shape == self.before.shape:
            self.array[...] = self.before

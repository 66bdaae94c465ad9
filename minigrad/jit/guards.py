"""A guard remembers one piece of Python state. It can tell how that has changed, and put it back."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.compiler.graph import fingerprint
from minigrad.core.modes import Source
from minigrad.core.text import printable
from minigrad.jit.allowed import PLAIN

MISSING: Any = object()


class Path(NamedTuple):
    """How the call gets to a value, and the line that does so."""

    text: str
    source: Source
    owner: Literal["user", "library", "foreign"] = "user"  # whose state it is


class Change(NamedTuple):
    guard: Guard
    key: Any
    path: Path
    old: Any
    new: Any

    def __str__(self) -> str:
        shown = [_shown(x) for x in (self.old, self.new)]
        how = f" from {shown[0]} to {shown[1]}" if all(shown) else ""
        return printable(f"`{self.path.text}`{how}")


def _shown(x: Any) -> str:
    is_short = type(x) in PLAIN and not (type(x) is int and x.bit_length() > 128)
    return "nothing" if x is MISSING else f"{x!r:.40}" if is_short or isinstance(x, np.number) else ""


def same(a: Any, b: Any) -> bool:
    """Numbers, strings and tuples of them compare by value, and everything else by identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return (type(a) in PLAIN or isinstance(a, np.number)) and fingerprint(a) == fingerprint(b)


class Guard:
    path: Path

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        """Those in what the call read, or `everywhere` that it could have written."""
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError


class Table(Guard):
    """A dict, or the attributes of an object or class: its keys, and the entries that are `read`.

    Of a function's globals only the entries count, since a notebook adds others all the time.
    """

    def __init__(self, table: Any, path: Path, style: Literal["items", "attributes", "globals"], cls: Any = None):
        self.table, self.path, self.style, self.cls = table, path, style, cls
        self.base: Any = next(x for x in (MappingProxyType, OrderedDict, dict) if issubclass(type(table), x))
        self.before = dict(self.base.items(table))
        self.keys = None if style == "globals" else [*self.before]
        self.read: dict[Any, Source] = {}

    def path_to(self, key: Any, source: Source | None = None) -> Path:
        text = self.path.text
        if self.style == "globals":
            text = key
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

    def store(self, key: Any, value: Any) -> None:
        if self.cls is not None:
            type.__delattr__(self.cls, key) if value is MISSING else type.__setattr__(self.cls, key, value)
        elif value is MISSING:
            self.base.pop(self.table, key, None)
        else:
            self.base.__setitem__(self.table, key, value)


class Items(Guard):
    """A list, set or deque."""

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
                yield Change(self, i, self.path._replace(text=f"{self.path.text}[{i}]"), old, new)

    def undo(self) -> None:
        self.base.clear(self.items)
        (set.update if self.base is set else self.base.extend)(self.items, self.before)


@dataclass(eq=False)
class Field(Guard):
    """What `get` gives for an object: a variable of a closure, a slot, a function's code, an object's class."""

    owner: Any
    get: Callable[[Any], Any]
    path: Path
    put: Callable[[Any, Any], None] | None = None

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


class Contents(Guard):
    """A small NumPy array."""

    def __init__(self, array: np.ndarray, path: Path) -> None:
        self.array, self.path, self.before = array, path, array.copy()

    def changes(self, everywhere: bool = False) -> Iterator[Change]:
        now, then = ((x.shape, x.dtype, x.tobytes()) for x in (self.array, self.before))
        if now != then:
            yield Change(self, None, self.path, self.before, self.array)

    def undo(self) -> None:
        if self.array.shape == self.before.shape:
            self.array[...] = self.before


class Guards:
    """All the guards of a replay. Mostly nothing has changed, and a few flat lists show that in some microseconds."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards, self._slow = [*guards], list[Guard]()
        self._keys: list[Any] = []  # views of the tables, whose keys are all strings
        self._sized: list[Any] = []
        self._empty: list[Any] = []
        self._suspect: Guard | None = None  # the one that last showed a change
        columns: dict[Any, list[list[Any]]] = defaultdict(lambda: [[], []])
        for guard in self._guards:
            if isinstance(guard, Table):
                guard.before = {key: guard.before[key] for key in guard.read if key in guard.before}
                if guard.keys == [] and type(guard.table) is dict:
                    self._empty.append(guard.table)
                elif guard.keys is not None:
                    are_names = all(type(key) is str for key in guard.keys)
                    (self._keys if are_names else self._sized).append(guard.base.keys(guard.table))
                tables, keys = columns[dict.get if isinstance(guard.table, dict) else MappingProxyType.get]
                tables += [guard.table] * len(guard.read)
                keys += guard.read
            elif isinstance(guard, Items) and type(guard.items) is guard.base:
                self._sized.append(guard.items)
            elif isinstance(guard, Field) and guard.before is not MISSING:
                columns[guard.get][0].append(guard.owner)
            else:
                self._slow.append(guard)
        self._columns = [(get, *([x, keys, repeat(MISSING)] if keys else [x])) for get, (x, keys) in columns.items()]
        self._seen: tuple[list[Any], list[int], list[Any]] | None = None

    def _objects(self) -> Iterator[Any]:
        return chain(*[map(*column) for column in self._columns], *self._sized)

    def _names(self) -> list[Any]:
        return [*chain(*self._keys)]

    def change(self) -> Change | None:
        """The first that there is."""
        if self._suspect is not None and (found := next(self._suspect.changes(), None)):
            return found
        self._suspect = None
        try:
            if self._seen is not None and not any(self._empty) and not any(any(x.changes()) for x in self._slow):
                names, sizes, objects = self._seen
                is_alike = self._names() == names and [*map(len, self._sized)] == sizes
                if is_alike and all(map(operator.is_, self._objects(), objects)):
                    return None
        except (AttributeError, ValueError):  # a slot or cell has been emptied
            pass
        if (found := next((change for guard in self._guards for change in guard.changes()), None)) is None:
            self._seen = self._names(), [*map(len, self._sized)], [*self._objects()]
        self._suspect = found and found.guard
        return found

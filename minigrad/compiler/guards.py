"""Python values that a trace depends on or sets: entries of a module's attributes, or of an optimizer's group."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from types import ModuleType
from typing import Any

from minigrad.compiler.graph import fingerprint
from minigrad.core.tensor import Tensor

_MISSING = object()
Entry = tuple[dict[str, Any], str, Any]  # a table, a key, and a value or _MISSING


class Guards:
    def __init__(self) -> None:
        self._read: dict[tuple[int, str], Entry] = {}
        self._before: dict[tuple[int, str], Entry] = {}
        self._written: list[Entry] = []
        self._taken: set[tuple[int, str]] = set()
        self._last: _Snapshot | None = None  # from when they last held

    def note_read(self, table: dict[str, Any], key: str) -> None:
        if (id(table), key) not in self._before and (id(table), key) not in self._read:
            value = dict.get(table, key, _MISSING)
            self._read[id(table), key] = table, key, _frozen(value)
            if _holds_settings(value):  # nobody reports which of its attributes are read, so all count
                self._read.setdefault((id(value), ""), ({"": vars(value)}, "", _frozen(vars(value))))

    def note_write(self, table: dict[str, Any], key: str) -> None:
        self._before.setdefault((id(table), key), (table, key, dict.get(table, key, _MISSING)))

    def take_writes(self, wanted: Callable[[Any], bool]) -> list[Entry]:
        """Those of wanted values, which the caller will redo. Each replaced a value that had not been read."""
        found = {
            at: (table, key, value)
            for at, (table, key, old) in self._before.items()
            if old is not _MISSING and at not in self._read and wanted(value := dict.get(table, key))
        }
        self._taken.update(found)
        return list(found.values())

    def undo_writes(self) -> None:
        """Tracing changes nothing; the writes happen after each run instead."""
        entries = [entry for at, entry in self._before.items() if at not in self._taken]
        self._written = [(table, key, dict.get(table, key, _MISSING)) for table, key, _ in entries]
        for entry in self._before.values():
            _store(*entry)

    def redo_writes(self) -> None:
        for entry in self._written:
            _store(*entry)

    def writes_match(self, other: Guards) -> bool:
        return _same([value for _, _, value in self._written], [value for _, _, value in other._written])

    def hold(self) -> bool:
        if self._last is None or not self._last.is_current():
            if not all(_same(dict.get(table, key, _MISSING), seen) for table, key, seen in self._read.values()):
                return False
            self._last = _Snapshot(self._read.values())
        return True


class _Snapshot:
    """Every object that some entries hold, in one flat list. Mostly nothing has changed, and this shows it quickly."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.tables, self.keys = [table for table, _, _ in entries], [key for _, key, _ in entries]
        self.containers: list[Any] = []  # lists, and views that follow their dicts
        found, seen = [*self._objects()], set()
        for item in found:  # which grows
            if id(item) in seen:
                continue
            seen.add(id(item))
            if type(item) is tuple:
                found += item
            elif type(item) is list:
                self.containers.append(item)
                found += item
            elif type(item) in (dict, defaultdict):
                self.containers += item.keys(), item.values()
                found += item.values()
        self.sizes, self.objects = [*map(len, self.containers)], [*self._objects()]

    def _objects(self) -> Iterable[Any]:
        return chain(map(dict.get, self.tables, self.keys, repeat(_MISSING)), *self.containers)

    def is_current(self) -> bool:
        return [*map(len, self.containers)] == self.sizes and all(map(operator.is_, self._objects(), self.objects))


def _holds_settings(value: Any) -> bool:
    """Is it a plain object of the user's, like a model's `config`?"""
    is_ours = type(value).__module__.partition(".")[0] == "minigrad"
    return not (is_ours or callable(value) or isinstance(value, (ModuleType, Tensor))) and hasattr(value, "__dict__")


def _store(table: dict[str, Any], key: str, value: Any) -> None:
    if value is _MISSING:
        table.pop(key, None)
    else:
        dict.__setitem__(table, key, value)


def _frozen(value: Any) -> Any:
    """Lists and dicts are copied, so that a change made in place shows."""
    if type(value) in (dict, defaultdict):
        return {key: _frozen(item) for key, item in value.items()}
    return [*map(_frozen, value)] if type(value) is list else value


def _same(now: Any, seen: Any) -> bool:
    """Containers and plain values compare by content, and everything else by identity."""
    if now is seen:
        return True
    if type(seen) is dict and type(now) in (dict, defaultdict):
        return _same_items(now, seen) and _same_items(now.values(), seen.values())
    if type(now) is not type(seen):
        return False
    if isinstance(now, (list, tuple)):
        return _same_items(now, seen)
    return isinstance(now, (int, float, str)) and fingerprint(now) == fingerprint(seen)


def _same_items(now: Any, seen: Any) -> bool:
    return len(now) == len(seen) and (all(map(operator.is_, now, seen)) or all(map(_same, now, seen)))

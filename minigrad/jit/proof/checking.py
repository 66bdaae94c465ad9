"""Checking all the guards of a replay, at every call.

A training step has hundreds of guards, and to ask each in Python would take longer than a small step. But mostly
nothing has changed. So one *look* gathers the versions of the guarded dicts and classes, and the addresses of the other
guarded objects, and a comparison of bytes shows that they are those of the last call. Only if they differ is each guard
asked, since a new object may be equal to the old one.
"""

import ctypes
import gc
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, repeat
from types import FunctionType
from typing import Any

from minigrad.jit.proof import cpython
from minigrad.jit.proof.cpython import addresses
from minigrad.jit.proof.guards import MISSING, Change, Field, Guard, Items, Parts, Table


class GuardSet:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = [*guards]
        self._suspect: Guard | None = None  # the guard that last showed a change, and so is asked first
        self._seen: tuple[Any, ...] | None = None  # the `_look` when all guards last held
        self._alive: list[Any] = []  # the objects of that look, so that no others get their addresses
        self._restless: set[Table] = set()  # their versions have changed although the guards held, so are of no use
        self._arrange()
        for table in [guard for guard in self._guards if isinstance(guard, Table)]:  # keep no unread value alive
            table.before = {key: table.before[key] for key in table.read if key in table.before}

    def change(self) -> Change | None:
        """The first change that a guard finds, or None if they all hold."""
        if self._suspect is not None and (found := next(self._suspect.changes(), None)):
            return found
        if self._seen is not None and self._looks_the_same():
            return None
        if (found := next((change for guard in self._guards for change in guard.changes()), None)) is None:
            restless = {table for table, version, then in self._versions if version.value != then or not then}
            if restless or not self._is_arranged:
                self._restless |= restless
                self._arrange()
            self._seen = None
            objects = self._objects()
            self._alive = objects + gc.get_referents(*self._functions) + [field.now() for field in self._placed]
            seen = self._look(objects)
            if not any(any(guard.changes()) for guard in self._guards):  # another thread may have written meanwhile
                self._seen = seen
        self._suspect = found and found.guard
        return found

    def _looks_the_same(self) -> bool:
        if any(self._empty) or (self._slow and any(any(guard.changes()) for guard in self._slow)):
            return False
        try:
            return self._look(self._objects()) == self._seen
        except (AttributeError, ValueError):  # a slot or cell has been emptied
            return False

    def _look(self, objects: list[Any]) -> tuple[Any, ...]:
        return addresses(objects), [*map(len, self._walked)], self._read_places()

    def _objects(self) -> list[Any]:
        objects = gc.get_referents(*self._opened)
        for get, *arguments in self._columns:
            objects += map(get, *arguments)
        objects += chain.from_iterable(self._walked)
        return objects

    def _arrange(self) -> None:
        """Sort the guards by the quickest way to list their objects."""
        self._seen, self._is_arranged = None, False  # in case Ctrl-C stops this halfway
        self._empty: list[Any] = []  # dicts that must stay so
        self._versions: list[tuple[Table, Any, int]] = []  # a live view of each, and what it is now
        self._functions: list[FunctionType] = []
        self._placed: list[Field] = []  # the places of these are read
        self._opened: list[Any] = []  # the collector lists the parts of all these in one call
        self._walked: list[Any] = []  # these are iterated over, and must keep their lengths
        self._slow: list[Guard] = []  # these are asked at every call
        columns: dict[Any, list[list[Any]]] = defaultdict(lambda: [[], []])  # by getter: the objects, and any keys
        for guard in self._guards:
            if isinstance(guard, Table):
                self._add_table(guard, *columns[dict.get])
            elif isinstance(guard, Items) and type(guard.items) is guard.base:
                self._walked.append(guard.items)
            elif isinstance(guard, Parts):
                (self._functions if type(guard.owner) is FunctionType else self._opened).append(guard.owner)
            elif isinstance(guard, Field) and guard.place:
                self._placed.append(guard)
            elif isinstance(guard, Field) and guard.before is not MISSING:
                columns[guard.get][0].append(guard.owner)
            else:
                self._slow.append(guard)
        places = [field.place for field in self._placed] + [ctypes.addressof(x) for _, x, _ in self._versions]
        self._read_places = cpython.reader([*places, *chain(*map(cpython.places_of_parts, self._functions))])
        self._columns = [(f, x, keys, repeat(MISSING)) if keys else (f, x) for f, (x, keys) in columns.items() if x]
        self._is_arranged = True

    def _add_table(self, guard: Table, tables: list[Any], keys: list[Any]) -> None:
        """One version stands for the whole table. Without one, its keys are listed and its entries are looked up."""
        has_version = guard.cls is not None or (cpython.DICTS_HAVE_VERSIONS and guard.base is dict)
        if has_version and guard not in self._restless:
            version = cpython.version_of_dict(guard.table) if guard.cls is None else cpython.version_of(guard.cls)
            self._versions.append((guard, version, version.value))
        elif guard.keys == [] and type(guard.table) is dict:
            self._empty.append(guard.table)
        else:
            if guard.keys is not None:
                self._walked.append(guard.base.keys(guard.table))
            tables += [guard.table] * len(guard.read)
            keys += guard.read

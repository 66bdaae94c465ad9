"""Checking all the guards of a replay, at every call.

A training step has hundreds of guards, and to ask each in Python would take longer than a small step. But mostly
nothing has changed. So C code lists all the guarded objects, and one comparison of bytes shows that their addresses are
those of the last call. Only if they differ is each guard asked, since a new object may be equal to the old one.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, repeat
from types import FunctionType
from typing import Any

from minigrad.jit.proof.allowed import PLAIN
from minigrad.jit.proof.cpython import addresses, parts_of, version_of
from minigrad.jit.proof.guards import MISSING, Change, Field, Guard, Items, Parts, Table


class GuardSet:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = [*guards]
        self._suspect: Guard | None = None  # the guard that last showed a change, and so is asked first
        self._seen: tuple[Any, ...] | None = None  # the `_look` when all guards last held
        self._alive: list[Any] = []  # the objects of that look, so that no others get their addresses
        self._arrange(whole_tables=True)
        for table in [guard for guard in self._guards if isinstance(guard, Table)]:  # keep no unread value alive
            table.before = {key: table.before[key] for key in table.read if key in table.before}

    def change(self) -> Change | None:
        """The first change that a guard finds, or None if they all hold."""
        if self._suspect is not None and (found := next(self._suspect.changes(), None)):
            return found
        if self._seen is not None and self._looks_the_same():
            return None
        if (found := next((change for guard in self._guards for change in guard.changes()), None)) is None:
            if (self._seen is not None and self._suspect is None) or not all(self._versions):
                self._arrange(whole_tables=False)
            self._alive = self._objects()
            self._seen = self._look(self._alive)
            self._alive += gc.get_referents(*self._functions)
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
        return addresses(objects), [*map(len, self._sized)], b"".join(self._views)

    def _objects(self) -> list[Any]:
        objects = gc.get_referents(*self._opened)
        for get, *arguments in self._columns:
            objects += map(get, *arguments)
        objects += chain.from_iterable(self._walked)
        return objects

    def _arrange(self, whole_tables: bool) -> None:
        """Sort the guards by the quickest way to list their objects.

        To list a whole table is quicker than to look up some entries, unless the other entries keep changing.
        """
        self._empty: list[Any] = []  # dicts that must stay so
        self._versions: list[Any] = []  # of classes
        self._functions: list[FunctionType] = []
        self._opened: list[Any] = []  # the collector lists the parts of all these in one call
        self._walked: list[Any] = []  # these are iterated over
        self._sized: list[Any] = []  # and these must keep their lengths
        self._slow: list[Guard] = []  # these are asked at every call
        columns: dict[Any, list[list[Any]]] = defaultdict(lambda: [[], []])  # by getter: the objects, and any keys
        for guard in self._guards:
            if isinstance(guard, Table):
                if not self._add_table(guard, whole_tables):
                    tables, keys = columns[dict.get]
                    tables += [guard.table] * len(guard.read)
                    keys += guard.read
            elif isinstance(guard, Items) and type(guard.items) is guard.base:
                self._walked.append(guard.items)
                self._sized.append(guard.items)
            elif isinstance(guard, Parts):
                (self._functions if type(guard.owner) is FunctionType else self._opened).append(guard.owner)
            elif isinstance(guard, Field) and guard.before is not MISSING:
                columns[guard.get][0].append(guard.owner)
            else:
                self._slow.append(guard)
        self._views = [memoryview(x) for x in self._versions] + [*map(parts_of, self._functions)]
        self._columns = [(get, *([x, keys, repeat(MISSING)] if keys else [x])) for get, (x, keys) in columns.items()]

    def _add_table(self, guard: Table, whole: bool) -> bool:
        """Arrange for the table's keys to be checked. Returns whether that covers its values too."""
        table = guard.table
        if guard.keys == [] and type(table) is dict:
            self._empty.append(table)
            return True
        if whole and guard.cls is not None:
            self._versions.append(version_of(guard.cls))
            return True
        if guard.keys is not None:
            self._walked.append(keys := guard.base.keys(table))
            self._sized.append(keys)
        # Listing all values pays if a good part is read, and if holding on to the rest keeps nothing large alive.
        rest = [value for key, value in guard.before.items() if key not in guard.read]
        pays = len(rest) <= 3 * len(guard.read) and all(type(x) in PLAIN or type(x) is FunctionType for x in rest)
        if not (whole and pays and guard.keys is not None and type(table) is dict):
            return False
        # An object's attributes may be stored in another order than they were set in.
        if addresses(gc.get_referents(table)) == addresses([*table.values()]):
            self._opened.append(table)
        else:
            self._walked.append(table.values())
        return True

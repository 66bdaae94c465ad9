"""Replaying a call although a number that it reads has changed.

In `loss + weight * penalty`, the float `weight` goes straight into a tensor op, and the Python never looks at it. If
that is so wherever the call names `weight`, its value cannot change what the Python does. A replay then needs no
guard on it. It fetches the number, and hands it to the plan in the tensor that `numbers` has put in its place.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.core.value import Value
from minigrad.jit.proof.allowed import FLOATS, trust_in
from minigrad.jit.proof.guards import Field, Table
from minigrad.jit.proof.reach import Reach

OPERATORS = ("add", "sub", "mul", "div")
Place = tuple[int, int]  # the id of some code, and an instruction's offset
Name = tuple[str, str]  # "global", "cell" or "attribute", and the name


class Operand(NamedTuple):
    """A number that a replay fetches. It may stand in several places, as in each layer of a model."""

    fetchers: list[Callable[[], Any]]
    kind: type
    values: list[Value]  # that stood for it in the watched call

    def fetch(self) -> Any:
        """None, unless all its places hold the same number, of the same type as before."""
        first, *rest = [fetch() for fetch in self.fetchers]
        is_same = type(first) is self.kind and all(type(x) is self.kind and repr(x) == repr(first) for x in rest)
        return first if is_same else None


class Operands:
    """The evidence, which a Watch collects."""

    def __init__(self) -> None:
        self.looked_at: set[Name] = set()  # the names that are used in any other way
        self.names: dict[Place, list[Name]] = defaultdict(list)  # of the operands of each operator
        self.reached: Counter[Place] = Counter()  # how often its line began
        self._taken: Counter[tuple[Place, Name]] = Counter()  # how often it gave its number to an op
        self._users: dict[Value, set[tuple[frozenset[Name], int]]] = defaultdict(set)
        self._numbers: dict[int, Any] = {}

    def lifted(self, op: str, given: tuple[Any, ...], value: Value) -> None:
        """`value` takes the place of a number among the inputs that `op` was `given`."""
        frame: Any = sys._getframe(1)
        while trust_in(str(frame.f_globals.get("__name__"))) == "engine":
            frame = frame.f_back
        place, number = (id(frame.f_code), frame.f_lasti), next((x for x in given if type(x) in FLOATS), None)
        names = self.names.get(place, ()) if op in OPERATORS and number is not None else ()
        self._numbers[id(number)] = number
        self._taken.update((place, name) for name in names)
        self._users[value].add((frozenset(names), id(number)))

    def release(self, reach: Reach) -> list[Operand]:
        """The numbers that were only ever operands. Their guards are removed."""
        if reach.any_name is not None:
            return []
        doubtful = {x for at, names in self.names.items() for x in names if self._taken[at, x] != self.reached[at]}
        found = []
        for key, number in self._numbers.items():
            values = [value for value, users in self._users.items() if any(user == key for _, user in users)]
            users = {user for value in values for user in self._users[value]}
            holders = reach.holders.get(key, [])
            if not holders or None in holders or any(user != key for _, user in users):
                continue  # the call can also get it another way, or another number has shared its tensor
            name, *others = {_name_of(*holder) for holder in filter(None, holders)}
            if not others and name not in doubtful | self.looked_at and all(name in names for names, _ in users):
                fetchers = [_released(reach, *holder) for holder in filter(None, holders)]
                found.append(Operand(fetchers, type(number), values))
        return found


def _name_of(guard: Table | Field, name: str) -> Name:
    if isinstance(guard, Field):
        return "cell" if type(guard.owner) is CellType else "attribute", name
    return "global" if guard.style == "globals" else "attribute", name


def _released(reach: Reach, guard: Table | Field, name: str) -> Callable[[], Any]:
    if isinstance(guard, Field):
        reach.guards.remove(guard)
        return guard.now
    del guard.read[name]
    return partial(guard.base.get, guard.table, name)


def value_for(number: Any, like: Value) -> Value:
    return Value(like.meta.device.from_numpy(np.array(dtypes.scalar(float(number), like.meta.dtype))), like.meta)

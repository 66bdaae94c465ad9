"""Floats that need no guard, so that a call can be replayed although they have changed.

In `loss + weight * penalty`, the float `weight` goes straight into a tensor op, and the Python never looks at it. If
that is so wherever the call names `weight`, its value cannot change what the Python does. A replay then fetches the
number, and hands it to the plan in the tensor that the trace has put in its place (see tracing/numbers.py).
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType
from typing import Any, NamedTuple

from minigrad.core import Value
from minigrad.jit.proof.allowed import FLOATS, trust_at
from minigrad.jit.proof.bytecode import Use
from minigrad.jit.proof.guards import Field, Table
from minigrad.jit.proof.reach import Reach

Operator = tuple[int, int]  # a `+`, `-`, `*` or `/`: the id of its code, and its instruction's offset
Name = tuple[str, str]  # "global", "cell" or "attribute", and the name


class FetchedFloat(NamedTuple):
    """A float that a replay fetches. It may stand in several places, as in each layer of a model."""

    fetchers: list[Callable[[], Any]]  # one for each place
    kind: type
    values: list[Value]  # the tensors that stood for it in the watched call

    def fetch(self) -> Any:
        """The number. None if its places now hold different numbers, or one of another type."""
        first, *rest = [fetch() for fetch in self.fetchers]
        is_same = type(first) is self.kind and all(type(x) is self.kind and repr(x) == repr(first) for x in rest)
        return first if is_same else None


class FloatUses:
    """What a watched call does with its floats."""

    def __init__(self) -> None:
        self.looked_at: set[Name] = set()  # the names that are used in any other way than beside an operator
        self._operands: dict[Operator, set[Name]] = defaultdict(set)
        self._on_line: dict[tuple[int, int | None], set[Operator]] = defaultdict(set)
        self._reached: Counter[Operator] = Counter()  # how often its line began
        self._taken: Counter[tuple[Operator, Name]] = Counter()  # how often it gave the number to a tensor op
        self._users: dict[Value, set[tuple[frozenset[Name], int]]] = defaultdict(set)  # with the id of the number
        self._numbers: dict[int, Any] = {}  # by id

    def note(self, use: Use, code: CodeType, line: int | None) -> None:
        if use.operator < 0:
            self.looked_at.add((use.kind, use.name))
        else:
            self._operands[id(code), use.operator].add((use.kind, use.name))
            self._on_line[id(code), line].add((id(code), use.operator))

    def line_begins(self, code: CodeType, line: int) -> None:
        self._reached.update(self._on_line.get((id(code), line), ()))

    def lifted(self, op: str, given: tuple[Any, ...], value: Value) -> None:
        """`value` takes the place of a number among the inputs that `op` was `given`."""
        frame: Any = sys._getframe(1)
        while trust_at(frame) == "engine":
            frame = frame.f_back
        operator, number = (id(frame.f_code), frame.f_lasti), next((x for x in given if type(x) in FLOATS), None)
        names = self._operands.get(operator, ()) if op in ("add", "sub", "mul", "div") and number is not None else ()
        self._numbers[id(number)] = number
        self._taken.update((operator, name) for name in names)
        self._users[value].add((frozenset(names), id(number)))

    def release(self, reach: Reach) -> list[FetchedFloat]:
        """Find the floats that only ever went into tensor ops, and remove their guards."""
        if reach.any_name is not None:
            return []
        # An operator that ran more often than it called an op has also computed with plain numbers.
        doubtful = {x for at, names in self._operands.items() for x in names if self._taken[at, x] != self._reached[at]}
        found = []
        for key, number in self._numbers.items():
            values = [value for value, users in self._users.items() if any(user == key for _, user in users)]
            users = {user for value in values for user in self._users[value]}
            holders = reach.holders.get(key, [])
            if not holders or None in holders or any(user != key for _, user in users):
                continue  # the call can also get it another way, or another number has shared its tensor
            name, *others = {_name_of(*holder) for holder in filter(None, holders)}
            if not others and name not in doubtful | self.looked_at and all(name in names for names, _ in users):
                fetchers = [_guard_to_fetcher(reach, *holder) for holder in filter(None, holders)]
                found.append(FetchedFloat(fetchers, type(number), values))
        return found


def _name_of(guard: Table | Field, name: str) -> Name:
    if isinstance(guard, Field):
        return "cell" if type(guard.owner) is CellType else "attribute", name
    return "global" if guard.style == "globals" else "attribute", name


def _guard_to_fetcher(reach: Reach, guard: Table | Field, name: str) -> Callable[[], Any]:
    if isinstance(guard, Field):
        reach.guards.remove(guard)
        return guard.now
    del guard.read[name]
    return partial(guard.base.get, guard.table, name)

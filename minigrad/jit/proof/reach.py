"""What a call can get at. All of that is *within reach*, and gets a guard.

At first that is the function and its arguments. The items of a container within reach are within reach too. An
attribute is only once the running code has named it: a line with `.scale` in it brings the `scale` of every object
within reach. That needs no knowledge of which object is meant, and it guards the attribute before the line runs.
"""

import contextlib
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.base import Source, place, printable
from minigrad.core import Device
from minigrad.jit.proof import allowed
from minigrad.jit.proof.guards import MISSING, Field, Guard, Path, Table, as_text

Holder = tuple[Table | Field, str]  # the guard on a variable or an attribute, and its name
#: C code looks for these without naming them: `**x` for the first, NumPy for the second, and a module for the third.
_READ_IN_C = ("keys", "dtype", "__getattr__")


class Reach:
    """After a refusal it guards nothing more, unless it is `thorough`: a report needs all guards, to undo the call."""

    def __init__(self, thorough: bool) -> None:
        self.thorough = thorough
        self.refusal = ""  # the first reason why the call cannot be replayed
        self.guards: list[Guard] = []
        self.seen: dict[int, Any] = {}  # the objects within reach, by id
        self.holders: dict[int, list[Holder | None]] = defaultdict(list)  # by a float's id. None is any other way to it
        self.any_name: Source | None = None  # the line that computes a name, and so may read every attribute
        self._names: dict[str, Source] = {}  # the attributes that the running code has named
        self._users_names: set[str] = set()  # those that untrusted code has named
        self._tables: list[Table] = []  # of attributes, which wait to be named
        self._fields: dict[str, list[Field]] = defaultdict(list)  # slots and closure variables, which wait likewise
        self._waiting: dict[int, list[tuple[Any, ...]]] = defaultdict(list)  # by the id of code that has not run yet
        self._has_run: set[int] = set()
        self._queue: deque[tuple[Any, Path]] = deque()  # objects to visit; recursion could go too deep
        # For `finish`:
        self._reporting: dict[int, Table] = {}  # dicts that report their reads, as an optimizer's groups do
        self._has_dict_class: Source | None = None  # the line that could get at the class `dict`
        self._texts: dict[str, Source] = {}  # the strings within reach, of which a computed name may be made
        self._unfollowed: set[str] = set()  # entries of minigrad's modules whose contents have no guards
        self._has_numpy = False

    @property
    def is_active(self) -> bool:
        return self.thorough or not self.refusal

    def refuse(self, why: str, source: Source) -> None:
        """Rule a replay out."""
        if source is self.any_name and why.startswith("it uses"):
            why = f"it computes the name of an attribute, and so could use{why.removeprefix('it uses')}"
        self.refusal = self.refusal or f"{place(source)}: {printable(why)}"

    @contextlib.contextmanager
    def refusing_errors(self, source: Source) -> Iterator[None]:
        """An object may raise when it is inspected. That is a reason to refuse, and no error of the function's."""
        try:
            yield
        except Exception as error:
            self.refuse(f"it uses something that cannot be watched ({error})", source)

    def finish(self) -> None:
        """At the end of the call, deal with what is harmless alone but not together with something else."""
        if source := self._has_dict_class or self.any_name:  # `dict.get(group, "lr")` would not be reported
            for table in self._reporting.values():
                if "param_groups" in self._users_names or self.any_name or ".param_groups[" not in table.path.text:
                    for key in table.before:
                        self.read(table, key, source)
        for text, source in self._texts.items():
            if self._has_numpy and len(text) < 6 and text.lower() in ("now", "today"):
                self.refuse(f"NumPy could read the clock for {text!r}", source)
            for name in allowed.names_in_text(text) if self.any_name else ():
                if name in self._unfollowed or not allowed.is_safe_name(name):
                    self.refuse(f"it could compute the name `{name}`, which leads to state that is not watched", source)

    # Objects

    def reach(self, x: Any, path: Path) -> None:
        """Bring `x` within reach, and all that follows from it."""
        if type(x) in allowed.FLOATS:
            self.holders[id(x)].append(None)
        if type(x) is str:
            self._texts.setdefault(x, path.source)
        if type(x) in allowed.PLAIN:
            return
        self._note_numpy(x, path)
        self._queue.append((x, path))
        if len(self._queue) == 1:  # otherwise a caller is working through the queue already
            while self._queue:
                if self.is_active:
                    with self.refusing_errors(self._queue[0][1].source):
                        self._visit(*self._queue[0])
                self._queue.popleft()

    def _visit(self, x: Any, path: Path) -> None:
        """Guard the object, and reach what it holds. `Objects` knows how."""
        raise NotImplementedError

    def _note_numpy(self, x: Any, path: Path) -> None:
        """With anything of NumPy's, its settings are within reach: its arithmetic and its text depend on them."""
        defined = x if type(x) in (type, types.BuiltinFunctionType) else type(x)
        if not self._has_numpy and defined.__module__ == "numpy":
            self._has_numpy = True
            if {"print", "log", "call"} & {*np.geterr().values()}:
                self.refuse("NumPy is set to report its errors", path.source)
            self.guards += Field(np.geterr, as_text, path), Field(np.get_printoptions, as_text, path)

    def read(self, table: Table, key: Any, source: Source, follow: bool = True) -> None:
        """Guard one entry of a table. With `follow`, its value comes within reach."""
        value, is_new = table.before.get(key), key not in table.read
        table.read.setdefault(key, source)
        if type(value) in allowed.FLOATS:
            if is_new:
                self._note_numpy(value, table.path)
                self.holders[id(value)].append(None if table.style == "items" else (table, key))
        elif follow and type(value) is str:
            if table.style != "attributes" or not key.startswith("__"):  # `__name__` and its kin are not the user's
                self._texts.setdefault(value, source)
        elif follow and type(value) not in allowed.PLAIN and (is_new or id(value) not in self.seen):
            path = table.path_to(key)
            if table.cls and key not in self._users_names and not self.any_name and allowed.is_our_function(value):
                if key not in allowed.NOT_COMPUTING:  # to guard all the library's methods would slow every replay down
                    self.when_it_runs(value, path, Reach.reach)
                return
            is_on_layer = table.style == "attributes" and "_members" in table.before and not key.startswith("_")
            self.reach(value, path._replace(owner="user") if is_on_layer and path.owner == "library" else path)

    # Guards that wait until some code runs

    def when_it_runs(self, function: types.FunctionType, path: Path, method: Callable[..., None]) -> None:
        """`method` is not bound to the Reach, since that cycle would keep all that is within reach alive."""
        self._waiting[id(function.__code__)].append((method, function, path))
        if id(function.__code__) in self._has_run:
            self.runs(function.__code__)

    def runs(self, code: types.CodeType) -> None:
        """This code is about to run."""
        self._has_run.add(id(code))
        for method, function, path in self._waiting.pop(id(code), ()):
            method(self, function, path)

    # Guards that wait for a name

    def name(self, name: str, source: Source, again: bool = False) -> None:
        """The running code mentions this attribute."""
        if name not in self._names or again:
            self._names.setdefault(name, source)
            for table in [table for table in self._tables if name in table.before]:
                self.read(table, name, source)
            for field in self._fields.pop(name, ()):
                self.guard_field(field, source)

    def name_all(self, source: Source) -> None:
        """The running code computes the name of an attribute."""
        if self.any_name is None:
            self.any_name = source
            for table in [*self._tables]:
                self._read_all(table, source)
            for name in [*self._fields]:
                self.name(name, source)

    def users_name(self, name: str, source: Source) -> None:
        """Code that is not trusted mentions this attribute."""
        if not allowed.is_safe_name(name):
            self.refuse(f"it uses `{name}`, which leads to state that cannot be watched", source)
        is_new = name not in self._users_names
        self._users_names.add(name)
        self.name(name, source, again=is_new)
        if name in allowed.READS_ANY_ATTRIBUTE:
            self.name_all(source)
        elif name in ("__class__", "__eq__", "__ne__"):
            self._has_dict_class = source

    def add_attributes(self, attributes: Any, path: Path, cls: type | None = None, without: Any = ()) -> Table:
        """Guard which attributes an object or a class has, and the value of each once it is named."""
        table = Table(attributes, path, "attributes", cls)
        for name in without:
            table.before.pop(name, None)
        self.guards.append(table)
        self._tables.append(table)
        if "__array_interface__" in table.before:
            self.refuse(f"it uses `{path.text}`, whose memory cannot be watched", path.source)
        for name in [name for name in table.before if name in self._names or name in _READ_IN_C]:
            self.read(table, name, self._names.get(name, path.source))
        if self.any_name is not None:
            self._read_all(table, self.any_name)
        return table

    def _read_all(self, table: Table, source: Source) -> None:
        entries, in_our_class = table.before, table.cls is not None and allowed.is_our_class(table.cls)
        for name in ("__annotations__", "__annotations_cache__"):  # from Python 3.14 on, a class uses the second
            if type(annotations := entries.get(name)) is dict and id(annotations) not in self.seen:
                self.seen[id(annotations)] = annotations  # the types in it are not followed: they are mostly `typing`'s
                self.guards.append(Table.whole(annotations, table.path_to(name, source)))
        if "__dataclass_fields__" in entries and not in_our_class:
            self.read(table, "__dataclass_fields__", source)
        # `getattr(F, name)` picks a function. It is not taken to lead on to the modules that `F` imports.
        is_our_module = "__spec__" in entries and str(entries.get("__name__")).partition(".")[0] == "minigrad"
        only_code = is_our_module or (in_our_class and issubclass(table.cls, Device))
        skipped = (*allowed.INTERPRETERS, *allowed.NOT_COMPUTING) if in_our_class else allowed.INTERPRETERS
        for name, value in entries.items():
            if type(name) is str and name not in skipped:
                follow = not only_code or isinstance(value, (types.FunctionType, type, property))
                self.read(table, name, source, follow)
                if not (follow or allowed.is_fixed(value)):
                    self._unfollowed.add(name)

    def add_field(self, name: str, field: Field) -> None:
        """Guard a slot or a variable of a closure, once it is named."""
        if source := self._names.get(name, self.any_name):
            self.guard_field(field, source)
        else:
            self._fields[name].append(field)

    def guard_field(self, field: Field, source: Source) -> None:
        field.path = field.path._replace(source=source)
        self.guards.append(field)
        if type(field.before) in allowed.FLOATS:
            self._note_numpy(field.before, field.path)
            self.holders[id(field.before)].append((field, field.path.text.rpartition(".")[2]))
        elif field.before is not MISSING:
            self.reach(field.before, field.path)

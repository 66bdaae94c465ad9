"""All the Python state that a call can get at, with a guard on each piece of it.

It starts from the function and its arguments. An item of a container is always within reach. An attribute is once the
running code has named it, on whichever object. So a guard is in place before the code can read or write what it guards.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np

from minigrad.base.text import place, printable
from minigrad.core.device import Device
from minigrad.core.modes import Source
from minigrad.jit.proof import allowed
from minigrad.jit.proof.allowed import trust_in
from minigrad.jit.proof.guards import MISSING, Field, Guard, Path, Table


class Reach:
    def __init__(self, thorough: bool) -> None:
        """After a refusal nothing more is guarded, unless it is `thorough`, so that everything can be undone."""
        self.thorough, self.refusal = thorough, ""
        self.guards: list[Guard] = []
        self.seen: dict[int, Any] = {}
        #: By the id of a float: the variables and attributes that hold it, and a None for any other way to it.
        self.holders: dict[int, list[tuple[Table | Field, str] | None]] = defaultdict(list)
        self.names: dict[str, Source] = {}
        self.any_name: Source | None = None  # the line that computes the name of an attribute
        #: Library functions that the user's code has not named, by the id of their code. Each is guarded if it runs.
        self._idle: dict[int, list[tuple[types.FunctionType, Path]]] = defaultdict(list)
        self._woken: set[int] = set()
        self._attributes: list[Table] = []
        self._modules: dict[Table, str] = {}
        self._fields: dict[str, list[Field]] = defaultdict(list)  # which wait for their name
        self._reporting: dict[int, Table] = {}
        self._has_numpy = False
        self._texts: dict[str, Source] = {}  # the strings within reach, of which a computed name may be made
        self._unfollowed: set[str] = set()  # entries of minigrad's modules whose contents have no guards
        self.users_names: set[str] = set()
        self.has_dict_class: Source | None = None
        self._queue: deque[tuple[Any, Path]] = deque()

    def refuse(self, why: str, source: Source) -> None:
        """The call cannot be replayed. The first reason is kept."""
        if source is self.any_name and why.startswith("it uses"):
            why = f"it computes the name of an attribute, and so could use{why.removeprefix('it uses')}"
        self.refusal = self.refusal or f"{place(source)}: {printable(why)}"

    @contextlib.contextmanager
    def refusing_errors(self, source: Source) -> Iterator[None]:
        """An object that is too odd to be looked at is no error of the function's."""
        try:
            yield
        except Exception as error:
            self.refuse(f"it uses something that cannot be watched ({error})", source)

    @property
    def is_active(self) -> bool:
        return self.thorough or not self.refusal

    def reach(self, x: Any, path: Path) -> None:
        if type(x) in allowed.FLOATS:
            self.holders[id(x)].append(None)
        if type(x) is str:
            self._texts.setdefault(x, path.source)
        if type(x) in allowed.PLAIN:
            return
        self.note_numpy(x, path)
        self._queue.append((x, path))
        if len(self._queue) == 1:  # or else a call further up is at work
            while self._queue:
                if self.is_active:
                    with self.refusing_errors(self._queue[0][1].source):
                        self._visit(*self._queue[0])
                self._queue.popleft()

    def finish(self) -> None:
        """The call has ended. Refuse it for what is harmless alone, but not together with something else."""
        if source := self.has_dict_class or self.any_name:
            self._distrust_reports(source)
        for text, source in self._texts.items():
            if self._has_numpy and len(text) < 6 and text.lower() in ("now", "today"):
                self.refuse(f"NumPy could read the clock for {text!r}", source)
            for name in allowed.names_in_text(text) if self.any_name else ():
                if name in self._unfollowed or not allowed.is_safe_name(name):
                    self.refuse(f"it could compute the name `{name}`, which leads to state that is not watched", source)

    def note_numpy(self, x: Any, path: Path) -> None:
        """NumPy's arithmetic and text depend on its settings."""
        defined = x if type(x) in (type, types.BuiltinFunctionType) else type(x)
        if not self._has_numpy and defined.__module__ == "numpy":
            self._has_numpy = True
            if {"print", "log", "call"} & {*np.geterr().values()}:
                self.refuse("NumPy is set to report its errors", path.source)
            self.guards += Field(np.geterr, as_text, path), Field(np.get_printoptions, as_text, path)

    def name(self, name: str, source: Source, again: bool = False) -> None:
        """The running code mentions this attribute."""
        if name not in self.names or again:
            self.names.setdefault(name, source)
            for table in [table for table in self._attributes if name in table.before]:
                self.read(table, name, source)
            for field in self._fields.pop(name, ()):
                self._guard(field, source)

    def name_all(self, source: Source) -> None:
        if self.any_name is None:
            self.any_name = source
            for table in [*self._attributes]:
                self._read_named(table)
            for name in [*self._fields]:
                self.name(name, source)

    def read(self, table: Table, key: Any, source: Source, follow: bool = True) -> None:
        if key not in table.read:
            table.read[key] = source
            if type(number := table.before.get(key)) in allowed.FLOATS:
                self.note_numpy(number, table.path)
                return self.holders[id(number)].append(None if table.style == "items" else (table, key))
        elif not follow or id(old := table.before.get(key)) in self.seen or type(old) in allowed.FLOATS:
            return
        if follow and type(value := table.before.get(key)) is str:
            if table.style != "attributes" or not key.startswith("__"):  # `__name__` and its kin are not the user's
                self._texts.setdefault(value, source)
        elif follow and type(value) not in allowed.PLAIN:
            path = table.path_to(key)
            if table.cls and key not in self.users_names and not self.any_name and is_librarys(value):
                return None if key in _NOT_COMPUTING else self._reach_if_it_runs(value, path)
            is_users = table.style == "attributes" and "_members" in table.before and not key.startswith("_")
            self.reach(value, path._replace(owner="user") if is_users and path.owner == "library" else path)

    def _reach_if_it_runs(self, function: types.FunctionType, path: Path) -> None:
        self._idle[id(function.__code__)].append((function, path))
        if id(function.__code__) in self._woken:
            self.wake(function.__code__)

    def wake(self, code: types.CodeType) -> None:
        """This code of the library's is about to run."""
        self._woken.add(id(code))
        for function, path in self._idle.pop(id(code), ()):
            self.reach(function, path)

    def reported(self, table: dict[str, Any], key: str, source: Source) -> None:
        if id(table) in self._reporting:
            self.read(self._reporting[id(table)], key, source)

    def _distrust_reports(self, source: Source) -> None:
        """Code that has both such a dict and the class `dict` can read past its reports: `dict.get(group, "lr")`."""
        for table in self._reporting.values():
            if "param_groups" in self.users_names or self.any_name or ".param_groups[" not in table.path.text:
                for key in table.before:
                    self.read(table, key, source)

    def uses_name(self, name: str, source: Source) -> None:
        """`name`, in code that is not trusted."""
        if not allowed.is_safe_name(name):
            self.refuse(f"it uses `{name}`, which leads to state that cannot be watched", source)
        is_new = name not in self.users_names
        self.users_names.add(name)
        self.name(name, source, again=is_new)
        if name in allowed.READS_ANY_ATTRIBUTE:
            self.name_all(source)
        elif name in ("__class__", "__eq__", "__ne__"):
            self.has_dict_class = source

    def _visit(self, x: Any, path: Path) -> None:
        """Guard the object, and reach what it holds."""
        raise NotImplementedError

    # Guards that wait for a name

    def _table(
        self, attributes: Any, path: Path, cls: type | None = None, module: str = "", without: Any = ()
    ) -> Table:
        self.guards.append(table := Table(attributes, path, "attributes", cls))
        for name in without:
            table.before.pop(name, None)
        self._attributes.append(table)
        if module:
            self._modules[table] = module
        self._read_named(table)
        return table

    def _read_named(self, table: Table) -> None:
        for name in [name for name in table.before if name in self.names]:
            self.read(table, name, self.names[name])
        if self.any_name is None:
            return
        in_our_class = table.cls is not None and is_our_class(table.cls)
        if type(annotations := table.before.get("__annotations__")) is dict and id(annotations) not in self.seen:
            self.seen[id(annotations)] = annotations  # what they name is not followed, since that is mostly `typing`
            self.guards.append(names := Table(annotations, table.path_to("__annotations__"), "items"))
            names.read = dict.fromkeys(annotations, self.any_name)
        if "__dataclass_fields__" in table.before and not in_our_class:
            self.read(table, "__dataclass_fields__", self.any_name)
        is_ours = self._modules.get(table, "").partition(".")[0] == "minigrad"
        is_ours |= in_our_class and issubclass(table.cls, Device)
        for name, value in table.before.items():
            if type(name) is str and name not in INTERPRETERS and not (in_our_class and name in _NOT_COMPUTING):
                # A computed name on `F` picks a function. It is not taken to lead on to the modules that `F` imports.
                follow = not is_ours or isinstance(value, (types.FunctionType, type, property))
                self.read(table, name, self.any_name, follow)
                self._unfollowed.update(() if follow or allowed.is_fixed(value) else [name])

    def _field(self, name: str, field: Field) -> None:
        if source := self.names.get(name, self.any_name):
            self._guard(field, source)
        else:
            self._fields[name].append(field)

    def _guard(self, field: Field, source: Source) -> None:
        field.path = field.path._replace(source=source)
        self.guards.append(field)
        if type(field.before) in allowed.FLOATS:
            self.holders[id(field.before)].append((field, field.path.text.rpartition(".")[2]))
        elif field.before is not MISSING:
            self.reach(field.before, field.path)


_NOT_CALLED = ("__init_subclass__", "__class_getitem__", "__annotate_func__", "__subclasshook__", "__reduce_ex__")
#: What Python and `dataclass` put into classes and modules for their own use.
INTERPRETERS = (
    *("__dict__", "__weakref__", "__builtins__", "__loader__", "__spec__", "__orig_bases__", "__parameters__"),
    *("__slots__", "__dataclass_fields__", "__dataclass_params__", "__annotations__", *_NOT_CALLED),
)
#: In minigrad's own classes these have no part in a computation. Checking them would only slow every replay down.
_NOT_COMPUTING = ("__init__", "__new__", "__dir__", "__reduce__", "__dlpack__", "__dlpack_device__")


def as_text(get: Any) -> str:
    """What a function returns, as a string that is the same object whenever it is equal."""
    return sys.intern(repr(get()))


def is_librarys(x: Any) -> TypeGuard[types.FunctionType]:
    return type(x) is types.FunctionType and allowed.trust_of(x.__code__, x.__globals__) in ("engine", "surface")


def is_our_class(cls: type) -> bool:
    return trust_in(str(cls.__module__)) in ("engine", "surface")

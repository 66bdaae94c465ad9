"""All the Python state that a call can get at, with a guard on each piece of it.

It starts from the function and its arguments. An item of a container is always within reach. An attribute is once the
running code has named it, on whichever object. So a guard is in place before the code can read or write what it guards.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import operator
import sys
import types
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np

from minigrad.core import aliasing
from minigrad.core.handle import Handle
from minigrad.core.modes import Source, Switch
from minigrad.core.signature import OpFunction
from minigrad.core.tensor import Tensor
from minigrad.core.text import place, printable
from minigrad.jit import allowed
from minigrad.jit.allowed import trust_in
from minigrad.jit.cpython import next_to_pop
from minigrad.jit.guards import MISSING, PARTS, Contents, Field, Guard, Items, Parts, Path, Table

MAX_ITEMS = 10_000  # in one container; checking more would cost about as much as running the Python
MAX_ARRAY_BYTES = 1 << 16

_get = functools.cache(operator.attrgetter)


def description(x: Tensor) -> tuple[Any, ...]:
    """All that Python code can learn of a tensor without an op."""
    edge = x._edge
    layout = (x._view or x._layout) and aliasing.layout_as_it_is(x).runs
    is_leaf, has_hooks = (
        (None, False) if edge is None else (edge.node.op is None, bool(edge.node.op and edge.node.hooks))
    )
    return type(x), x._cell.value.meta, is_leaf, layout, x._view is None, has_hooks


class Reach:
    def __init__(self, thorough: bool) -> None:
        """After a refusal nothing more is guarded, unless it is `thorough`, so that everything can be undone."""
        self.thorough, self.refusal = thorough, ""
        self.guards: list[Guard] = []
        self.seen: dict[int, Any] = {}
        self.tensors: dict[Tensor, tuple[Any, ...]] = {}  # and their descriptions
        self.ways_to: Counter[Tensor] = Counter()
        #: By the id of a float: the variables and attributes that hold it, and a None for any other way to it.
        self.holders: dict[int, list[tuple[Table | Field, str] | None]] = defaultdict(list)
        self.names: dict[str, Source] = {}
        self.any_name: Source | None = None  # the line that computes the name of an attribute
        self.functions: dict[types.CodeType, list[tuple[types.FunctionType, Path]]] = defaultdict(list)
        self._running: set[types.CodeType] = set()
        #: By the id of their code: the library's functions that only the library names. Few run, and only those count.
        self._idle: dict[int, list[tuple[types.FunctionType, Path]]] = defaultdict(list)
        self._woken: set[int] = set()
        self._attributes: list[Table] = []
        self._modules: dict[Table, str] = {}
        self._fields: dict[str, list[Field]] = defaultdict(list)  # which wait for their name
        self._reporting: dict[int, Table] = {}
        self._has_numpy = False
        self._unsafe_name: tuple[str, Source] | None = None  # in a string, from which `getattr` could take it
        self._clock: Source | None = None  # of a string such as the one in `np.datetime64("now")`
        self.users_names: set[str] = set()
        self.has_dict_class: Source | None = None
        self._queue: deque[tuple[Any, Path]] = deque()

    def refuse(self, why: str, source: Source) -> None:
        """The call cannot be replayed. The first reason is kept."""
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
            self._note_text(x, path.source)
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

    def _note_text(self, text: str, source: Source) -> None:
        if found := allowed.unsafe_name_in(text):
            self._unsafe_name = self._unsafe_name or (found, source)
        if len(text) < 6 and text.lower() in ("now", "today"):
            self._clock = source

    def finish(self) -> None:
        """The call has ended. Refuse it for what is harmless alone, but not together with something else."""
        if source := self.has_dict_class or self.any_name:
            self._distrust_reports(source)
        if self._unsafe_name and self.any_name:
            self.uses_name(*self._unsafe_name)
        if self._clock and self._has_numpy:
            self.refuse("NumPy could read the clock", self._clock)

    def note_numpy(self, x: Any, path: Path) -> None:
        """NumPy's arithmetic and text depend on its settings, and on the filters for warnings."""
        if (
            not self._has_numpy
            and (x if type(x) in (type, types.BuiltinFunctionType) else type(x)).__module__ == "numpy"
        ):
            self._has_numpy = True
            if {"print", "log", "call"} & {*np.geterr().values()}:
                self.refuse("NumPy is set to report its errors", path.source)
            self.guards += (
                Field(np.geterr, _as_text, path),
                Field(np.get_printoptions, _as_text, path),
                Items(warnings.filters, path),
                Field(warnings, _get("filters"), path),
            )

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
        if follow and type(value := table.before.get(key)) is str and key not in ("__doc__", "__module__"):
            self._note_text(value, source)
        elif follow and type(value) not in allowed.PLAIN:
            path = table.path_to(key)
            if table.cls and key not in self.users_names and not self.any_name and _is_librarys(value):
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

    def runs(self, code: types.CodeType) -> None:
        """This code is about to run, so what its functions carry is within reach."""
        if code not in self._running:
            self._running.add(code)
            for function, path in [*self.functions.get(code, ())]:
                self._open(function, path)

    # One method for each kind of object

    def _visit(self, x: Any, path: Path) -> None:
        kind = type(x)
        if issubclass(kind, Tensor):
            self.ways_to[x] += 1
        cls = x if issubclass(kind, type) else kind
        if issubclass(cls, dict) and cls is not dict and path.owner != "library" and not _is_our_class(cls):
            self.has_dict_class = path.source  # its == looks straight into the other dict
        if id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if allowed.is_fixed(x):
            return
        if kind is types.FunctionType:
            self._function(x, path)
        elif kind in (types.MethodType, slice):
            for part in (x.start, x.stop, x.step) if kind is slice else (x.__self__, x.__func__):
                self.reach(part, path)
        elif kind in PARTS:
            self.guards.append(parts := Parts(x, path))
            for name, part in parts.before.items():
                self._table(part, path) if name == "__dict__" else self.reach(part, path)
        elif issubclass(kind, type):
            self._class(x, path)
        elif kind is np.ndarray and x.nbytes <= MAX_ARRAY_BYTES and not x.dtype.hasobject:
            self.guards.append(Contents(x, path))
            self._field("base", Field(x, _get("base"), path._replace(text=f"{path.text}.base")))
        elif allowed.is_transparent(kind):
            self._instance(x, path)
        elif kind is types.BuiltinFunctionType and type(x.__self__) not in (types.ModuleType, type(None)):
            self._method_in_c(x, path)
        elif not allowed.is_pure(x):
            what = "a large array" if kind is np.ndarray else "written in C" if callable(x) else f"a {kind.__name__}"
            self.refuse(f"it uses `{path.text}`, which is {what} and cannot be watched", path.source)
        elif getattr(x, "__name__", "") in allowed.READS_ANY_ATTRIBUTE:
            self.name_all(path.source)
        elif getattr(x, "__objclass__", None) is dict:
            self.has_dict_class = path.source
        elif getattr(x, "__module__", "") == "_abc":  # `isinstance` depends on what has been registered
            self.guards.append(Field(abc.get_cache_token, operator.call, path))

    def _method_in_c(self, method: Any, path: Path) -> None:
        """Such as `losses.append` or `random.random`. It changes nothing but its object."""
        if not allowed.is_transparent(type(method.__self__)) and type(method.__self__) is not np.ndarray:
            self.refuse(f"it uses `{path.text}`, whose state cannot be watched", path.source)
        self.uses_name(method.__name__, path.source)
        self.reach(method.__self__, path)

    def uses_name(self, name: str, source: Source) -> None:
        """`name`, in code that is not trusted."""
        if not allowed.is_safe_name(name):
            self.refuse(f"it uses `{name}`, which leads to state that cannot be watched", source)
        is_new = name not in self.users_names
        self.users_names.add(name)
        self.name(name, source, again=is_new)
        if name in allowed.READS_ANY_ATTRIBUTE:
            self.name_all(source)
        elif name == "__class__":
            self.has_dict_class = source

    def _function(self, function: types.FunctionType, path: Path) -> None:
        self._table(vars(function), path)
        self.guards.append(Parts(function, path))
        if function.__kwdefaults__ is not None:
            self.guards.append(table := Table(function.__kwdefaults__, path, "items"))
            table.read = dict.fromkeys(table.before, path.source)
        if _is_librarys(function):
            for cell in function.__closure__ or ():  # such as what `no_grad` wraps
                held = (field := Field(cell, _get("cell_contents"), path)).before
                if callable(held):
                    self.reach(held, path) if _is_librarys(held) else self._guard(field, path.source)
                else:
                    self.reach_if_ours(held, path)
        else:
            self.functions[function.__code__].append((function, path))
            if function.__code__ in self._running:
                self._open(function, path)

    def reach_if_ours(self, x: Any, path: Path) -> None:
        """Of what the library's own code holds, the standard library's part is trusted."""
        if _is_librarys(x):
            return self._reach_if_it_runs(x, path._replace(owner="library"))
        if isinstance(x, types.ModuleType):
            is_wanted = trust_in(x.__name__) == "surface"
        elif isinstance(x, type):
            is_wanted = trust_in(x.__module__) in ("user", "surface")
        else:
            is_wanted = callable(x) or type(x) is dict or trust_in(type(x).__module__) == "surface"
            trust = trust_in(str(getattr(x, "__module__", "")))
            is_stand_in = callable(x) and allowed.is_transparent(type(x))  # such as a Mock
            is_cached = hasattr(type(x), "cache_info") and trust != "user"
            is_wanted &= type(x) is functools.partial or (trust != "foreign" and not is_cached) or is_stand_in
        if is_wanted:
            self.reach(x, path._replace(owner="library"))

    def _open(self, function: types.FunctionType, path: Path) -> None:
        for name in ("__defaults__", "__kwdefaults__"):
            self.reach(getattr(function, name), path._replace(text=f"{function.__name__}.{name}"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.seen:
                self.seen[id(cell)] = cell
                own = Path(name, path.source, "foreign" if path.owner == "foreign" else "user")
                self._field(name, Field(cell, _get("cell_contents"), own, _put_in_cell))

    def _class(self, cls: type, path: Path) -> None:
        if not allowed.may_call(cls):
            self.refuse(f"it uses `{path.text}`, which is written in C and cannot be watched", path.source)
        if not allowed.is_written_in_python(cls):
            return
        path = Path(cls.__name__, path.source, "foreign" if trust_in(str(cls.__module__)) == "foreign" else "user")
        table = self._table(vars(cls), path, cls)
        self.guards += [Field(cls, _get(name), path) for name in ("__bases__", "__name__", "__qualname__")]
        self.guards += [Field(cls, type, path)] * (type(cls) is not type)
        for name, member in table.before.items():
            if name.startswith("__") and name != "__doc__":  # Python uses these without naming them
                is_called = callable(member) or hasattr(type(member), "__get__")
                self.read(table, name, path.source, follow=is_called and name not in _INTERPRETERS)
            elif cls is Tensor:  # the engine calls these, and is not watched
                self.read(table, name, path.source, follow=False)
        for other in (*cls.__bases__, type(cls)):
            self.reach(other, path)

    def _instance(self, x: Any, path: Path) -> None:
        kind, trusts = type(x), {trust_in(str(base.__module__)) for base in type(x).__mro__[:-1]}
        if any(str(base.__module__).startswith("minigrad.") for base in kind.__mro__) and path.owner != "foreign":
            path = path._replace(owner="library")
        elif trusts == {"foreign"} and not issubclass(kind, (*allowed.CONTAINERS, types.ModuleType)):
            path = (
                path
                if kind.__name__.endswith("Namespace") or kind.__module__ == "collections"
                else path._replace(owner="foreign")
            )
        self.reach(kind, path)
        if issubclass(kind, allowed.CONTAINERS):
            self._container(x, path)
        if issubclass(kind, Tensor):
            self._tensor(x, path)
            self._slots(x, path)
        elif allowed.is_written_in_python(kind):
            self.guards.append(Field(x, type, path._replace(text=f"type({path.text})")))
            if _is_compiled(x):  # whose plans and counts are nothing that a call computes with
                self.reach(x._jit.function, path)
            else:
                self._slots(x, path)
        if kind.__dictoffset__:
            self._attributes_of(x, path)

    def _attributes_of(self, x: Any, path: Path) -> None:
        kind, attributes = type(x), _raw_attributes(x)
        if issubclass(kind, types.ModuleType):
            is_foreign = trust_in(name := str(attributes.get("__name__"))) == "foreign"
            self.guards.append(Field(x, type, path))
            table = self._table(attributes, path._replace(owner="foreign" if is_foreign else "user"), module=name)
        else:
            table = self._table(
                attributes, path, without=_ENGINES_OWN if issubclass(kind, (Switch, OpFunction)) else ()
            )
        if isinstance(kind.__getattribute__, types.FunctionType):
            self.guards.append(Field(x, _raw_attributes, path))
        elif not issubclass(kind, types.ModuleType):
            self.guards.append(Field(x, _get("__dict__"), path))
        if not issubclass(kind, types.ModuleType):  # C code looks for some of these
            for name in [name for name in table.before if str(name).startswith("__") and name not in _INTERPRETERS]:
                self.read(table, name, path.source)
            if callable(table.before.get("keys")):  # for `dict(x)` and `**x`
                self.read(table, "keys", path.source)
        if "__array_interface__" in table.before:
            self.refuse(f"it uses `{path.text}`, whose memory cannot be watched", path.source)
        for name in (
            table.before if issubclass(kind, (types.SimpleNamespace, Switch)) else ()
        ):  # C code, or the engine, reads all
            self.read(table, name, path.source)
            self.reach(table.before[name] if type(table.before[name]) in allowed.FLOATS else None, path)

    def _slots(self, x: Any, path: Path) -> None:
        for base in [base for base in type(x).__mro__ if allowed.is_written_in_python(base) and base is not Handle]:
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    self._field(name, Field(x, slot.__get__, path._replace(text=f"{path.text}.{name}"), slot.__set__))

    def _tensor(self, x: Tensor, path: Path) -> None:
        self.tensors[x] = description(x)
        self._guard(Field(x, _get("_hooks"), path._replace(text=f"the hooks on {path.text}")), path.source)
        if x._view is not None:
            self.reach(x._view.base, path)
        self.reach(x.meta.device, path._replace(text=f"{path.text}.device"))  # which may be the user's own

    def _container(self, x: Any, path: Path) -> None:
        base: Any = next(base for base in allowed.CONTAINERS if issubclass(type(x), base))
        if base.__len__(x) > MAX_ITEMS:
            self.refuse(f"`{path.text}` has more than {MAX_ITEMS:,} items, too many to watch", path.source)
            if not self.thorough:
                return
        if base is dict:
            self.guards.append(table := Table(x, path, "items"))
            if isinstance(x, defaultdict):
                self._guard(Field(x, _get("default_factory"), path), path.source)
            if reported := vars(type(x)).get("reported", ()) if path.owner == "library" else ():
                self._reporting[id(x)] = table
            for key in table.before:
                self.reach(key, path)
                if not (type(key) is str and key in reported):
                    self.read(table, key, path.source)
            return
        if base not in (tuple, frozenset):
            self.guards.append(Items(x, path))
        if base is set:
            self.guards.append(Field(x, next_to_pop, path))
        for i, item in enumerate([*base.__iter__(x)]):
            if type(item) in (float, str) or type(item) not in allowed.PLAIN:
                self.reach(item, path._replace(text=f"{path.text}[{i}]"))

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
        is_our_class = table.cls is not None and _is_our_class(table.cls)
        if type(annotations := table.before.get("__annotations__")) is dict and id(annotations) not in self.seen:
            self.seen[id(annotations)] = annotations  # what they name is not followed, since that is mostly `typing`
            self.guards.append(names := Table(annotations, table.path_to("__annotations__"), "items"))
            names.read = dict.fromkeys(annotations, self.any_name)
        is_ours = self._modules.get(table, "").partition(".")[0] == "minigrad"
        for name, value in table.before.items():
            if type(name) is str and name not in _INTERPRETERS and not (is_our_class and name in _NOT_COMPUTING):
                # A computed name on `F` picks a function. It is not taken to lead on to the modules that `F` imports.
                follow = not is_ours or isinstance(value, (types.FunctionType, type))
                self.read(table, name, self.any_name, follow)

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
#: A Switch puts back what it saves here, and an op's signature never changes.
_ENGINES_OWN = ("_saved", "__signature__")
#: What Python and `dataclass` put into classes and modules for their own use.
_INTERPRETERS = (
    *("__dict__", "__weakref__", "__builtins__", "__loader__", "__spec__", "__orig_bases__", "__parameters__"),
    *("__slots__", "__dataclass_fields__", "__dataclass_params__", "__annotations__", *_NOT_CALLED),
)
#: In minigrad's own classes these have no part in a computation. Checking them would only slow every replay down.
_NOT_COMPUTING = ("__init__", "__new__", "__dir__", "__reduce__", "__dlpack__", "__dlpack_device__")


def _as_text(get: Any) -> str:
    return sys.intern(repr(get()))


def _is_librarys(x: Any) -> TypeGuard[types.FunctionType]:
    return type(x) is types.FunctionType and trust_in(str(x.__globals__.get("__name__"))) in ("engine", "surface")


def _is_our_class(cls: type) -> bool:
    return trust_in(str(cls.__module__)) in ("engine", "surface")


def _is_compiled(x: Any) -> bool:
    return type(x).__module__ == "minigrad.jit.compiled"


def _put_in_cell(cell: types.CellType, value: Any) -> None:
    cell.cell_contents = value


def _raw_attributes(x: Any) -> Any:
    return object.__getattribute__(x, "__dict__")

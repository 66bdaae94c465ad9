"""Which guards each kind of object needs, and what it brings within reach.

A list needs a guard on its items, and brings them all. A function needs one on its code, and brings its defaults and
its closure. An instance brings its class and the attributes that are named. A kind that has no rule here is refused.
"""

import abc
import dataclasses
import functools
import operator
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from minigrad.base.pytree import is_written_in_python
from minigrad.core import Switch, Tensor
from minigrad.jit.proof import allowed
from minigrad.jit.proof.allowed import trust_in
from minigrad.jit.proof.cpython import next_to_pop, place_in_class, place_of_dict, place_of_type, places_of_slot
from minigrad.jit.proof.guards import PARTS, Contents, Field, Items, Parts, Path, Table
from minigrad.jit.proof.reach import Reach
from minigrad.memory.ties import Tie
from minigrad.plugins.signature import OpFunction

MAX_ITEMS = 10_000  # in one container; checking more would cost about as much as running the Python
MAX_ARRAY_BYTES = 1 << 16

_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_get = functools.cache(operator.attrgetter)  # guards that share a getter are checked together
_interned = functools.lru_cache(64)(lambda x: x)  # a guard is quickest if it sees the same object again
#: These need no guard: a Switch puts back what it saves, and an op's signature never changes.
_ENGINES_OWN = ("_saved", "__signature__")


def description(x: Tensor, with_tie: bool = True) -> tuple[Any, ...]:
    """All that Python code can learn of a tensor without an op. The last item tells if it is computed and has hooks."""
    edge = x._edge
    layout = x._layout and x._layout.runs
    is_leaf = None if edge is None else edge.node.op is None
    has_hooks = edge is not None and bool(edge.node.op and edge.node.hooks)
    tie = backing if with_tie and isinstance(backing := x._cell.backing, Tie) else None
    return type(x), x._cell.value.meta, is_leaf, layout, x._view is None, tie, has_hooks


class Objects(Reach):
    def __init__(self, thorough: bool) -> None:
        super().__init__(thorough)
        self.tensors: dict[Tensor, tuple[Any, ...]] = {}  # those within reach, and their descriptions
        self.ways_to: Counter[Tensor] = Counter()  # how many variables, attributes and items hold each
        self._known_code: set[int] = set()  # the ids of the untrusted code that the call may run

    def _visit(self, x: Any, path: Path) -> None:
        kind = type(x)
        if issubclass(kind, Tensor):
            self.ways_to[x] += 1
        cls = x if issubclass(kind, type) else kind
        if issubclass(cls, dict) and cls is not dict and path.owner != "library" and not allowed.is_our_class(cls):
            self._has_dict_class = path.source  # its == looks straight into the other dict
        if id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if allowed.is_fixed(x):
            self.reach_our_classes(x, path)
        elif kind is types.FunctionType:
            self._function(x, path)
        elif kind in (types.MethodType, slice):
            for part in (x.start, x.stop, x.step) if kind is slice else (x.__self__, x.__func__):
                self.reach(part, path)
        elif kind is dataclasses.Field and not x.metadata:  # its type is not followed, since that is mostly `typing`'s
            self.guards.append(Parts(x, path))
            self.reach((x.default, x.default_factory), path)
        elif kind in PARTS and kind is not dataclasses.Field:
            self.guards.append(parts := Parts(x, path))
            for name, part in parts.before.items():
                if name != "__name__":  # a property called "grad_fn" must not count as a use of that name
                    (self.add_attributes if name == "__dict__" else self.reach)(part, path)
        elif issubclass(kind, type):
            self._class(x, path)
        elif kind is np.ndarray and x.nbytes <= MAX_ARRAY_BYTES and not x.dtype.hasobject:
            self.guards.append(Contents(x, path))
            self.add_field("base", Field(x, _get("base"), path.then(".base")))
        elif allowed.is_transparent(kind):
            self._instance(x, path)
        else:
            self._written_in_c(x, path)

    def reach_our_classes(self, x: Any, path: Path) -> None:
        """`x` comes from the library and needs no guard itself. Its class does, since the user may patch that."""
        if allowed.is_our_class(type(x)):
            self.reach(type(x), path)
        if issubclass(type(x), tuple) and allowed.is_transparent(type(x)):
            for part in tuple.__iter__(x):
                self.reach_our_classes(part, path)

    def reach_from_library(self, x: Any, path: Path) -> None:
        """The library's own code holds `x`. If that is part of the engine or of the standard library, it is trusted."""
        path = path._replace(owner="library")
        if allowed.is_our_function(x):
            return self.when_it_runs(x, path, Reach.reach)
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
            self.reach(x, path)

    def _written_in_c(self, x: Any, path: Path) -> None:
        kind = type(x)
        if kind is types.BuiltinFunctionType and type(x.__self__) not in (types.ModuleType, type(None)):
            # A method, such as `losses.append` or `random.random`, changes nothing but its object.
            if not allowed.is_transparent(type(x.__self__)) and type(x.__self__) is not np.ndarray:
                self.refuse(f"it uses `{path.text}`, whose state cannot be watched", path.source)
            self.users_name(x.__name__, path.source)
            self.reach(x.__self__, path)
        elif not allowed.is_pure(x):
            what = "a large array" if kind is np.ndarray else "written in C" if callable(x) else f"a {kind.__name__}"
            self.refuse(f"it uses `{path.text}`, which is {what} and cannot be watched", path.source)
        elif getattr(x, "__name__", "") in allowed.READS_ANY_ATTRIBUTE:
            self.name_all(path.source)
        elif getattr(x, "__objclass__", None) is dict:
            self._has_dict_class = path.source
        elif getattr(x, "__module__", "") == "_abc":  # `isinstance` depends on what has been registered
            self.guards.append(Field(abc.get_cache_token, operator.call, path))

    def _function(self, function: types.FunctionType, path: Path) -> None:
        self.add_attributes(vars(function), path)
        self.guards.append(Parts(function, path))
        if type(function.__doc__) is not str:
            self.reach(function.__doc__, path)
        if function.__kwdefaults__ is not None:
            self.guards.append(Table.whole(function.__kwdefaults__, path))
        if not allowed.is_our_function(function):
            self._known_code.add(id(function.__code__))
            return self.when_it_runs(function, path, Objects._defaults_and_closure)
        for cell in function.__closure__ or ():  # such as what `no_grad` wraps
            field = Field(cell, _get("cell_contents"), path)
            if callable(field.before):
                self.guard_field(field, path.source)
            else:
                self.reach_from_library(field.before, path)

    def _defaults_and_closure(self, function: types.FunctionType, path: Path) -> None:
        for name in ("__defaults__", "__kwdefaults__"):
            self.reach(getattr(function, name), path._replace(text=f"{function.__name__}.{name}"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.seen:
                self.seen[id(cell)] = cell
                own = Path(name, path.source, "foreign" if path.owner == "foreign" else "user")
                self.add_field(name, Field(cell, _get("cell_contents"), own, _CELL_CONTENTS.__set__))

    def _class(self, cls: type, path: Path) -> None:
        if not allowed.may_call(cls):
            self.refuse(f"it uses `{path.text}`, which is written in C and cannot be watched", path.source)
        if not is_written_in_python(cls):
            return
        path = Path(cls.__name__, path.source, allowed.owner_of(cls.__module__))
        table = self.add_attributes(vars(cls), path, cls)
        for name in ("__bases__", "__name__", "__qualname__"):
            self.guards.append(Field(cls, _get(name), path, place=place_in_class(cls, name)))
        if type(cls) is not type:
            self.guards.append(Field(cls, type, path))
        for name, member in table.before.items():
            if name.startswith("__") or cls is Tensor:  # Python, or the engine, uses these without naming them
                is_called = name.startswith("__") and (callable(member) or hasattr(type(member), "__get__"))
                is_hook = name == "__class_getitem__" and path.owner == "user"
                self.read(table, name, path.source, follow=is_hook or (is_called and name not in allowed.INTERPRETERS))
        for other in (*cls.__mro__[1:], type(cls)):
            self.reach(other, path)

    def _instance(self, x: Any, path: Path) -> None:
        kind, path = type(x), _with_owner(path, type(x))
        self.reach(kind, path)
        if issubclass(kind, allowed.CONTAINERS):
            self._container(x, path)
        if issubclass(kind, Tensor):
            self._tensor(x, path)
            self._slots(x, path)
        elif is_written_in_python(kind) or kind is types.ModuleType:  # whose `__class__` can be set
            self.guards.append(Field(x, type, path._replace(text=f"type({path.text})"), place=place_of_type(x)))
            if kind.__module__ == "minigrad.nn.compiled_function":  # a call does not compute with its plans and counts
                self.reach(x._jit.function, path)
            else:
                self._slots(x, path)
        if issubclass(kind, types.ModuleType):
            attributes = _raw_attributes(x)
            self.add_attributes(attributes, path._replace(owner=allowed.owner_of(attributes.get("__name__"))))
        elif kind.__dictoffset__:
            self._attributes(x, path)

    def _attributes(self, x: Any, path: Path) -> None:
        kind = type(x)
        unguarded = _ENGINES_OWN if issubclass(kind, (Switch, OpFunction)) else ()
        table = self.add_attributes(_raw_attributes(x), path, without=unguarded)
        is_overridden = isinstance(kind.__getattribute__, types.FunctionType)
        self.guards.append(
            Field(x, _raw_attributes if is_overridden else _get("__dict__"), path, place=place_of_dict(x))
        )
        for name, value in table.before.items():
            if str(name).startswith("__") and name not in allowed.INTERPRETERS:
                self.read(table, name, path.source)
            if issubclass(kind, (types.SimpleNamespace, Switch)):  # their C code, or the engine, reads them all
                self.read(table, name, path.source)
                if type(value) in allowed.FLOATS:  # which is a second way to the float, so it keeps its guard
                    self.reach(value, path)

    def _slots(self, x: Any, path: Path) -> None:
        for base in [base for base in type(x).__mro__ if is_written_in_python(base) and base is not Tensor]:
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    self.add_field(name, Field(x, slot.__get__, path.then(f".{name}"), slot.__set__))

    def _tensor(self, x: Tensor, path: Path) -> None:
        self.tensors[x] = description(x)
        hooks, (place,) = path._replace(text=f"the hooks on {path.text}"), places_of_slot(Tensor, "_hooks", [x])
        self.guard_field(Field(x, _get("_hooks"), hooks, place=place), path.source)
        if x._view is not None:
            self.reach(x._view.base, path)
        if isinstance(x._cell.backing, Tie):
            self.reach(x._cell.backing.view, path)
        if not allowed.is_fixed(x.meta.device):  # it is the user's own
            self.reach(x.meta.device, path.then(".device"))

    def _container(self, x: Any, path: Path) -> None:
        base: Any = next(base for base in allowed.CONTAINERS if issubclass(type(x), base))
        if base.__len__(x) > MAX_ITEMS:
            self.refuse(f"`{path.text}` has more than {MAX_ITEMS:,} items, too many to watch", path.source)
            if not self.thorough:
                return
        if base is dict:
            return self._dict(x, path)
        if base not in (tuple, frozenset):
            self.guards.append(Items(x, path))
        if base in (set, deque):
            self.guards.append(Field(x, next_to_pop if base is set else deque.maxlen.__get__, path))
        for i, item in enumerate([*base.__iter__(x)]):
            if type(item) in (float, str) or type(item) not in allowed.PLAIN:
                self.reach(item, path.then(f"[{i}]"))

    def _dict(self, x: Any, path: Path) -> None:
        self.guards.append(table := Table(x, path, "items"))
        if isinstance(x, OrderedDict):  # it has a second order, which the methods of `dict` show
            self.guards.append(Field(x, _order_in_dict, path))
        if isinstance(x, defaultdict):
            self.guard_field(Field(x, _get("default_factory"), path), path.source)
        # An optimizer's group reports each read of its "lr", so that a schedule does not stop the replays.
        if reported := vars(type(x)).get("reported", ()) if path.owner == "library" else ():
            self._reporting[id(x)] = table
        for key in table.before:
            self.reach(key, path)
            if not (type(key) is str and key in reported):
                self.read(table, key, path.source)


def _with_owner(path: Path, kind: type) -> Path:
    """An optimizer's state is the library's and a logger's is foreign. A list or a namespace goes with its holder."""
    if any(str(base.__module__).startswith("minigrad.") for base in kind.__mro__) and path.owner != "foreign":
        return path._replace(owner="library")
    is_foreign = {trust_in(str(base.__module__)) for base in kind.__mro__[:-1]} == {"foreign"}
    is_container = issubclass(kind, (*allowed.CONTAINERS, types.ModuleType)) or kind.__module__ == "collections"
    if is_foreign and not is_container and not kind.__name__.endswith("Namespace"):
        return path._replace(owner="foreign")
    return path


def _order_in_dict(x: Any) -> tuple[int, ...] | None:
    """The ids of an OrderedDict's keys as `dict.keys` lists them, or None if that is also its own order."""
    order = tuple(map(id, dict.keys(x)))
    return None if order == tuple(map(id, OrderedDict.keys(x))) else _interned(order)


def _raw_attributes(x: Any) -> Any:
    return object.__getattribute__(x, "__dict__")

"""Watching a call, to learn whether the next one may skip its Python.

Python tells a debugger about each line before it runs. A Watch listens in the same way, and brings whatever the line
names within `reach`. If the call meets nothing that cannot be watched, and leaves all guarded state as it found it,
then it would do just the same again for as long as the guards hold.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import gc
import operator
import sys
import warnings
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from minigrad.base.meta import Size
from minigrad.base.pytree import fields_of
from minigrad.core.device import DEVICES
from minigrad.core.modes import Source, is_users, user_line
from minigrad.core.op import OPS
from minigrad.core.tensor import Tensor
from minigrad.jit.proof import allowed
from minigrad.jit.proof.allowed import trust_in
from minigrad.jit.proof.bytecode import Use, constants_of, names_in, uses_by_line
from minigrad.jit.proof.guards import MISSING, Change, Field, Guard, Items, Parts, Path, Table
from minigrad.jit.proof.objects import Objects
from minigrad.jit.proof.operands import Operands, Place
from minigrad.jit.proof.plug_ins import modules_of, plug_ins
from minigrad.jit.proof.reach import as_text

FOLLOWED = "a debugger or a coverage tool is following the Python"
#: The library's code that computes the names of attributes, but only such as its caller has named.
PASSES_NAMES_ON = [
    f"minigrad.{part}"
    for part in ("nn.tree", "nn.compiled", "nn.hooks", "nn.quantized", "amp", "utils.checkpoint", "autograd.function")
]


class Watch(Objects):
    """A context manager, for around the call. `roots` are the function and its arguments, by name."""

    def __init__(self, roots: list[tuple[str, Any]], thorough: bool = False) -> None:
        super().__init__(thorough)
        self._roots = [*roots, ("Tensor", Tensor), ("Size", Size)]
        self._globals: dict[int, Table] = {}
        self._nested: set[CodeType] = set()  # the functions that the call may make for itself
        self._done: set[tuple[int, int, int | None]] = set()
        self._has_plug_ins = False
        self._looks_away = False
        self.operands = Operands()
        self._operators: dict[tuple[int, int | None], set[Place]] = {}  # on each line
        self._given: list[Guard] = []

    @classmethod
    def of_call(cls, function: Any, objects: list[Any], thorough: bool = False) -> Watch:
        name = getattr(function, "__name__", type(function).__name__)
        return cls([(name, function), *((type(x).__name__, x) for x in objects)], thorough)

    def __enter__(self) -> None:
        source = user_line()
        self._other = sys.gettrace()
        if self._other is not None and not self.thorough:
            return self.refuse(FOLLOWED, source)
        for name, root in self._roots:
            with self.refusing_errors(source):
                self.reach(root, Path(name, source))
        settings = Path("Python's settings", source, "foreign")
        self.guards += Items(warnings.filters, settings), Field(warnings, operator.attrgetter("filters"), settings)
        self.guards.append(Field(sys.get_int_max_str_digits, as_text, settings))
        for owner, code in plug_ins():
            if type(code) is FunctionType:
                self._keep_stateless(code, Path(owner.name, source))
        _collect_young()  # the caller's garbage is none of the call's
        sys.settrace(self._called)

    def __exit__(self, *error: object) -> None:
        if self.is_active:
            _collect_young()  # the call's garbage may have finalizers, and what they do is an effect of the call
        self.finish()
        if sys.gettrace() == self._called:
            sys.settrace(self._other)
        else:  # `breakpoint()` has taken over, or the listener has failed
            self.refuse(FOLLOWED, user_line())

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        """For ops that run on the side, which is no part of the call."""
        self._looks_away = True
        try:
            yield
        finally:
            self._looks_away = False

    def reported_read(self, table: dict[str, Any], key: str) -> None:
        self.reported(table, key, _line_of(sys._getframe(1)))

    def changes(self) -> list[Change]:
        """What the call has done to the state within its reach."""
        return [change for guard in self.guards for change in guard.changes(everywhere=True)]

    def also_undo(self, container: Any) -> None:
        """A container or a tensor among the arguments is not guarded, since it may be another at each call."""
        path = Path("an argument", user_line())
        if isinstance(container, list):
            self._given.append(Items(container, path))
        elif (table := container if isinstance(container, dict) else getattr(container, "__dict__", None)) is not None:
            self._given.append(Table(table, path, "items"))
        elif not isinstance(container, tuple):
            slots = [getattr(type(container), name) for name in fields_of(container) or ()]
            self._given += [Field(container, slot.__get__, path, slot.__set__) for slot in slots]

    def undo(self, *owners: str) -> None:
        """The zeros that an optimizer has made for its state may stay: the first real call would make them again."""
        for guard in reversed([*self._given, *self.guards]):
            changes = [*guard.changes(everywhere=True)] if guard.path.owner in owners else []
            is_set_up = guard.path.owner == "library" and all(x.old is MISSING and _is_state(x.new) for x in changes)
            if changes and not is_set_up:
                guard.undo()

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Python calls this as each function starts, and then calls what it returns before each of its lines."""
        if self._looks_away or not self.is_active:
            return None
        trust = allowed.trust_of(code := frame.f_code, frame.f_globals)
        if trust in ("engine", "surface"):
            self.wake(code)
            if trust == "surface":
                self._surface(frame)
            frame.f_trace_lines = False
            return self._returned if frame.f_back and frame.f_back.f_trace == self._line else None
        if code.co_name == "_handle_fromlist" and trust == "foreign":  # `_use` has seen to what it imports
            return None
        if code not in self.functions and code not in self._nested:
            if trust == "foreign" and frame.f_back is not None and frame.f_back.f_trace != self._line:
                return None
            self._reach_plug_ins()
            if code not in self.functions:
                self.refuse(f"it calls `{code.co_name}` by a way that cannot be watched", _line_of(frame))
        if trust == "foreign" and self.refusal:
            return None
        self.runs(code)
        if self._is_new(frame, None):
            self._nested.update(x for x in code.co_consts if type(x) is CodeType)
            constants = (code.co_consts[i] for i in constants_of(code))
            self.reach(
                tuple(x for x in constants if type(x) in (float, str, tuple, frozenset)), Path("", _line_of(frame))
            )
            self._look(frame, None)
        if self._is_new(frame, frame.f_lineno):  # a generator goes on in the middle of a line
            self._look(frame, frame.f_lineno)
        return self._line

    def _line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and self.is_active:
            if self._is_new(frame, line := frame.f_lineno):
                self._look(frame, line)
            self.operands.reached.update(self._operators.get((id(frame.f_code), line), ()))
        return self._line

    def _returned(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and type(result) is not Tensor:
            with self.refusing_errors(source := _line_of(frame)):
                self.handed_out(result, Path("", source))

    def _is_new(self, frame: FrameType, line: int | None) -> bool:
        key = id(frame.f_code), id(frame.f_globals), line
        self.seen[key[0]] = frame.f_code  # which keeps the id its own
        return key not in self._done and not self._done.add(key)  # type: ignore[func-returns-value]

    def _look(self, frame: FrameType, line: int | None) -> None:
        for use in uses_by_line(frame.f_code).get(line, ()):
            if use.operator < 0:
                self.operands.looked_at.add(use[:2])
            elif use[:2] not in self.operands.names[place := (id(frame.f_code), use.operator)]:
                self.operands.names[place].append(use[:2])
                self._operators.setdefault((id(frame.f_code), line), set()).add(place)
            with self.refusing_errors(source := _line_of(frame)):
                self._use(use, frame, source)

    def _use(self, use: Use, frame: FrameType, source: Source) -> None:
        kind, name, _, attributes = use
        if kind == "attribute":
            self.uses_name(name, source)
        elif kind == "cell":
            self.name(name, source)
        elif kind in ("global", "builtin"):
            self._read_global(table := self._table_of(frame.f_globals, source), name, attributes, source)
            if name not in table.before:
                table = self._table_of(frame.f_builtins, source)
                self.read(table, name, source, kind == "global" or table.before[name] is not getattr(builtins, name))
        elif kind == "import" and name in sys.modules:
            table = self._table_of(frame.f_builtins, source)
            self.read(table, "__import__", source, follow=type(table.before["__import__"]) is not BuiltinFunctionType)
            for part in [part for part in attributes if part not in vars(sys.modules[name])]:
                self.refuse(f"it imports `{part}`, which is no attribute of `{name}`", source)
            for module in (name, name.partition(".")[0]):
                self.read(self._table_of(sys.modules, source), module, source)
        elif kind == "any":
            self.name_all(source)
        elif kind == "registered":
            self.reach(abc.get_cache_token, Path(name, source))
        else:
            self.refuse(f"what it does with `{name}` cannot be watched", source)

    def _read_global(self, table: Table, name: str, attributes: tuple[str, ...], source: Source) -> None:
        """Of a module, as in `np.sqrt`, only that attribute comes within reach. `x.shape` is then no `np.shape`."""
        value: Any = table.before.get(name)
        if any((value if name in table.before else vars(builtins).get(name)) is x for x in (dict, type, super)):
            self.has_dict_class = source
        is_module = type(value) is ModuleType and bool(attributes) and attributes[0] in vars(value)
        self.read(table, name, source, follow=not is_module)
        if is_module:
            if not (inner := self._table_of(vars(value), source)).prefix:
                inner.prefix = f"{table.path_to(name).text}."
                self.guards.append(Field(value, type, table.path_to(name)))
            self.operands.looked_at.add(("global", attributes[0]))
            self._read_global(inner, attributes[0], attributes[1:], source)

    def _table_of(self, names: dict[str, Any], source: Source) -> Table:
        if id(names) not in self._globals:
            is_foreign = names is sys.modules or trust_in(str(names.get("__name__"))) == "foreign"
            self._globals[id(names)] = Table(names, Path("", source, "foreign" if is_foreign else "user"), "globals")
            self.guards.append(self._globals[id(names)])
        return self._globals[id(names)]

    def _surface(self, frame: FrameType) -> None:
        """The library's layers and optimizers are not followed line by line. All that a function names is watched."""
        if frame.f_code.co_qualname.startswith("Tree.get_"):  # such as `get_submodule`, whose names are in a string
            for name in str(frame.f_locals["target"]).split("."):
                self.name(name, user_line())
        if not self._is_new(frame, None):
            return
        source, code = user_line(), frame.f_code
        passes_names_on = frame.f_globals["__name__"] in PASSES_NAMES_ON or code.co_name in ("wrapper", "__init__")
        owner, _, own_name = code.co_qualname.rpartition(".")
        function = getattr(frame.f_globals.get(owner), own_name, None) if owner else frame.f_globals.get(own_name)
        while type(function) is FunctionType and function.__code__ is not code:  # a decorator's
            function = vars(function).get("__wrapped__")
        if type(function) is FunctionType:
            self._reach_if_it_runs(function, Path(code.co_qualname, source, "library"))
        uses = ((use.kind, use.name, use.attributes) for line in uses_by_line(code).values() for use in line)
        for kind, name, attributes in dict.fromkeys(uses):
            self.operands.looked_at.add((kind, name))
            if kind in ("attribute", "cell"):
                self.name(name, source)
            elif kind == "global" and name in frame.f_globals:
                table, value = self._table_of(frame.f_globals, source), frame.f_globals[name]
                self.read(table, name, source, follow=False)
                if attributes and type(value) is ModuleType and trust_in(value.__name__) == "foreign":
                    self.read(self._table_of(vars(value), source), attributes[0], source, follow=False)
                self.reach_if_ours(value, Path(name, source))
            elif kind == "global" and name in allowed.READS_ANY_ATTRIBUTE and not passes_names_on:
                self.name_all(source)

    def _keep_stateless(self, function: FunctionType, path: Path) -> None:
        """A plug-in was put off because its code has no state, and that must stay so."""
        self.guards.append(Parts(function, path))
        own = self._table_of(function.__globals__, path.source)
        for table in (own, *(self._table_of(vars(module), path.source) for module in modules_of(function))):
            for name in names_in(function.__code__):
                if table is not own or name not in own.before or type(own.before[name]) is ModuleType:
                    self.read(table, name, path.source, follow=False)

    def _reach_plug_ins(self) -> None:
        """The engine finds a user's op or kernel in its tables."""
        if not self._has_plug_ins:
            self._has_plug_ins, source = True, user_line()
            for op in [op for op in OPS.values() if not op.built_in]:
                for part in (op.infer_meta, op.prepare, op.saves, op.backward, op.forward if op.composite else None):
                    self.reach(part, Path(op.name, source))
            for kernel in [x for device in DEVICES.values() for listed in device.kernels.values() for x in listed]:
                for accepts in kernel.conditions:
                    if not str(getattr(accepts, "__module__", "")).startswith("minigrad."):
                        self.reach(accepts, Path(kernel.name, source))


def _collect_young() -> None:
    """Free the cycles that were made since the last collection. Those who listen to the collector are not told."""
    listeners, gc.callbacks[:] = [*gc.callbacks], []
    try:
        gc.collect(0)
    finally:
        gc.callbacks[:0] = listeners


def _is_state(x: Any) -> bool:
    """Does it consist of tensors that were made past the trace?"""
    if type(x) in (dict, list):
        return bool(x) and all(map(_is_state, x.values() if type(x) is dict else x))
    return type(x) is Tensor and x._maker is None


def _line_of(frame: FrameType) -> Source:
    """The user's line: this one, or the one that led into the standard library or minigrad."""
    while frame.f_back and not (is_users(frame) and trust_in(str(frame.f_globals.get("__name__"))) == "user"):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)

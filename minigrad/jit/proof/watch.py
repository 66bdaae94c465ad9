"""Watching a call, to learn whether the next one may skip its Python.

Python tells a debugger about each line before it runs (`sys.settrace`). A Watch listens in the same way, and brings
whatever the line names within reach. If the call meets nothing that is refused, and leaves all guarded state as it
found it, then it would do just the same again for as long as the guards hold.
"""

import builtins
import gc
import operator
import sys
import warnings
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from minigrad.base import Size, Source
from minigrad.base.source import is_users
from minigrad.core import Tensor, user_line
from minigrad.jit.proof import allowed, plug_ins
from minigrad.jit.proof.bytecode import NEWEST_PYTHON, Use, constants_of, names_in, uses_by_line
from minigrad.jit.proof.floats import FloatUses
from minigrad.jit.proof.guards import Change, Field, Items, Parts, Path, Table, as_text
from minigrad.jit.proof.objects import Objects

FOLLOWED = "a debugger or a coverage tool is following the Python"
_MONITORING: Any = getattr(sys, "monitoring", None)  # from Python 3.12 on
#: From Python 3.14 on, `catch_warnings` may keep its filters apart from `warnings.filters`.
_warning_filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)


def is_followed() -> bool:
    """Is a debugger or a coverage tool listening? Python has two ways to do that."""
    if _MONITORING and (_MONITORING.get_tool(_MONITORING.DEBUGGER_ID) or _MONITORING.get_tool(_MONITORING.COVERAGE_ID)):
        return True
    return sys.gettrace() is not None


class Watch(Objects):
    """A context manager for around a call of `function`. `objects` are the arguments that count by their identity."""

    def __init__(self, function: Any, objects: list[Any], thorough: bool = False) -> None:
        super().__init__(thorough)
        self.floats = FloatUses()
        self._roots = [(getattr(function, "__name__", type(function).__name__), function)]
        self._roots += [*((type(x).__name__, x) for x in objects), ("Tensor", Tensor), ("Size", Size)]
        self._globals: dict[int, Table] = {}  # by the id of the dict
        self._lines_done: set[tuple[int, int, int | None]] = set()
        self._has_reached_plug_ins = False
        self.looks_away = False  # while ops run on the side, which are no part of the call

    def __enter__(self) -> None:
        source = user_line()
        self._debugger = sys.gettrace()
        if is_followed() and not self.thorough:
            return self.refuse(FOLLOWED, source)
        if sys.version_info[:2] > NEWEST_PYTHON:
            self.refuse("minigrad cannot watch a Python that is newer than {}.{}".format(*NEWEST_PYTHON), source)
        for name, root in self._roots:
            with self.refusing_errors(source):
                self.reach(root, Path(name, source))
        settings = Path("Python's settings", source, "foreign")
        self.guards += Items(_warning_filters(), settings), Field(_warning_filters, operator.call, settings)
        self.guards.append(Field(sys.get_int_max_str_digits, as_text, settings))
        for owner, code in plug_ins.array_code():
            if type(code) is FunctionType:
                self._keep_stateless(code, Path(owner.name, source))
        _collect_young()  # the finalizers of the caller's garbage are no part of the call
        sys.settrace(self._called)

    def __exit__(self, *error: object) -> None:
        if self.is_active:
            _collect_young()  # but those of the call's own garbage are
        self.finish()
        if sys.gettrace() == self._called:
            sys.settrace(self._debugger)
        else:  # `breakpoint()` has taken over, or the listener has failed
            self.refuse(FOLLOWED, user_line())

    def reported_read(self, table: dict[str, Any], key: str) -> None:
        """A dict that reports its reads was asked for this key."""
        if id(table) in self._reporting:
            self.read(self._reporting[id(table)], key, _line_of(sys._getframe(1)))

    def changes(self) -> list[Change]:
        """What the call has done to the state within its reach."""
        return [change for guard in self.guards for change in guard.changes(everywhere=True)]

    # What Python calls

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        """A function starts. Python then calls what this returns, before each of its lines and at its end."""
        if self.looks_away or not self.is_active:
            return None
        trust = allowed.trust_of(code := frame.f_code, frame.f_globals)
        if trust in ("engine", "surface"):
            self.runs(code)
            if trust == "surface":
                self._surface(frame)
            frame.f_trace_lines = False
            return self._returned if frame.f_back and frame.f_back.f_trace == self._line else None
        if id(code) not in self._known_code:
            if trust == "foreign" and frame.f_back is not None and frame.f_back.f_trace != self._line:
                return None  # the library has called it
            self._reach_plug_ins()
            if id(code) not in self._known_code:
                self.refuse(f"it calls `{code.co_name}` by a way that cannot be watched", _line_of(frame))
        if trust == "foreign" and self.refusal:
            return None
        self.runs(code)
        if self._is_new(frame, None):
            self._known_code.update(id(x) for x in code.co_consts if type(x) is CodeType)  # its inner functions
            self.reach(constants_of(code), Path("", _line_of(frame)))
            self._look(frame, None)
        if self._is_new(frame, frame.f_lineno):  # a generator goes on in the middle of a line
            self._look(frame, frame.f_lineno)
        return self._line

    def _line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and self.is_active:
            if self._is_new(frame, frame.f_lineno):
                self._look(frame, frame.f_lineno)
            self.floats.line_begins(frame.f_code, frame.f_lineno)
        return self._line

    def _returned(self, frame: FrameType, event: str, result: Any) -> None:
        """A function of the library's returns to the user's code."""
        if event == "return" and type(result) is not Tensor:
            with self.refusing_errors(source := _line_of(frame)):
                self.reach_our_classes(result, Path("", source))

    def _is_new(self, frame: FrameType, line: int | None) -> bool:
        """True once for each line. The line None stands for the function as a whole."""
        if (key := (id(frame.f_code), id(frame.f_globals), line)) in self._lines_done:
            return False
        self._lines_done.add(key)
        self.seen[id(frame.f_code)] = frame.f_code  # so that no other code gets its id
        return True

    # The user's code

    def _look(self, frame: FrameType, line: int | None) -> None:
        for use in uses_by_line(frame.f_code).get(line, ()):
            self.floats.note(use, frame.f_code, line)
            with self.refusing_errors(source := _line_of(frame)):
                self._use(use, frame, source)

    def _use(self, use: Use, frame: FrameType, source: Source) -> None:
        kind, name, _, attributes = use
        if kind == "attribute":
            self.users_name(name, source)
        elif kind == "cell":
            self.name(name, source)
        elif kind in ("global", "builtin"):
            self._read_global(table := self._table_of(frame.f_globals, source), name, attributes, source)
            if name not in table.before:
                table = self._table_of(frame.f_builtins, source)
                self.read(table, name, source, kind == "global" or table.before[name] is not getattr(builtins, name))
        elif kind == "import":
            self.refuse(f"it imports `{name}`; an import outside the function would let it replay", source)
        else:
            self.refuse(f"what it does with `{name}` cannot be watched", source)

    def _read_global(self, table: Table, name: str, attributes: tuple[str, ...], source: Source) -> None:
        """`np.sqrt` brings only `sqrt` within reach. If all of `np` came, a later `x.shape` would reach `np.shape`."""
        value: Any = table.before.get(name)
        if any((value if name in table.before else vars(builtins).get(name)) is x for x in (dict, type, super)):
            self._has_dict_class = source
        is_module = type(value) is ModuleType and bool(attributes) and attributes[0] in vars(value)
        self.read(table, name, source, follow=not is_module)
        if is_module:
            if not (inner := self._table_of(vars(value), source)).prefix:
                inner.prefix = f"{table.path_to(name).text}."
                self.guards.append(Field(value, type, table.path_to(name)))
            self.floats.looked_at.add(("global", attributes[0]))
            self._read_global(inner, attributes[0], attributes[1:], source)

    def _table_of(self, names: dict[str, Any], source: Source) -> Table:
        """The guard on a module's globals."""
        if id(names) not in self._globals:
            owner = allowed.owner_of(names.get("__name__"))
            self._globals[id(names)] = Table(names, Path("", source, owner), "globals")
            self.guards.append(self._globals[id(names)])
        return self._globals[id(names)]

    # The library's code, and what the user has plugged into it

    def _surface(self, frame: FrameType) -> None:
        """A layer or an optimizer is not followed line by line. All that its function names is guarded at once."""
        if frame.f_code.co_name in ("get_submodule", "get_parameter", "get_buffer"):
            for name in str(frame.f_locals["target"]).split("."):  # these are given the names in a string
                self.name(name, user_line())
        if not self._is_new(frame, None):
            return
        source, code = user_line(), frame.f_code
        passes_on = frame.f_globals["__name__"] in allowed.PASSES_NAMES_ON or code.co_name in ("wrapper", "__init__")
        if (function := _function_of(frame)) is not None:
            self.reach(function, Path(code.co_qualname, source, "library"))
        uses = ((use.kind, use.name, use.attributes) for line in uses_by_line(code).values() for use in line)
        for kind, name, attributes in dict.fromkeys(uses):
            self.floats.looked_at.add((kind, name))
            if kind in ("attribute", "cell"):
                self.name(name, source)
            elif kind == "global" and name in frame.f_globals:
                table, value = self._table_of(frame.f_globals, source), frame.f_globals[name]
                self.read(table, name, source, follow=False)
                if attributes and type(value) is ModuleType and allowed.trust_in(value.__name__) == "foreign":
                    self.read(self._table_of(vars(value), source), attributes[0], source, follow=False)
                self.reach_from_library(value, Path(name, source))
            elif kind == "global" and name in allowed.READS_ANY_ATTRIBUTE and not passes_on:
                self.name_all(source)

    def _keep_stateless(self, function: FunctionType, path: Path) -> None:
        """A plan may call the user's op or kernel because its code has no state. These guards keep that true."""
        self.guards.append(Parts(function, path))
        own = self._table_of(function.__globals__, path.source)
        for table in (own, *(self._table_of(vars(module), path.source) for module in plug_ins.modules_of(function))):
            for name in names_in(function.__code__):
                if table is not own or name not in own.before or type(own.before[name]) is ModuleType:
                    self.read(table, name, path.source, follow=False)

    def _reach_plug_ins(self) -> None:
        """Code runs that nothing within reach leads to. The engine may have found it in its tables."""
        if not self._has_reached_plug_ins:
            self._has_reached_plug_ins, source = True, user_line()
            for name, function in plug_ins.traced_code():
                self.reach(function, Path(name, source))


def _function_of(frame: FrameType) -> FunctionType | None:
    """The function that is running in the frame, if its module or its class has it under its own name."""
    owner, _, name = frame.f_code.co_qualname.rpartition(".")
    function = getattr(frame.f_globals.get(owner), name, None) if owner else frame.f_globals.get(name)
    while type(function) is FunctionType and function.__code__ is not frame.f_code:  # a decorator's wrapper
        function = vars(function).get("__wrapped__")
    return function if type(function) is FunctionType else None


def _collect_young() -> None:
    """Free the cycles that were made since the last collection, without calling `gc.callbacks`."""
    listeners, gc.callbacks[:] = [*gc.callbacks], []
    try:
        gc.collect(0)
    finally:
        gc.callbacks[:0] = listeners


def _line_of(frame: FrameType) -> Source:
    """The user's line: this one, or the one that led into the standard library or minigrad."""
    while frame.f_back and not (is_users(frame) and allowed.trust_at(frame) == "user"):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)

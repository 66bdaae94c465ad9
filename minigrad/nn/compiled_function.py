"""What `mg.compile` returns for a function: something that looks like the function, and hands its calls to `Calls`."""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.explain.compiled_call import explain
from minigrad.explain.report import Report
from minigrad.jit.calls import Calls


class _Named:
    """Its instances have a `__dict__`, for the function's name and docstring."""


class Compiled(_Named):
    """A compiled function. It has the attributes of what it wraps."""

    __slots__ = ("_jit", "_jit_method")
    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], check: bool = False, fullgraph: bool = False, dynamic: bool | None = None
    ) -> None:
        self._jit = Calls(function, check, fullgraph, dynamic)
        self._jit_method: Compiled | None = None
        _own(self).update((x, getattr(function, x)) for x in functools.WRAPPER_ASSIGNMENTS if hasattr(function, x))
        _own(self)["__wrapped__"] = function

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        function = self._jit.function
        return vars(function) if type(function).__dictoffset__ and not isinstance(function, type) else _own(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit.call(args, kwargs)

    @property
    def compilations(self) -> int:
        """How many plans were built for it, forward and backward."""
        return self._jit.history.builds

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """How a call with these arguments would go, what it would launch, and why.

        No plan is built or run. The function's Python does run, and what it does to tensors and variables is undone.
        For a method, the arguments begin with its object.
        """
        return explain(self._jit, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """It is a method if what it wraps would be one."""
        function = self._jit.function
        if type(function) is types.MethodType or not hasattr(type(function), "__get__"):
            return self
        if type(function) is types.FunctionType:
            return self if instance is None else types.MethodType(self, instance)
        # Another decorator has its own way to bind, perhaps to the class.
        if instance is None and function.__get__(None, owner) is function:
            return self
        self._jit_method = self._jit_method or Compiled(_Method(function), *self._jit.options)
        return types.MethodType(self._jit_method, _Unbound(owner) if instance is None else instance)

    def __getattr__(self, name: str) -> Any:
        if name in ("_jit", "__deepcopy__"):  # a copy is to be compiled too
            raise AttributeError(name)
        return getattr(self._jit.function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._change(setattr, object.__setattr__, name, value)

    def __delattr__(self, name: str) -> None:
        self._change(delattr, object.__delattr__, name)

    def _change(self, theirs: Callable[..., None], own: Callable[..., None], name: str, *value: Any) -> None:
        """Attributes go to what it wraps, where the function's own code looks for them."""
        is_own = name in (*Compiled.__slots__, "__wrapped__")
        is_own = is_own or isinstance(self._jit.function, (types.MethodType, types.BuiltinFunctionType))
        if is_own or name in _own(self):
            own(self, name, *value)
        if not is_own:
            theirs(self._jit.function, name, *value)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """It is pickled by name if it has one, as a function is. A copy has no plans, since they hold addresses."""
        with contextlib.suppress(KeyError, AttributeError):
            if operator.attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self:
                return self.__qualname__
        return Compiled, (self._jit.function, *self._jit.options)


_own = vars(_Named)["__dict__"].__get__


class _Unbound(NamedTuple):
    """Stands for the object of a method that was taken from its class."""

    owner: type | None


class _Method:
    """A decorated method, as a function that takes its object first."""

    def __init__(self, decorated: Any) -> None:
        self.__wrapped__ = decorated

    def __call__(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        binding = (None, instance.owner) if type(instance) is _Unbound else (instance, type(instance))
        return self.__wrapped__.__get__(*binding)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

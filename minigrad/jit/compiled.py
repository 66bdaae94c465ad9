"""What `mg.compile` returns for a function: something that looks like the function, and hands its calls to `Calls`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from minigrad.compiler.explain import Report
from minigrad.jit.calls import Calls


class Compiled:
    """A compiled function. It has the attributes of what it wraps."""

    __slots__ = ("__dict__", "__weakref__", "_jit", "_jit_method")
    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], check: bool = False, fullgraph: bool = False, dynamic: bool | None = None
    ) -> None:
        vars(self).update((x, getattr(function, x)) for x in functools.WRAPPER_ASSIGNMENTS if hasattr(function, x))
        vars(self)["__wrapped__"] = function
        self._jit = Calls(function, check, fullgraph, dynamic)
        self._jit_method: Compiled | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit.call(args, kwargs)

    @property
    def compilations(self) -> int:
        """How many plans were built for it, forward and backward."""
        return self._jit.cache.builds

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """How a call with these arguments would go, what it would launch, and why.

        No plan is built or run. The function's Python does run, and what it does to tensors and variables is undone.
        """
        return self._jit.explain(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """It is a method if what it wraps would be one."""
        function = self.__wrapped__
        if instance is None or type(function) is types.MethodType or not hasattr(type(function), "__get__"):
            return self
        if type(function) is types.FunctionType:
            return types.MethodType(self, instance)
        # Another decorator has its own way to bind.
        self._jit_method = self._jit_method or Compiled(_Method(function), *self._jit.options)
        return types.MethodType(self._jit_method, instance)

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__deepcopy__"):  # a copy is to be compiled too
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._change(setattr, object.__setattr__, name, value)

    def __delattr__(self, name: str) -> None:
        self._change(delattr, object.__delattr__, name)

    def _change(self, theirs: Callable[..., None], own: Callable[..., None], name: str, *value: Any) -> None:
        """Attributes go to what it wraps, where the function's own code looks for them."""
        is_own = name in (*Compiled.__slots__, "__wrapped__")
        is_own = is_own or isinstance(self.__wrapped__, (types.MethodType, types.BuiltinFunctionType))
        if is_own or name in vars(self):
            own(self, name, *value)
        if not is_own:
            theirs(self.__wrapped__, name, *value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without plans, because they hold this one's addresses."""
        return Compiled, (self.__wrapped__, *self._jit.options)


class _Method:
    """A decorated method, as a function that takes its object first."""

    def __init__(self, decorated: Any) -> None:
        self.__wrapped__ = decorated

    def __call__(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.__get__(instance, type(instance))(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

"""`mg.compile` itself. It lives here because a compiled module is still a Module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

from minigrad.compiler.compiled import Compiled
from minigrad.nn.module import Module


class CompiledModule(Module):
    """Has the members, attributes and `state_dict` keys of the module that it wraps."""

    def __init__(self, module: Module, check: bool) -> None:
        shared = {"_members": module._members, "_buffers": module._buffers}
        vars(self).update(shared, _module=module, _compiled=Compiled(module, check))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    @property
    def forward(self) -> Compiled:  # no method, so that it opens no Scope beside the wrapped module's
        return self._compiled

    def train(self, mode: bool = True) -> Self:
        self._module.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._compiled if name in ("explain", "compilations") else self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


def compile(function: Callable[..., Any] | None = None, *, check: bool = False) -> Any:
    """Compile a function of tensors, with any `backward()` and optimizer step inside it, or a module.

    The Python code runs on the first two calls of each kind, to be traced, and not after that. With
    `check=True` it is traced at every call, to catch an outside Python value that changes.
    """
    if function is None:
        return functools.partial(compile, check=check)
    if not callable(function):
        raise TypeError(f"compile: expected a function or a module, got {type(function).__name__}")
    return CompiledModule(function, check) if isinstance(function, Module) else Compiled(function, check)

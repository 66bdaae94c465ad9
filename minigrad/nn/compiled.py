"""`mg.compile` itself. It lives here because a compiled module is still a Module."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from minigrad.nn.hooks import call_with_hooks
from minigrad.nn.module import Module
from minigrad.nn.state import without_wrapper


class CompiledModule(Module):
    """Has the members, attributes and `state_dict` keys of the module that it wraps."""

    def __init__(self, module: Module, compiled: Callable[..., Any]) -> None:
        shared = {"_members": module._members, "_persistent": module._persistent}
        vars(self).update(shared, _hooks=(), _module=module, _compiled=compiled)
        vars(self)["forward"] = compiled  # no method, so that it opens no Scope beside the wrapped module's

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The wrapper's own hooks run eagerly, around the compiled call."""
        return call_with_hooks(self, args, kwargs) if self._hooks else self.forward(*args, **kwargs)

    @property
    def _orig_mod(self) -> Module:
        return self._module

    def train(self, mode: bool = True) -> Self:
        self._module.train(mode)
        return self

    def apply(self, fn: Callable[[Module], object]) -> Self:
        self._module.apply(fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return self._module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return self._module.load_state_dict(without_wrapper(state_dict), *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._module._apply(*args, **kwargs)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_module" not in vars(self):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self._compiled if name in ("explain", "compilations") else self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":  # the new one may call the old, so it goes around the compiled call
            vars(self)[name] = value
        else:
            setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._module, name)


_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
    check: bool = False,
) -> Any:
    """Compile a module, or a function of tensors. `backward()` and an optimizer's step may be inside it or after it.

    A compiled call has the results and effects of the plain call. Its Python is skipped only where that is known to
    change nothing, and with `check=True` never. With `fullgraph=True`, needing a tensor's data is a CompileError.
    With `dynamic=False`, each new shape gets a plan at once. `mode` is a hint.
    """
    if mode not in _MODES:
        raise ValueError(f"compile: mode must be one of {_MODES}, got {mode!r}")
    if backend != "inductor" or options:
        raise ValueError("compile: there is one backend for each device, with no options; disable=True runs eagerly")
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic, disable=disable, check=check)
    if not callable(model):
        raise TypeError(f"compile: expected a function or a module, got {type(model).__name__}")
    if disable:
        return model
    from minigrad.nn.compiled_function import Compiled  # the jit is imported at its first use

    compiled = Compiled(model, check, fullgraph, dynamic)
    return CompiledModule(model, compiled) if isinstance(model, Module) else compiled

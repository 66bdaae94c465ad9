"""The rest of PyTorch's Tensor methods. Nothing here is needed to understand autograd.

None has an op of its own. A method either renames one from tensor.py, or stands for a *derived* function: a few lines
of Tensor code in `minigrad.ops`, which it finds by name as the others find their op. Being Tensor code, a derived
function runs on every device, differentiates and fuses with no further work. It is also the `mg.` spelling.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minigrad.core import aliasing
from minigrad.core.handle import Handle
from minigrad.core.meta import accepts_axis
from minigrad.core.modes import modes, scoped

Function = TypeVar("Function", bound=Callable[..., Any])
DERIVED: dict[str, Callable[..., Any]] = {}


def derived(function: Function) -> Function:
    """Register a function whose first argument is a tensor. Its result never aliases an input."""
    name, run = function.__name__, scoped(accepts_axis(function))

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], Handle):
            raise TypeError(f"{name}: expected a tensor, got {type(args[0]).__name__}; mg.tensor() makes one")
        result: Any = run(*args, **kwargs)
        if not isinstance(result, Handle):
            return result
        return result.clone() if args and result is args[0] else aliasing.snapshot(result, modes.grad)

    DERIVED[name] = wrapper
    return cast(Function, wrapper)

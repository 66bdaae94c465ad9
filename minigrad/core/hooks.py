"""Hooks: the user's functions that the backward pass calls with a tensor's gradient.

They hang on the tape's Node and not on the tensor, so they run even if the tensor is gone by then.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from minigrad.core import aliasing
from minigrad.core.modes import Source, Switch, modes, user_line

if TYPE_CHECKING:
    from minigrad.core.tape import Edge
    from minigrad.core.tensor import Tensor

_ids = itertools.count()
# Two threads may add to the same `.grad`. A forked child starts with a free lock.
_adding = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_adding=threading.RLock()))
#: In the order they run: may replace the gradient; keeps it in `.grad`; sees a leaf after its `.grad` has grown;
#: runs without arguments at the end of the backward pass, once however many leaves have it.
Kind = Literal["gradient", "retain", "accumulated", "finished"]


class RemovableHandle:
    """Takes a hook out again, by `remove()` or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self._remove: Callable[[], object] | None = remove

    def remove(self) -> None:
        remove, self._remove = self._remove, None
        if remove is not None:
            remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class Hook(NamedTuple):
    kind: Kind
    output: int  # of the Node
    function: Callable[..., Any]
    source: Source  # where it was registered
    number: int


def register(x: Tensor, kind: Kind, function: Callable[..., Any], caller: str) -> RemovableHandle:
    if x._edge is None:
        raise RuntimeError(f"{caller}: this tensor does not require grad, so it will get no gradient")
    if not callable(function):
        raise TypeError(f"{caller}: the hook must be a function, got {type(function).__name__}")
    node, output = x._edge
    if node.hooks is None:
        node.hooks = {}
    if node.op is None:
        x._hooks = node.hooks
    key = next(_ids)
    node.hooks[key] = Hook(kind, output, function, user_line(), key)
    return RemovableHandle(functools.partial(node.hooks.pop, key, None))


def move(x: Tensor, edge: Edge | None) -> None:
    """A write gives `x` a new edge. Its hooks stay with the old value, but `retain_grad` goes along."""
    old, x._edge = x._edge, edge
    for key, hook in [*old.node.hooks.items()] if old and old.node.hooks and edge and edge != old else ():
        if isinstance(hook.function, Retainer) and hook.function.tensor() is x:
            del old.node.hooks[key]  # type: ignore[union-attr]
            register(x, "retain", hook.function, "retain_grad")


def on(edge: Edge | None) -> list[Hook]:
    """A new list, since a hook may remove itself."""
    return [hook for hook in edge.node.hooks.values() if hook.output == edge.output] if edge and edge.node.hooks else []


def call(hook: Hook, x: Tensor) -> Any:
    with Switch(source=None, within=None):  # it is the user's code, with lines of its own
        return hook.function(x)


def filtered(hooks: list[Hook], gradient: Tensor) -> Tensor:
    """The gradient as the hooks leave it."""
    for hook in hooks:
        if hook.kind == "gradient":
            gradient = aliasing.snapshot(gradient, taped=True)  # other edges may have got the same tensor
            if (result := call(hook, gradient)) is not None:
                if getattr(result, "meta", None) != gradient.meta:
                    got = f"{result.meta} on {result.device}" if hasattr(result, "meta") else type(result).__name__
                    raise RuntimeError(
                        f"the hook from {hook.source} must return None or {gradient.meta} on {gradient.device}, "
                        f"like the gradient it was given; got {got}"
                    )
                gradient = result
    return gradient


def accumulate(x: Tensor, gradient: Tensor) -> None:
    """Add to `x.grad`. Grad mode is on only under `create_graph`."""
    with _adding:
        if (before := x.grad) is None:
            x.grad = aliasing.laid_out_like(aliasing.snapshot(gradient, modes.grad).to(x), (x,))
        elif modes.grad:
            x.grad = before + gradient
        else:
            before.add_(gradient)


class _Passes(threading.local):
    """The `with` block is one backward pass. One that runs inside another leaves its "finished" hooks to the outer."""

    depth = 0

    def __init__(self) -> None:
        self.waiting: list[Hook] = []

    def __enter__(self) -> list[Hook]:
        self.depth += 1
        return self.waiting

    def __exit__(self, error: object, *details: object) -> None:
        self.depth -= 1
        if self.waiting and not self.depth:
            # In the order of their registration, which unlike that of the walk is the same on every rank.
            waiting, self.waiting = sorted(self.waiting, key=operator.attrgetter("number")), []
            for function in dict.fromkeys(hook.function for hook in waiting if error is None):
                function()


backward_pass = _Passes()


class Retainer:
    """The hook behind `retain_grad`."""

    def __init__(self, x: Tensor) -> None:
        self.tensor = weakref.ref(x)  # which holds the Node that holds this

    def __call__(self, gradient: Tensor) -> None:
        if (x := self.tensor()) is not None:
            accumulate(x, gradient)

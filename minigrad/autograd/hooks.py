"""Hooks: the user's functions that the backward pass calls with a tensor's gradient.

They hang on the tape's Node and not on the tensor, so they run even if the tensor is gone by then.
"""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

from minigrad.base import Source
from minigrad.core import Edge, Node, Switch, Tensor, aliasing, user_line
from minigrad.core.backward import accumulate

_ids = itertools.count()
#: In the order they run: may replace the gradient; keeps it in `.grad`; sees a leaf after its `.grad` has grown;
#: runs without arguments at the end of the backward pass, once however many leaves have it.
Kind = Literal["gradient", "retain", "accumulated", "finished"]


class RemovableHandle:
    """Takes a hook out again, by `remove()` or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self._remove: Callable[[], object] | None = remove

    def remove(self) -> None:
        """Take the hook out. A second call does nothing."""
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


class Hooks(dict[int, Hook]):
    """Those of one Node, by their numbers. The engine calls these methods."""

    def on(self, output: int) -> list[Hook]:
        """A new list, since a hook may remove itself."""
        return [hook for hook in self.values() if hook.output == output]

    def arrive(self, node: Node, sums: dict[int, Tensor]) -> None:
        """The gradients of the Node's outputs are complete. The hooks see them, and may replace them."""
        for output in range(len(node.output_metas)):
            if waiting := self.on(output):
                node.check_watched(output, sums)
                if output in sums:
                    sums[output] = through(waiting, sums[output])

    def deliver(self, node: Node, gradient: Tensor) -> None:
        """Add to a leaf's `.grad`, between its hooks."""
        gradient = through(waiting := self.on(0), gradient)
        leaf = node.leaf() if node.leaf else None
        if leaf is not None and leaf.requires_grad:
            accumulate(leaf, gradient)
            for hook in waiting:
                if hook.kind == "accumulated" and _call(hook, leaf) is not None:
                    raise RuntimeError(f"the hook from {hook.source} must return None; it may change the tensor")
                if hook.kind == "finished":
                    backward_pass.waiting.append(hook)

    def follow(self, x: Tensor) -> None:
        """A write has given `x` a new Edge. Its hooks stay with the old value, but `retain_grad` goes along."""
        for key, hook in [*self.items()]:
            if isinstance(hook.function, Retainer) and hook.function.tensor() is x:
                del self[key]
                register(x, "retain", hook.function, "retain_grad")


def register(x: Tensor, kind: Kind, function: Callable[..., Any], caller: str) -> RemovableHandle:
    """Hang a hook on the Node of `x`. `caller` names the public function in errors."""
    if x._edge is None:
        raise RuntimeError(f"{caller}: this tensor does not require grad, so it will get no gradient")
    if not callable(function):
        raise TypeError(f"{caller}: the hook must be a function, got {type(function).__name__}")
    node, output = x._edge
    if node.hooks is None:
        node.hooks = Hooks()
    if node.op is None:
        x._hooks = node.hooks
    key = next(_ids)
    node.hooks[key] = Hook(kind, output, function, user_line(), key)
    return RemovableHandle(functools.partial(node.hooks.pop, key, None))


def on(edge: Edge | None) -> list[Hook]:
    """The hooks that see the gradient along this Edge."""
    return edge.node.hooks.on(edge.output) if edge and edge.node.hooks else []


def through(hooks: list[Hook], gradient: Tensor) -> Tensor:
    """The gradient as the hooks leave it. `retain_grad` keeps that."""
    for hook in hooks:
        if hook.kind == "gradient":
            gradient = aliasing.snapshot(gradient, taped=True)  # other edges may have got the same tensor
            if (result := _call(hook, gradient)) is not None:
                if getattr(result, "meta", None) != gradient.meta:
                    got = f"{result.meta} on {result.device}" if hasattr(result, "meta") else type(result).__name__
                    raise RuntimeError(
                        f"the hook from {hook.source} must return None or {gradient.meta} on {gradient.device}, "
                        f"like the gradient it was given; got {got}"
                    )
                gradient = result
    for hook in hooks:
        if hook.kind == "retain":
            hook.function(gradient)
    return gradient


def _call(hook: Hook, x: Tensor) -> Any:
    with Switch(source=None, within=None):  # it is the user's code, with lines of its own
        return hook.function(x)


class _Passes(threading.local):
    """The `with` block is one backward pass. One that runs inside another leaves its "finished" hooks to the outer."""

    depth = 0

    def __init__(self) -> None:
        self.waiting: list[Hook] = []

    def __enter__(self) -> None:
        self.depth += 1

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

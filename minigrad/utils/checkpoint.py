"""Activation checkpointing: keep only a function's arguments, and run it again when backward needs the rest.

The first run goes on the tape as usual, but each Node hands over what it saved, and it is dropped. The second run
makes the same Nodes in the same order, and what those save is lent to the first ones. So the graph is the one that
there would be without checkpointing, and closures, hooks, `autograd.grad` and second derivatives need no care.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minigrad.autograd.nodes import dead_end
from minigrad.base import dtypes, pytree
from minigrad.core import Cell, Node, Observer, Tensor, Value, aliasing, intercepting, modes, user_line
from minigrad.nn import Parameter
from minigrad.plugins import Checkpoint, Tracer, is_tracing

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]
Saved = tuple[Sequence[Any], Sequence[Value]]  # a Node's saved inputs and outputs


class CheckpointError(RuntimeError):
    """A checkpointed function did something else when it was run again."""


def checkpoint(
    function: Callable[..., Any],
    /,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, for less memory and one more forward pass.

    The options are hints: the random numbers are always the same again, and the second run is always checked.
    """
    if context_fn is not None:
        raise TypeError("checkpoint: context_fn is not supported")
    if not modes.grad:
        return function(*args, **kwargs)
    with intercepting({Checkpoint: _FirstRun(function, args, kwargs)}):
        return function(*args, **kwargs)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply `functions` in turn, as `segments` checkpoints. The last is not one, since backward starts there."""
    layers = list(functions)
    if not 0 < segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: segments must be from 1 to {len(layers)}, got {segments}")
    size = len(layers) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(functools.partial(_in_turn, layers[start : start + size]), input)
    return _in_turn(layers[last:], input)


def _in_turn(layers: list[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


class _FirstRun(Checkpoint):
    """The Nodes hold this, and it holds none of them."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._source = function, user_line()
        self._tree, tensors = pytree.flatten((args, kwargs), Tensor)
        self._arguments, self._outer = _Arguments(tensors), Checkpoint.current()
        self._modes = {name: getattr(modes, name) for name in ("grad", "autocast", "default_devices", "scope")}
        # Under an observer, compiled functions run op by op. So must they again, but it has seen those ops.
        self._observer = Observer() if Observer.current() else None
        self._calls: list[tuple[Any, ...]] = []
        #: Weights, buffers and random counters as the first run found them. Temporaries drop out by themselves.
        self._found: weakref.WeakKeyDictionary[Cell, Value] = weakref.WeakKeyDictionary()
        self._memos: list[dict[str, Any]] = []
        self.uses(tensors)

    def uses(self, inputs: Sequence[Any]) -> None:
        for x in inputs:
            if isinstance(x, Tensor):
                if trace := Tracer.current():
                    trace.touch(x)
                cell = aliasing.root_cell(x)
                if cell.backing is not None and cell not in self._found:
                    cell.backing.update(cell, reads=True)
                self._found.setdefault(cell, cell.value)
        if self._outer is not None:
            self._outer.uses(inputs)

    def takes(self, node: Node) -> None:
        node.wrapper = functools.partial(self._with_saved, len(self._calls))
        self._calls.append(_call_of(node))
        node.drop_saved()

    def memo(self) -> dict[str, Any]:
        self._memos.append({})
        return self._memos[-1]

    def _with_saved(self, number: int, rule: Callable[..., Any], memo: dict[Any, Any], node: Node, *rest: Any) -> Any:
        """Wraps the rule of each Node. The first one that a pass meets has the function run again, for all of them."""
        if self not in memo:
            memo[self] = self._again()
        node.saved_inputs, node.saved_outputs = memo[self].pop(number)
        if not memo[self]:
            del memo[self]  # and with it the function's arguments
        try:
            return rule(node, *rest)
        finally:
            node.drop_saved()

    def _again(self) -> dict[int, Saved]:
        second = _SecondRun(self._memos)
        now = {cell: (cell.value, cell.backing) for cell in self._found}
        try:
            for cell in now:
                cell.value, cell.backing = self._found[cell], None
            args, kwargs = pytree.unflatten(self._tree, self._arguments.stand_ins())
            with intercepting({Checkpoint: second, Observer: self._observer}, within=None, source=None, **self._modes):
                self._function(*args, **kwargs)
        finally:
            for cell, (value, backing) in now.items():
                cell.value, cell.backing = value, backing
        if second.calls[: len(self._calls)] != self._calls:
            raise CheckpointError(
                f"{self._source}: the checkpointed function called other ops, or on other shapes, when backward ran "
                "it again. It must not depend on anything that changes in between, such as a module's `training`."
            )
        return dict(enumerate(second.saved))


class _SecondRun(Checkpoint):
    def __init__(self, memos: list[dict[str, Any]]) -> None:
        self._memos = iter(memos)
        self.calls: list[tuple[Any, ...]] = []
        self.saved: list[Saved] = []

    def memo(self) -> dict[str, Any]:
        return next(self._memos, {"replay": None})

    def takes(self, node: Node) -> None:
        self.calls.append(_call_of(node))
        self.saved.append((node.saved_inputs, node.saved_outputs))


def _call_of(node: Node) -> tuple[Any, ...]:
    """Inputs without axes are left out, because a compiled function may pass a number as one."""
    metas = [meta for meta in node.input_metas if meta and meta.shape]
    return repr(node), metas, [*map(bool, node.edges)], [value.meta for value in node.saved_outputs]


class _Arguments:
    """Tensors as they are now. A view is kept as its base, since another argument may see the same memory."""

    def __init__(self, tensors: list[Tensor]) -> None:
        views = [aliasing.base_of(x._now()) for x in tensors]
        bases = {id(base): base._now() for base, _ in views}
        self._views = [(id(base), steps) for base, steps in views]
        # A weight stands for itself, since the function may also reach it on its own.
        self._weights = {key: x for key, x in bases.items() if isinstance(x, Parameter) and x.requires_grad}
        bases = {key: x for key, x in bases.items() if key not in self._weights}
        self._values = {id(x._cell): x._cell.value for x in bases.values()}
        self._bases = {key: (id(x._cell), x.requires_grad, x._layout) for key, x in bases.items()}

    def stand_ins(self) -> list[Tensor]:
        """The function may write these, or put hooks on them, a second time."""
        cells = {key: Cell(_anew(value)) for key, value in self._values.items()}
        bases: dict[int, Tensor] = {**self._weights}
        for key, (cell, taped, layout) in self._bases.items():
            value = cells[cell].value
            edge = dead_end("checkpoint", value.meta, CheckpointError, "a checkpointed function cannot call backward()")
            bases[key] = base = Tensor._of(value, edge if taped else None)
            base._cell, base._layout = cells[cell], layout
        return [aliasing.replay(bases[key], steps) if steps else bases[key] for key, steps in self._views]


def _anew(value: Value) -> Value:
    """Or the compiler would see that the second run equals the first, and keep the first one's results."""
    if not is_tracing() or value.meta.dtype is dtypes.bool_ or value.meta.dtype.is_complex:
        return value
    return (Tensor._of(value, None) * 1)._cell.value

"""`autograd.Function`: a forward and a backward of the user's own, as one Node on the tape.

The forward runs with the tape off, so it may leave tensors altogether. The Node holds the `ctx`, and never the other
way round; what was saved is held as Values, which get their edges back for the backward. So there is no cycle.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minigrad.autograd.nodes import CustomNode, dead_end, label
from minigrad.base import dtypes
from minigrad.core import Call, Edge, Observer, Switch, Tensor, Value, aliasing, dispatch, intercepting, modes
from minigrad.memory import in_place
from minigrad.plugins import Checkpoint

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """What a Function's forward hands to its backward. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: tuple[Tensor | None, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Unlike attributes, these are freed by `backward()`, safe from later writes, and differentiate again."""
        _require_tensors("save_for_backward", [x for x in tensors if x is not None])
        self._saved = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given, as it was then."""
        return self._saved

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """These outputs get no gradient."""
        _require_tensors("mark_non_differentiable", outputs)
        self._constant = outputs

    def mark_dirty(self, *inputs: Tensor) -> None:
        """These inputs were written in place, and are among the outputs."""
        _require_tensors("mark_dirty", inputs)
        self._dirty = inputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, backward gets None and not zeros for an output that nobody used."""
        self._materializes = bool(value)


def _require_tensors(caller: str, items: Any) -> None:
    for x in items:
        if not isinstance(x, Tensor):
            raise TypeError(f"{caller}: expected tensors, got {type(x).__name__}; keep it as an attribute of ctx")


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class _FunctionNode(CustomNode):
    """`saved_outputs` holds the Values of all the saved tensors, whether they are outputs or not."""

    function: type[Function]
    ctx: FunctionCtx
    positions: list[int | None]  # for each result of forward: which output of the Node, if it is a tensor
    #: For each saved tensor: its Value's position, and its Edge or which output of this Node it is.
    saved: list[tuple[int, Edge | int | None] | None] = field(default_factory=list)

    def save(self, tensors: tuple[Tensor | None, ...], own: dict[int, int | None]) -> None:
        values: list[Value] = []
        for x in tensors:
            self.saved.append(None if x is None else (len(values), own.get(id(x), x._now()._edge)))
            values += [] if x is None else [x._now()._cell.value]
        self.saved_outputs = values

    def gradients(self, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> tuple[Any, ...]:
        name, ctx = self.function.__name__, self.ctx
        given = [None if i is None else self._gradient(sums.get(i), i) for i in self.positions]
        ctx._saved = tuple(entry and self._restored(*entry) for entry in self.saved)
        try:
            with Switch(source=None):
                results = self.function.backward(ctx, *given)
        finally:
            ctx._saved = ()
        results = tuple(results) if isinstance(results, (tuple, list)) else (results,)
        if len(results) < len(needs) or any(extra is not None for extra in results[len(needs) :]):
            raise RuntimeError(
                f"{name}.backward must return a gradient or None for each of the {len(needs)} arguments of apply, "
                f"got {len(results)}"
            )
        for i, (result, meta) in enumerate(zip(results, self.input_metas, strict=False)):
            if meta is None and result is not None:
                raise RuntimeError(f"{name}.backward must return None for argument {i}, which is not a tensor")
        return results

    def _gradient(self, gradient: Tensor | None, output: int) -> Tensor | None:
        if gradient is not None:
            return aliasing.snapshot(gradient, taped=True)  # backward may write it, and other edges may share it
        return dispatch.apply("full", value=0, meta=self.output_metas[output]) if self.ctx._materializes else None

    def _restored(self, position: int, edge: Edge | int | None) -> Tensor:
        return Tensor._of(self.saved_outputs[position], Edge(self, edge) if isinstance(edge, int) else edge)


class Function:
    """Subclass this with static methods `forward(ctx, *args)` and `backward(ctx, *grads)`, and call `apply`.

    With a static `setup_context(ctx, inputs, output)`, `forward` gets no `ctx`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Compute the results. The tape is off."""
        raise NotImplementedError("a Function must define the static method forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """Fill in `ctx`, if `forward` does not."""
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """From a gradient for each result, give a gradient or None for each argument."""
        raise NotImplementedError("a Function whose gradient is wanted must define the static method backward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"a Function is not called through an instance; use {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and put one Node on the tape for it."""
        has_setup = cls.setup_context is not Function.setup_context
        if has_setup or kwargs:
            args = _positional(cls, args, kwargs, has_setup)
        before = [aliasing.snapshot(x, taped=True) if isinstance(x, Tensor) else None for x in args]
        ctx = FunctionCtx(tuple(x is not None and x._edge is not None for x in before))
        if checkpoint := Checkpoint.current():
            checkpoint.uses(args)
        with intercepting({Observer: None}, grad=False):
            result = cls.forward(*args) if has_setup else cls.forward(ctx, *args)
            if has_setup:
                cls.setup_context(ctx, args, result)
        results = _recorded(cls, ctx, args, before, result if isinstance(result, tuple) else (result,))
        return getattr(type(result), "_make", tuple)(results) if isinstance(result, tuple) else results[0]


def _positional(cls: type[Function], args: tuple[Any, ...], kwargs: dict[str, Any], has_setup: bool) -> tuple[Any, ...]:
    """Gradients go by position. `setup_context` also gets the defaults."""
    bound = inspect.signature(cls.forward).bind(*(args if has_setup else (None, *args)), **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"{cls.__name__}.apply: forward can have no keyword-only arguments, got {[*bound.kwargs]}")
    return bound.args if has_setup else bound.args[1:]


def _recorded(
    cls: type[Function], ctx: FunctionCtx, args: tuple[Any, ...], before: list[Tensor | None], results: tuple[Any, ...]
) -> list[Any]:
    """Put the call on the tape, and give the results their edges. `before` has the arguments as they came."""
    saved, constant, dirty = ctx._saved, {*map(id, ctx._constant)}, {*map(id, ctx._dirty)}
    ctx._saved = ctx._constant = ctx._dirty = ()
    if not dirty <= {*map(id, args)} & {*map(id, results)}:
        raise RuntimeError(f"{cls.__name__}: a tensor given to mark_dirty must be an argument, and be returned")
    outputs = {i: aliasing.snapshot(x, taped=False) for i, x in enumerate(results) if isinstance(x, Tensor)}
    inputs, values = [None if x is None else x._cell.value for x in before], [x._cell.value for x in outputs.values()]
    op, metas = label(cls.__name__, saves=bool(saved)), tuple(value.meta for value in values)
    node = None
    if modes.grad and any(ctx.needs_input_grad):
        numbers = {position: number for number, position in enumerate(outputs)}
        node = _FunctionNode(function=cls, ctx=ctx, positions=[*map(numbers.get, range(len(results)))])
        own: dict[int, int | None] = {}  # by id: the outputs, where a saved one must find its edge
        for position, output in outputs.items():
            key = id(results[position])
            if output.dtype.category >= dtypes.FLOATING and key not in constant:
                output._edge = Edge(node, numbers[position])
            if key in dirty or key not in map(id, args):
                own.setdefault(key, output._edge and output._edge.output)
        node.save(saved, own)
        node.stand_for(op, before, metas)
    if (observer := Observer.current()) and values:
        observer.after(Call(op, None, {}, metas), inputs, values, node)
    for position, output in outputs.items():
        if node is None and id(results[position]) not in dirty:  # off the tape, it may go on sharing its memory
            outputs[position] = results[position].detach()
        elif id(results[position]) in dirty:
            in_place.write(results[position], output)
            outputs[position] = results[position]
    return [outputs.get(position, x) for position, x in enumerate(results)]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward that is not Tensor code: differentiating its results is an error, and not silently zero."""
    message = f"{backward.__qualname__} is marked once_differentiable, so it has no second derivative"

    def marked(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.dtype.category < dtypes.FLOATING:
            return x
        return Tensor._of(x._now()._cell.value, dead_end("once_differentiable", x.meta, RuntimeError, message))

    @functools.wraps(backward)
    def wrapper(ctx: Any, *gradients: Any) -> Any:
        with Switch(grad=False):
            results = backward(ctx, *gradients)
        if not modes.grad:
            return results
        return tuple(map(marked, results)) if isinstance(results, (tuple, list)) else marked(results)

    return wrapper

"""A Module's hooks: the user's functions that run around its forward, and around its part of the backward pass.

They are kept in one tuple, which each change replaces. So a hook may remove itself while it runs.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from minigrad.autograd.function import Function
from minigrad.autograd.hooks import RemovableHandle
from minigrad.base import Meta, Source
from minigrad.core import Tensor, modes, user_line
from minigrad.nn.tree import Tree
from minigrad.ops.common import zeros
from minigrad.plugins import Tracer, warn

Kind = Literal["forward_pre", "forward", "backward_pre", "backward"]
Items = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class ModuleHook:
    kind: Kind
    function: Callable[..., Any]
    source: Source  # where it was registered
    with_kwargs: bool = False
    always_call: bool = False

    def __call__(self, *args: Any) -> Any:
        if trace := Tracer.current():
            trace.has_run_hooks = True
        return self.function(*args)


class Hooked(Tree):
    """The part of Module that takes hooks. Each runs after those before it, or with `prepend` before them."""

    _hooks: tuple[ModuleHook, ...] = ()

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return new args. With `with_kwargs` it also takes kwargs, and may return both."""
        return self._register("forward_pre", hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, [kwargs,] output)` may return a new output. `always_call` runs it after an error too."""
        return self._register("forward", hook, prepend, with_kwargs, always_call)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return a new `grad_output`: a tuple with an entry for each output."""
        return self._register("backward_pre", hook, prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return a new `grad_input`, for the positional arguments."""
        return self._register("backward", hook, prepend)

    def _register(self, kind: Kind, function: Callable[..., Any], prepend: bool, *options: bool) -> RemovableHandle:
        if not callable(function):
            raise TypeError(f"{type(self).__name__}: a hook must be a function, got {type(function).__name__}")
        return self._attach("_hooks", ModuleHook(kind, function, user_line(), *options), prepend)

    def _attach(self, attribute: str, hook: object, prepend: bool = False) -> RemovableHandle:
        owner, others = weakref.ref(self), getattr(self, attribute)
        vars(self)[attribute] = (hook, *others) if prepend else (*others, hook)

        def remove() -> None:
            if (module := owner()) is not None:
                vars(module)[attribute] = tuple(other for other in getattr(module, attribute) if other is not hook)

        return RemovableHandle(remove)


def _of_kind(module: Hooked, kind: Kind) -> list[ModuleHook]:
    return [hook for hook in module._hooks if hook.kind == kind]


def call_with_hooks(module: Hooked, args: Items, kwargs: dict[str, Any]) -> Any:
    backward, output, done = _Backward(module), None, set()

    def after(hook: ModuleHook) -> Any:
        done.add(hook)
        return hook(module, args, kwargs, output) if hook.with_kwargs else hook(module, args, output)

    try:
        for hook in _of_kind(module, "forward_pre"):
            args, kwargs = _before(hook, module, args, kwargs)
        args = backward.tap_inputs(args)
        output = module.forward(*args, **kwargs)
        for hook in _of_kind(module, "forward"):
            if (result := after(hook)) is not None:
                output = result
    except Exception as error:
        for hook in _of_kind(module, "forward"):
            try:
                if hook.always_call and hook not in done:
                    after(hook)
            except Exception as another:
                error.add_note(f"The hook from {hook.source} then raised {another!r}")
        raise
    return backward.tap_output(output)


def _before(hook: ModuleHook, module: Hooked, args: Items, kwargs: dict[str, Any]) -> tuple[Items, dict[str, Any]]:
    result = hook(module, args, kwargs) if hook.with_kwargs else hook(module, args)
    if result is None:
        return args, kwargs
    if not hook.with_kwargs:
        return (result if isinstance(result, tuple) else (result,)), kwargs
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise RuntimeError(f"the hook from {hook.source} must return None or (args, kwargs)")
    return result


class _Tap(Function):
    """Passes tensors on as they are, and their gradients back through a function."""

    @staticmethod
    def forward(ctx: Any, change: Callable[[Items], Items], *items: Any) -> Items:
        ctx.set_materialize_grads(False)
        ctx.change = change
        return items

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Items:
        changed = ctx.change(gradients)
        return None, *(g if needed else None for g, needed in zip(changed, ctx.needs_input_grad[1:], strict=True))


def _wants_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _tapped(items: Items, change: Callable[[Items], Items]) -> Items:
    if not any(map(_wants_gradient, items)):
        return items
    passed = _Tap.apply(change, *(x if _wants_gradient(x) else None for x in items))
    return tuple(x if new is None else new for x, new in zip(items, passed, strict=True))


class _Backward:
    """The backward hooks of one call. A tap on the outputs sees their gradients first, and one on the inputs last."""

    def __init__(self, module: Hooked) -> None:
        self.module, self.before, self.after = module, _of_kind(module, "backward_pre"), _of_kind(module, "backward")
        self.metas: list[Meta | None] = []  # of the arguments
        self.reaches_inputs = False
        self.grad_output: Items | None = None

    def tap_inputs(self, args: Items) -> Items:
        if not (self.after and modes.grad):
            return args
        self.metas = [x.meta if isinstance(x, Tensor) else None for x in args]
        self.reaches_inputs = any(map(_wants_gradient, args))
        return _tapped(args, self._at_inputs)

    def tap_output(self, output: Any) -> Any:
        if not ((self.before or self.after) and modes.grad):
            return output
        if isinstance(output, tuple):
            return getattr(type(output), "_make", tuple)(_tapped(output, self._at_outputs))
        if not isinstance(output, Tensor):
            warn("backward hooks do not run: the output is neither a tensor nor a tuple", stacklevel=5)
        return _tapped((output,), self._at_outputs)[0]

    def _at_outputs(self, gradients: Items) -> Items:
        self.grad_output = gradients = self._through(self.before, gradients)
        if not self.reaches_inputs:
            self._at_inputs((None,) * len(self.metas))
        return gradients

    def _at_inputs(self, gradients: Items) -> Items:
        grad_output, self.grad_output = self.grad_output, None
        if grad_output is None:  # these gradients did not come through the outputs
            return gradients
        if self.reaches_inputs:  # as in PyTorch, every tensor then has one
            pairs = zip(gradients, self.metas, strict=True)
            gradients = tuple(zeros(meta) if g is None and meta else g for g, meta in pairs)
        return self._through(self.after, gradients, grad_output)

    def _through(self, hooks: list[ModuleHook], gradients: Items, *others: Items) -> Items:
        for hook in hooks:
            if (result := hook(self.module, gradients, *others)) is not None:
                if not isinstance(result, (tuple, list)) or len(result) != len(gradients):
                    raise RuntimeError(f"the hook from {hook.source} must return None or a tuple of {len(gradients)}")
                gradients = tuple(result)
        return gradients

"""From the call that a user writes to the flat inputs and attributes that dispatch knows.

An op's parameters are those of its `infer_meta`. Positional ones are inputs and keyword-only ones are attributes.
A list input is spread out among the others. An attribute remembers the lengths, and `regrouped` puts the lists
together again for the op's own functions, so nothing else in minigrad knows about them.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minigrad.core import Op, Tensor, apply

LENGTHS = "_lengths"  # for each input: the length of its list, or None


class OpFunction:
    """What `register_op` returns: call it to run the op."""

    def __init__(self, op: Op) -> None:
        self.name = self.__name__ = op.name
        self.__signature__, self._lists = inspect.signature(op.infer_meta), op.lists

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._bind(args, kwargs)
        inputs, attrs = bound.args, bound.kwargs
        for name, value in attrs.items():
            if any(isinstance(x, Tensor) for x in (value if type(value) in (list, tuple) else [value])):
                raise TypeError(f"{self.name}: {name} is an attribute; a tensor needs a positional parameter")
        if self._lists:
            lengths = {name: self._length(name, bound.arguments[name]) for name in self._lists}
            names = itertools.chain(bound.arguments, itertools.repeat(None))
            attrs[LENGTHS] = tuple(lengths.get(name or "") for _, name in zip(inputs, names, strict=False))
            inputs = _spread(inputs, attrs[LENGTHS])
        return apply(self.name, *inputs, **attrs)

    def with_defaults(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, called with all the op's parameters, as `forward` is."""

        def filled(*args: Any, **kwargs: Any) -> Any:
            bound = self._bind(args, kwargs)
            return function(*bound.args, **bound.kwargs)

        return filled

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return bound

    def _length(self, name: str, given: Any) -> int | None:
        if given is not None and not isinstance(given, (list, tuple)):
            raise TypeError(f"{self.name}: {name} must be a list of tensors, got {type(given).__name__}")
        return None if given is None else len(given)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def _spread(groups: Iterable[Any], lengths: Sequence[int | None]) -> tuple[Any, ...]:
    pairs = zip(groups, lengths, strict=False)
    return tuple(x for group, n in pairs for x in ([group] if n is None else [None] * n if group is None else group))


def _grouped(flat: Iterable[Any], lengths: Sequence[int | None]) -> list[Any]:
    """Whatever follows the inputs stays as it is."""
    rest = iter(flat)
    return [*(next(rest) if n is None else [*itertools.islice(rest, n)] for n in lengths), *rest]


def regrouped(op: Op, function: Callable[..., Any], skip: int = 0) -> Callable[..., Any]:
    """`function` takes `skip` arguments, then the op's inputs with their lists. The result takes them flat."""
    if not op.lists:
        return function

    @functools.wraps(function)
    def flat(*args: Any, **attrs: Any) -> Any:
        lengths = attrs.pop(LENGTHS)
        return function(*args[:skip], *_grouped(args[skip:], lengths), **attrs)

    return flat


def regrouped_backward(op: Op, backward: Callable[..., Any]) -> Callable[..., Any]:
    """The rule sees lists in its context, and gives a list of gradients (or None) for a list input."""

    def flat(ctx: Any, *gs: Any) -> tuple[Any, ...]:
        attrs = dict(ctx.attrs)
        lengths = attrs.pop(LENGTHS)
        lists = {name: _grouped(getattr(ctx, name), lengths) for name in ("inputs", "metas", "needs")}
        found = backward(ctx._replace(attrs=attrs, **lists), *gs)
        found = found if type(found) is tuple or (len(lengths) > 1 and type(found) is list) else (found,)
        for group, n in zip(found, lengths, strict=False):
            if not (n is None or group is None or (type(group) in (list, tuple) and len(group) == n)):
                raise RuntimeError(f"{op.name}: backward must give a list of {n} gradients for a list of {n} inputs")
        return _spread(found, lengths)

    return flat

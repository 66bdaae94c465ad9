"""What is more than the call of one op: Nodes with rules of their own, and scopes that group Nodes."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from minigrad.base import Meta, Scope
from minigrad.core import Edge, Node, Op, Tensor, modes, user_line
from minigrad.core.prepare import is_worth_keeping

Function = TypeVar("Function", bound=Callable[..., Any])


class CustomNode(Node):
    """Stands for more than one op, and brings its own rule: an `autograd.Function`, or a compiled function."""

    __slots__ = ()

    def stand_for(self, op: Op, inputs: Sequence[Tensor | None], metas: tuple[Meta, ...]) -> None:
        """Put it on the tape. `op` is a `label`, and `metas` are those of the outputs."""
        self.op, self.output_metas, self.source, self.scope = op, metas, user_line(), modes.scope
        self.edges = tuple([None if x is None else x._edge for x in inputs])
        self.input_metas = tuple([None if x is None else x._cell.value.meta for x in inputs])
        self.saved_inputs = [None] * len(inputs)
        for position, x in enumerate(inputs):
            if x is not None and (x._edge is None or x._edge.node.op is None):
                value = x._cell.value
                self.outside[position] = value if is_worth_keeping(x) else weakref.ref(value)
        for each in modes.interceptors:
            each.recorded(self)

    def gradients(self, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> Sequence[Any]:
        """One for each input, or None. `sums` has those of the outputs that got any."""
        raise NotImplementedError


def _not_an_op(*args: Any, **attrs: Any) -> NoReturn:
    raise NotImplementedError("this is only the name of a Node on the tape")


@functools.lru_cache(256)
def label(name: str, saves: bool) -> Op:
    """What a CustomNode has for an op. It is not registered, and cannot be called."""
    return Op(name, _not_an_op, _not_an_op, lambda *args: (), saves="both" if saves else "nothing")


def dead_end(name: str, meta: Meta, error: type[Exception], message: str) -> Edge:
    """Stands for a graph that backward cannot enter, so that nothing is silently detached."""

    def refuse(*args: Any) -> NoReturn:
        raise error(message)

    op = Op(name, _not_an_op, _not_an_op, refuse, saves="nothing")
    return Edge(Node(op, output_metas=(meta,), source=user_line()))


def scoped(function: Function) -> Function:
    """Mark a function's ops as belonging together, so that a picture can show them as one node."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        outer = modes.scope
        try:
            modes.scope = (*outer, Scope(function.__name__))
            return function(*args, **kwargs)
        finally:
            modes.scope = outer

    return cast(Function, wrapper)


def is_in_rule() -> bool:
    """Is a backward rule running?"""
    return (modes.within or "").endswith("_backward")

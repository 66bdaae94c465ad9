"""Interceptors see what the engine does, and may step in. The engine knows nothing else about what they are for.

Tracing for `mg.compile`, profiles, anomaly detection, checkpoints, `which_kernel` and pictures are each a subclass,
in a file of their own. Usually `modes.interceptors` is empty, and then the loops over it in later files do nothing.

>>> import minigrad as mg
>>> class Logger(Interceptor):
...     def before(self, call, given, inputs):
...         print(call.op.name, call.metas[0])
>>> x = mg.ones(2)
>>> with intercepting({Logger: Logger()}):
...     y = (x + x).exp()
add float32[2]
exp float32[2]
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from minigrad.core.switches import Switch, modes

if TYPE_CHECKING:
    from minigrad.core.execute import Call
    from minigrad.core.tape import Edge, Node
    from minigrad.core.tensor import Tensor
    from minigrad.core.value import Value


class Interceptor:
    """Override what is needed. Where a method may return a result, None lets the next in line or the engine go on."""

    order = 0  # a lower one is asked first
    defers = False  # does it put ops off, so that a tensor may be used while its data is still a Placeholder?

    @classmethod
    def current(cls) -> Self | None:
        """This thread's interceptor of this class, if it has one."""
        for each in modes.interceptors:
            if isinstance(each, cls):
                return each
        return None

    @classmethod
    def swap(cls, new: Interceptor | None) -> Self | None:
        """Put `new` in the place of the `current` one, which is returned."""
        if (old := cls.current()) is not new:
            chosen = [each for each in (*modes.interceptors, new) if each is not None and each is not old]
            modes.interceptors = tuple(sorted(chosen, key=operator.attrgetter("order")))
        return old

    def before(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> Any:
        """An op was called with the tensors `given`, which were cast to `inputs`. May return the op's result."""

    def run(self, call: Call, inputs: list[Any]) -> list[Value] | None:
        """The op is about to be computed on these Values. May return its outputs."""

    def recorded(self, node: Node) -> None:
        """A Node was put on the tape."""

    def after(self, call: Call, inputs: list[Any], outputs: list[Value], node: Node | None) -> None:
        """The op is done."""

    def walk(self, seeds: list[tuple[Edge, Tensor]], targets: Any, retain: Any, create: bool) -> Any:
        """A backward pass is about to walk the tape. May return what `backward.walk` would."""

    def born(self, x: Tensor) -> None:
        """A tensor was made."""

    def touch(self, x: Tensor) -> None:
        """A tensor is about to be read or changed."""

    def touch_grad(self, x: Tensor, *, reading: bool) -> None:
        """Its `.grad` is about to be read or set."""


class Observer(Interceptor):
    """Sees what happens in the user's terms. It is taken out while a composite or a rule runs off the tape."""

    def sent(self, node: Node | None, edge: Edge, gradient: Value, total: Value) -> None:
        """The rule of `node` has sent a gradient along `edge`, which now has `total`. A seed's `node` is None."""


class intercepting(Switch):
    """For a block, `swap` the interceptor of each given class for another or for None. It can set modes too."""

    def __init__(self, interceptors: dict[Any, Interceptor | None], **changes: Any) -> None:
        super().__init__(**changes)
        self._swaps = interceptors

    def __enter__(self) -> None:
        super().__enter__()
        self._saved[threading.get_ident()].append({kind: kind.swap(new) for kind, new in self._swaps.items()})

    def __exit__(self, *error: object) -> None:
        for kind, old in self._saved[threading.get_ident()].pop().items():
            kind.swap(old)
        super().__exit__()

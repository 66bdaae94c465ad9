"""What the rest of the library needs to know about a running checkpoint. utils/checkpoint.py has the real thing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.core.execute import Call
from minigrad.core.intercept import Interceptor
from minigrad.core.tape import Node


class Checkpoint(Interceptor):
    """One run of a checkpointed function. It is shown all that is read, and each Node that saves something."""

    def uses(self, inputs: Sequence[Any]) -> None:
        """The tensors among these are about to be read."""

    def takes(self, node: Node) -> None:
        """This Node has just saved Values for its rule."""
        raise NotImplementedError

    def memo(self) -> dict[str, Any]:
        """A new dict in the first run, and at the same point of the second run that dict again."""
        raise NotImplementedError

    def before(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> None:
        self.uses(given)

    def recorded(self, node: Node) -> None:
        if node.op is not None and node.op.saves != "nothing":
            self.takes(node)

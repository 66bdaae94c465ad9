"""A Cell's data may really live elsewhere: in another tensor (ties.py), or in an array (sharing.py)."""

from typing import Any

from minigrad.core import Cell, Tensor, Value, aliasing


class Backing:
    """The engine calls these methods before it reads a Cell that has one, and in place of writing it."""

    is_foreign = False  # can the data change with no write to any tensor?
    view: Any = None  # if the data lives in another tensor: a view of that tensor

    def update(self, cell: Cell, reads: bool) -> None:
        """Bring `cell.value` up to date. That may wait unless the caller `reads` the data."""
        raise NotImplementedError

    def store(self, cell: Cell, value: Value) -> None:
        """Write the data where it lives."""
        raise NotImplementedError

    def is_private(self) -> bool:
        """Has all else let go of the place where the data lives?"""
        return False

    def can_store_part(self) -> bool:
        """Of a view's backing: does `store` reach the base, so that the rest of the base need not be copied?"""
        return False

    def serve(self, view: Any, reads: bool, is_new: bool = False) -> None:
        """Let a view of the Cell see its present data."""
        self.update(view._view.cell, reads=True)

    def view_of(self, x: Tensor, op: str, attrs: dict[str, Any]) -> Tensor | None:
        """The result of a view op on `x`, if that can be had without an update. Otherwise None."""
        return None

    def pick(self, op: str, inputs: tuple[Any, ...], attrs: dict[str, Any], table: int) -> Tensor | None:
        """The same for an op that picks a few elements from the input at position `table`."""
        return None


def origin(x: Tensor) -> tuple[Tensor, tuple[aliasing.Step, ...]]:
    """The tensor whose memory `x` really lies in, behind any views and ties, and the steps from there."""
    base, steps = aliasing.base_of(x)
    while (backing := base._cell.backing) is not None and backing.view is not None:
        base, first_steps = aliasing.base_of(backing.view)
        steps = first_steps + steps
    return base, steps

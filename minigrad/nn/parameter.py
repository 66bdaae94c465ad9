"""The two kinds of tensor that join a Module by being assigned to it."""

from typing import Any

from minigrad.base import type_name
from minigrad.core import Cell, Tensor, aliasing
from minigrad.memory import layouts
from minigrad.ops.functions import zeros

__all__ = ["Buffer", "Parameter"]


def _share(new: Tensor, data: Tensor | None) -> None:
    data = zeros(0) if data is None else data
    if not isinstance(data, Tensor):
        raise TypeError(f"{type(new).__name__}: expected a tensor, got {type_name(data)}")
    new._cell, new._edge = Cell(data._cell.value), None
    new.data = data


class Parameter(Tensor):
    """A tensor that a Module lists among its parameters. It shares its value with `data`."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        _share(self, data)
        self.requires_grad = requires_grad

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a model starts without gradients, and with memory of its own."""
        return self._leaf_over(layouts.laid_out_like(aliasing.snapshot(self, taped=False), (self,)))

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """Assigning one to a Module is short for `register_buffer`."""

    persistent = True

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        _share(self, data)
        self.persistent = persistent

"""Data never changes. A Tensor points at a Cell, and the Cell points at the present Value.

So `x += 1` overwrites nothing. It computes a new Value, and points the Cell at that. What is kept for the backward
pass is Values and not tensors, so no later write can spoil it.

>>> import minigrad as mg
>>> x = mg.tensor([1.0, 2.0])
>>> old = x._cell.value
>>> x += 1
>>> old.data.tolist(), x._cell.value.data.tolist()
([1.0, 2.0], [2.0, 3.0])

Three features bend this rule where nobody can tell, and autograd works the same without them. The data may not be
computed yet (a `Placeholder`). It may really live in another library's array (a `Backing`). Or its memory may be
used again, after the data has been copied out (`Value.static`).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from minigrad.base.meta import Meta

if TYPE_CHECKING:
    from minigrad.memory.backing import Backing
    from minigrad.memory.static import StaticBuffer


class Placeholder:
    """Stands for data that `mg.compile` has not computed yet."""

    __slots__ = ()

    def fill(self, value: Value) -> None:
        """Compute the data now, and give it to `value`."""
        raise NotImplementedError


class Value:
    """An array and its Meta: shape, dtype and device. On the meta device, `data` is None."""

    __slots__ = ("__weakref__", "contents", "data", "meta", "static")

    def __init__(self, data: Any, meta: Meta) -> None:
        self.data, self.meta = data, meta
        self.static: StaticBuffer | None = None
        self.contents: object = None  # a token that is shared with the Values that differ only in where they lie

    def computed(self) -> Value:
        """Itself, with real data in place of a Placeholder."""
        if isinstance(data := self.data, Placeholder):
            data.fill(self)
        return self

    def become(self, other: Value) -> None:
        """Take the data of `other`, which has the same contents."""
        other.contents = self.contents = other.contents or self.contents or object()
        self.data, self.static = other.data, other.static
        if other.static is not None:
            other.static.add(self)

    def has_same_contents(self, other: Value) -> bool:
        """Is it `other`, or `other` moved to another place? The elements are not compared."""
        return self is other or (self.contents is not None and self.contents is other.contents)


class Cell:
    """Points at the present Value. Two tensors that share a Cell, as `detach()` arranges, see each other's writes."""

    __slots__ = ("__weakref__", "backing", "static", "value")

    def __init__(self, value: Value) -> None:
        self.value = value
        self.backing: Backing | None = None
        self.static: StaticBuffer | None = None  # where compiled steps want its Value

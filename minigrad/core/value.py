"""Values never change. A Tensor is a handle to a Cell, and a Cell points at the current Value.

`x += 1` computes a new Value and points the Cell at it. The tape saves Values, so no later write can
corrupt what backward needs, and there are no version counters.

A compiled step does update its weights in place. Their memory is a Home, which knows the Values that
lie in it and moves the ones still alive to a copy before it is overwritten.
"""

from __future__ import annotations

import weakref
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

from minigrad.base.meta import Meta


class Placeholder:
    """Stands for the data of a Value that a trace has not computed yet."""

    __slots__ = ()

    def fill(self, value: Value) -> None:
        """Compute the data now, and give it to `value`."""
        raise NotImplementedError


class Value:
    """`data` is the device's array, None on the meta device, or a Placeholder until a trace computes it."""

    __slots__ = ("__weakref__", "contents", "data", "home", "meta")

    def __init__(self, data: Any, meta: Meta, home: Home | None = None) -> None:
        self.data, self.meta, self.home = data, meta, home
        self.contents: object = None  # a token, shared with the Values that differ only in where they lie
        if home is not None:
            if len(home.tenants) % 64 == 63:
                home.tenants = [tenant for tenant in home.tenants if tenant() is not None]
            home.tenants.append(weakref.ref(self))

    def computed(self) -> Value:
        """Itself, with its data. A trace may owe that because it was interrupted, or is running in another thread."""
        if isinstance(data := self.data, Placeholder):
            data.fill(self)
        return self

    def become(self, other: Value) -> None:
        """Take the data of `other`, which has the same contents, where it lies."""
        other.contents = self.contents = other.contents or self.contents or object()
        self.data, self.home = other.data, other.home
        if other.home is not None:
            other.home.tenants.append(weakref.ref(self))

    def is_moved(self, other: Value) -> bool:
        return self.contents is not None and self.contents is other.contents


class Cell:
    """What a tensor shares with its `detach()` and `.data`."""

    __slots__ = ("__weakref__", "backing", "home", "value")

    def __init__(self, value: Value) -> None:
        self.value = value
        self.home: Home | None = None
        self.backing: Backing | None = None


class Backing:
    """Says that a Cell's data really lives elsewhere: in another tensor (ties.py), or in an array (sharing.py)."""

    is_foreign = False  # can the data change with no write to any tensor?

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

    def view_of(self, x: Any, op: str, attrs: dict[str, Any]) -> Any:
        """The result of a view op on `x`, if that can be had without an update. Otherwise None."""

    def pick(self, op: str, inputs: tuple[Any, ...], attrs: dict[str, Any], table: int) -> Any:
        """The same for an op that picks a few elements from the input at position `table`."""


class Home:
    """Memory at a fixed address, which compiled steps read and overwrite."""

    __slots__ = ("array", "meta", "tenants")

    def __init__(self, meta: Meta) -> None:
        self.array, self.meta = meta.device.empty(meta.shape, meta.dtype), meta
        self.tenants: list[weakref.ref[Value]] = []

    def claim(self, cell: Cell) -> None:
        """Put the cell's value here, as the only Value that can see this memory."""
        if cell.value.data is not self.array:
            cell.value.computed()
            self._evict()
            self.meta.device.assign(self.array, cell.value.data)
            cell.home = self
        elif len(self.tenants) == 1 == getweakrefcount(cell.value) and (
            getrefcount(cell.value) == getrefcount(self.tenants[0]) == 2  # its holder, and the call's argument
        ):
            cell.value.contents = None  # nothing but the cell knows this Value, so it can stand for the next one
            return
        cell.value = sole = Value(self.array, self.meta, self)
        if len(self.tenants) != 2 or self.tenants[0]() is not None:  # from step to step, the last one has just died
            self._evict(but=sole)  # which can run out of memory, and leaves every Value sound if it does
        del self.tenants[:-1]

    def take_in(self, cell: Cell) -> None:
        """Claim it only to read it. That is no write, so the cell's views stay as they are."""
        cell.value.contents = contents = cell.value.contents or object()
        self.claim(cell)
        cell.value.contents = contents

    def house(self, value: Value) -> None:
        """Move the Value itself in, which frees the memory that it had."""
        if value.computed().data is not self.array:
            self.clear()
            self.meta.device.assign(self.array, value.data)
            value.data, value.home = self.array, self
            self.tenants.append(weakref.ref(value))

    def clear(self) -> None:
        """It is about to get other contents."""
        self._evict()
        self.tenants.clear()

    def _evict(self, but: Value | None = None) -> None:
        for tenant in self.tenants:
            if (value := tenant()) is not None and value.home is self and value is not but:
                value.data, value.home = self.meta.device.copy(value.data), None

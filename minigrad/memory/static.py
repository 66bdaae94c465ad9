"""Memory that is overwritten, although Values never change.

A compiled step updates its weights where they lie, and `x[i] = row` writes one row. Both use a StaticBuffer. It knows
each Value whose data lies in it, its *aliases*. Before a write, it gives a copy to those that are still alive. Usually
there are none, and so nothing is copied. An eager optimizer also overwrites other arrays, if nothing else holds them.

Another thread may start a write at any time. So code that is not an op reads a Value with `steady_data`, not `.data`.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

from minigrad.base import Meta
from minigrad.core import Call, Cell, Tensor, Value
from minigrad.core.execute import execute
from minigrad.memory import readers


class _Alias(weakref.ref[Any]):
    """Python gives out the same plain reference again and again. This one is not shared, so it can be counted."""

    __slots__ = ()


def with_another(references: list[weakref.ref[Any]], item: Any) -> list[weakref.ref[Any]]:
    """The list, with a weak reference to `item` at its end. Dead ones are dropped at lengths 64, 128, 256 and so on."""
    if (count := len(references)) >= 64 and count.bit_count() == 1:
        references = [each for each in references if each() is not None]
    references.append(_Alias(item))
    return references


class StaticBuffer:
    """An array at a fixed address."""

    __slots__ = ("aliases", "array", "meta")

    def __init__(self, meta: Meta) -> None:
        self.array, self.meta = meta.device.empty(meta.shape, meta.dtype), meta
        self.aliases: list[weakref.ref[Value]] = []

    def add(self, value: Value) -> Value:
        """Note that the data of `value` is this array, or a view of it."""
        value.static, self.aliases = self, with_another(self.aliases, value) if self.aliases else [_Alias(value)]
        return value

    def add_view(self, view: Tensor) -> None:
        """Called for each new view of a tensor that lies here. Only in_place.py's subclass needs to know."""

    def reading(self) -> AbstractContextManager[Any]:
        """Hold this while you read the array, so that no other thread overwrites it."""
        return readers.plan_lock

    def execute(self, call: Call, inputs: Sequence[Any]) -> list[Value]:
        """Run a call that has an input here. A result that is a view of an input lies in the same buffer."""
        kernel, device, given, buffers = call.kernel, self.meta.device, [*inputs], {self}
        if kernel.run in kernel.users_python if kernel and kernel.run else not call.op.built_in:
            # The user's code may keep its arguments, or wait for a thread. So it gets copies, and holds no lock.
            return execute(call, [Value(copy_of(x), x.meta) if type(x) is Value and x.static else x for x in inputs])
        with self.reading():
            for i, x in enumerate(inputs):  # a call with a StaticBuffer and a PrivateBuffer comes here twice
                if type(x) is Value and (buffer := x.static) and type(buffer) is type(self):
                    given[i] = Value(x.data, x.meta)
                    buffers.add(buffer)
            results = execute(call, given)
            for result in results:
                for buffer in buffers if result.meta.device is device else ():
                    if device.shares_memory(result.data, buffer.array):
                        buffer.add(result)
                        break
        return results

    def claim(self, cell: Cell) -> None:
        """Put the cell's value here, as the only Value that can see this memory."""
        if cell.value.data is not self.array:
            cell.value.computed()
            self.evict()
            self.meta.device.assign(self.array, cell.value.data)
            cell.static = self
        cell.value = sole = self.add(Value(self.array, self.meta))
        if len(self.aliases) != 2 or self.aliases[0]() is not None:  # from step to step, the last one has just died
            self.evict(but=sole)  # which can run out of memory, and leaves every Value sound if it does
        del self.aliases[:-1]

    def take_in(self, cell: Cell) -> None:
        """Claim it only to read it. That is no write, so the cell's views stay as they are."""
        own = Cell(old := cell.value)
        old.contents = contents = old.contents or object()
        self.claim(own)
        own.value.contents, cell.static = contents, self
        if cell.value is old:  # or else another thread has written it meanwhile
            cell.value = own.value

    def house(self, value: Value) -> None:
        """Move the Value itself in, which frees the memory that it had."""
        if value.computed().data is not self.array:
            self.clear()
            self.meta.device.assign(self.array, value.data)
            value.data, value.static = self.array, self
            self.add(value)

    def clear(self) -> None:
        """It is about to get other contents."""
        if len(self.aliases) != 1 or self.aliases[0]() is not None:  # from step to step, the only one has died
            self.evict()
        self.aliases.clear()

    def evict(self, but: Value | None = None) -> None:
        """Give each living alias a copy of its data."""
        for alias in self.aliases:
            if (value := alias()) is not None and value.static is self and value is not but:
                value.data, value.static = self.meta.device.copy(value.data), None


def claim_all(cells: Sequence[Cell], statics: list[tuple[int, StaticBuffer]]) -> None:
    """Claim each buffer for the cell with its number. From step to step, that needs no new Value."""
    for i, static in statics:
        cell = cells[i]
        is_alone = cell.value.data is static.array and len(static.aliases) == 1 and getweakrefcount(cell.value) == 1
        if is_alone and getrefcount(cell.value) == 2:  # its holder, and the call's argument
            cell.value.contents = None  # nothing but the cell knows this Value, so it can stand for the next one
        else:
            static.claim(cell)


def copy_of(value: Value) -> Any:
    """A copy of the Value's array."""
    data, static = value.computed().data, value.static
    if static is None:
        return value.meta.device.copy(data)
    with static.reading():
        return value.meta.device.copy(value.data)  # which may have moved out meanwhile


def steady_data(value: Value) -> Any:
    """The array of a Value, for code that is not an op. It is a copy if a plan could overwrite it."""
    data, static = value.computed().data, value.static
    return copy_of(value) if type(static) is StaticBuffer else data


def claim_unseen(cells: list[Cell]) -> list[Cell]:
    """Get ready to overwrite each cell's array where it lies. Returns those that something else can see, untouched."""
    seen = []
    for cell in cells:
        # Each count has its one holder, and the call's argument. A view holds the owner of its memory as its `base`.
        if (static := cell.value.static) is not None:
            is_alone = cell.value.data is static.array and len(static.aliases) == 1
        elif cell.value.data.base is None:
            is_alone = getrefcount(cell.value.data) == 2
        else:
            is_owned = type(cell.value.data.base) is type(cell.value.data) and cell.value.data.base.base is None
            is_alone = is_owned and getrefcount(cell.value.data) == getrefcount(cell.value.data.base) == 2
        if not is_alone or getrefcount(cell.value) > 2:
            seen.append(cell)
        elif static is not None or getweakrefcount(cell.value):  # a weak reference must not find other contents
            new = Value(cell.value.data, cell.value.meta)
            if static is not None:
                new.static, static.aliases[0], cell.value = static, _Alias(new), new  # Ctrl-C cannot part these
            cell.value = new
        else:
            cell.value.contents = None
    return seen

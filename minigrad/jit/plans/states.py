"""Getting a plan's *states* ready for a run: the weights and all else that outlives a call.

Each must lie in its static buffer, no one else may still see a buffer that the run overwrites, and each 16-bit copy
must match its weight.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import getweakrefcount

import numpy as np

from minigrad.base import Meta, dtypes
from minigrad.compiler import GraphBuffer
from minigrad.core import OPS, Cell, Value, dispatch, execute
from minigrad.jit.proof import cpython
from minigrad.memory.static import StaticBuffer, claim_all

Numbered = list[tuple[int, StaticBuffer]]  # each buffer with the number of its state


class HalfWeight:
    """A 16-bit copy of a weight, or of a cat of weights.

    The step keeps it up to date; after anyone else's write it is made again.
    """

    def __init__(self, states: list[int], buffer: GraphBuffer) -> None:
        self.states, self.buffer = states, buffer
        self.array = buffer.meta.device.empty(buffer.meta.shape, buffer.meta.dtype)

    def refresh(self, cells: Sequence[Cell]) -> None:
        meta, parts = self.buffer.meta, [cells[i].value.computed() for i in self.states]
        if len(parts) > 1:
            dim = next(dim for dim, size in enumerate(meta.shape) if size != parts[0].meta.shape[dim])
            parts = _run_op("cat", parts, meta.with_dtype(dtypes.float32), dim=dim)
        meta.device.assign(self.array, _run_op("cast", parts, meta, dtype=meta.dtype)[0].data)


def _run_op(name: str, inputs: list[Value], result: Meta, **attrs: Any) -> list[Value]:
    kernel = result.device.find_kernel(name, [x.meta for x in inputs], attrs)
    return dispatch.run(execute.Call(OPS[name], kernel, attrs, (result,)), inputs)


class States:
    """The states that a plan only reads, and those that it also writes."""

    def __init__(self, read: Numbered, written: Numbered, half_weights: list[HalfWeight]) -> None:
        self._read, self._written, self._half_weights = read, written, half_weights
        self._rounded = {i for half in half_weights for i in half.states}
        self._tokens: dict[int, object] = {}  # for each of those, the `contents` that its copy stands for
        self._are_claimed: Callable[[Sequence[Cell]], bool] = lambda cells: not written
        self._misses = 0  # how many times in a row that has said no
        self.is_after_success = False  # did the last run get to its end? The plan says so.

    def prepare(self, cells: Sequence[Cell]) -> None:
        """Afterwards the plan may run. The caller holds `plan_lock`."""
        stale = self._rounded
        if self.is_after_success:
            stale = {i for i, token in self._tokens.items() if cells[i].value.contents is not token}
        self.is_after_success = False
        for half in self._half_weights if stale else ():
            if not stale.isdisjoint(half.states):
                half.refresh(cells)
        self._claim(cells)
        for i in self._rounded:  # any other write takes this token away
            self._tokens[i] = cells[i].value.contents = object()
        for i, static in self._read:
            if cells[i].value.data is not static.array:
                static.take_in(cells[i])

    def _claim(self, cells: Sequence[Cell]) -> None:
        self._misses = 0 if self._are_claimed(cells) else self._misses + 1
        if self._misses:
            claim_all(cells, self._written)
            if self._misses.bit_count() == 1:  # a new test takes a while to make, so that gets rarer as it is in vain
                self._are_claimed = self._quick_test(cells)

    def _quick_test(self, cells: Sequence[Cell]) -> Callable[[Sequence[Cell]], bool]:
        """Would `claim_all` have nothing to do, as from step to step? The test reads the same facts, all in one look.

        It keeps no Value alive, since that one would get a copy. So it looks only if Values lie where these do now.
        """
        numbers, statics = [i for i, _ in self._written], [static for _, static in self._written]
        values, aliases = [cells[i].value for i in numbers], [static.aliases for static in statics]
        plain = [value for i, value in zip(numbers, values, strict=True) if i not in self._rounded]
        words = {  # each place, and what it must hold
            **_slots(Value, "data", values, [static.array for static in statics]),
            **_slots(Value, "contents", plain, [None] * len(plain)),
            **dict.fromkeys(map(cpython.place_of_length, aliases), 1),  # a list is replaced only at other lengths
            **dict.fromkeys(map(cpython.place_of_count, values), 2),  # its cell, and the list `now`
        }
        where, look = cpython.addresses(values), cpython.reader([*words])
        wanted = np.array([*words.values()], np.uintp).tobytes()

        def test(cells: Sequence[Cell], kept: object = aliases) -> bool:  # `look` reads these lists
            now = [cells[i].value for i in numbers]
            return cpython.addresses(now) == where and look() == wanted and sum(map(getweakrefcount, now)) == len(now)

        return test


def _slots(cls: type, name: str, objects: list[Any], wanted: list[Any]) -> dict[int, int]:
    return dict(zip(cpython.places_of_slot(cls, name, objects), map(id, wanted), strict=True))

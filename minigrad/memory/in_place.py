"""Writing a part of a tensor without copying the rest.

By the rule that Values never change, `x[i] = row` makes a new Value for all of `x`, and a loop over the rows takes
quadratic time. So at the first such write, `x` moves into a StaticBuffer of its own. Later ones overwrite the row
there. Whatever still holds an old Value, such as the tape, gets a copy first, so nobody can tell the difference.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from sys import getrefcount
from typing import Any

from minigrad.base import Meta
from minigrad.core import OPS, Call, Cell, Interceptor, Tensor, Value, aliasing, intercepting, modes
from minigrad.core.prepare import KEPT_BYTES
from minigrad.memory import readers
from minigrad.memory.static import StaticBuffer, copy_of, steady_data, with_another
from minigrad.plugins import is_tracing

# One thread at a time writes a part. A forked child starts with a free lock.
turn = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(turn=threading.RLock()))


class PrivateBuffer(StaticBuffer):
    """The memory of one tensor that is written in parts. No compiled step uses it for anything else."""

    __slots__ = ("lock", "views")

    def __init__(self, meta: Meta) -> None:
        super().__init__(meta)
        self.views: list[weakref.ref[Tensor]] = []
        self.lock = threading.RLock()  # one thread may make a view while another writes

    def reading(self) -> AbstractContextManager[Any]:
        return nullcontext()  # `renew` notices a reader

    def add(self, value: Value) -> Value:
        with self.lock:
            return super().add(value)

    def add_view(self, view: Tensor) -> None:
        with self.lock:
            self.views = with_another(self.views, view)

    def renew(self, cell: Cell) -> bool:
        """Give `cell` a new Value that lies here, and move all others away. Returns whether the array may be written.

        It may not while another thread is in the middle of reading an old Value, and so holds the array itself.
        """
        with self.lock:
            cell.value = Value(self.array, self.meta)
            fresh = [cell.value]
            # The cell's views compute themselves again at their next read, so they need no copy of the old data.
            for each in self.views:
                if (x := each()) is not None and x._view is not None and x._view.cell is cell:
                    x._view = x._view._replace(value=Value(None, self.meta))
                    if x._cell.value.static is self:
                        x._cell.value = Value(x._cell.value.data.view(), x.meta)
                        fresh.append(x._cell.value)
            self.views.clear()
            try:
                self.clear()
            finally:
                for value in fresh:
                    self.add(value)
            return getrefcount(self.array) <= len(fresh) + 2  # besides those: this object, and the call's argument


class _ShapesOnly(Interceptor):
    """Lets ops go on the tape without computing them."""

    def run(self, call: Call, inputs: list[Any]) -> list[Value]:
        return [Value(None, meta) for meta in call.metas]


def write(x: Tensor, new: Tensor) -> None:
    """`aliasing.write`, in place if `x` is a small part of its base."""
    value = new._now()._cell.value  # which gets a copy if it is another part of the same base
    is_small = x._view is not None and 2 * x.numel() <= x._view.base.numel()
    if value.static and not is_small:
        new = with_own_data(new)
    if x._view is None:
        return aliasing.write(x, new)
    with taking_turns():
        if not (is_small and overwrite(x, lambda array: x.device.assign(array, steady_data(value)), new)):
            aliasing.write(x, new)


def with_own_data(x: Tensor) -> Tensor:
    """A snapshot that is a real copy, so reading it never waits for a plan or gets in the way of a write to `x`."""
    own, device = aliasing.snapshot(x, taped=True), x.device
    if device.backend() is not None and not is_tracing():  # without a backend, it has no static buffers
        own._cell.value = Value(copy_of(own._cell.value), x.meta)
    return own


def taking_turns() -> AbstractContextManager[Any]:
    """A lock for writing a part. Without it, two threads that write different parts could undo each other's work."""
    return nullcontext() if modes.interceptors and is_tracing() else readers.outside_plans(turn)


def overwrite(x: Tensor, change: Callable[[Any], None], new: Tensor, may_tape: bool = True) -> bool:
    """Let `change` write `new` into the array that holds the elements of `x`. Returns False if that cannot be done.

    It cannot while an interceptor wants to see the ops of a write, nor where the data lives in another tensor or array.
    The caller is `taking_turns`.
    """
    base, steps = aliasing.base_of(x._now())
    cell, device = base._cell, x.device
    if modes.interceptors or cell.backing or device.type not in ("cpu", "cuda") or not all(map(_is_strided, steps)):
        return False
    edge = None
    if is_taped := bool(modes.grad and (base._edge or new._now()._edge)):
        is_leaf = base._edge is not None and base._edge.node.op is None
        # The write's ops go on the tape without running, so none of them may save data for backward. A stepped slice or
        # a tensor index would. A small tensor takes the ordinary way too, so that a picture can show its values.
        is_plain = all(step.attrs.get("step", 1) == 1 and step.op != "pick" for step in steps)
        if is_leaf or not (may_tape and is_plain) or base.meta.nbytes <= KEPT_BYTES:
            return False
        with intercepting({_ShapesOnly: _ShapesOnly()}):
            edge = aliasing.written_back(aliasing.snapshot(base, taped=True), steps, new)._edge
    buffer = cell.value.computed().static
    if not (isinstance(buffer, PrivateBuffer) and cell.value.data is buffer.array and buffer.renew(cell)):
        buffer = PrivateBuffer(base.meta)
        device.assign(buffer.array, steady_data(cell.value))
        cell.value = buffer.add(Value(buffer.array, base.meta))
    array = buffer.array
    for step in steps:
        array = _viewed(device.xp, array, step)
    if not (array.size and device.shares_memory(array, buffer.array)):  # a reshape had to copy
        return False
    change(array)
    if is_taped:
        aliasing.set_edge(base, edge)
    return True


def _is_strided(step: aliasing.Step) -> bool:
    return step.op in ("slice", "reshape", "permute", "pick") and OPS[step.op].built_in


def _viewed(xp: Any, array: Any, step: aliasing.Step) -> Any:
    if step.op == "pick":
        return array[(slice(None),) * step.attrs["dim"] + (int(step.attrs["index"]), ...)]
    return OPS[step.op].forward(xp, array, **step.attrs)

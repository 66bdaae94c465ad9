"""Sharing memory with NumPy and other libraries, although Values never change.

After `from_numpy(array)` or `x.numpy()`, the tensor's Cell has a Share of memory that the other library may write at
any time. An op reads the Cell's Value, which is a copy of that memory, and the Share first renews the copy if the two
differ. A write to the tensor goes into the memory. So the tape still saves Values that never change.

Comparing takes time in proportion to the tensor. Three things keep that from growing past the work itself:

- Once nothing else holds the array, the Share goes when the whole tensor is next read.
- A view gets a Share of its own, so `data[i:j]` compares only those rows.
- Picking rows, as in `data[ids]`, reads the memory directly, since its result is a copy anyway.
"""

from __future__ import annotations

from sys import getrefcount
from typing import Any

import numpy as np

from minigrad.base import Layout, Meta, NotStridedError, dtypes
from minigrad.core import OPS, Cell, Device, Observer, Placeholder, Tensor, Value, aliasing, dispatch, modes
from minigrad.memory import in_place, layouts, readers
from minigrad.memory.backing import Backing, origin
from minigrad.memory.static import steady_data
from minigrad.plugins import Checkpoint, Tracer, is_tracing, untraced

LARGE = 1 << 22  # bytes. A compiled function would rather pause than compare this many to pick a few rows.


class Bytes:
    """Bytes inside an array that another library may hold, and that this keeps alive."""

    def __init__(self, owner: Any, address: int, nbytes: int, is_writeable: bool, is_counted: bool) -> None:
        self.owner, self.address, self.nbytes, self.is_writeable = owner, address, nbytes, is_writeable
        self.is_counted = is_counted  # if so, `owner`'s reference count tells whether others can reach the bytes
        self.writes = 0  # how many writes to a tensor have begun to change them

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self.nbytes,), "data": (self.address, not self.is_writeable)}

    def is_private(self) -> bool:
        return self.is_counted and getrefcount(self.owner) == 2  # this object, and the call's argument

    def lent(self) -> Bytes:
        """The same bytes for another library. While it holds them, they are not private."""
        return Bytes(self.owner, self.address, self.nbytes, self.is_writeable, False)

    def array(self, meta: Meta, layout: Layout) -> Any:
        """The elements that lie here in this way. It holds this object."""
        size, xp = meta.dtype.itemsize, meta.device.xp
        strides = [stride * size for stride in layout.full_strides(meta.shape)]
        if xp is np:
            return np.ndarray(meta.shape, meta.dtype.numpy, np.asarray(self), layout.offset * size, strides)
        start = xp.cuda.MemoryPointer(xp.cuda.UnownedMemory(self.address, self.nbytes, self), layout.offset * size)
        return xp.ndarray(meta.shape, meta.dtype.numpy, start, strides)


class Share(Backing):
    """Where the elements of one Cell lie in a Bytes."""

    is_foreign = True

    def __init__(self, memory: Bytes, meta: Meta, layout: Layout, is_part: bool = False) -> None:
        self.memory, self.layout, self.array = memory, layout, memory.array(meta, layout)
        self.is_part, self._has_parts = is_part, False  # is it a view's, and has it given a Share to a view?
        self._expected: tuple[Value, Any] | None = None  # a Value that a trace has yet to compute, and its data
        self._writers = 0  # while there is one, the memory lags behind the Cell, and NumPy is not the cause

    def expect(self, value: Value) -> None:
        """In a trace, this Value counts as up to date for as long as the memory stays as it is now."""
        self._expected = (value, self.array.copy()) if is_tracing() else None

    def is_private(self) -> bool:
        return self.memory.is_private()

    def update(self, cell: Cell, reads: bool) -> None:
        # A Share that is only looked through stays, so that `x[i].numpy()` in a loop does not move `x` each time.
        is_last = not self.is_part and (reads or is_tracing()) and self.is_private()
        if is_last and in_place.turn.acquire(blocking=False):  # or else another thread may be writing a view of it
            try:
                self._renew(cell, is_last=True)
            finally:
                in_place.turn.release()
        elif reads:
            self._renew(cell, is_last=False)

    def _renew(self, cell: Cell, is_last: bool) -> None:
        """Give the Cell what the memory holds. If that `is_last`, the Cell then leaves this Share."""
        value = cell.value
        if self._writers:
            return
        if self._expected is not None and (self._expected[0] is not value or not is_tracing()):
            self._expected = None
        held = value.data if self._expected is None else self._expected[1]
        is_unread = not isinstance(held, Placeholder) and value.meta.device.xp.may_share_memory(held, self.array)
        # Its views may have seen other contents than it has, so a new Value tells them to look again.
        is_new = isinstance(held, Placeholder) or (is_last and self._has_parts)
        with readers.sharing_lock:
            if not (is_new or is_unread):
                is_new = any((a != b).any() for a, b in _bits(held, self.array))
            found = Value(self.array.copy() if (is_new or is_unread) and not is_last else self.array, value.meta)
        if cell.value is not value or cell.backing is not self or self._writers:
            return  # another thread has written the tensor meanwhile
        if is_new:
            cell.value = found
        elif is_unread and not is_last:
            value.data = found.data
        if is_last:
            cell.backing = None
        if is_new and (trace := Tracer.current()):
            trace.renewed(cell)

    def can_store_part(self) -> bool:
        is_seen = Observer.current() or Checkpoint.current() or _is_dry_run()
        return self.memory.is_writeable and self.layout.is_one_to_one() and not is_seen

    def store(self, cell: Cell, value: Value) -> None:
        self._writers += 1
        try:
            if cell.backing is self:
                self._store(cell, value)
            elif cell.backing is None:  # another thread's read has just ended the sharing
                cell.value = value
            else:
                cell.backing.store(cell, value)
        finally:
            self._writers -= 1

    def _store(self, cell: Cell, value: Value) -> None:
        before, cell.value = cell.value.data, value
        if (trace := Tracer.current()) and not trace.catch_up("it writes a tensor that shares memory with an array"):
            self.expect(cell.value)
        elif not self.memory.is_writeable:  # as with a pandas column. The tensor goes its own way.
            cell.backing = None
        else:
            self._write(before, steady_data(cell.value))

    def _write(self, before: Any, after: Any) -> None:
        with readers.sharing_lock:
            self.memory.writes += 1
            if is_tracing() or self.memory.is_counted or not isinstance(before, np.ndarray):
                self.array[...] = after
            else:  # as in a mapped file, where another process may be writing other elements
                for (old, new), (_, target) in zip(_bits(before, after), _bits(before, self.array), strict=True):
                    np.copyto(target, new, where=old != new)

    def serve(self, view: Tensor, reads: bool, is_new: bool = False) -> None:
        assert view._view is not None
        whole, own = view._view.cell, view._cell.backing
        is_large = view.meta.nbytes >= min(LARGE, whole.value.meta.nbytes / 2)
        if is_large and (reads or is_tracing()) and self.is_private():
            self.update(whole, reads=True)
        elif not (isinstance(own, Share) and own.memory is self.memory):
            view._cell.backing = share = self.after(view._view.steps, view.meta)
            if share is None:
                self.update(whole, reads=True)
            elif is_new:
                share.expect(view._cell.value)

    def after(self, steps: tuple[aliasing.Step, ...], meta: Meta) -> Share | None:
        """The Share of a view, if strides can describe it."""
        layout, self._has_parts = self.layout, True
        try:
            for op, attrs, shape in steps:
                if op == "conj" or (op == "pick" and isinstance(attrs["index"]._cell.value.data, Placeholder)):
                    return None
                if op == "pick":
                    index = attrs["index"]._cell.value.data
                    op, attrs = "slice", {"dim": attrs["dim"], "start": int(index), "length": 1}
                layout = OPS[op].relayout(layout, shape, **attrs)  # type: ignore[misc]
            return Share(self.memory, meta, layout, is_part=True) if meta.numel else None
        except NotStridedError:
            return None

    def view_of(self, x: Tensor, op: str, attrs: dict[str, Any]) -> Tensor | None:
        trace = Tracer.current()
        if op == "pick":
            return self.pick(op, (x,), attrs, 0)
        if not self._may_skip_copy(x) or (trace is not None and op != "slice" and not trace.cannot_replay()):
            return None
        if trace is not None:
            trace.must_rerun("it takes a part of a large tensor that shares memory with an array")
        with untraced():
            result = dispatch.apply(op, Tensor._of(Value(self.array, x.meta), None), **attrs)
        step = aliasing.Step(op, attrs, x.shape)
        if (share := self.after((step,), result.meta)) is None:
            return None
        result._cell.value.data, result._cell.backing = share.array, share
        return result

    def pick(self, op: str, inputs: tuple[Any, ...], attrs: dict[str, Any], table: int) -> Tensor | None:
        x, why = inputs[table], "it picks from a large tensor that shares memory with an array"
        if not self._may_skip_copy(x) or ((trace := Tracer.current()) and not trace.catch_up(why)):
            return None
        with readers.sharing_lock:  # wait for a write that has begun. The op may wait too, so it runs without the lock.
            writes = self.memory.writes
        with untraced():
            stand_in = Tensor._of(Value(self.array, x.meta), None)
            picked = dispatch.apply(op, *inputs[:table], stand_in, *inputs[table + 1 :], **attrs)
        return picked if self.memory.writes == writes else None  # after a write, the caller picks from a copy

    def _may_skip_copy(self, x: Tensor) -> bool:
        """May an op read the memory itself? Gradients, pictures and checkpoints keep the op's input, so not there.

        A compiled call that does so cannot be replayed. That price is worth paying only for a large tensor.
        """
        if (x._edge is not None and modes.grad) or Observer.current() is not None or Checkpoint.current() is not None:
            return False
        return not is_tracing() or (x.meta.nbytes >= LARGE and not _is_dry_run())


def _is_dry_run() -> bool:
    """A trace for a report or a picture must leave the memory as it is."""
    return (trace := Tracer.current()) is not None and not trace.is_real


def _bits(a: Any, b: Any) -> list[tuple[Any, Any]]:
    """Two arrays as unsigned integers, so that a NaN equals itself and -0 differs from 0. Complex ones give two."""
    if a.dtype.kind == "c":
        return _bits(a.real, b.real) + _bits(a.imag, b.imag)
    return [(a.view(f"u{a.dtype.itemsize}"), b.view(f"u{a.dtype.itemsize}"))]


def _address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def tensor_over(array: Any, device: Device) -> Tensor:
    """A tensor that shares the memory of this NumPy or CuPy array, or copies it if its strides rule that out."""
    meta = Meta(array.shape, dtypes.from_numpy(array.dtype.newbyteorder("=")), device)
    size = meta.dtype.itemsize
    layout = Layout.of((count, stride // size) for count, stride in zip(array.shape, array.strides, strict=True))
    is_aligned = not any(number % size for number in (_address(array), *array.strides))
    can_share = meta.numel and is_aligned and array.dtype.isnative and all(stride >= 0 for _, stride in layout.runs)
    if device.type == "cpu" and (is_tracing() or not can_share):
        x = dispatch.apply("constant", array=np.array(array, meta.dtype.numpy, order="C"), meta=meta)
    else:
        x = Tensor._of(Value(array.copy(order="C") if not can_share else None, meta), None)
    if can_share:
        is_numpy = isinstance(array, np.ndarray)
        owner = array.base if is_numpy and isinstance(array.base, np.ndarray) else array
        # If elements overlap, as in sliding windows, a write has no one meaning. So such an array counts as read-only.
        is_writeable = layout.is_one_to_one() and (not is_numpy or array.flags.writeable)
        flags = is_writeable, is_numpy and owner.flags.owndata
        x._cell.backing = share = Share(Bytes(owner, _address(array), layout.end * size, *flags), meta, layout)
        x._layout = layout.unless_plain(meta.numel)
        if x._cell.value.data is None:
            x._cell.value.data = share.array
        else:
            share.expect(x._cell.value)
    return x


def array_over(x: Tensor, wanted_for: str = "numpy()") -> Any:
    """An array that shares the memory of this tensor, which is on the CPU or a GPU."""
    if x._now(reads=False)._cell.backing is None or is_tracing() or not x.numel():
        data = x._array(wanted_for)
        if not x.numel() or _is_dry_run():
            return data.copy(order="C")
    base, steps = origin(x)
    whole = base._cell.backing if isinstance(base._cell.backing, Share) else _move_out(base, wanted_for)
    if (share := whole.after(steps, x.meta) if steps else whole) is None:
        copy = x._array(wanted_for).copy(order="C")  # as of a conjugate, for which PyTorch gives no array at all
        return np.broadcast_to(copy, copy.shape) if x.is_cpu else copy  # which is read-only
    return share.memory.lent().array(x.meta, share.layout)


def _move_out(x: Tensor, wanted_for: str) -> Share:
    """Give `x` a Share of new memory, which lies as PyTorch's would."""
    layout, meta = layouts.layout(x)._replace(offset=0), x.meta
    x._array(wanted_for)  # a compiled call pauses here
    layout = layout if layout.is_one_to_one() else Layout.contiguous(meta.numel)
    owner = meta.device.empty((layout.end * meta.dtype.itemsize,), dtypes.uint8)
    share = Share(Bytes(owner, _address(owner), owner.size, True, True), meta, layout)
    cell, value = x._cell, None
    with in_place.taking_turns(), readers.plan_lock:  # wait for those that found no backing, and will write in place
        if isinstance(cell.backing, Share):
            return cell.backing
        while value is not cell.value:  # until no other thread has written it meanwhile
            share.array[...] = steady_data(value := cell.value)
        cell.backing = share
    return share

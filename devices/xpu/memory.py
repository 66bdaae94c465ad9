"""The XPU's address spaces, and the allocator of global memory."""

from __future__ import annotations

import bisect
import gc
import weakref
from collections import deque

import numpy as np

from minigrad.devices.xpu.status import Fault, Status

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Memory:
    """An address space. The host commits its pages only as they are touched."""

    def __init__(self, level: str, size: int) -> None:
        self.blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        try:
            self.level, self.size, self.cells = level, size, np.zeros(size, np.uint8)
        except (MemoryError, ValueError):
            raise MemoryError(f"xpu: the host cannot reserve {size:,} bytes for {level} memory") from None

    def take_back(self, start: int, end: int) -> None:
        """Scratch and local memory are stacks, which their scopes unwind."""


class Block:
    """A range of addresses. `memory` is None once it has been released."""

    __slots__ = ("__weakref__", "address", "memory", "nbytes")

    def __init__(self, memory: Memory, address: int, nbytes: int) -> None:
        self.memory: Memory | None = memory
        self.address, self.nbytes = address, nbytes
        memory.blocks.add(self)

    def release(self) -> None:
        if self.memory is not None and self.nbytes:
            self.memory.take_back(self.address, self.address + self.nbytes)
        self.memory = None

    __del__ = release


class Heap(Memory):
    """Global memory. A request takes the lowest gap that holds it, and neighbouring gaps join."""

    def __init__(self, size: int) -> None:
        super().__init__("global", size)
        self._gaps, self._used = [(0, size)], 0
        self._released: deque[tuple[int, int]] = deque()

    def take_back(self, start: int, end: int) -> None:
        """A block can die in the middle of any other method, or in another thread, so this only leaves a note."""
        self._released.append((start, end))

    @property
    def used(self) -> int:
        self._reclaim()
        return self._used

    def _reclaim(self) -> None:
        while self._released:
            start, end = self._released.popleft()
            self._used -= end - start
            at = bisect.bisect(self._gaps, (start, start))
            if at < len(self._gaps) and self._gaps[at][0] == end:
                end = self._gaps.pop(at)[1]
            if at and self._gaps[at - 1][1] == start:
                at, start = at - 1, self._gaps.pop(at - 1)[0]
            self._gaps.insert(at, (start, end))

    def allocate(self, nbytes: int) -> Block:
        if (block := self._first_fit(aligned(nbytes))) is None:
            gc.collect()
            block = self._first_fit(aligned(nbytes))
        if block is None:
            largest = max((end - start for start, end in self._gaps), default=0)
            state = f"{self._used:,} of {self.size:,} are in use, and the largest gap has {largest:,}"
            advice = "Free tensors, or raise global_bytes with mg.xpu.configure or MINIGRAD_XPU_GLOBAL_BYTES"
            raise Fault(Status.NO_WORKSPACE, f"out of global memory: {nbytes:,} bytes are needed, {state}. {advice}")
        return block

    def _first_fit(self, nbytes: int) -> Block | None:
        self._reclaim()
        if not nbytes:
            return Block(self, 0, 0)
        for at, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes:
                self._gaps[at : at + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                self._used += nbytes
                return Block(self, start, nbytes)
        return None

    def resized(self, size: int) -> Heap:
        """A heap of another size, to which the live blocks have moved."""
        gc.collect()
        blocks = sorted((block for block in self.blocks if block.memory is self), key=lambda block: block.address)
        if (used := sum(block.nbytes for block in blocks)) > size:
            raise ValueError(f"xpu: global_bytes cannot be {size:,} while {used:,} are in use; free tensors first")
        heap, end = Heap(size), 0
        for block in blocks:
            heap.cells[end:][: block.nbytes] = self.cells[block.address :][: block.nbytes]
            block.memory, block.address, end = heap, end, end + block.nbytes
            heap.blocks.add(block)
        heap._gaps, heap._used = [(end, size)] if end < size else [], used
        return heap

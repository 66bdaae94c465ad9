"""The machine: global memory, L3 and the cores' local memory; launches, scratch scopes and copies to the host.

Everything that it does is reported to the open profiles, with its modelled time.
"""

import contextlib
import functools
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.base import integers
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, Scratch, numpy_dtype
from minigrad.devices.xpu.dma import Dma
from minigrad.devices.xpu.memory import Block, Heap, Memory, aligned
from minigrad.devices.xpu.spec import BYTES_A_SECOND, LAUNCH_SECONDS, Spec
from minigrad.devices.xpu.status import Fault, Outcome, Status
from minigrad.plugins import profile
from minigrad.plugins.profile import Row, count, count_memory

# There is one machine, and it does one thing at a time. A fork waits until it is idle.
_lock = threading.RLock()
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=lambda: globals().update(_lock=threading.RLock()),
)


class Machine:
    def __init__(self, spec: Spec) -> None:
        self.spec, self._heap = spec, Heap(spec.global_bytes)
        self._l3, self._local = Memory("l3", spec.l3_bytes), Memory("local", spec.cores * spec.local_bytes)
        self._l3_top, self._scopes, self._busy = 0, 0, False

    def configure(self, spec: Spec) -> None:
        """Tensors keep their values. If anything is wrong, nothing changes."""
        with _lock:
            if self._busy or self._scopes:
                raise RuntimeError("xpu: the machine cannot be configured from inside a kernel")
            l3, local = Memory("l3", spec.l3_bytes), Memory("local", spec.cores * spec.local_bytes)
            if spec.global_bytes != self._heap.size:
                self._heap = self._heap.resized(spec.global_bytes)
            self.spec, self._l3, self._local = spec, l3, local

    @property
    def allocated(self) -> int:
        with _lock:
            return self._heap.used

    def empty(self, shape: Sequence[int], dtype: Any, call: str = "malloc") -> XpuArray:
        shape, dtype = integers(call, [shape]), numpy_dtype(dtype)
        if min(shape, default=0) < 0:
            raise ValueError(f"{call}: sizes must not be negative, got {shape}")
        with _lock:
            try:
                block = self._heap.allocate(math.prod(shape) * dtype.itemsize)
            except Fault as fault:
                if self._busy:  # a launch reports its own faults
                    raise
                raise fault.outcome.error(call) from None
            self._count_memory()
        return XpuArray(block, shape, dtype)

    @contextlib.contextmanager
    def scope(self, call: str) -> Iterator[Scratch]:
        """Gives `scratch(shape, dtype)`. A request goes whole into L3, or spills whole into global memory."""
        taken: list[Block] = []

        def scratch(shape: Sequence[int], dtype: Any) -> XpuArray:
            if depth != self._scopes:
                raise RuntimeError(f"{call}: scratch comes from the innermost scope that is open")
            shape, dtype = integers(call, [shape]), numpy_dtype(dtype)
            if 0 <= (nbytes := aligned(math.prod(shape) * dtype.itemsize)) <= self._l3.size - self._l3_top:
                buffer = XpuArray(Block(self._l3, self._l3_top, nbytes), shape, dtype)
                self._l3_top += nbytes
                self._count_memory()
            else:
                buffer = self.empty(shape, dtype, call)
                count(profile.label_or(call), Row(spills=1))
            taken.append(buffer.buffer)
            return buffer

        with _lock:
            top, depth = self._l3_top, self._scopes + 1
            self._scopes = depth
            try:
                yield scratch
            finally:
                self._l3_top, self._scopes, depth = top, depth - 1, -1
                for block in taken:
                    block.release()

    def launch(self, name: str, program: Callable[..., Any], /, *args: Any, **attrs: Any) -> Outcome:
        """Run `program(cores, *args, **attrs)`, which may return a status."""
        with _lock:
            if self._busy:
                return Outcome(Status.RUNTIME_ERROR, "a core program cannot launch another, or use tensors")
            cores, start = Cores(self.spec.cores, self._local, functools.partial(self.scope, name)), time.perf_counter()
            try:
                self._busy = True
                with np.errstate(all="ignore"):
                    returned = program(cores, *args, **attrs)
            except Fault as fault:
                return fault.outcome
            finally:
                self._busy = False
                self._count(name, 1, cores._dma.traffic, start)
                count_memory("local", cores._peak)
        if returned is None or (isinstance(returned, int) and 0 <= returned < len(Status)):
            return Outcome(Status(returned or Status.SUCCESS))
        return Outcome(Status.RUNTIME_ERROR, "a core program stores its results, and returns nothing or a status")

    def upload(self, array: np.ndarray, buffer: XpuArray) -> XpuArray:
        self._copy("copy from host", Dma.write, buffer, array)
        return buffer

    def download(self, buffer: XpuArray) -> np.ndarray:
        self._copy("copy to host", Dma.read, buffer, array := np.empty(buffer.shape, buffer.dtype))
        return array

    def _copy(self, name: str, direction: Callable[..., None], buffer: XpuArray, array: np.ndarray) -> None:
        with _lock:
            dma, start = Dma("host"), time.perf_counter()
            try:
                direction(dma, buffer, array)
            except Fault as fault:
                raise fault.outcome.error(name) from None
            self._count(name, 0, dma.traffic, start)

    def _count(self, name: str, launches: int, traffic: Counter[str], start: float) -> None:
        if profile.running():
            modelled = launches * LAUNCH_SECONDS + sum(traffic[level] / rate for level, rate in BYTES_A_SECOND.items())
            row = Row(launches, traffic["local"], time.perf_counter() - start)
            row.bytes_by_level, row.modelled_seconds = +traffic, modelled
            count(profile.label_or(name), row, "xpu", start)
            self._count_memory()

    def _count_memory(self) -> None:
        if profile.running():
            count_memory("global", self._heap.used)
            count_memory("l3", self._l3_top)


_machine: list[Machine] = []


def machine() -> Machine:
    """It is built at its first use."""
    if not _machine:
        with _lock:
            _machine[:] = _machine or [Machine(Spec.from_environment())]
    return _machine[0]

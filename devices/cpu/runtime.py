"""Loading C kernels, and running a list of them on one team of threads through runtime.c."""

import ctypes
import functools
import os
import warnings
from collections.abc import Callable

from minigrad.devices.building import usable_cores
from minigrad.devices.cache import read_source
from minigrad.devices.common.kernel_source import KernelSource
from minigrad.devices.cpu import toolchain

NO_FAULT = 2**63 - 1
_forked = False

# OpenMP's threads do not survive a fork, and a child that waits for them hangs.
os.register_at_fork(after_in_child=lambda: globals().update(_forked=True))


def thread_count() -> int:
    """How many threads the CPU's kernels use: `OMP_NUM_THREADS`, or else one for each usable core."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(wanted) if wanted.isdecimal() and int(wanted) > 0 else usable_cores()


@functools.cache
def usable() -> bool:
    """Is there a C compiler? What is missing is said once."""
    compiler = toolchain.find()
    if compiler is None:
        warnings.warn(f"{toolchain.NO_COMPILER}. Every op runs on NumPy, unfused.", stacklevel=2)
    elif not compiler.openmp:
        warnings.warn("the C compiler has no OpenMP, so kernels use one thread", stacklevel=2)
    return compiler is not None


def load(source: str) -> ctypes.CDLL:
    compiler = toolchain.find()
    assert compiler is not None
    return compiler.load("\n".join([read_source("cpu/prelude.h"), read_source("scalar.h"), source]))


def pointer(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@functools.cache
def library_of(source: KernelSource) -> ctypes.CDLL:
    return source.built(load)


def source() -> KernelSource:
    return KernelSource(read_source("cpu/runtime.c"))


@functools.cache
def runner(threads: int) -> Callable[[int, int], int]:
    """`run(tasks, count)` runs the Tasks at an address. It gives the phase that met a bad index, or NO_FAULT."""
    entry = library_of(source()).mg_run
    entry.argtypes, entry.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_bool], ctypes.c_int64
    # A thread that spins while the one that it awaits has no core only makes the wait longer.
    spins = threads <= usable_cores() and os.environ.get("OMP_WAIT_POLICY", "").strip().lower() != "passive"
    return lambda tasks, count: entry(tasks, count, 1 if _forked else threads, spins)

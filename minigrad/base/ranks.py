"""The processes of an MPI job, and NumPy arrays between them. Outside a job there is one rank, and MPI is not loaded.

MPI waits for ever for a rank that makes another call, or none. So before each call the ranks *meet*: each says what
it is about to do, and hears the others. A rank that ends or fails goes to one last meeting to say so. If they differ,
all of them know it at the same moment, and the job is over.
"""

import contextlib
import hashlib
import os
import sys
import time
from typing import Any

import numpy as np

from minigrad.base.launcher import launched as launched
from minigrad.base.launcher import start_mpi

OPERATIONS = {"sum": "SUM", "product": "PROD", "min": "MIN", "max": "MAX"}
ENDED, FAILED = "has ended", "has failed"
FAILING_SECONDS = 10.0  # that a failed rank waits for the others, before it has them killed
_SPINNING_SECONDS = 0.005
_PIECE = 1 << 27  # elements in a call; before MPI 4 a count is a C int
_WORDS = 120  # bytes in what a rank says


class RankError(RuntimeError):
    """Another rank has failed or ended, makes another call, or does not answer."""


class Alone:
    rank, size, local_rank, local_size = 0, 1, 0, 1
    timeout = float("inf")  # seconds that a meeting waits

    def meet(self, purpose: str) -> None:
        """Wait until every rank is here for the same purpose."""

    def all_reduce(self, array: np.ndarray, op: str = "sum") -> np.ndarray:
        return np.array(array)

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        return array

    def gather(self, item: Any, local: bool = False) -> list[Any]:
        """Every rank's small Python value; with `local`, only from the ranks on this machine."""
        return [item]

    def leave(self, failed: bool = False) -> bool:
        """The last meeting. For a rank that failed: is it the first one that did, which should say why?"""
        return True

    def close(self) -> None:
        """The process is about to end."""


class MpiJob(Alone):
    def __init__(self, least_size: int) -> None:
        self._mpi = start_mpi()
        if (size := self._mpi.COMM_WORLD.size) < least_size:
            raise RuntimeError(
                f"the launcher started {least_size} ranks or more, but MPI sees {size}; use the mpiexec of the MPI "
                "that mpi4py loads, or srun with an --mpi option that fits it"
            )
        self._all = self._mpi.COMM_WORLD.Dup()  # the user's own MPI calls cannot mix with ours
        self._local = self._all.Split_type(self._mpi.COMM_TYPE_SHARED)
        self.rank, self.size = self._all.rank, size
        self.local_rank, self.local_size = self._local.rank, self._local.size
        self._last: list[str] | None = None  # what was said at the meeting that ended the job
        self._pending: Any = None  # a meeting that this rank walked out of, with the buffers that MPI still holds

    def _hear(self, purpose: str, timeout: float) -> list[str] | None:
        """It sleeps while it waits, so the core is free and Python sees signals. None after the timeout."""
        if len(said := purpose.encode()) > _WORDS:
            said = said[: _WORDS - 20] + b"..." + hashlib.sha256(said).hexdigest()[:16].encode()
        own, heard = np.array([said], f"S{_WORDS}"), np.empty(self.size, f"S{_WORDS}")
        request, start = self._all.Iallgather(own.view(np.uint8), heard.view(np.uint8)), time.monotonic()
        self._pending = request, own, heard
        while not request.Test():
            if (waited := time.monotonic() - start) > timeout:
                return None
            if waited > _SPINNING_SECONDS:
                time.sleep(min(waited / 20, 0.01))
            else:
                os.sched_yield()
        self._pending = None
        return [words.decode(errors="replace") for words in heard]

    def meet(self, purpose: str) -> None:
        if self._last is not None or self._pending is not None:
            raise RankError(f"{purpose}: the job is over, since a rank has ended or failed")
        if (heard := self._hear(purpose, self.timeout)) is None:
            raise RankError(f"{purpose}: rank {self.rank} has waited {self.timeout:g} s for the others")
        if others := [rank for rank, words in enumerate(heard) if words != heard[self.rank]]:
            self._last, other = heard, heard.index(FAILED) if FAILED in heard else others[0]
            doing = heard[other] if heard[other] in (ENDED, FAILED) else f"calls {heard[other]}"
            raise RankError(f"rank {self.rank} calls {purpose}, but rank {other} {doing}")

    def all_reduce(self, array: np.ndarray, op: str = "sum") -> np.ndarray:
        self.meet(f"all_reduce({op}) of {array.dtype}{list(array.shape)}")
        given, result = np.ravel(array), np.empty(array.shape, array.dtype)
        for start in range(0, given.size, _PIECE):
            part = slice(start, start + _PIECE)
            self._all.Allreduce(given[part], result.reshape(-1)[part], getattr(self._mpi, OPERATIONS[op]))
        return result

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        self.meet(f"broadcast from {source} of {array.dtype}{list(array.shape)}")
        result = np.array(array, order="C")
        for start in range(0, result.size, _PIECE):
            self._all.Bcast(result.reshape(-1)[start : start + _PIECE].view(np.uint8), source)
        return result

    def gather(self, item: Any, local: bool = False) -> list[Any]:
        self.meet("a gather" + " on each machine" * local)
        return (self._local if local else self._all).allgather(item)

    def leave(self, failed: bool = False) -> bool:
        if self._last is None and self._pending is None:
            self._last = self._hear(*((FAILED, FAILING_SECONDS) if failed else (ENDED, float("inf"))))
        if self._last is None:
            return True
        if FAILED in self._last:
            return self.rank == self._last.index(FAILED)
        return self.rank == next((rank for rank, words in enumerate(self._last) if words != ENDED), self.rank)

    def close(self) -> None:
        """mpi4py's finalizing, which follows, waits for all ranks. That is safe only if they all know to come."""
        if self._mpi.Is_finalized():
            return
        self.leave()
        if self._pending is not None:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            self._all.Abort(1)


world: Alone = Alone()

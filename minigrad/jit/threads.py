"""Compiled calls in several threads. One plan runs at a time, and the calls of one function take turns.

Without turns, the steps of two threads could mix their updates. But a call may itself wait for another thread's call
of the same function. So a thread stops waiting for its turn, and runs op by op, if the call before it stands still.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from types import FrameType

from minigrad.jit.proof.allowed import trust_at
from minigrad.memory import readers

GLANCE, PATIENCE = 0.05, 3  # seconds between two looks at the thread that has the turn, and how many must agree
MOST_LOOKS = 100  # at one call, which never stands still if it waits in a loop

_all: weakref.WeakSet[Turns] = weakref.WeakSet()


class Turns:
    def __init__(self) -> None:
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        self._lock, self._holder = threading.RLock(), [0]

    def take(self) -> bool:
        """Wait for the turn. Returns False if it has given up."""
        looks: list[object] = []
        holder = self._holder
        while not (self._lock.acquire(False) or self._lock.acquire(timeout=GLANCE)):  # the first is quicker
            if holder is not self._holder:  # another call has the turn now
                looks, holder = [], self._holder
            if readers.plan_lock.acquire(timeout=GLANCE):  # the time that a plan takes to build or run does not count
                readers.plan_lock.release()
                looks.append(place := _place_of(holder[0]))
                if (place is not None and looks[-PATIENCE:] == [place] * PATIENCE) or len(looks) > MOST_LOOKS:
                    return False
        self._holder = [threading.get_ident()]  # a new list, to tell this turn from the last
        return True

    def give_back(self) -> None:
        self._lock.release()


def _place_of(thread: int) -> object:
    """The line of the user's at which the thread is. None while it is inside minigrad."""
    frame: FrameType | None = sys._current_frames().get(thread)
    while frame is not None and (trust := trust_at(frame)) == "foreign":
        frame = frame.f_back
    return (frame.f_code, frame.f_lineno) if frame is not None and trust == "user" else None


def _free_all() -> None:
    """A forked child has none of the threads that may hold a lock."""
    for turns in _all:
        turns.reset()


os.register_at_fork(after_in_child=_free_all)

"""The calls of one compiled function take turns, so that the steps of two threads do not mix their updates."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from types import FrameType

from minigrad.jit.proof.allowed import trust_in

GLANCE, PATIENCE = 0.05, 3  # seconds between two looks at the thread that has the turn, and how many must agree
MOST_LOOKS = 100  # at one call, which may be waiting in a loop

# Plans share state and scratch memory, so one runs at a time.
plan_lock = threading.RLock()
_all: weakref.WeakSet[Turns] = weakref.WeakSet()


class Turns:
    def __init__(self) -> None:
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        self._lock, self._holder = threading.RLock(), [0]

    def take(self) -> bool:
        """Wait for the turn. Give up if the Python of the call that has it stands still: it may be waiting for us."""
        looks, holder = list[object](), self._holder
        while not self._lock.acquire(timeout=GLANCE):
            looks, holder = looks if holder is self._holder else [], self._holder
            if plan_lock.acquire(timeout=GLANCE):  # or else a plan is being built, or takes long
                plan_lock.release()
                looks.append(place := _place_of(holder[0]))
                if (place is not None and looks[-PATIENCE:] == [place] * PATIENCE) or len(looks) > MOST_LOOKS:
                    return False
        self._holder = [threading.get_ident()]  # another list at each turn
        return True

    def give_back(self) -> None:
        self._lock.release()


def _place_of(thread: int) -> object:
    """Where the user's Python is. None while minigrad is at work for it."""
    frame: FrameType | None = sys._current_frames().get(thread)
    while frame is not None and (trust := trust_in(str(frame.f_globals.get("__name__")))) == "foreign":
        frame = frame.f_back
    return (frame.f_code, frame.f_lineno) if frame is not None and trust == "user" else None


def _free_all() -> None:
    """A forked child has none of the threads that may hold a lock."""
    global plan_lock
    plan_lock = threading.RLock()
    for turns in _all:
        turns.reset()


os.register_at_fork(after_in_child=_free_all)

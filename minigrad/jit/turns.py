"""The calls of one compiled function take turns, so that the steps of two threads do not mix their updates."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from types import FrameType

from minigrad.jit.allowed import trust_in

GLANCE, PATIENCE = 0.05, 3  # seconds between two looks at the thread that has the turn, and how many must agree

_all: weakref.WeakSet[Turns] = weakref.WeakSet()


class Turns:
    def __init__(self) -> None:
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        self._lock, self._thread = threading.RLock(), 0

    def take(self) -> bool:
        """Wait for the turn. Give up if the Python of the call that has it stands still: it may be waiting for us."""
        looks: list[object] = []
        while not self._lock.acquire(timeout=GLANCE):
            looks = [_place_of(self._thread), *looks][:PATIENCE]
            if looks[0] is not None and looks.count(looks[0]) == PATIENCE:
                return False
        self._thread = threading.get_ident()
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
    for turns in _all:
        turns.reset()


os.register_at_fork(after_in_child=_free_all)

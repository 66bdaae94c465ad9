"""Keeping other threads from reading memory while it is overwritten.

A StaticBuffer is overwritten under `plan_lock`, so its readers take that lock too. An eager optimizer also overwrites
ordinary arrays, whose readers take no lock. It does so only if no other living thread has used a tensor. A thread takes
`arrival_lock` before it uses its first one. So code that holds that lock, and is alone, stays alone until it lets go.
"""

import os
import threading

from minigrad.core.switches import ARRIVALS

plan_lock = threading.RLock()  # plans also share scratch memory, so one runs at a time
arrival_lock = threading.RLock()
threads = [threading.current_thread()]


def is_alone() -> bool:
    """Is this the only living thread that has used a tensor?"""
    with arrival_lock:
        threads[:] = [x for x in threads if x.is_alive()]
        return len(threads) == 1


def _arrive() -> None:
    with arrival_lock:
        threads[:] = [*(x for x in threads if x.is_alive()), threading.current_thread()]


def _free_locks() -> None:
    """A forked child has none of the threads that may hold a lock."""
    global plan_lock, arrival_lock
    plan_lock, arrival_lock = threading.RLock(), threading.RLock()


ARRIVALS.append(_arrive)
os.register_at_fork(after_in_child=_free_locks)

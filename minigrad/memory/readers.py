"""Keeping other threads from reading memory while it is overwritten.

A StaticBuffer is overwritten under `plan_lock`, so its readers take that lock too. An eager optimizer also overwrites
ordinary arrays, whose readers take no lock. It does so only if no other living thread has used a tensor. A thread takes
`arrival_lock` before it uses its first one. So code that holds that lock, and is alone, stays alone until it lets go.
Memory that a tensor shares with an array is written and copied under `sharing_lock`, whose holder takes no other lock.
"""

import os
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from minigrad.core.switches import ARRIVALS

plan_lock: Any = threading.RLock()  # plans also share scratch memory, so one runs at a time
arrival_lock = threading.RLock()
sharing_lock = threading.RLock()
arrivals = 0  # how many threads have used a tensor, the dead ones included


class _Token:
    """Each thread that has used a tensor has one, which dies with it."""


_tokens, _own = weakref.WeakSet[_Token](), threading.local()


def is_alone() -> bool:
    """Is this the only living thread that has used a tensor?"""
    return len(_tokens) == 1


def outside_plans(lock: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
    """`lock`, unless this thread has `plan_lock`. Another thread may hold `lock` and be waiting for that one."""
    return nullcontext() if plan_lock._is_owned() else lock


def _arrive() -> None:
    global arrivals
    with arrival_lock:
        _own.token, arrivals = _Token(), arrivals + 1
        _tokens.add(_own.token)


def _free_locks() -> None:
    """A forked child has none of the threads that may hold a lock."""
    global plan_lock, arrival_lock, sharing_lock
    plan_lock, arrival_lock, sharing_lock = threading.RLock(), threading.RLock(), threading.RLock()


_arrive()
ARRIVALS.append(_arrive)
os.register_at_fork(after_in_child=_free_locks)

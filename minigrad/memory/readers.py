"""Could another thread read a tensor? If so, an eager optimizer must not overwrite it where it lies.

Only the threads that have used a tensor count, so the thread of a progress bar does not. A thread takes `lock` before
it uses its first one. So code that holds the lock, and finds no other thread here, is alone until it lets go.
"""

import os
import threading

from minigrad.core.switches import ARRIVALS

lock = threading.RLock()
threads = [threading.current_thread()]
os.register_at_fork(after_in_child=lambda: globals().update(lock=threading.RLock()))


def is_alone() -> bool:
    """Is this the only living thread that has used a tensor?"""
    with lock:
        threads[:] = [x for x in threads if x.is_alive()]
        return len(threads) == 1


def _arrive() -> None:
    with lock:
        threads[:] = [*(x for x in threads if x.is_alive()), threading.current_thread()]


ARRIVALS.append(_arrive)

"""Running compilers side by side, so that Ctrl-C ends them at once.

Python tells only the main thread of a signal. So a thread that waits for a compiler looks up now and then, to see
whether the thread that wanted the result is still there.
"""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

GLANCE_SECONDS = 0.05
Item = TypeVar("Item")
_abandoned = ContextVar[threading.Event]("abandoned")  # in a thread of `in_parallel`: is its result unwanted?
_in_library: set[threading.Thread] = set()
os.register_at_fork(after_in_child=_in_library.clear)


@contextlib.contextmanager
def _unwinding() -> Iterator[None]:
    """If Ctrl-C would end the process on the spot, it first leaves this block, as an exception would."""
    is_fatal = signal.getsignal(signal.SIGINT) is signal.SIG_DFL
    if not is_fatal or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # in case it came during the `finally`
        signal.raise_signal(signal.SIGINT)
        raise


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """A container may see many cores and be allowed the time of a few. Threads beyond those only wait."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
        quota, period = map(int, quota_file.read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def sharded(functions: Sequence[str], at_least: int) -> list[str]:
    """Spread functions over a file for each core, but not so thinly that starting the compiler dominates.

    Function `i` is in file `i % len(files)`.
    """
    files = max(1, min(usable_cores(), len(functions) // at_least))
    return ["\n\n".join(functions[first::files]) for first in range(min(files, len(functions)))]


def in_parallel(build: Callable[[Any], Item], sources: Sequence[Any]) -> list[Item]:
    """After an error or a Ctrl-C, the builds that are unfinished are given up."""
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(usable_cores(), initializer=_abandoned.set, initargs=(abandoned,))
    with _unwinding():
        try:
            return [_result_of(future) for future in [pool.submit(build, source) for source in sources]]
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with _unwinding(), tempfile.TemporaryDirectory(prefix="minigrad-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _wait(wait: Callable[..., Item]) -> Item:
    while not _abandoned.get(threading.Event()).is_set():
        with contextlib.suppress(TimeoutError, subprocess.TimeoutExpired):
            return wait(timeout=GLANCE_SECONDS)
    raise CancelledError


def _result_of(future: Future[Item]) -> Item:
    _wait(future.exception)  # `result` could raise a TimeoutError of the build's own
    return future.result()


def run_program(command: Sequence[str], text: str, folder: Path) -> str:
    """Its output, for `text` as its input. Its temporary files go into `folder`, a `scratch_folder`.

    It gets a process group of its own. So a Ctrl-C that our program handles does not reach it, and one signal from
    here kills it together with its children.
    """
    (folder / "input").write_text(text, encoding="utf-8", errors="replace")
    with (
        open(folder / "input", "rb") as given,
        subprocess.Popen(
            command,
            executable=shutil.which(command[0]),  # Popen's own search makes Python forget which warnings it has shown
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "TMPDIR": str(folder)},
            errors="replace",
            process_group=0,
        ) as process,
    ):
        try:
            output, errors = _wait(process.communicate)
        except BaseException:
            with contextlib.suppress(OSError):  # it has just ended
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{errors[-2000:]}")
    return output


def call_library(function: Callable[[], Item]) -> Item:
    """For a long call into C, which nothing can interrupt. It runs in a thread that can be left behind."""
    result: Future[Item] = Future()

    def call() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)
        finally:
            _in_library.discard(thread)

    _in_library.add(thread := threading.Thread(target=call, daemon=True))
    thread.start()
    return _result_of(result)


@atexit.register
def _await_libraries() -> None:
    """NVRTC crashes if the process exits under it. After an uncaught Ctrl-C it does not: Python kills itself."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for thread in filter(threading.Thread.is_alive, [*_in_library]):
            thread.join()

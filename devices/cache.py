"""The kernel cache on disk, for C and CUDA alike.

A file's name is a hash of all that decides its bytes: source, flags, compiler and processor. A file appears
by renaming, so processes can fill the cache side by side. It ends with a hash of itself, so a damaged one is
rebuilt and not loaded. If the cache cannot be written, a temporary folder serves for this process.

The kernels stay within LIMIT_BYTES: those used longest ago are removed first. This needs no lock, because a process
that misses a file builds it again. Tuning choices are never removed, since a new race could change the results.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

FORMAT = "v1"
LIMIT_BYTES = 256 * 10**6
SPARE_BYTES = 16 * 10**6  # trimming leaves this much room, so that it need not list the folder at every write
_KERNEL_NAME = re.compile(r"[0-9a-f]{40}\.(so|cubin)")
_DIGEST_BYTES = 32
_room: dict[Path, int] = {}  # for each folder, how many bytes this process may add before it trims again
Item = TypeVar("Item")


def cache_folder() -> Path:
    if chosen := os.environ.get("MINIGRAD_CACHE"):
        return Path(chosen).absolute() / FORMAT
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "minigrad" / FORMAT


@functools.cache
def _temporary_folder(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix="minigrad-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # a forked child leaves its parent's folder alone
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def cached_file(recipe: Sequence[str], suffix: str, build: Callable[[], bytes]) -> Path:
    """The path of what `build` makes from `recipe`. It is built only if no sound copy is there."""
    name = hashlib.sha256("\0".join(recipe).encode()).hexdigest()[:40] + suffix
    with contextlib.suppress(OSError):
        stored = (cache_folder() / name).read_bytes()
        if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            return _mark_used(cache_folder() / name)
    binary = build()
    binary += hashlib.sha256(binary).digest()
    try:
        return _publish(cache_folder() / name, binary)
    except OSError:
        return _publish(_temporary_folder(os.getpid()) / name, binary)


def load_or_rebuild(load: Callable[[str], Item], path: Path, rebuild: Callable[[], Path]) -> Item:
    """Load a file that `cached_file` gave. Another process may have removed it since, so a failure gets a retry."""
    try:
        return load(str(path))
    except Exception:  # each loader has an error of its own for a missing file
        return load(str(rebuild()))


def _mark_used(path: Path) -> Path:
    """Set the access time, which many file systems do not keep by themselves. A read-only cache still serves."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return path


def _trim(folder: Path, wanted: int) -> None:
    """Remove kernels, the least recently used first, until `wanted` more bytes fit within the limit."""
    kernels = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _KERNEL_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError):  # another process was quicker
                    kernels.append((entry.stat().st_atime_ns, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in kernels)
    for _, size, path in sorted(kernels):
        if total + wanted <= LIMIT_BYTES:
            break
        total -= size
        with contextlib.suppress(OSError):
            os.unlink(path)


def _publish(path: Path, content: bytes) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _room[path.parent] = _room.get(path.parent, 0) - len(content)
    if _room[path.parent] < 0:
        _room[path.parent] = SPARE_BYTES
        _trim(path.parent, len(content) + SPARE_BYTES)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        (Path(staging) / path.name).write_bytes(content)
        os.replace(Path(staging) / path.name, path)
    return _mark_used(path)


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """A container may see many cores and be allowed the time of a few. Threads beyond those only wait."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
        quota, period = map(int, quota_file.read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def in_parallel(build: Callable[[Any], Item], sources: Sequence[Any]) -> list[Item]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(build, sources))


def dealt(texts: Sequence[str], at_least: int) -> list[list[int]]:
    """Deal functions into a file for each core, but not so thinly that starting the compiler dominates."""
    files = max(1, min(usable_cores(), len(texts) // at_least))
    return [list(range(first, len(texts), files)) for first in range(min(files, len(texts)))]


@functools.cache
def read_source(name: str) -> str:
    """A kernel file of this package."""
    return (Path(__file__).parent / name).read_text(encoding="utf-8")

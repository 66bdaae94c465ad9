"""The kernel cache on disk, for C and CUDA alike.

A file's name is a hash of all that decides its bytes: source, flags, compiler and processor. A file appears
by renaming, so processes can fill the cache side by side. It ends with a hash of its name and its content, so one that
is damaged, or was made for another name, is rebuilt and not loaded.

The files are programs, and anyone can compute those hashes. So the cache is used only if no other user can change it.
Otherwise, or if it cannot be written, a temporary folder serves for this process.

The kernels stay within LIMIT_BYTES: those used longest ago are removed first. This needs no lock, because a process
that misses a file builds it again. Tuning choices are never removed, since a new race could change the results.
"""

import atexit
import contextlib
import functools
import grp
import hashlib
import os
import pwd
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from minigrad.base.files import staged

FORMAT = "v1"
LIMIT_BYTES = 256 * 10**6
SPARE_BYTES = 16 * 10**6  # trimming leaves this much room, so that it need not list the folder at every write
_KERNEL_NAME = re.compile(r"[0-9a-f]{40}\.(so|cubin)")
_DIGEST_BYTES = 32
_room: dict[Path, int] = {}  # for each folder, how many bytes this process may add before it trims again
_warn_once = functools.cache(warnings.warn)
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
    folder = _private_folder() or _temporary_folder(os.getpid())
    if _is_sound(folder / name):
        return _mark_used(folder / name)
    binary = build()
    binary += _seal(name, binary)
    with contextlib.suppress(OSError):
        if private := _private_folder():  # again, since it may have been deleted during the build
            return _publish(private / name, binary)
    return _publish(_temporary_folder(os.getpid()) / name, binary)


def _seal(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()


def _is_sound(path: Path) -> bool:
    """The folder may once have been open to others, so the file too must be the user's alone."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := path.lstat()).st_mode) and _is_own(status):
            stored = path.read_bytes()
            return _seal(path.name, stored[:-_DIGEST_BYTES]) == stored[-_DIGEST_BYTES:]
    return False


def _private_folder() -> Path | None:
    """The cache's folder, which is made if need be. None if it cannot be, or if another user could change it."""
    folder = Path(os.path.realpath(cache_folder()))  # a link could be turned elsewhere later
    try:
        for each in [*reversed(folder.parents), folder]:
            if not each.exists():
                each.mkdir(mode=0o700, exist_ok=True)
            status = each.lstat()
            if not (_is_own(status) or (each != folder and _guards_its_entries(status))):
                cure = "Take that right away, or set MINIGRAD_CACHE to a folder of your own"
                _warn_once(f"the kernel cache is not used, because another user could change {each}. {cure}")
                return None
    except OSError:
        return None
    return folder


def _is_own(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not _others_may_write(status)


def _guards_its_entries(status: os.stat_result) -> bool:
    """Of a folder above the cache. In a sticky one, such as /tmp, nobody can replace another user's entry."""
    is_sticky = bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, os.geteuid()) and (is_sticky or not _others_may_write(status))


def _others_may_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != _own_group()))


@functools.cache
def _own_group() -> int | None:
    """Many systems give each user a group of the same name with nobody else in it, and let it write new folders."""
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.geteuid())
        group = grp.getgrgid(user.pw_gid)
        if {group.gr_name, *group.gr_mem} == {user.pw_name}:
            return user.pw_gid
    return None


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
    _room[path.parent] = _room.get(path.parent, 0) - len(content)
    if _room[path.parent] < 0:
        _room[path.parent] = SPARE_BYTES
        _trim(path.parent, len(content) + SPARE_BYTES)
    with staged(path) as partial:
        partial.write_bytes(content)
        partial.chmod(0o600)  # whatever the umask
    return _mark_used(path)


@functools.cache
def read_source(name: str) -> str:
    """A kernel file of this package."""
    return (Path(__file__).parent / name).read_text(encoding="utf-8")

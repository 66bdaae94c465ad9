"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

SCRATCH = ".minigrad-saving-"


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Gives a path to write at, in a scratch folder beside `target`. If the block succeeds, it is renamed to `target`.

    A rename is atomic, so other processes see the old file or the whole new one. That is all that a cache needs.
    """
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=target.parent) as scratch:
        yield (partial := Path(scratch, "partial"))
        partial.replace(target)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """`staged`, for a user's file or folder: it keeps its mode, and is on the disk when the block ends.

    Writers share a lock on the folder that they write in. A writer that gets the lock for itself knows that any scratch
    folder there was left by a killed process, and removes it.
    """
    target = Path(os.path.realpath(path))  # a link stays a link
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with opened(target.parent) as folder:
            claim(target.parent, folder)
            with contextlib.suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            with staged(target) as partial:
                (usual := partial.with_name("usual")).touch()  # it has the mode that the umask gives a new file
                yield partial
                for each in (*partial.glob("*"), partial):
                    if each.is_file():
                        each.chmod(stat.S_IMODE((target if target.is_file() else usual).stat().st_mode))
                    with opened(each) as written:
                        _sync(written)
            _sync(folder)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # the user knows of no scratch folder


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def claim(path: Path, descriptor: int) -> bool:
    """Lock a folder until its descriptor is closed, and remove what killed writers left. False if it is in use."""
    left = list(path.glob(f"{SCRATCH}*"))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # a file system without locks, where nobody can tell
        return True
    for scratch in left:
        shutil.rmtree(scratch, ignore_errors=True)
    return True


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise

"""Saving a picture."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection
from pathlib import Path


def format_of(path: str | os.PathLike[str], formats: Collection[str]) -> str:
    if (suffix := Path(path).suffix.lower()[1:]) not in formats:
        raise ValueError(f"the file's name must end in one of .{', .'.join(formats)}, got {os.fspath(path)!r}")
    return suffix


def write(path: str | os.PathLike[str], data: bytes) -> Path:
    """An earlier file stays whole if this fails."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(2, "there is no such folder", os.fspath(Path(path).parent))
    if target.is_dir():
        raise IsADirectoryError(21, "it is a folder", os.fspath(path))
    with tempfile.TemporaryDirectory(dir=target.parent) as staging:
        (Path(staging) / target.name).write_bytes(data)
        os.replace(Path(staging) / target.name, target)
    return Path(path)

"""Saving a picture in the format that its file's name asks for."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path

from minigrad.base.files import write_bytes


def save(path: str | os.PathLike[str], formats: Collection[str], render: Callable[[str], bytes]) -> Path:
    if (suffix := Path(path).suffix.lower()[1:]) not in formats:
        raise ValueError(f"the file's name must end in one of .{', .'.join(formats)}, got {os.fspath(path)!r}")
    if not Path(path).resolve().parent.is_dir():
        raise FileNotFoundError(2, "there is no such folder", os.fspath(Path(path).parent))
    if Path(path).is_dir():
        raise IsADirectoryError(21, "it is a folder", os.fspath(path))
    write_bytes(path, render(suffix))
    return Path(path)

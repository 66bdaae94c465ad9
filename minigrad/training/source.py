"""Where a run's text came from, so that a resumed run can find it again and know that it is the same.

A checkpoint may be given away, so it has only the text's hash and its files' names. Their paths lie beside it.
"""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.base import ranks
from minigrad.training import checkpoint, text
from minigrad.training.checkpoint import Run
from minigrad.training.folder import PATHS_NAME, RUN_FILES


def read(data: Sequence[Path], encoding: str | None, reader: text.Reader | None = None) -> text.Text:
    pipes = [path for path in data if path.exists() and not (path.is_file() or path.is_dir())]
    if pipes and ranks.world.size > 1:
        raise ValueError(f"{pipes[0]} is not a file, so several ranks cannot each read it; save the text first")
    return text.read(data, encoding, lambda folder: RUN_FILES if checkpoint.holds_run(folder) else (), reader)


def record(found: text.Text) -> dict[str, Any]:
    """For the checkpoint. The default text differs between Pythons, so it is stored whole."""
    stored = {} if found.files else {"content": np.frombuffer(found.content, np.uint8)}
    digest = hashlib.sha256(found.content).hexdigest()
    return {"sha256": digest, "names": checkpoint.short_names(paths(found)), **stored}


def paths(found: text.Text) -> list[str]:
    """A file keeps its own name, even if it is a link, because its ending says how it is read."""
    return [os.path.join(os.path.realpath(file.parent), file.name) for file in found.files]


def find(run: Run, folder: Path, data: Sequence[Path] | None) -> text.Text:
    """The run's text, from `data` if that is given. Any other text is refused."""
    names, failures = run.text["names"], []
    if not (names or data):
        return text.Text(run.text["content"].tobytes(), [])
    for files in [data] if data else _places(run, folder):
        reader = functools.partial(_read_as_version_1, names, set(files)) if run.text.get("version_1") else None
        try:
            found = read(files, run.settings.encoding, reader)
            if record(found)["sha256"] == run.text["sha256"]:
                return found
            had = f"{text.listed(names)} as it then was" if names else "the default"
            failures.append(f"{text.listed(found.files)} is not the text that this run was trained on, which was {had}")
        except ValueError as error:
            failures.append(str(error))
    raise ValueError(failures[0])


def _places(run: Run, folder: Path) -> Iterator[Sequence[Path]]:
    """Each list of files that may be the text: moved along with the folder, where it was, or near by."""
    folder, names = folder.resolve(), run.text["names"]
    known = [run.folder, *run.paths] if run.folder else _stored_paths(folder / PATHS_NAME, len(names))
    guesses = [[os.path.join(base, name) for name in names] for base in (folder, Path.cwd(), *folder.parents)]
    if known:
        was, *files = known
        guesses[:0] = [os.path.normpath(folder / os.path.relpath(file, was)) for file in files], files
    mixed = [next(filter(os.path.isfile, each), "") for each in zip(*guesses, strict=True)]
    if "" in mixed:
        missing = f"no longer at {files[mixed.index('')]}" if known else f"not in or near {folder}"
        raise ValueError(f"the run's text, {text.listed(names)}, is {missing}; say where it is with --data")
    for guess in dict.fromkeys(tuple(each) for each in [*guesses, mixed]):
        if all(map(os.path.isfile, guess)):
            yield [*map(Path, guess)]


def _stored_paths(path: Path, count: int) -> list[str]:
    """The folder's and then the files'. They are only a hint, so a damaged file is as good as none."""
    with contextlib.suppress(OSError):
        try:
            stored = json.loads(path.read_bytes())
            if len(stored["files"]) == count:
                return [os.path.expanduser(name) for name in (stored["folder"], *stored["files"])]
        except (ValueError, LookupError, TypeError, RecursionError):
            warnings.warn(f"{path} is damaged, so the text is looked for by its name", stacklevel=1)
    return []


def _read_as_version_1(names: list[str], given: set[Path], path: Path, encoding: str | None) -> bytearray:
    """A run of that version read JSON Lines as plain text, and what was not UTF-8 as Windows-1252.

    It also left out more of a folder. The hash shows whether this gives its text again.
    """
    if path not in given and not any(os.path.abspath(path).endswith(os.sep + name) for name in names):
        raise text.NotText(path, "no part of this run's text")
    try:
        return text.read_plain(path, encoding)
    except text.WrongEncoding:
        return text.read_plain(path, encoding or "cp1252")

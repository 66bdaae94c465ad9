"""Reading text as people have it. Whatever the files' encodings and line ends, the result is UTF-8 with \\n."""

import codecs
import contextlib
import io
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from minigrad.models.memory import require_memory

CHUNK = 1 << 20  # decoded at a time; a str can take four times its UTF-8
CHECKED_BYTES = 1 << 26  # the free memory is looked at each time that the text has grown by this much
JSON_BYTES = 8  # about what the objects of a parsed file take, for each of its bytes
_AS_TXT = "(as a .txt file, it would be read as it is)"
_LINE = re.compile(rb"\S.*")  # that is not blank
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    "utf-8": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
Reader = Callable[[Path, str | None], bytearray]
RunFiles = Callable[[Path], Container[str]]  # the names of a training run's files in a folder


class Text(NamedTuple):
    content: bytes | bytearray
    files: list[Path]


class NotText(ValueError):
    """A file with nothing to train on. In a folder it is passed over, and named."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is {reason}")
        self.reason = reason


class WrongEncoding(ValueError):
    """A file's bytes are not valid in the encoding that it was read in."""


def language_reference() -> Text:
    return Text("\n".join(topics.values()).encode(), [])


def read(
    paths: Sequence[Path], encoding: str | None = None, run_files: RunFiles = lambda _: (), reader: Reader | None = None
) -> Text:
    """The files in the order given, each starting a line."""
    content, files = bytearray(), list[Path]()
    require_memory("the text", sum(path.stat().st_size for path in paths if path.is_file()))
    for path in paths:
        before, skipped = len(files), defaultdict[str, list[Path]](list)  # by the reason
        for file in _files_in(path, run_files, skipped, set()) if path.is_dir() else [path]:
            try:
                clean = (reader or read_file)(file, encoding)
            except NotText as error:
                if file is path:
                    raise
                skipped[error.reason].append(file)
                continue
            if content:
                _append(content, clean)
            else:
                content = clean
            files.append(file)
        for reason, names in skipped.items():
            warnings.warn(f"passed over {', '.join(map(str, names))}: {reason}", stacklevel=1)
        if len(files) == before:
            raise ValueError(f"the folder {path} holds no text file")
    return Text(content, files)


def read_file(path: Path, encoding: str | None) -> bytearray:
    """A file's text. That of JSON Lines, or of a JSON array of records, is the `text` of each record."""
    clean, suffix = read_plain(path, encoding), path.suffix.lower()
    if clean.startswith(b"version https://git-lfs.github.com/spec/"):
        raise ValueError(f"{path} is a Git LFS pointer; `git lfs pull` fetches the file itself")
    has_records = suffix in (".jsonl", ".ndjson") or (suffix == ".json" and re.search(rb'"text"\s*:', clean))
    if not has_records:
        return clean
    lines = _array_as_lines(path, clean) or clean
    if suffix == ".json" and _record_text(next(_LINE.finditer(lines))[0]) is None:
        raise NotText(path, f'JSON that is not a list of records that each have a "text" {_AS_TXT}')
    return _texts_of_records(path, lines)


def read_plain(path: Path, encoding: str | None) -> bytearray:
    """All of a file, in the encoding that its byte-order mark names, or else in `encoding`, or else in UTF-8."""
    clean = bytearray()
    with path.open("rb") as file:
        marked = next((name for name, marks in _MARKS.items() if file.peek(4).startswith(marks)), None)
        name, where = marked or encoding or "UTF-8", ""
        try:
            # A bad byte comes through as a surrogate, which `encode` then finds, so that its line can be named.
            with io.TextIOWrapper(file, name, "surrogateescape") as stream:
                while chunk := stream.read(CHUNK):
                    if "\0" in chunk:
                        raise NotText(path, "binary, or UTF-16 that needs --encoding utf-16-le or utf-16-be")
                    _extend(clean, (chunk if clean else chunk.removeprefix("\ufeff")).encode())
        except UnicodeError as error:
            if isinstance(error, UnicodeEncodeError):
                line = clean.count(b"\n") + error.object.count("\n", 0, error.start) + 1
                where = f" in line {line:,}"
            advice = "give its encoding with --encoding, such as cp1252, cp1251 or gbk, or save it as UTF-8"
            if marked:
                advice = "its byte-order mark names that encoding, which --encoding cannot change, so mend the file"
            raise WrongEncoding(f"{path} is not valid {name}{where}; {advice}") from None
    if not clean:
        raise NotText(path, "empty")
    return clean


def listed(files: Sequence[Path | str]) -> str:
    return f"{files[0]}" + (f" and {len(files) - 1:,} more" if files[1:] else "")


def decoded(content: bytes | bytearray) -> Iterator[str]:
    """Clean text, in chunks."""
    return codecs.iterdecode((bytes(content[at : at + CHUNK]) for at in range(0, len(content), CHUNK)), "utf-8")


def _append(content: bytearray, more: bytes | bytearray) -> None:
    if content and not content.endswith(b"\n"):
        content += b"\n"
    _extend(content, more)


def _extend(content: bytearray, more: bytes | bytearray) -> None:
    """A pipe or a folder may have no end that fits. The tokens will take about as much again as the text."""
    content += more
    if len(content) // CHECKED_BYTES > (len(content) - len(more)) // CHECKED_BYTES:
        require_memory("the rest of the text, with its tokens,", len(content))


def _files_in(folder: Path, run_files: RunFiles, skipped: dict[str, list[Path]], seen: set[Path]) -> Iterator[Path]:
    """By name, so that every machine reads the same text. A link is followed, unless it leads back."""
    seen.add(real := folder.resolve())
    ignored = run_files(folder)
    for entry in sorted(folder.iterdir(), key=os.fsencode):
        if entry.name.startswith("."):
            skipped["hidden"].append(entry)
        elif entry.name in ignored:
            skipped["part of a training run"].append(entry)
        elif entry.is_file():
            yield entry
        elif not entry.is_dir():
            skipped["not a regular file" if entry.exists() else "a broken link"].append(entry)
        elif entry.resolve() in seen or entry.resolve() in real.parents:
            skipped["a folder that has been read already, or that holds this one"].append(entry)
        else:
            yield from _files_in(entry, run_files, skipped, seen)


def _record_text(line: bytes | bytearray) -> bytes | None:
    """None unless the line is a JSON object whose `text` is a valid string."""
    try:
        text = json.loads(line.decode("utf-8-sig"), strict=False)["text"]  # joined files keep their marks
        return text.replace("\r\n", "\n").replace("\r", "\n").encode()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _array_as_lines(path: Path, clean: bytearray) -> bytearray | None:
    """None unless it is a JSON array in which each item has a text."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        if re.match(rb"\s*\[", clean):
            require_memory(f"reading {path} as JSON", JSON_BYTES * len(clean))
            lines = [json.dumps({"text": record["text"]}).encode() for record in json.loads(clean)]
            return None if None in map(_record_text, lines) else bytearray(b"\n").join(lines)
    return None


def _texts_of_records(path: Path, clean: bytearray) -> bytearray:
    texts, first_bad = bytearray(), None
    for line in _LINE.finditer(clean):
        if (found := _record_text(line[0])) is not None:
            _append(texts, found)
        elif first_bad is None:
            first_bad = clean.count(b"\n", 0, line.start()) + 1
    if not texts:
        raise NotText(path, f'JSON Lines with no "text" in any record {_AS_TXT}')
    if first_bad is not None:
        raise ValueError(f'line {first_bad:,} of {path} is not a JSON object with a valid string as its "text"')
    return texts

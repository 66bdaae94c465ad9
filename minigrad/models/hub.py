"""Finding a model's files: in a folder, or on the Hugging Face hub, which keeps them in its own cache."""

import importlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minigrad.utils.tensorfile import LFS_POINTER, LFS_START

Name = str | os.PathLike[str]
MAX_CONFIG_BYTES, MAX_TOKENIZER_BYTES = 10_000_000, 100_000_000


def optional(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        advice = "install minigrad's hub extra: pip install '.[hub]'"
        raise RuntimeError(f"{error.name} is not installed; {advice}") from None


def is_hub_name(name: Name) -> bool:
    """owner/model, unless there is something of that name here, or a folder called owner."""
    given = os.fspath(name)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given)) and not os.path.lexists(given.partition("/")[0])


def folder_with(name: Name, patterns: Sequence[str]) -> Path:
    """The model's folder. From the hub, only the files that match are fetched."""
    if not is_hub_name(name):
        if not Path(name).is_dir():
            raise ValueError(f"there is no folder {name}, and it is not a hub name such as owner/model")
        return Path(name)
    hub = optional("huggingface_hub")

    class Progress(optional("huggingface_hub.utils").tqdm):  # type: ignore[misc]
        """Shown only where there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    try:
        return Path(hub.snapshot_download(os.fspath(name), allow_patterns=list(patterns), tqdm_class=Progress))
    except Exception as error:  # whose class depends on the HTTP library
        cause = next((line for line in str(error).splitlines() if line.strip()), "")
        failed = f"{name} is no folder here, and could not be fetched from the hub ({type(error).__name__}: {cause})"
        advice = "Check the name and the connection; a gated model also needs `hf auth login`"
        raise ValueError(f"{failed}. {advice}") from error


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """A file of a model's folder, in any of the encodings that JSON may have."""
    if not path.is_file():
        broken = f"{path} is not a file, or is a link to one that is missing"
        raise ValueError(broken if os.path.lexists(path) else f"there is no {path.name} in {path.parent}")
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text at byte {error.start:,}; save it as UTF-8") from None
    if text.startswith(LFS_START):
        raise ValueError(f"{path} {LFS_POINTER}")
    return text


def read_json(path: Path, *, required: bool = True, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """The fields of a JSON file. One that is not `required` may be absent, but not unreadable."""
    if not (required or os.path.lexists(path)):
        return {}
    text = read_text(path, limit)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error if text else 'it is empty'}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content

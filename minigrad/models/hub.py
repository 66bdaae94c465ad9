"""Finding a model's files: in a folder, or on the Hugging Face hub, which keeps them in its own cache."""

from __future__ import annotations

import importlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Name = str | os.PathLike[str]


def optional(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RuntimeError(
            f"{error.name} is not installed; install minigrad's hub extra: pip install '.[hub]'"
        ) from None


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
        raise ValueError(
            f"{name} is no folder here, and could not be fetched from the hub ({type(error).__name__}: {cause}). "
            "Check the name and the connection; a gated model also needs `hf auth login`"
        ) from error


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise ValueError(f"there is no {path.name} in {path.parent}")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content

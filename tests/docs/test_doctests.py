"""The examples in the library's docstrings run, and print what they show."""

import doctest
import importlib
from pathlib import Path

import pytest

import minigrad as mg

PACKAGE = Path(mg.__file__).parent


def modules_with_examples():
    # In a checkout ops/ and devices/ are links, which rglob does not follow. So each folder is searched by itself.
    for path in sorted([*PACKAGE.glob("*.py"), *(x for folder in PACKAGE.glob("*/") for x in folder.rglob("*.py"))]):
        if ">>> " in path.read_text("utf-8"):
            yield ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples(name, registries, tmp_path, monkeypatch):
    """Each example may use `mg` without importing it."""
    monkeypatch.chdir(tmp_path)
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs={"mg": mg}, optionflags=options)
    assert attempted and not failed

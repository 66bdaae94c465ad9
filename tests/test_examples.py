"""Each example runs, on each device. They check their own results."""

import runpy
import sys
from pathlib import Path

import pytest
from helpers import NOT_ON_XPU

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@NOT_ON_XPU
def test_example(path, device, registries, monkeypatch, capsys):
    assert "assert " in path.read_text(encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [path.name, device.type])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out

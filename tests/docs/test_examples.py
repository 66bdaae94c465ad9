"""Each example runs, on each device. They check their own results."""

import runpy
import sys
from pathlib import Path

import pytest
from helpers import NOT_ON_XPU, required

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "finetune"]  # which needs a model
LESSONS = sorted(ROOT.glob("examples/lessons/*.py"))


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_lesson(path, registries, monkeypatch, tmp_path):
    """The docs show each picture that it draws."""
    for module in ("pygraphviz", "matplotlib"):
        required(module)
    page = (ROOT / "docs" / "lessons.md").read_text(encoding="utf-8")
    assert "assert " in path.read_text(encoding="utf-8") and path.name in page
    monkeypatch.setattr(sys, "argv", [path.name, str(tmp_path)])
    runpy.run_path(str(path), run_name="__main__")
    pictures = [picture.name for picture in tmp_path.glob("*.svg")]
    assert pictures and all(f"(pictures/{name})" in page for name in pictures)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@NOT_ON_XPU
def test_example(path, device, registries, monkeypatch, capsys):
    assert "assert " in path.read_text(encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [path.name, device.type])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out

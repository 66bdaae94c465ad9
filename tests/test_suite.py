"""The tests' own layout. Any test file can be read, moved or deleted alone, because shared code lives in support/."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent


def imported_by(path):
    """The first part of the name of each module that the file imports."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


def test_tests_share_code_through_support_alone():
    files = [*TESTS.rglob("*.py")]
    others = [*files, *ROOT.glob("benchmarks/*.py")]
    forbidden = {path.stem for path in others if path.parent != TESTS / "support"} | {"tests", "benchmarks"}
    assert [(path.name, name) for path in files for name in imported_by(path) if name in forbidden] == []


def test_the_folders_mirror_the_source():
    folders = {path.parent.name for path in TESTS.glob("*/test_*.py")}
    assert {name for name in folders if not (ROOT / "minigrad" / name).is_dir()} == {"docs"}

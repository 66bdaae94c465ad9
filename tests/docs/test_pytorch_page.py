"""docs/pytorch.md lists exactly the public names, and any other name says that it is not supported."""

import operator
import re
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import pytest

import minigrad as mg
from minigrad.core.op import OPS

PAGE = (Path(__file__).parents[2] / "docs/pytorch.md").read_text("utf-8")
OWN_PAGES = {"models", "viz", "xpu", "ops"}  # the page names these modules, and not their contents


def public(owner):
    return set(getattr(owner, "__all__", None) or (name for name in dir(type(owner)) if not name.startswith("_")))


def namespaces(path="mg", module=mg):
    """Each public module, with those of its names that are not modules in turn."""
    names = public(module)
    inner = {name for name in names - OWN_PAGES if isinstance(getattr(module, name), ModuleType)}
    yield path, (module, names - inner)
    for name in sorted(inner):
        yield from namespaces(f"{path}.{name}", getattr(module, name))


NAMESPACES = dict(namespaces()) | {type(x).__name__: (x, public(x)) for x in (mg.ones(1), mg.nn.Module())}


def rows(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [[re.findall(r"`([\w.]+)`", cell) for cell in row.split("|")[1:-1]] for row in re.findall(r"\|.*", section)]


def test_the_page_lists_every_public_name_and_no_other():
    listed = defaultdict(set)
    for paths, _, names in rows("What is there"):
        for path in paths:
            listed[path].update(names)
    for op in (op for op in OPS.values() if op.kind == "elementwise" and op.name in mg.__all__):
        for path, name in (("mg", op.name), ("Tensor", op.name), ("Tensor", f"{op.name}_")):
            listed[path] |= {name} & NAMESPACES[path][1]  # a new elementwise op need not be on the page at once
    assert listed == {path: names for path, (_, names) in NAMESPACES.items() if names}


def test_what_the_page_calls_absent_is_in_no_namespace():
    absent = defaultdict(set)
    for area, names in rows("What is absent"):
        absent[area[0] if area else ""].update(names)
    assert not any(hasattr(mg.nn.Module(), name) for name in absent["Module"])
    for name in absent[""] - {"grad_fn", "register_hook"}:  # the first lacks the second
        for owner, _ in NAMESPACES.values():
            with pytest.raises(AttributeError):
                operator.attrgetter(name)(owner)


@pytest.mark.parametrize("path", NAMESPACES)
def test_a_missing_name_says_so(path):
    with pytest.raises(AttributeError, match=r"\.share_memory is not supported; docs/pytorch\.md"):
        _ = NAMESPACES[path][0].share_memory


@pytest.mark.parametrize(
    "line",
    ["from minigrad.jit import script", "from minigrad import vmap", "from minigrad.nn.parallel import DataParallel"],
)
def test_a_missing_import_says_so(line):
    with pytest.raises(ImportError, match=r"minigrad\.(jit\.script|vmap|nn\.parallel\.DataParallel) is not supported"):
        exec(line)

"""The Python in the README and the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_examples_run_and_check_themselves(page, registries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in code_of(page)
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "example"})


def test_readme_links_every_page():
    links = re.findall(r"\]\((docs/[^)#]+\.md)", PAGES[0].read_text(encoding="utf-8"))
    assert {ROOT / link for link in links} == set(PAGES[1:])


def test_the_pictures_are_those_that_the_pages_show():
    links = {page.parent / x for page in PAGES for x in re.findall(r"\]\(([^)]+\.svg)\)", page.read_text("utf-8"))}
    assert links == set(ROOT.glob("docs/pictures/*"))

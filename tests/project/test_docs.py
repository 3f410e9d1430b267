"""Links resolve, and the generated API page is current."""

import re

import pytest

import hyperframes_jax
from scripts import write_api_page
from tests.support import ROOT

PAGES = sorted(page for pattern in ("*.md", "docs/**/*.md", "checkpoints/*/*.md") for page in ROOT.glob(pattern))


def read_prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    text = re.sub(r"`[^`\n]*`", "", read_prose(page))
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in ROOT.glob("docs/**/*.md") if page.relative_to(ROOT).as_posix() not in readme] == []


def test_api_page_matches_docstrings():
    page = write_api_page.PAGE.read_text("utf-8")
    assert page == write_api_page.render_page(), "run scripts/write_api_page.py"
    assert sorted(re.findall(r"^\| `(\w+)[^|]*\| \w", page, re.MULTILINE)) == hyperframes_jax.__all__

"""The docs name only tests, files and headings that exist, and the generated pages are current."""

import re

import pytest

from tests.reference import GENERATORS, ROOT, marks_by_test, pages

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("recipes/*/*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_every_test_that_a_page_names_exists(page):
    named = re.findall(r"\b(tests/[\w/]+\.py)(?:::(\w+))?", page.read_text("utf-8"))
    missing = [
        f"{file}::{name}"
        for file, name in named
        if not (ROOT / file).is_file() or (name and name not in marks_by_test(ROOT / file))
    ]
    assert not missing


@pytest.mark.parametrize("name", GENERATORS)
def test_the_generated_pages_are_current(name):
    stale = [path.name for path, text in pages(GENERATORS[name]).items() if path.read_text("utf-8") != text]
    assert not stale, f"Run `python tests/reference.py {name}`."


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


@every_page
def test_every_relative_link_resolves(page):
    assert not broken_links(page)

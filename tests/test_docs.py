"""The docs name only tests, files and headings that exist."""

import ast
import functools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def marks_by_test(file):
    """Each test in a file, and whether all of its cases are marked slow or gpu."""

    def marks(expressions):
        return {ast.unparse(expression).rpartition(".")[2] for expression in expressions} & {"slow", "gpu"}

    body = ast.parse(file.read_text("utf-8")).body
    shared = marks(n.value for n in body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "pytestmark")
    return {n.name: shared | marks(n.decorator_list) for n in body if isinstance(n, ast.FunctionDef)}


@every_page
def test_every_test_that_a_page_names_exists(page):
    named = re.findall(r"\b(tests/[\w/]+\.py)(?:::(\w+))?", page.read_text("utf-8"))
    missing = [
        f"{file}::{name}"
        for file, name in named
        if not (ROOT / file).is_file() or (name and name not in marks_by_test(ROOT / file))
    ]
    assert not missing


def test_the_guarantees_say_which_tests_are_slow_or_need_a_gpu():
    named = re.findall(r"`(tests/[\w/]+\.py)::(\w+)`(?: \((slow|GPU)\))?", prose(ROOT / "docs/guarantees.md"))
    assert named
    for file, name, label in named:
        assert marks_by_test(ROOT / file).get(name) == {label.lower()} - {""}, f"{file}::{name}"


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

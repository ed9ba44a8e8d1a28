"""The docs name only tests, files and headings that exist, and the generated pages are current."""

import re
from importlib import import_module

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


def public_names():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", prose(ROOT / "docs/public-names.md"), re.MULTILINE)
    return {(package, name) for package, names in rows for name in re.findall(r"`(\w+)`", names)}


def test_every_public_name_is_exported_and_all_that_ladle_exports_is_listed():
    assert not {(package, name) for package, name in public_names() if name not in import_module(package).__all__}
    assert {("ladle", name) for name in import_module("ladle").__all__} <= public_names()


def test_the_docs_import_only_public_names():
    text = "\n".join(page.read_text("utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    imports = re.findall(r"from ((?:libs|ladle)[\w.]*) import (\w+(?:, \w+)*)", text)
    assert (
        imports and not {(package, name) for package, names in imports for name in names.split(", ")} - public_names()
    )


def test_the_table_of_model_types_has_every_type_of_its_version_of_transformers():
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    page = prose(ROOT / "docs/reference/model-types.md")
    if f"transformers {transformers.__version__.rpartition('.')[0]}," not in page:
        pytest.skip("The table is for another version of transformers.")
    assert set(re.findall(r"^\| `(.*?)`", page, re.MULTILINE)) == set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

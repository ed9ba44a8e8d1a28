"""Writes the generated pages of the docs: `python tests/reference.py [guarantees] [flags]`, by default both.

tests/test_docs.py checks that they are current. The table of model types takes long to make, so the slow
tests/libs/models/test_every_type.py writes that page.
"""

import ast
import functools
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

GUARANTEES = """\
<!-- Generated from tests/guarantees.toml by tests/reference.py. -->
# Guarantees

Each promise on this page has [tests that check it](reference/guarantee-tests.md). "Equal" means within a relative error of 1e-5 in
fp32, against a plain PyTorch or transformers loop or a formula. Most tests use tiny models on a CPU, with several ranks over gloo.
Ladle does not promise that a GPU repeats a run bit for bit."""

GUARANTEE_TESTS = """\
<!-- Generated from tests/guarantees.toml by tests/reference.py. -->
# The tests behind each guarantee

These tests check the [guarantees](../guarantees.md). `make test` runs the unmarked ones, `make test-slow` those marked (slow), and
`make gpu-check` those marked (GPU)."""


@functools.cache
def marks_by_test(file):
    """Each test in a file, and whether all of its cases are marked slow or gpu."""

    def marks(expressions):
        return {ast.unparse(expression).rpartition(".")[2] for expression in expressions} & {"slow", "gpu"}

    body = ast.parse(file.read_text("utf-8")).body
    shared = marks(n.value for n in body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "pytestmark")
    return {n.name: shared | marks(n.decorator_list) for n in body if isinstance(n, ast.FunctionDef)}


def listed(test):
    file, name = test.split("::")
    marks = marks_by_test(ROOT / file).get(name, ()) if (ROOT / file).is_file() else ()  # test_docs.py names these.
    return f"- `{test}`" + (" (GPU)" if "gpu" in marks else " (slow)" if marks else "")


def guarantees():
    prose, tests = [GUARANTEES], [GUARANTEE_TESTS]
    for section, entries in tomllib.loads((ROOT / "tests/guarantees.toml").read_text("utf-8")).items():
        prose += [f"## {section}", *(entry["text"].strip() for entry in entries)]
        tests.append(f"## {section}")
        for entry in entries:
            assert entry["tests"], f"No test checks {entry['text']}"
            promise = " ".join(re.search(r"\*\*(.*?)[.,:]?\*\*", entry["text"], re.DOTALL)[1].split())
            tests += [f"{promise}.", "\n".join(map(listed, entry["tests"]))]
    return {"guarantees.md": prose, "reference/guarantee-tests.md": tests}


def pages(generator):
    """The text of each page that `generator` makes, by its path."""
    return {ROOT / "docs" / name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in generator().items()}


GENERATORS = {"guarantees": guarantees}

if __name__ == "__main__":
    for name in sys.argv[1:] or GENERATORS:
        for path, text in pages(GENERATORS[name]).items():
            path.write_text(text, "utf-8")

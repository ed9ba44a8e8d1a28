"""Writes the generated pages of the docs: `python tests/reference.py [guarantees] [flags]`, by default both.

tests/test_docs.py checks that they are current. The table of model types takes long to make, so the slow
tests/libs/models/test_every_type.py writes that page.
"""

import ast
import functools
import re
import runpy
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent

GUARANTEES = """\
<!-- Generated from tests/guarantees.toml by tests/reference.py. -->
# Guarantees

Each promise on this page has [tests that check it](reference/guarantee-tests.md). "Equal" means within a relative
error of 1e-5 in fp32, against a plain PyTorch or transformers loop or a formula. Most tests use tiny models on a
CPU, with several ranks over gloo. Ladle does not promise that a GPU repeats a run bit for bit."""

GUARANTEE_TESTS = """\
<!-- Generated from tests/guarantees.toml by tests/reference.py. -->
# The tests behind each guarantee

These tests check the [guarantees](../guarantees.md). `make test` runs the unmarked ones, `make test-slow` those
marked (slow), and `make gpu-check` those marked (GPU)."""

FLAGS = """\
<!-- Generated from the recipes' --help by tests/reference.py. -->
# Flags

These are the flags of each recipe's `train.py`, grouped by the recipes that have them. `ladle run RECIPE --help`
also shows that recipe's defaults, and `ladle run RECIPE SCRIPT --help` the flags of its other scripts."""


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


def flags_of(recipe):
    """Each flag in the recipe's --help, with its form and its description."""
    from libs.training.flags.help import help_text

    before = set(sys.modules)
    with mock.patch.object(sys, "path", [str(recipe), *sys.path]):
        # inspect remembers a file's module by name. Under another name than an earlier import's, docstrings are lost.
        text = help_text(runpy.run_path(str(recipe / "config.py"), run_name="config")["Settings"], [], "train.py", "")
    for name in {file.stem for file in recipe.glob("*.py")} - before:  # Other recipes have modules of these names.
        sys.modules.pop(name, None)
    for flag, description in re.findall(r"^  (--\w+ \S+).*((?:\n {6}.*)*)", text.partition("\nflags")[2], re.MULTILINE):
        yield flag, " ".join(re.sub(r"(?<=\w-)\n +", "", description).split()).replace("<", "&lt;").replace("*", r"\*")


@mock.patch.dict("os.environ", COLUMNS="110")  # --help wraps to the terminal, also at hyphens.
def flags():
    everyone = sorted(file.parent for file in ROOT.glob("recipes/*/train.py"))
    owners, sections = defaultdict(list), defaultdict(list)
    for recipe in everyone:
        for flag, description in flags_of(recipe):
            owners[f"- `{flag}`: {description}"].append(f"`{recipe.name}`")
    for line, names in sorted(owners.items(), key=lambda item: (-len(item[1]), item[1])):
        sections["Every recipe" if len(names) == len(everyone) else ", ".join(names)].append(line)
    return {"reference/flags.md": [FLAGS, *("\n".join([f"## {title}\n", *lines]) for title, lines in sections.items())]}


def pages(generator):
    """The text of each page that `generator` makes, by its path."""
    return {ROOT / "docs" / name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in generator().items()}


GENERATORS = {"guarantees": guarantees, "flags": flags}

if __name__ == "__main__":
    sys.path[0] = str(ROOT)
    for name in sys.argv[1:] or GENERATORS:
        for path, text in pages(GENERATORS[name]).items():
            path.write_text(text, "utf-8")

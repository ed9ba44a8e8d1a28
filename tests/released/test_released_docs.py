"""What the promised release's docs tell users to type and to write still works."""

import contextlib
import functools
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import libs.training
from ladle import commands
from libs.models import Pretrained
from libs.training.flags.parsing import parse_flags
from tests.launch import ROOT, Job
from tests.released.conftest import PROMISED, unpack
from tests.tiny_models import load_reference, save_tiny_model

# CHANGELOG.md gives the upgrade step for each of these.
REMOVED = {"libs.models.generate"}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return unpack(PROMISED, tmp_path_factory.mktemp("released").resolve())


def pages(tree):
    return [tree / "README.md", *sorted(tree.glob("docs/*.md")), *sorted(tree.glob("recipes/*/README.md"))]


def blocks(page, language):
    return list(map(textwrap.dedent, re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)))


def documented_commands(tree):
    """Each command that starts Ladle or one of its scripts, as the words of a `ladle` command."""
    for page in set(pages(tree)) - {tree / "docs/your-own-recipe.md"}:  # That page's copies have flags of their own.
        for line in "".join(blocks(page, "(?:ba)?sh")).replace("\\\n", "").splitlines():
            line = shlex.join(shlex.split(line, comments=True))
            if command := re.match(r"(?:\w+=\S+ |\.venv/bin/)*ladle (.*)", line):
                yield shlex.split(command[1].replace("run mine", "run sft_llama_fsdp"))
            elif script := re.search(r" (?:recipes/(\w+)/)?(\w+)\.py (?:runs/\w+ )?(--.*)", line):
                ranks = re.search(r"--nproc_per_node (\d+)", line)
                nodes = re.search(r"--n?nodes (\d+)", line)
                count = int(ranks[1] if ranks else 8 if nodes else 1) * int(nodes[1] if nodes else 1)
                recipe = script[1] or (page.parent.name if page.parent.parent.name == "recipes" else "pretrain_gpt")
                yield ["run", recipe, script[2], "--nproc", str(count), *shlex.split(script[3])]


def parse_only(lines, recipes):
    """Run each command up to the point where its flags have been accepted. Returns those that were refused."""
    parsed, ranks = [], [1]

    def main(function, flags, argv=None, **_):
        argv = sys.argv[1:] if argv is None else argv
        parsed.append("--help" in argv or parse_flags(flags, argv, ranks[0]))

    def launch(script, flags, nproc):
        script, ranks[0] = recipes / script.parent.name / script.name, nproc
        sys.argv[1:], sys.path[:0] = flags, [str(script.parent)]
        try:
            runpy.run_path(str(script), run_name="__main__")
        finally:
            del sys.path[0]
            for file in script.parent.glob("*.py"):
                sys.modules.pop(file.stem, None)
        raise SystemExit

    libs.training.main, commands.launch = main, launch
    commands.run_ranks = lambda program, words, nproc: commands.main(words)
    commands._new = commands._doctor = commands._report = lambda **options: parsed.append(options)
    refused = []
    for words in lines:
        parsed.clear()
        with contextlib.suppress(SystemExit):
            commands.main(words)
        refused += [] if parsed else [shlex.join(words)]
    return refused


@pytest.mark.parametrize("copied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_documented_command_is_accepted(tree, tmp_path, copied):
    lines = list(documented_commands(tree))
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/base.yaml").write_text("seq_length: 4096")  # A file of ESFT's, which one command names.
    lines = [[word for word in words if word != "--resume"] for words in lines]  # That flag opens a LightGPT file.
    job = Job(functools.partial(parse_only, lines, (tree if copied else ROOT) / "recipes"), 1, cwd=tmp_path)
    assert job.returned() == [[]], job.stderr
    assert len(lines) > 100


def test_every_name_that_the_docs_and_the_recipes_import_exists(tree):
    names = set()
    for file in [*pages(tree), *tree.glob("recipes/*/*.py")]:
        text = file.read_text()
        names |= set(re.findall(r"`(libs(?:\.\w+)+)", text))
        for module, listed in re.findall(r"from (libs[\w.]*) import (\([^)]*\)|[\w, ]*)", text):
            names |= {f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", listed)}
    missing = []
    for name in sorted(names - REMOVED):
        try:
            name.startswith("libs.mine") or pkgutil.resolve_name(name)  # The docs' example of a user's module.
        except (ImportError, AttributeError):
            missing.append(name)
    assert missing == [] and len(names) > 100


def test_the_python_examples_run(tree, tmp_path, monkeypatch, capsys):
    def run(page):
        (example,) = [block for block in blocks(tree / "docs" / page, "python") if "from libs" in block]
        names = {"tokenizer": Pretrained("base").tokenizer(), "model": load_reference("base")}
        exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"), names)
        return names

    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "base")
    Path("chats.jsonl").write_text("".join(f'{{"prompt": "{n}?", "completion": "{n}."}}\n' for n in range(140)))
    run("generation.md")
    assert len(re.findall(r"^[01] [01] ", capsys.readouterr().out, re.M)) == 4
    assert run("chat-data.md")["forest"].trained_counts.sum() > 0
    assert "Six times seven?" in run("chat-templates.md")["prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_guide.py", "test_chain.py"])
def test_the_walk_throughs_work_on_copies_of_the_released_recipes(tree, tmp_path, name):
    """The release's own tests follow its pages block by block. Here they get its recipes, and today's libraries."""
    for folder, source in {"docs": tree, "recipes": tree, "libs": ROOT, "ladle": ROOT, "tests": ROOT}.items():
        shutil.copytree(source / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "tests" / name).write_text((tree / "tests" / name).read_text().replace("libs.cli", "ladle"))
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", f"tests/{name}"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr

import shutil
import subprocess
import sys

import pytest

from ladle.commands import main
from ladle.recipes import find_recipe
from tests.launch import ROOT

RECIPES = ("pretrain_gpt", "sft_llama_fsdp", "esft_deepseek_moe", "picotron_tp")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "")  # `run` adds to it.


def files_of(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_list_shows_each_recipe_with_its_presets_and_scripts(capsys):
    main(["list"])
    entries = {entry.split()[0]: " ".join(entry.split()) for entry in capsys.readouterr().out.split("\n\n")}
    for name in RECIPES:
        presets = sorted(file.stem for file in (ROOT / "recipes" / name / "configs").glob("*.yaml"))
        assert f"presets: {', '.join(presets)} scripts: train" in entries[name]
    assert entries["pretrain_gpt"].endswith("scripts: train, evaluate, export, inspect_data, prepare, sample")


def test_a_folder_under_recipes_is_found_by_name_even_while_it_does_not_parse(tmp_path, capsys):
    shutil.copytree(ROOT / "recipes/pretrain_gpt", "recipes/mine")
    (tmp_path / "recipes/mine/train.py").write_text("def (")
    assert find_recipe("mine").folder.resolve() == tmp_path / "recipes/mine"
    main(["list"])
    assert "mine" in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("name", RECIPES)
def test_new_copies_every_file_and_the_copy_wins_over_its_namesake(tmp_path, name):
    main(["new", name, "--template", name])
    original = {file: content for file, content in files_of(ROOT / "recipes" / name).items() if file.suffix != ".md"}
    assert files_of(tmp_path / name).items() >= original.items()
    assert find_recipe(name).folder.resolve() == tmp_path / name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "Name a recipe"),
        (["run", "--seed", "1"], "Name a recipe"),
        (["run", "pretrain"], "Did you mean pretrain_gpt?"),
        (["run", ""], "neither a recipe nor a folder"),
        (["run", "taken"], "taken has no train.py"),
        (["run", "pretrain_gpt", "smaple"], "Did you mean sample?"),
        (["run", "pretrain_gpt", "model"], 'has no script "model"'),
        (["run", "pretrain_gpt", "--nproc", "0"], '--nproc "0"'),
        (["run", "pretrain_gpt", "--nproc"], "--nproc: expected one argument"),
        (["new", ""], "is empty"),
        (["new", "s3://bucket/mine"], "is a URL"),
        (["report", "taken", "--output", "s3://bucket/page.html"], "is a URL"),
        (["list", "--all"], "unrecognized arguments: --all"),
        (["run", "pretrain_gpt", "export", "--nproc", "2"], "export.py runs on one process"),
        (["new", "taken"], "already exists"),
        (["new", "taken/notes.txt"], "already exists"),
        (["new", "taken/notes.txt/mine"], "Not a directory"),
        (["new", "mine", "--template", "sft"], "Did you mean sft_llama_fsdp?"),
        (["report"], "RUN_DIR"),
        (["report", "missing"], "missing is not a folder"),
        (["report", "taken"], "taken has no run.yaml"),
        (["report", "taken", "--output", "taken/notes.txt"], "should end in .html"),
        (["doctor", "--device", "tpu"], '--device "tpu"'),
        (["train"], "invalid choice"),
    ],
)
def test_a_fault_is_one_line_and_status_2_and_changes_nothing(tmp_path, capsys, words, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").write_text("mine")
    before = files_of(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(words)
    output = capsys.readouterr()
    assert stop.value.code == 2 and output.out == "" and output.err.count("\n") == 1 and message in output.err
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("words", [[], ["--help"], ["run", "--help"], ["report", "-h"]])
def test_help_goes_to_standard_output(capsys, words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 0 and capsys.readouterr().out.startswith("usage: ladle")


def test_the_command_itself_does_not_import_torch():
    code = "import sys; from ladle.commands import main; main(['list']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0

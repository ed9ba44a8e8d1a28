"""`ladle new`, and a `libs` folder of the user's own under `ladle run`."""

import os
import re
import subprocess
import sys

import pytest

from ladle.commands import main
from ladle.copied_docs import adapt_readme
from tests.launch import ROOT, Result
from tests.test_docs import broken_links

RECIPES = sorted(file.parent.name for file in ROOT.glob("recipes/*/train.py"))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_has_working_links_after_it_is_moved_and_its_commands_run_the_copy(recipe, tmp_path):
    main(["new", str(tmp_path / "a/b/first"), "--template", recipe])
    copy = (tmp_path / "a/b/first").rename(tmp_path / "moved")
    assert not {page.name: links for page in copy.rglob("*.md") if (links := broken_links(page))}
    readme = (copy / "README.md").read_text("utf-8")
    assert not re.findall(rf"ladle run {recipe}\b.*|make run.*|recipes/{recipe}/.*|\.\./\.\./.*", readme)


def test_links_lead_to_copied_pages_and_other_files_are_named(tmp_path):
    guide = "[back](../recipes/r/README.md#top) ![plot](a.png) [source](../libs/x.py)\n```\nf[0](x)\n```\n"
    write(tmp_path, {"docs/guide.md": guide, "docs/a.png": "picture", "docs/unlinked.md": ""})
    write(tmp_path, {"copy/README.md": "[guide](../../docs/guide.md#start) [loop](train.py) [web](https://a.b/c)"})
    adapt_readme("r", tmp_path / "docs", tmp_path / "copy")
    readme = (tmp_path / "copy/README.md").read_text()
    assert readme.endswith("[guide](docs/guide.md#start) [loop](train.py) [web](https://a.b/c)")
    assert sorted(os.listdir(tmp_path / "copy/docs")) == ["a.png", "guide.md"]
    assert (tmp_path / "copy/docs/guide.md").read_text() == (
        "[back](../README.md#top) ![plot](a.png) source (Ladle's `libs/x.py`)\n```\nf[0](x)\n```\n"
    )


def test_commands_for_the_original_recipe_become_commands_for_the_copy(tmp_path):
    commands = {
        "ladle run r export --checkpoint x": "ladle run . export --checkpoint x",
        "ladle run rival": "ladle run rival",
        "sbatch docs/train.sbatch recipes/r/train.py runs/a": "sbatch train.sbatch train.py runs/a",
    }
    write(tmp_path, {"README.md": "\n".join(commands)})
    adapt_readme("r", tmp_path / "docs", tmp_path)
    assert (tmp_path / "README.md").read_text().splitlines()[2:] == list(commands.values())


def test_a_copy_beside_the_original_needs_no_docs_of_its_own(tmp_path):
    write(tmp_path, {"docs/guide.md": "", "recipes/mine/README.md": "[guide](../../docs/guide.md)"})
    adapt_readme("r", tmp_path / "docs", tmp_path / "recipes/mine")
    assert os.listdir(tmp_path / "recipes/mine") == ["README.md"]
    assert not broken_links(tmp_path / "recipes/mine/README.md")


def test_the_slurm_script_of_a_copy_starts_that_copy_with_this_python(tmp_path, monkeypatch):
    copy, python = tmp_path / "my $(copy)\nof it", tmp_path / "an 'odd' $folder}/python"
    stand_ins = {"bin/scontrol": "#!/bin/sh\necho node", "bin/srun": '#!/bin/sh\nshift 2; exec "$@"'}
    write(tmp_path, stand_ins | {python: '#!/bin/sh\necho "started $*"'})
    monkeypatch.setattr(sys, "executable", str(python))
    main(["new", str(copy)])
    script = (copy / "train.sbatch").read_text()
    assert "#SBATCH --job-name=my___copy__of_it\n" in script and "#   sbatch --nodes 4 train.sbatch train.py " in script

    names = ("JOB_NODELIST", "JOB_ID", "NTASKS", "NTASKS_PER_NODE", "CPUS_PER_TASK", "PROCID", "LOCALID")
    env = {f"SLURM_{name}": "1" for name in names} | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "train.sbatch", "train.py", "run"], cwd=copy, env=env, text=True)
    assert output.startswith("started train.py --output_dir run\n")


def run_mine(folder, files):
    script = "import libs.errors\nfrom libs.mine import WORD\nprint(WORD)"
    write(folder, {"recipes/mine/train.py": script} | files)
    command = [sys.executable, "-P", "-m", "ladle", "run", "mine"]  # -P: like `ladle`, leave . off the path.
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": ROOT}, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize("place", ["libs", "recipes/mine/libs"])
def test_a_script_imports_the_users_own_libs_beside_ladles(place, tmp_path):
    result = run_mine(tmp_path, {f"{place}/mine.py": "WORD = 'found'"}).ok()
    assert (result.stdout, result.stderr) == ("found\n", "Loading PyTorch...\n")


@pytest.mark.parametrize(("file", "advice"), [("__init__.py", "Delete that file"), ("data.py", "Rename yours")])
def test_a_libs_folder_that_would_hide_ladles_is_explained(file, advice, tmp_path):
    assert advice in run_mine(tmp_path / "beside", {f"recipes/mine/libs/{file}": ""}).refusal()
    unrelated = {f"libs/{file}": "", "recipes/mine/train.py": "import libs.errors"}
    assert advice in run_mine(tmp_path / "above", unrelated).ok().stderr

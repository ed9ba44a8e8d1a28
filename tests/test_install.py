"""Ladle installed into a new environment and used outside the checkout.

The environment borrows this one's other packages, so nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.launch import ROOT, Result, read_metrics
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

RECIPES = sorted(file.parent.name for file in ROOT.glob("recipes/*/train.py"))
SHORT = ("--train_steps", 2, "--seq_len", 64, "--global_batch_size", 2, "--device", "cpu", "--dtype", "float32")


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def files_of(folder):
    return {file.relative_to(folder) for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc"}


class Installation:
    def __init__(self, folder, requirement):
        self.folder, self.bin = folder, folder / "env/bin"
        venv.create(folder / "env", symlinks=True)
        self.packages = next(folder.glob("env/lib/python*/site-packages"))
        # A folder that a .pth file adds has its own .pth files ignored, so the editable checkout stays out of reach.
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
        call(self.bin / "python", "-m", "pip", "install", *offline, requirement, cwd=folder).ok()

    def ladle(self, *words):
        return call(self.bin / "ladle", *words, cwd=self.folder)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the work tree as it is now."""
    clone = tmp_path_factory.mktemp("clone")
    for name in call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).ok().stdout.split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, clone / name)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Everything"]):
        call("git", *words, cwd=clone).ok()
    return clone


@pytest.fixture(scope="module")
def from_wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone, cwd=folder).ok()  # By the sdist.
    return Installation(folder, next(folder.glob("*.whl")))


@pytest.fixture(scope="module")
def from_git(clone, tmp_path_factory):
    # pip 23, which comes with Python 3.11, refuses a URL with no host.
    url = clone.as_uri().replace("file://", "file://localhost", 1)
    return Installation(tmp_path_factory.mktemp("git"), f"ladle @ git+{url}")


@pytest.mark.parametrize("kind", ["from_wheel", "from_git"])
def test_every_file_of_the_libraries_and_the_recipes_is_installed(kind, clone, request):
    installed = request.getfixturevalue(kind)
    assert files_of(installed.packages / "libs") == files_of(clone / "libs") >= {Path("py.typed")}
    assert files_of(installed.packages / "ladle_recipes") == files_of(clone / "recipes")
    assert set(RECIPES) <= set(installed.ladle("list").ok().stdout.splitlines())
    used = call(installed.bin / "python", "-c", "import libs; print(libs.__file__)", cwd=installed.folder).ok()
    assert Path(used.stdout.strip()).is_relative_to(installed.packages)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_trains_from_a_wheel(from_wheel, recipe, tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text("".join(f'{{"prompt": "{n} + 1?", "completion": "{n + 1}"}}\n' for n in range(40)))
    flags = ["--eval_iters", 1]
    if recipe == "sft_llama_fsdp":
        flags += ["--base_model", save_tiny_model(tmp_path / "base"), "--data_path", chats, "--preview_tokens", 0]
    if recipe == "esft_deepseek_moe":
        flags += ["--base_model_path", save_tiny_model(tmp_path / "base", "mixtral"), "--train_dataset", chats]
    from_wheel.ladle("run", recipe, *SHORT, *flags, "--output_dir", tmp_path / "run").ok()
    assert len(read_metrics(tmp_path / "run")) == 2 and (tmp_path / "run/finished").exists()


def test_a_git_install_copies_a_recipe_trains_it_on_two_ranks_and_reports(from_git):
    from_git.ladle("new", "mine", "--template", "pretrain_gpt").ok()
    from_git.ladle("run", "mine", "--nproc", 2, "--config", "modern", "--depth", 1, "--eval_iters", 1, *SHORT).ok()
    (run,) = from_git.folder.glob("runs/mine-*")
    from_git.ladle("report", run).ok()
    assert len(read_metrics(run)) == 2 and run.name in (from_git.folder / "report.html").read_text()


def test_an_editable_install_runs_the_checkouts_recipes_from_anywhere(clone, tmp_path):
    checkout = shutil.copytree(clone, tmp_path / "checkout", ignore=shutil.ignore_patterns(".git"))
    installed = Installation(tmp_path, f"--editable={checkout}")
    (checkout / "recipes/later").mkdir()
    (checkout / "recipes/later/train.py").write_text("import libs; print(libs.__file__)")
    assert installed.ladle("run", "later").ok().stdout == f"{checkout}/libs/__init__.py\n"


def test_make_run_finds_a_plain_copy(clone, tmp_path):
    checkout = shutil.copytree(clone, tmp_path / "checkout", ignore=shutil.ignore_patterns(".git"))
    call("cp", "-r", "recipes/pretrain_gpt", "recipes/mine", cwd=checkout).ok()
    arguments = " ".join(map(str, (*SHORT, "--eval_iters", 1)))
    in_this_environment = (f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.base", "PYTHON=false")
    call("make", "run", *in_this_environment, "RECIPE=mine", f"ARGS={arguments}", cwd=checkout).ok()
    (run,) = checkout.glob("runs/mine-*")
    assert (run / "finished").exists()

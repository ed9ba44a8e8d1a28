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
from tests.test_docs import broken_links
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

WHERE_IS_LADLE = "import libs.errors; print(libs.errors.__file__)"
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
    """A repository of the work tree as it is now, with one more library."""
    clone = tmp_path_factory.mktemp("clone")
    for name in call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).ok().stdout.split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, clone / name)
    (clone / "libs/later").mkdir()  # A library that pyproject.toml has never heard of.
    (clone / "libs/later/__init__.py").write_text("def double(number: int) -> int:\n    return 2 * number\n")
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


@pytest.fixture(scope="module")
def editable(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("editable")
    shutil.copytree(clone, folder / "checkout", ignore=shutil.ignore_patterns(".git"))
    return Installation(folder, f"--editable={folder / 'checkout'}")


@pytest.mark.parametrize("kind", ["from_wheel", "from_git"])
def test_every_file_of_the_libraries_and_the_recipes_is_installed(kind, clone, request):
    installed = request.getfixturevalue(kind)
    assert files_of(installed.packages / "libs") == files_of(clone / "libs") >= {Path("py.typed")}
    assert files_of(installed.packages / "ladle") == files_of(clone / "ladle")
    assert files_of(installed.packages / "ladle_recipes") == files_of(clone / "recipes")
    assert files_of(installed.packages / "ladle_docs") == files_of(clone / "docs")
    assert set(RECIPES) <= set(installed.ladle("list").ok().stdout.splitlines())
    used = call(installed.bin / "python", "-c", WHERE_IS_LADLE, cwd=installed.folder).ok()
    assert Path(used.stdout.strip()).is_relative_to(installed.packages)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_trains_from_a_wheel(from_wheel, recipe, tmp_path):
    chats = tmp_path / "chats.jsonl"
    answers = '"chosen": "{}", "rejected": "0"' if recipe in ("dpo", "reward_model") else '"completion": "{}"'
    chats.write_text("".join(f'{{"prompt": "{n} + 1?", {answers.format(n + 1)}}}\n' for n in range(40)))
    flags = ["--eval_iters", 1]
    own = {
        "sft_llama_fsdp": ["--preview_tokens", 0],
        "dpo": [],
        "reward_model": [],
        "distill": ["--teacher_model", save_tiny_model(tmp_path / "teacher", seed=1), "--max_new_tokens", 4],
        "grpo": ["--reward", "last_number", "--max_new_tokens", 4],
    }
    if recipe in own:
        flags += ["--base_model", save_tiny_model(tmp_path / "base"), "--data_path", chats, *own[recipe]]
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


@pytest.mark.parametrize("kind", ["from_wheel", "editable"])
def test_an_installation_trains_and_loads_from_python(kind, request, tmp_path):
    flags = "train_steps=2, seq_len=64, eval_iters=1, sample_tokens=0, device='cpu'"
    code = f"import ladle; run = ladle.train('pretrain_gpt', {flags}); ladle.rewards.exact; "
    code += "print(run.finished, len(ladle.load(run.folder).generate(['def', 'if'], max_new_tokens=2)))"
    assert call(request.getfixturevalue(kind).bin / "python", "-c", code, cwd=tmp_path).ok().stdout == "True 2\n"


def test_an_editable_install_runs_the_checkouts_recipes_from_anywhere(editable):
    checkout = editable.folder / "checkout"
    (checkout / "recipes/later").mkdir()
    (checkout / "recipes/later/train.py").write_text(WHERE_IS_LADLE)
    assert editable.ladle("run", "later").ok().stdout == f"{checkout}/libs/errors.py\n"


@pytest.mark.parametrize("kind", ["from_wheel", "editable"])
def test_a_users_own_libs_folder_imports_beside_ladles(kind, request, tmp_path):
    installed = request.getfixturevalue(kind)
    script = "from libs.mine import NUMBER; from libs.later import double; print(double(NUMBER))"
    files = {"libs/mine.py": "NUMBER = 1", "recipes/shared/train.py": script}
    files |= {"alone/libs/mine.py": "NUMBER = 2", "alone/train.py": script}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    python, ladle = installed.bin / "python", installed.bin / "ladle"
    assert call(python, "-c", script, cwd=tmp_path).ok().stdout == "2\n"
    assert call(ladle, "run", "shared", cwd=tmp_path).ok().stdout == "2\n"
    assert call(python, "alone/train.py", cwd=tmp_path).ok().stdout == "4\n"
    assert call(ladle, "run", "alone", cwd=tmp_path).ok().stdout == "4\n"


def test_a_type_checker_reads_the_annotations_of_a_wheel(from_wheel, tmp_path):
    (tmp_path / "use.py").write_text("from libs.later import double\ndouble('text')\n")
    checked = call(
        sys.executable, "-m", "mypy", "--python-executable", from_wheel.bin / "python", "use.py", cwd=tmp_path
    )
    assert 'expected "int"' in checked.stdout and "Found 1 error" in checked.stdout


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_from_a_wheel_has_working_links_and_a_slurm_script(from_wheel, recipe, tmp_path):
    from_wheel.ladle("new", tmp_path, "--template", recipe).ok()
    assert (tmp_path / "README.md").is_file() and not any(map(broken_links, tmp_path.rglob("*.md")))
    assert str(from_wheel.bin / "python") in (tmp_path / "train.sbatch").read_text()


def test_make_run_finds_a_plain_copy(clone, tmp_path):
    checkout = shutil.copytree(clone, tmp_path / "checkout", ignore=shutil.ignore_patterns(".git"))
    call("cp", "-r", "recipes/pretrain_gpt", "recipes/mine", cwd=checkout).ok()
    arguments = " ".join(map(str, (*SHORT, "--eval_iters", 1)))
    in_this_environment = (f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.base", "PYTHON=false")
    call("make", "run", *in_this_environment, "RECIPE=mine", f"ARGS={arguments}", cwd=checkout).ok()
    (run,) = checkout.glob("runs/mine-*")
    assert (run / "finished").exists()


def test_doctor_compares_ranks_with_one_process_from_a_wheel(from_wheel):
    result = from_wheel.ladle("doctor", "--distributed", "--device", "cpu", "--layouts", "full_shard")
    assert "1 passed, 0 failed" in result.ok().stdout

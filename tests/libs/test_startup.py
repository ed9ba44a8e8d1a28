"""Every command and every train.py prints a line before it imports torch."""

import os
import subprocess
import sys

import pytest

from tests.launch import ROOT

COMMANDS = ["chat", "generate", "serve", "export", "doctor", "report x", "run pretrain_gpt evaluate"]
SCRIPTS = sorted(str(file.relative_to(ROOT)) for file in ROOT.glob("recipes/*/train.py"))


def output_until_torch(words, folder, **variables):
    """A stand-in for torch ends the process when it is imported."""
    (folder / "torch.py").write_text("import os; os._exit(42)")
    env = {name: value for name, value in os.environ.items() if name != "LADLE_STARTED"} | variables
    env["PYTHONPATH"] = os.pathsep.join([str(folder), str(ROOT)])
    done = subprocess.run([sys.executable, *words.split()], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 42, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("words", [*(f"-m ladle {command}" for command in [*COMMANDS, "run dpo"]), *SCRIPTS])
def test_one_line_is_printed_before_torch_is_imported(words, tmp_path):
    assert output_until_torch(words, tmp_path) == "Loading PyTorch...\n"


def test_help_and_other_ranks_print_no_such_line(tmp_path):
    assert output_until_torch("recipes/dpo/train.py --help", tmp_path) == ""
    assert output_until_torch("recipes/dpo/train.py", tmp_path, RANK="1") == ""

"""Runs as each release stored them: run.yaml, a checkpoint and the final model. Never regenerate these samples.

run-v1 is from the first release. run-v2 adds checksums, in version 2 of checkpoint.json and in `finished`. run-v3 is a
branch of a mix, with cursors in version 3 of checkpoint.json, and its starting point in run.yaml.
"""

import shutil
from pathlib import Path

import pytest

from ladle.verify import verify_paths
from libs.training import open_checkpoint
from tests.launch import read_metrics, run_script

SAMPLE = Path(__file__).parent / "run-v1"
WITH_CHECKSUMS = Path(__file__).parent / "run-v2"
WITH_CURSORS = Path(__file__).parent / "run-v3"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "copy")


def train(folder, *flags):
    return run_script("recipes/pretrain_gpt/train.py", "--config", "run/run.yaml", *flags, cwd=folder)


def evaluate(folder):
    return run_script("recipes/pretrain_gpt/evaluate.py", "--checkpoint", "run", "--dev_path", "text.txt", cwd=folder)


def test_a_version_1_run_continues_from_its_checkpoint_to_the_same_end(copy):
    (copy / "run/finished").unlink()
    assert "after step 2" in train(copy).ok().stderr
    for key in ("loss", "grad_norm", "eval_loss"):
        assert read_metrics(copy / "run", key) == pytest.approx(read_metrics(SAMPLE / "run", key), rel=1e-5)


def test_a_version_2_checkpoint_is_verified_and_continues_to_the_same_end(tmp_path):
    copy = shutil.copytree(WITH_CHECKSUMS, tmp_path / "copy")
    assert verify_paths([copy / "run"]) and open_checkpoint(copy / "run").checksums
    (copy / "run/finished").unlink()
    assert "after step 2" in train(copy).ok().stderr
    for key in ("step", "loss", "grad_norm", "eval_loss"):
        assert read_metrics(copy / "run", key) == pytest.approx(read_metrics(WITH_CHECKSUMS / "run", key), rel=1e-5)


@pytest.mark.parametrize("flags", [[], ["--init_from", "run/checkpoints/step-4", "--output_dir", "branch"]])
def test_a_version_3_checkpoint_and_a_branch_from_its_cursors_come_to_the_same_end(tmp_path, flags):
    copy = shutil.copytree(WITH_CURSORS, tmp_path / "copy")
    (copy / "run/finished").unlink()
    assert "after step 4" in train(copy, *flags).ok().stderr
    for key in ("loss", "lr", "epochs/text", "eval_loss"):
        found = read_metrics(copy / ("branch" if flags else "run"), key)[-2:]
        assert found == pytest.approx(read_metrics(WITH_CURSORS / "run", key)[-2:], rel=1e-5)


def test_a_version_1_run_can_be_continued_with_patience(copy):
    (copy / "run/finished").unlink()
    assert "weights of step" in train(copy, "--patience", 1, "--eval_interval", 1).ok().stderr


def test_a_version_1_model_gives_its_loss(copy):
    assert evaluate(copy).json()["loss"] == pytest.approx(read_metrics(SAMPLE / "run", "eval_loss")[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "command"), [("run.yaml", train), ("checkpoints/step-2/checkpoint.json", train), ("gpt.json", evaluate)]
)
def test_a_newer_version_is_refused_by_name(copy, name, command):
    (copy / "run/finished").unlink()
    file = copy / "run" / name
    file.write_text(file.read_text().replace('version": 1', 'version": 7').replace("version: 1", "version: 7"))
    assert "format version 7" in command(copy).refusal()

"""A run as the first release stored it: run.yaml, a checkpoint and the final model. Never regenerate it."""

import shutil
from pathlib import Path

import pytest

from tests.launch import read_metrics, run_script

SAMPLE = Path(__file__).parent / "run-v1"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "copy")


def train(folder):
    return run_script("recipes/pretrain_gpt/train.py", "--config", "run/run.yaml", cwd=folder)


def evaluate(folder):
    return run_script("recipes/pretrain_gpt/evaluate.py", "--checkpoint", "run", "--dev_path", "text.txt", cwd=folder)


def test_a_version_1_run_continues_from_its_checkpoint_to_the_same_end(copy):
    (copy / "run/finished").unlink()
    assert "after step 2" in train(copy).ok().stderr
    for key in ("loss", "grad_norm", "eval_loss"):
        assert read_metrics(copy / "run", key) == pytest.approx(read_metrics(SAMPLE / "run", key), rel=1e-5)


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

"""What a run starts from, and what it says about it."""

import importlib.util
import logging
import sys

import pytest

from libs.errors import UserError
from libs.training import TrainSettings
from libs.training.flags.parsing import parse_flags
from libs.training.run.kind import OtherRecipeError, require_kind
from tests.damage import flip_byte
from tests.launch import read_metrics
from tests.libs.training.run.toy import exported_step, train


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("libs"), "propagate", True)
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


@pytest.mark.parametrize("name", ["__0_0.distcp", "checkpoint.json"])
def test_a_run_continues_from_the_checkpoint_before_a_damaged_one_and_says_so(tmp_path, warnings, name):
    flags, trained = {"train_steps": 5, "save_interval": 1}, []
    train(tmp_path, **flags, stop_after_steps=3)
    flip_byte(tmp_path / "checkpoints/step-3" / name)
    train(tmp_path, **flags, during=lambda run, step: trained.append(step))
    assert trained == [3, 4, 5] and exported_step(tmp_path) == 5 and len(read_metrics(tmp_path)) == 5
    assert "step-3 is damaged" in warnings()


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/first", "step-100"])
def test_a_run_whose_folder_is_named_like_a_part_of_a_run_continues_and_has_its_kind(tmp_path, name):
    folder, trained = tmp_path / name, []
    train(folder, stop_after_steps=2)
    train(folder, during=lambda run, step: trained.append(step))
    assert trained == [3] and exported_step(folder) == 3
    for path in (folder, folder / "checkpoints", folder / "checkpoints/step-3"):
        with pytest.raises(OtherRecipeError):
            require_kind(path, "sft")


def test_a_run_whose_checkpoints_are_all_damaged_is_refused_untouched(tmp_path):
    train(tmp_path / "run", stop_after_steps=2)
    flip_byte(tmp_path / "run/checkpoints/step-2/__0_0.distcp")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder, flags in (("run", {}), ("next", {"init_from": str(tmp_path / "run")})):
        with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
            train(tmp_path / folder, **flags)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_resuming_names_the_recipes_files_that_have_changed(tmp_path, warnings, monkeypatch):
    recipe = tmp_path / "recipe"
    (recipe / "layers").mkdir(parents=True)
    for name in ("model.py", "same.py", "old.py", "layers/mlp.py"):
        (recipe / name).write_text("width = 1")
    (recipe / "config.py").write_text("from libs.training import TrainSettings\nclass Settings(TrainSettings): pass")
    for name, file in (("toy_mlp", "layers/mlp.py"), ("toy_config", "config.py")):
        spec = importlib.util.spec_from_file_location(name, recipe / file)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
    for step in (1, 2):
        train(tmp_path / "run", kind=sys.modules["toy_config"].Settings, stop_after_steps=step)
    assert not warnings()

    for name in ("model.py", "layers/mlp.py"):
        (recipe / name).write_text("width = 2")
    (recipe / "old.py").rename(recipe / "new.py")
    train(tmp_path / "run", kind=sys.modules["toy_config"].Settings)
    assert "step 2 was saved: layers/mlp.py, model.py, new.py (new), old.py (removed)." in warnings()


def test_a_warm_up_longer_than_the_run_gets_a_warning(tmp_path, warnings):
    train(tmp_path / "fits", warmup_steps=3)
    assert not warnings()
    train(tmp_path / "long", warmup_steps=4)
    assert "warm-up of 4 steps is longer than the run's 3" in warnings()


@pytest.mark.parametrize(
    "flags",
    [
        *("--seq_len 1e12", "--global_batch_size 1e12", "--micro_batch_size 1e12", "--train_steps 1e15"),
        *("--num_epochs 1e300", "--gradient_accumulation_steps 1e6 --micro_batch_size 1e6"),
    ],
)
def test_an_absurd_size_is_refused_with_the_flags(flags):
    with pytest.raises(UserError, match=f"{flags.split()[0]} .*too large"):
        parse_flags(TrainSettings, flags.split())


def test_resuming_names_a_changed_file_of_the_users(tmp_path, warnings):
    reward = tmp_path / "rewards.py"
    reward.write_text("score = 1")
    train(tmp_path / "run", stop_after_steps=1)  # As a checkpoint of a release, which does not list such files.
    train(tmp_path / "run", code=[reward], stop_after_steps=2)
    assert not warnings()
    reward.write_text("score = 2")
    train(tmp_path / "run", code=[reward])
    assert "step 2 was saved: rewards.py." in warnings()


def test_a_branch_refuses_to_stop_after_a_step_that_it_starts_behind(tmp_path):
    train(tmp_path / "run")
    flags = {"init_from": tmp_path / "run", "train_steps": 9, "stop_after_steps": 3}
    with pytest.raises(UserError, match="is at step 3, and this run ends at step 3"):
        train(tmp_path / "branch", **flags)
    train(tmp_path / "branch", **flags, init_mode="weights")
    assert read_metrics(tmp_path / "branch", "step") == [1, 2, 3]

"""--patience, the best checkpoint, and the evaluation before step 1."""

import math

import pytest

from libs.errors import UserError
from libs.training import TrainSettings, open_checkpoint
from libs.training.checkpoints.checkpoint import list_checkpoints
from libs.training.flags.parsing import parse_flags
from tests.damage import flip_byte
from tests.launch import read_metrics
from tests.libs.training.run.toy import exported_step, fail_at, train

# By step, from 0. Step 4 is the best until step 8, which a patience of 3 never reaches. A tie is no improvement.
LOSSES = [9, 5, 4, 4.5, 3, 3, 6, 3.5, 1, 2]


@pytest.mark.parametrize("before", [False, True])
def test_patience_stops_the_run_and_exports_the_best_step_whatever_the_save_interval(tmp_path, before):
    train(tmp_path, LOSSES, patience=3, save_interval=0, keep_checkpoints=1, before=before)
    assert len(read_metrics(tmp_path)) == 7 and exported_step(tmp_path) == 4
    assert open_checkpoint(tmp_path).step == list_checkpoints(tmp_path)[-1].step == 4
    assert open_checkpoint(tmp_path / "checkpoints/step-7").weights()["weight"] == 7


def test_a_run_that_reaches_its_last_step_also_exports_the_best(tmp_path):
    train(tmp_path, LOSSES, patience=4)
    assert len(read_metrics(tmp_path)) == 9 and exported_step(tmp_path) == 8


def test_a_loss_that_is_not_finite_is_no_improvement(tmp_path):
    train(tmp_path, [9, 5, math.nan, math.inf, 1], patience=2)
    assert len(read_metrics(tmp_path)) == 3 and exported_step(tmp_path) == 1


@pytest.mark.parametrize("step", [3, 4, 6, 7])
@pytest.mark.parametrize("crash", [False, True])
def test_patience_gives_the_same_result_after_a_stop_or_a_crash(tmp_path, step, crash):
    if crash:
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, LOSSES, patience=3, during=fail_at(step, ZeroDivisionError()))
    else:
        train(tmp_path, LOSSES, patience=3, stop_after_steps=step)
    train(tmp_path, LOSSES, patience=3)
    assert read_metrics(tmp_path, "eval_loss") == LOSSES[:8] and exported_step(tmp_path) == 4


def test_patience_that_is_turned_on_later_counts_from_then(tmp_path):
    train(tmp_path, [9, 5, 4, 6, 7, 8, 9, 9], save_interval=2, stop_after_steps=4)
    train(tmp_path, [9, 5, 4, 6, 7, 8, 9, 9], save_interval=2, patience=2)
    assert len(read_metrics(tmp_path)) == 6 and exported_step(tmp_path) == 2


@pytest.mark.parametrize("before", [False, True])
def test_losses_on_different_validation_data_are_never_compared(tmp_path, before):
    train(tmp_path, [9, 1, 2, 0, 0, 0, 0, 0, 0], patience=2, stop_after_steps=2, before=before)
    train(tmp_path, [0, 0, 0, 50, 40, 60, 70, 80, 90], patience=2, before=before)
    assert len(read_metrics(tmp_path)) == 6 and exported_step(tmp_path) == 4


def test_a_damaged_best_checkpoint_is_not_exported(tmp_path):
    def damage(run, step):
        if step == 7:
            flip_byte(tmp_path / "checkpoints/step-4/__0_0.distcp")

    train(tmp_path, LOSSES, patience=3, keep_checkpoints=9, during=damage)
    assert exported_step(tmp_path) == 7  # The best of the saved steps 1, 2 and 7.


@pytest.mark.parametrize("before", [False, True])
def test_patience_is_refused_without_validation_data_or_an_interval(tmp_path, before):
    with pytest.raises(UserError, match="needs --eval_interval"):
        parse_flags(TrainSettings, ["--patience", "2"])
    with pytest.raises(UserError, match="needs validation data"):
        train(tmp_path, patience=1, eval_interval=1, before=before)
    assert len(read_metrics(tmp_path)) == (
        not before
    )  # Without that call, a recipe shows that it has none only by not evaluating.


def test_step_0_is_logged_exactly_once_through_a_crash_before_any_checkpoint_and_a_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt):  # Unlike an error, this saves nothing.
        train(tmp_path, LOSSES, during=fail_at(1, KeyboardInterrupt()))
    train(tmp_path, LOSSES, stop_after_steps=2)
    train(tmp_path, LOSSES)
    assert read_metrics(tmp_path, "eval_loss") == LOSSES and read_metrics(tmp_path, "step")[:2] == [0, 1]


def test_a_run_that_has_only_logged_step_0_may_start_again_with_other_settings(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("libs.training.TorchEngine.update", lambda engine: 1 / 0)
        train(tmp_path, LOSSES)
    assert read_metrics(tmp_path, "step") == [0]
    train(tmp_path, [7, 6], seed=1)
    assert read_metrics(tmp_path, "eval_loss") == [7, 6]

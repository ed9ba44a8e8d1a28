"""--skip_steps, --keep_every and spikes. The toy's weight is the number of updates that it has had."""

import json

import numpy as np
import pytest

from libs.errors import UserError
from libs.training import TrainSettings
from libs.training.flags.parsing import parse_flags
from libs.training.run.logs.spikes import Spikes
from tests.launch import read_metrics
from tests.libs.training.run.toy import exported_step, train


def saved(folder):
    return {path.name for path in (folder / "checkpoints").iterdir()}


def test_skip_steps_goes_back_in_the_same_folder_once_and_deletes_nothing(tmp_path):
    flags = {"train_steps": 9, "save_interval": 2, "keep_checkpoints": 1}
    train(tmp_path, **flags, keep_every=2, stop_after_steps=7)
    train(tmp_path, **flags, skip_steps="4-5", stop_after_steps=7)
    train(tmp_path, **flags, skip_steps=8)
    assert read_metrics(tmp_path, "step") == [1, 2, 3, 6, 7, 9] and exported_step(tmp_path) == 6
    assert saved(tmp_path) == {"step-2", "step-9", *(f"step-{step}.rolled_back" for step in (4, 6, 7))}
    assert read_metrics(tmp_path / "checkpoints/step-7.rolled_back", "step") == [*range(1, 8)]
    with pytest.raises(UserError, match="is finished, so --skip_steps"):
        train(tmp_path, **flags, skip_steps="3")


def test_going_back_removes_the_samples_of_the_skipped_steps(tmp_path):
    def sample(run, step):
        run.log_completions(step, [{"prompt": "", "completions": [], "rewards": []}])

    train(tmp_path, train_steps=6, keep_every=2, during=sample, stop_after_steps=5)
    train(tmp_path, train_steps=6, skip_steps="3-4", during=sample)
    rows = map(json.loads, (tmp_path / "completions.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows] == [1, 2, 5, 6]


def test_what_is_due_at_a_skipped_step_is_done_after_the_next(tmp_path):
    train(tmp_path, [9, 8, 7, 6, 5, 4], skip_steps="2", eval_interval=2, keep_every=2, keep_checkpoints=1)
    assert read_metrics(tmp_path, "eval_loss") == [9, 7, 6, 5] and saved(tmp_path) == {"step-3", "step-4", "step-5"}


@pytest.mark.parametrize("skipped", [3, 5])
def test_the_profile_covers_steps_that_are_trained(tmp_path, skipped):
    train(tmp_path, train_steps=6, profile=True, skip_steps=skipped)
    assert (tmp_path / "profile/trace.json").exists()


def test_a_stop_at_a_step_that_the_run_remembers_as_skipped_is_refused(tmp_path):
    train(tmp_path, [9, 8, 7, 6, 5, 4], skip_steps="3-4", stop_after_steps=2)
    with pytest.raises(UserError, match=r"--stop_after_steps: .* skips the steps 3-4"):
        train(tmp_path, [9, 8, 7, 6, 5, 4], stop_after_steps=4)


def test_skip_steps_that_no_checkpoint_precedes_are_refused_untouched(tmp_path):
    train(tmp_path / "run", stop_after_steps=2)
    with pytest.raises(UserError, match="no checkpoint from before step 1"):
        train(tmp_path / "run", skip_steps="1")
    with pytest.raises(UserError, match="was trained on step 1"):
        train(tmp_path / "branch", init_from=tmp_path / "run", skip_steps="1")
    with pytest.raises(UserError, match="before the run's last step"):
        train(tmp_path / "run", skip_steps="3")
    train(tmp_path / "run")
    assert exported_step(tmp_path / "run") == 3


@pytest.mark.parametrize("text", ["0", "5-3", "a", "1,,2", "1-999999999999", "3 --stop_after_steps 3"])
def test_bad_skip_steps_are_refused(text):
    with pytest.raises(UserError, match="--skip_steps"):
        parse_flags(TrainSettings, ["--skip_steps", *text.split()])


def test_a_spike_is_pointed_out_once_and_noise_is_not():
    losses = 3 + 5 / np.arange(1, 2001) ** 0.5 + np.random.default_rng(0).normal(0, 0.15, 2000)
    losses[999:1004] += 2
    spikes = Spikes({})
    for step, loss in enumerate(losses.tolist(), 1):
        spikes = Spikes(spikes.state()) if step == 995 else spikes
        spikes.add(step, loss)
    assert spikes.state()["spikes"] == [1000]

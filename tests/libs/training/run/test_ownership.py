"""A run never overwrites or adds to what it did not write."""

import os

import pytest

from libs.errors import UserError
from libs.parallel import Mesh
from libs.training import Run, TrainSettings
from tests.libs.training.run.toy import exported_step, train


def plant(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("precious")
    return file


def writing(name, text="the run's"):
    def write(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("name", "flags"),
    [("profile", {"profile": True}), ("tensorboard", {"tensorboard": True}), ("wandb", {"wandb_project": "x"})],
)
@pytest.mark.parametrize("resuming", [False, True])
def test_a_users_log_folder_is_refused_before_training(tmp_path, name, flags, resuming):
    if resuming:
        train(tmp_path, stop_after_steps=1)
    plant(tmp_path / name / "trace.json")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=f"{name}, which exists and was not written by this run"):
        train(tmp_path, **flags)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("flags", [{}, {"skip_steps": 1}])
def test_a_users_completions_file_is_refused_whichever_step_comes_first(tmp_path, flags):
    theirs = plant(tmp_path / "completions.jsonl")
    with pytest.raises(UserError, match=r"completions\.jsonl was not written by this run"):
        train(tmp_path, during=lambda run, step: run.log_completions(step, []), **flags)
    assert theirs.read_text() == "precious"


def test_a_run_may_write_to_its_own_log_folder_again(tmp_path):
    train(tmp_path, profile=True, stop_after_steps=1)
    first = (tmp_path / "profile/trace.json").read_bytes()
    train(tmp_path, profile=True)
    assert (tmp_path / "profile/trace.json").read_bytes() != first


@pytest.mark.parametrize("while_training", [False, True])
def test_a_users_readme_stays_and_the_runs_gets_another_name(tmp_path, while_training):
    if not while_training:
        plant(tmp_path / "README.md")
    during = (lambda run, step: plant(tmp_path / "README.md")) if while_training else None
    train(tmp_path, during=during, export=writing("README.md"))
    assert [(tmp_path / name).read_text() for name in ("README.md", "README-1.md")] == ["precious", "the run's"]


@pytest.mark.parametrize(("theirs", "ours"), [("config.json", "config.json"), ("extra/theirs.txt", "extra/ours.txt")])
def test_an_export_that_would_overwrite_or_add_to_the_users_waits_and_loses_nothing(tmp_path, theirs, ours):
    with pytest.raises(UserError, match="Nothing was overwritten"):
        train(tmp_path, during=lambda run, step: plant(tmp_path / theirs), export=writing(ours))
    assert (tmp_path / theirs).read_text() == "precious"
    assert not {"finished", "model.safetensors", ".export.partial"} & set(os.listdir(tmp_path))
    (tmp_path / theirs).unlink()
    train(tmp_path, during=lambda run, step: pytest.fail("trained again"), export=writing(ours))
    assert exported_step(tmp_path) == 3


def test_an_export_that_was_cut_short_replaces_its_own_files(tmp_path):
    train(tmp_path, export=writing("config.json", "first"))
    (tmp_path / "finished").unlink()
    train(tmp_path, export=writing("config.json", "second"))
    assert (tmp_path / "config.json").read_text() == "second"


def test_a_refused_export_names_the_checkpoint_and_leaves_the_run_unfinished(tmp_path):
    def refuse(folder):
        raise UserError("The model cannot be exported.")

    with pytest.raises(UserError, match=r"cannot be exported\. .* safe in .*step-3"):
        train(tmp_path, export=refuse)
    assert not {"finished", ".export.partial"} & set(os.listdir(tmp_path))


def test_files_written_before_training_spare_the_users_and_go_if_the_run_never_starts(tmp_path):
    plant(tmp_path / "choice.json")
    with Run(TrainSettings(output_dir=str(tmp_path)), Mesh.from_env("cpu")) as run:
        run.write_files(writing("choice.json", "precious"))  # The same bytes are no conflict.
        for text in ("first", "second"):
            run.write_files(writing("scores.json", text))
        assert (tmp_path / "scores.json").read_text() == "second"
        with pytest.raises(UserError, match=r"choice\.json was not written by this run"):
            run.write_files(writing("choice.json"))
    assert os.listdir(tmp_path) == ["choice.json"] and (tmp_path / "choice.json").read_text() == "precious"


def test_a_folder_that_was_emptied_forgets_what_its_old_run_wrote(tmp_path):
    train(tmp_path / "old", export=writing("README.md"))
    plant(tmp_path / "run/README.md")
    (tmp_path / "old/.written").rename(tmp_path / "run/.written")  # All that `rm -r run/*` leaves.
    train(tmp_path / "run", export=writing("README.md"))
    assert (tmp_path / "run/README.md").read_text() == "precious"


def test_a_continued_run_clears_the_drafts_that_a_kill_left_and_keeps_the_users(tmp_path):
    train(tmp_path, stop_after_steps=1)
    drafts = [plant(tmp_path / f".{name}.12f59066.partial") for name in (".written", "run.yaml", "finished")]
    theirs = plant(tmp_path / ".answers.jsonl.12f59066.partial")
    train(tmp_path)
    assert theirs.exists() and not any(draft.exists() for draft in drafts)

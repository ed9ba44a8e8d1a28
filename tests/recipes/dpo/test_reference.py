import json
import math
import shutil
import weakref
from pathlib import Path

import pytest
from pytest import approx

from libs.errors import UserError
from libs.finetuning.reference import pairs as reference
from libs.finetuning.reference.file import FILE_NAME, read_file
from libs.finetuning.reference.origin import starting_checkpoint
from libs.training import TrainSettings
from tests.launch import read_metrics, run_script
from tests.recipes.dpo.cases import pairs, train_by_formula
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, command_line, conversations, history_of, write_records
from tests.tiny_models import load_reference, save_tiny_model


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    call("train", **flags, num_epochs=2, output_dir=folder)
    return folder


@pytest.fixture
def computed(monkeypatch):
    """How many pairs each reference pass was given."""
    counts, compute = [], reference._compute
    monkeypatch.setattr(reference, "_compute", lambda *args: counts.append(len(args[2])) or compute(*args))
    return counts


def test_a_run_that_continues_has_the_same_reference_and_does_not_compute_it_again(flags, whole, tmp_path, computed):
    call("train", **flags, num_epochs=2, output_dir=tmp_path, stop_after_steps=2)
    call("train", **flags, num_epochs=2, output_dir=tmp_path)
    assert computed == [13] and history_of(tmp_path) == history_of(whole)


def test_damaged_lines_are_computed_again_with_the_starting_weights(flags, whole, tmp_path, computed):
    call("train", **flags, num_epochs=2, output_dir=tmp_path, stop_after_steps=2)
    header, first, second, third = (tmp_path / FILE_NAME).read_text().splitlines()
    (tmp_path / FILE_NAME).write_text("\n".join([header, first.replace("[-", "[-1", 1), second, third[:-9]]))
    call("train", **flags, num_epochs=2, output_dir=tmp_path)
    assert computed == [13, 7] and history_of(tmp_path) == history_of(whole)


def test_an_interrupted_pass_continues_unless_the_model_has_changed(flags, whole, tmp_path, computed):
    start = "\n".join((whole / FILE_NAME).read_text().splitlines()[:2])
    for name, model in (
        ("same", flags["base_model"]),
        ("other", save_tiny_model(tmp_path / "model", initializer_range=0.3)),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / FILE_NAME).write_text(start)
        call("train", **flags | {"base_model": model}, output_dir=tmp_path / name)
        assert read_metrics(tmp_path / name)[0] == approx(math.log(2), rel=1e-5)
    assert computed == [7, 13]


def test_only_the_pairs_that_the_run_uses_are_computed_and_the_model_is_then_freed(flags, tmp_path, monkeypatch):
    from libs.training import Run

    models, alive, load, start = [], [], reference.load_weights, Run.start
    monkeypatch.setattr(
        reference, "load_weights", lambda model, *a, **k: models.append(weakref.ref(model)) or load(model, *a, **k)
    )
    monkeypatch.setattr(Run, "start", lambda *a, **k: alive.append(models[0]()) or start(*a, **k))
    call("train", **flags, train_steps=1, output_dir=tmp_path)
    assert len(read_file(tmp_path / FILE_NAME)[1]) == 6 and alive == [None]


def test_a_run_continues_on_another_number_of_ranks(flags, whole, tmp_path):
    call("train", **flags, num_epochs=2, output_dir=tmp_path, stop_after_steps=2)
    stored = (tmp_path / FILE_NAME).read_bytes()
    line = command_line(flags | {"recipe": None, "num_epochs": 2, "output_dir": tmp_path})
    run_script("recipes/dpo/train.py", *line, nproc=2).ok()
    assert read_metrics(tmp_path) == approx(read_metrics(whole), rel=2e-4)
    assert (tmp_path / FILE_NAME).read_bytes() == stored


def test_reference_model_names_another_model(flags, tmp_path):
    other = save_tiny_model(tmp_path / "other", initializer_range=0.3)
    call("train", **flags, reference_model=other, output_dir=tmp_path / "run")
    expected = train_by_formula(load_reference(flags["base_model"]), pairs(), load_reference(other))
    assert read_metrics(tmp_path / "run") == approx(expected["loss"], rel=2e-4)


@pytest.mark.parametrize("rank", [0, 2])
def test_after_fine_tuning_the_reference_is_the_fine_tuned_model_and_not_the_base(flags, tmp_path, rank):
    sft, chats = tmp_path / "sft", write_records(tmp_path / "chats.jsonl", conversations())
    call(
        "train",
        **COMMON | {"learning_rate": 0.03},
        base_model=flags["base_model"],
        data_path=chats,
        lora_rank=rank,
        output_dir=sft,
    )
    ways = [{"base_model": sft}, {"init_from": sft, "init_mode": "weights", "lora_rank": rank}]
    ways += [{"lora_adapter": sft}] if rank else []
    for at, way in enumerate(ways):
        call("train", **flags | way, output_dir=tmp_path / str(at))
        assert read_metrics(tmp_path / str(at))[0] == approx(math.log(2), rel=1e-5)
        assert read_metrics(tmp_path / str(at)) == approx(read_metrics(tmp_path / "0"), rel=1e-5)


def test_a_longer_run_from_an_earlier_one_keeps_its_reference(flags, whole, tmp_path):
    call("train", **flags, num_epochs=1, output_dir=tmp_path / "short")
    call("train", **flags, num_epochs=2, init_from=tmp_path / "short", output_dir=tmp_path / "long")
    assert read_metrics(tmp_path / "long") == read_metrics(whole)[3:]
    other = flags | {"base_model": tmp_path / "short", "num_epochs": 2, "init_from": tmp_path / "short"}
    with pytest.raises(UserError, match="took its reference from --base_model"):
        call("train", **other, output_dir=tmp_path / "other")


def test_the_reference_stays_the_checkpoint_that_was_loaded_when_its_run_trains_on(flags, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    call("train", **flags, output_dir=first, stop_after_steps=1)
    call("train", **flags, init_from=first, init_mode="weights", output_dir=second, stop_after_steps=1)
    call("train", **flags, output_dir=first, stop_after_steps=2)
    settings = TrainSettings(init_from=str(first), init_mode="weights", output_dir=str(second))
    assert starting_checkpoint(settings).step == 1
    shutil.rmtree(first / "checkpoints/step-1")
    with pytest.raises(UserError, match="step-1, which is its reference model and is gone"):
        starting_checkpoint(settings)


def test_other_data_is_refused_before_the_reference_pass(flags, tmp_path, computed):
    call("train", **flags, output_dir=tmp_path / "run", stop_after_steps=1)
    with pytest.raises(UserError, match="training data is not what"):
        call(
            "train",
            **flags | {"data_path": write_records(tmp_path / "more.jsonl", pairs(20))},
            output_dir=tmp_path / "run",
        )
    assert computed == [13]


def test_a_users_file_of_that_name_and_a_newer_format_are_refused(flags, whole, tmp_path):
    header = json.loads((whole / FILE_NAME).read_text().splitlines()[0])
    for text, message in (("my notes", "not written by this run"), (json.dumps(header | {"version": 2}), "Upgrade")):
        (tmp_path / FILE_NAME).write_text(text)
        with pytest.raises(UserError, match=message):
            call("train", **flags, output_dir=tmp_path)
        assert (tmp_path / FILE_NAME).read_text() == text


def test_the_stored_sample_of_version_1_opens(tmp_path):
    from libs.data import Branch, Group
    from libs.finetuning.reference.file import key_of

    sample = shutil.copy(Path(__file__).parents[2] / "formats" / "reference_log_probs_v1.jsonl", tmp_path)
    pair = Group([Branch([1, 2, 3], [False, True, True]), Branch([1, 4], [False, True])])
    assert read_file(Path(sample)) == ("0123456789abcdef", {key_of(pair): [-3.25, -1.5]})

import shutil
from pathlib import Path

import pytest

from ladle.commands import main
from libs.errors import UserError
from libs.training import verify_model
from tests.damage import flip_byte
from tests.libs.training.run.toy import train

FORMATS = Path(__file__).parents[1] / "formats"


def doctor(capsys, *paths):
    try:
        main(["doctor", *map(str, paths)])
    except SystemExit as stop:
        return stop.code, "".join(capsys.readouterr())
    return 0, capsys.readouterr().out


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run", save_interval=1, export=lambda folder: (folder / "config.json").write_text("{}"))
    return tmp_path / "run"


@pytest.mark.parametrize(
    "name",
    [
        *("checkpoints/step-2/__0_0.distcp", "checkpoints/step-3/checkpoint.json"),
        *("model.safetensors", "config.json", "finished"),
    ],
)
def test_doctor_names_a_runs_damaged_file_and_exits_with_1(run, capsys, name):
    assert doctor(capsys, run)[0] == 0
    flip_byte(run / name)
    status, output = doctor(capsys, run)
    (failure,) = [line for line in output.splitlines() if line.startswith("FAILED")]
    assert status == 1 and all(part in failure for part in name.split("/"))


def test_doctor_passes_a_run_of_the_first_release_and_says_that_it_has_no_checksums(capsys):
    status, output = doctor(capsys, FORMATS / "run-v1/run")
    assert status == 0 and output.count("recorded no checksums") == 2


def test_doctor_refuses_a_path_with_nothing_to_check(tmp_path, capsys):
    assert doctor(capsys, tmp_path)[0] == doctor(capsys, tmp_path / "absent")[0] == 2


def test_a_final_model_with_damaged_weights_is_refused_and_one_with_an_edited_config_is_not(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "config.json").write_text('{"edited": true}')
    verify_model(copy)
    flip_byte(copy / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        verify_model(copy)


def test_doctor_finds_a_changed_byte_in_a_token_file(tmp_path, capsys):
    (file,) = shutil.copytree(FORMATS / "tokens-v1-checksums", tmp_path / "tokens").glob("train.bin")
    assert doctor(capsys, file)[0] == 0
    flip_byte(file, -1)
    assert doctor(capsys, file)[0] == doctor(capsys, file.parent)[0] == 1

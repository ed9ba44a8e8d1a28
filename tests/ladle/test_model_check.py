from pathlib import Path

import pytest

from ladle.commands import main
from ladle.model_check import names_a_model
from tests.tiny_families import family_config
from tests.tiny_models import tiny_config


def doctor(capsys, folder, config):
    config.save_pretrained(folder)
    try:
        main(["doctor", str(folder)])
    except SystemExit as stop:
        return stop.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (family_config("qwen3_5"), ["mixers (fast", "2 Qwen3_5GatedDeltaNet", "multimodal"]),
        (family_config("phi3"), ["forest (fast", "at --seq_len 131072", "--seq_len 4096 avoids"]),
        (tiny_config("gpt2", max_position_embeddings=64), ["forest (fast"]),
        (tiny_config("bloom"), ["stock (slow", "The reason is"]),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_doctor_says_from_the_config_alone_how_a_model_will_train(tmp_path, capsys, config, expected):
    status, output = doctor(capsys, tmp_path, config)
    assert status == 0 and "will train" in output and all(text in output for text in expected), output


def test_doctor_says_why_a_model_will_not_train_and_exits_with_1(tmp_path, capsys):
    status, output = doctor(capsys, tmp_path, tiny_config("bert"))
    assert status == 1 and "will not train" in output and "not causal" in output
    status, output = doctor(capsys, tmp_path, tiny_config(quantization_config={"quant_method": "gptq"}))
    assert status == 1 and "gptq" in output


def test_a_mistyped_path_is_not_taken_for_a_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    assert names_a_model(Path("Qwen/Qwen3.5-4B"))
    assert not any(names_a_model(path) for path in (Path("runs/typo"), Path("a/b/c"), tmp_path / "absent"))

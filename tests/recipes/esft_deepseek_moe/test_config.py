import os

import pytest
import yaml

from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from libs.training.run.folder import stored_form
from tests.launch import load_recipe

Settings = load_recipe("esft_deepseek_moe", "config").Settings
ORIGINAL = ["--config", "deepseek_v2_lite"]


def parse(*flags):
    return parse_flags(Settings, [str(flag) for flag in flags])


def test_the_original_preset_has_the_originals_defaults():
    expected = {"seed": 5934875, "seq_len": 4096, "micro_batch_size": 1, "train_steps": 500, "learning_rate": 1e-5}
    expected |= {"lr_scheduler": "constant", "weight_decay": 0.1, "warmup_steps": 0, "log_interval": 10}
    expected |= {"adam_beta1": 0.9, "adam_beta2": 0.95, "random_concat_ratio": 0.2, "eval_interval": 100}
    expected |= {"save_interval": 100, "activation_checkpointing": True, "full_micro_batches": 16, "grad_clip": 1.0}
    expected |= {"ep_size": 2, "val_set_size": 0.02, "keep_checkpoints": 5, "export_best": True}
    assert parse(*ORIGINAL).model_dump(include=set(expected)) == expected


def test_the_originals_yaml_is_translated_and_ladles_flags_beat_it(tmp_path):
    (tmp_path / "base.yaml").write_text("steps: 7\nlearning_rate: 2e-5\nmax_grad_norm: 0.5\nn_device: 4\n")
    flags = [*ORIGINAL, "--train_config", tmp_path / "base.yaml", "--train_dataset", "intent"]
    settings = parse(*flags)
    assert (settings.train_steps, settings.learning_rate, settings.grad_clip, settings.ep_size) == (7, 2e-5, 0.5, 1)
    assert settings.train_dataset == "datasets/train/intent.jsonl"
    settings = parse(*flags, "--global_batch_size", 12, "--ep_size", 4)
    assert (settings.global_batch_size, settings.full_micro_batches, settings.ep_size) == (12, None, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [("step: 7", "step is not one of"), ("steps: many", 'steps is "many"'), ("steps: 7\nSteps: 8", "twice")],
)
def test_a_fault_in_the_originals_yaml_is_refused_by_name(text, message, tmp_path):
    (tmp_path / "base.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse(*ORIGINAL, "--train_config", tmp_path / "base.yaml")


def test_the_wandb_key_goes_to_the_environment_and_into_no_setting(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "")
    settings = parse(*ORIGINAL, "--wandb_api_key", "made-up-key")
    assert os.environ["WANDB_API_KEY"] == "made-up-key" and settings.wandb_project
    assert "made-up-key" not in settings.model_dump_json()


def test_the_toys_learning_rate_never_reaches_a_real_model():
    assert (parse().learning_rate, parse("--base_model_path", "x").learning_rate) == (1e-2, 3e-5)


@pytest.mark.parametrize("flags", [[], ["--config", "granite"], ["--expert_config", "x.json"], ["--selection", "all"]])
def test_stored_settings_are_usable_as_a_config(flags, tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(stored_form(parse(*flags))))
    assert stored_form(parse("--config", tmp_path / "run.yaml")) == stored_form(parse(*flags))


@pytest.mark.parametrize(
    "flags",
    [
        "--expert_config x.json --top_p 0.3",
        "--selection all --score_function gate",
        "--base_model_path x --toy_steps 3",
        "--balance_loss_weight 0.1",
        "--export_dtype bfloat16",
        "--export_best",
        "--export_best --eval_interval 5 --val_set_size 0",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags):
    with pytest.raises(UserError, match="no effect"):
        parse(*flags.split())

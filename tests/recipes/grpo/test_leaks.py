"""What a run sends to W&B and to the Hub, searched for words that were planted in its paths, prompts and base."""

import shutil
import socket
import sys

import pytest

from tests.launch import run_script
from tests.mock_hub import MockHub
from tests.recipes.grpo.cases import prompts
from tests.recipes.sft_llama_fsdp.cases import call, command_line, write_records


@pytest.fixture
def private(flags, tmp_path):
    folder = tmp_path / "SECRET-folder"
    base = shutil.copytree(flags["base_model"], folder / "SECRET-base")
    (base / "completions.jsonl").write_text("SECRET answers of an earlier run")
    data = write_records(folder / "SECRET.jsonl", [row | {"prompt": "PRIVATE " + row["prompt"]} for row in prompts()])
    return flags | {"base_model": base, "data_path": data, "output_dir": folder / "run", "num_epochs": 0.3}


def sent_to_wandb(flags, home, *more):
    """Offline, W&B keeps what it would send: a log of records, the run's files, and copies of an artifact's files."""
    env = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"), home)
    arguments = [*command_line(flags | {"recipe": None}), "--wandb_project", "trial", *more]
    assert "failed" not in run_script("recipes/grpo/train.py", *arguments, env=env).ok().stderr
    (run,) = flags["output_dir"].glob("wandb/offline-run-*")
    files = [*run.glob("*.wandb"), *run.glob("files/**/*"), *home.glob("artifacts/staging/*")]
    return b"".join(file.read_bytes() for file in files if file.is_file())


def test_wandb_gets_the_settings_and_the_adapter_but_no_path_prompt_or_host(private, tmp_path):
    sent = sent_to_wandb(private, tmp_path / "home", "--lora_rank", 2, "--wandb_log_model")
    for word in ("learning_rate", "lr_scheduler", "all-linear", "reward/spread", "adapter_model.safetensors", "lora_A"):
        assert word.encode() in sent
    host = socket.gethostname()  # In a record, a string follows its length. A short name alone could occur by chance.
    for word in ("SECRET", "PRIVATE", "reward.py", "train.py", sys.prefix, chr(len(host)) + host):
        assert word.encode() not in sent, word
    assert str(private["base_model"]) in (private["output_dir"] / "adapter_config.json").read_text()


def test_wandb_gets_samples_when_the_flag_asks(private, tmp_path):
    assert b"PRIVATE" in sent_to_wandb(private, tmp_path / "home", "--wandb_log_samples")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_runs_prompts_and_paths_reach_neither_its_export_nor_the_hub(private, tmp_path, lora_rank):
    run = private["output_dir"]
    call("train", **private, lora_rank=lora_rank)
    assert "PRIVATE" in (run / "completions.jsonl").read_text()
    (run / "README.md").write_text("SECRET notes")
    with MockHub() as hub:
        call("export", checkpoint=run, output_dir=tmp_path / "export", push_to_hub="tuned")
    sent = hub.files["someone/tuned"]
    assert sent.keys() == {file.name for file in (tmp_path / "export").iterdir()} >= {"README.md", "tokenizer.json"}
    assert not [name for name, content in sent.items() if b"SECRET" in content or b"PRIVATE" in content]

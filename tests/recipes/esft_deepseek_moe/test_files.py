"""What the recipe's scripts read by default, what they write, and what they leave alone."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from libs.models import ExpertAdapter
from tests.launch import read_metrics
from tests.tiny_moe import save_tiny_moe
from tests.tiny_tokenizer import tiny_tokenizer


def rows_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_evaluate_defaults_to_the_examples_that_the_run_held_out(shop, finished, tmp_path):
    run, trained = finished
    result = shop.script("evaluate", "--adapter_dir", run, "--dtype", "float32").json()
    assert result["examples"] == 4 and result["loss"] == pytest.approx(trained.json()["task_loss_after"], rel=1e-5)
    assert "--data_path is needed" in shop.script("evaluate", "--base_model_path", shop.base).refusal()

    moved = shutil.copytree(run, tmp_path / "run")
    (tmp_path / "less.jsonl").write_text("".join(shop.data.read_text().splitlines(keepends=True)[1:]))
    (moved / "run.yaml").write_text(
        (run / "run.yaml").read_text().replace(str(shop.data), str(tmp_path / "less.jsonl"))
    )
    assert "training data has changed" in shop.script("evaluate", "--adapter_dir", moved).refusal()


def test_the_evaluation_before_training_is_step_0_and_the_adapter_has_a_card(finished):
    run, result = finished[0], finished[1].json()
    assert rows_of(run)[0] == {
        "step": 0,
        "eval_loss": result["task_loss_before"],
        "general_loss": result["general_loss_before"],
    }
    assert "ESFT adapter" in (run / "README.md").read_text()


def test_patience_keeps_the_best_adapter_and_the_config_lists_every_layer(shop, tmp_path):
    (tmp_path / "experts.json").write_text('{"experts": {"2": [2]}, "shared_experts": true}')
    for name in ("a", "b"):  # Learning the task makes these answers less likely, so the last step is not the best.
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name, "completion": "QWXZ~@#JKVB^&|YUP"}))
    run, dev = tmp_path / "run", f"{tmp_path / 'a.jsonl'},{tmp_path / 'b.jsonl'}"
    common = ["--base_model_path", shop.base, "--train_dataset", shop.data, "--general_dataset", shop.general]
    flags = ["--expert_config", "~/experts.json", "--dev_path", dev, "--patience", 1, "--eval_interval", 1]
    flags += ["--train_steps", 20, "--learning_rate", 0.05, "--seq_len", 96, "--dtype", "float32"]
    result = shop.script("train", *common, *flags, "--output_dir", "~/run", env={"HOME": tmp_path}).json()

    losses = read_metrics(run, "eval_loss")
    assert len(losses) < 20 and result["task_loss_after"] == min(losses[1:]) != losses[-1]
    assert len(read_metrics(run, "eval_loss/a")) == len(losses)
    evaluated = shop.script("evaluate", "--adapter_dir", "~/run", "--dtype", "float32", env={"HOME": tmp_path}).json()
    assert evaluated["loss"] == pytest.approx(result["task_loss_after"], rel=1e-5)
    # DeepSeek's loader reads config["experts"][str(layer)] for each MoE layer.
    assert json.loads((run / "expert_cfg.json").read_text())["experts"] == {"1": [], "2": [2]}


def test_no_script_overwrites_a_file_that_it_did_not_write(shop, finished, tmp_path):
    names = ("expert_cfg.json", "notes.json", "photo.png", "answers.jsonl")
    for name in names:
        (tmp_path / name).write_text('{"mine": 1}')
    assert "expert_cfg.json" in shop.train(tmp_path, "--selection", "all").refusal()
    scores = ["--scores", finished[0] / "expert_scores.json"]
    for name in ("notes.json", "photo.json"):
        assert "did not write" in shop.script("select_experts", *scores, "--output_path", tmp_path / name).refusal()
    flags = ["--adapter_dir", finished[0], "--data_path", shop.data, "--output_path", tmp_path / "answers.jsonl"]
    assert "did not write" in shop.script("evaluate", *flags).refusal()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == dict.fromkeys(names, '{"mine": 1}')


def test_a_token_with_no_embedding_row_is_refused_by_name(shop, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<verdict>"])
    base = save_tiny_moe(tmp_path / "base", tokenizer=tokenizer, vocab_size=len(tokenizer) - 1)
    (tmp_path / "data.jsonl").write_text(shop.data.read_text().replace("It is", "<verdict>"))
    flags = ["--base_model_path", base, "--train_dataset", tmp_path / "data.jsonl"]
    assert "<verdict>" in shop.train(tmp_path / "run", *flags).refusal()


def test_a_checkpoints_buffers_are_not_taken_for_an_adapter(finished, tmp_path):
    checkpoint = shutil.copytree(finished[0] / "checkpoints" / "step-4", tmp_path / "step-4")
    save_file(load_file(finished[0] / "adapter.safetensors"), checkpoint / "buffers.safetensors")
    assert ExpertAdapter.find(checkpoint) is None

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from libs.data import Branch
from tests.launch import read_metrics
from tests.tiny_models import assert_near, load_reference, save_tiny_model
from tests.tiny_moe import reference_balance, save_tiny_moe
from tests.tiny_tokenizer import tiny_tokenizer

SAME = ("--save_interval", 2, "--top_p", 0.4)


def adapter_of(folder):
    return load_file(folder / "adapter.safetensors")


def assert_same_run(folder, other):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert read_metrics(folder, key) == pytest.approx(read_metrics(other, key), rel=1e-5)
    assert adapter_of(folder).keys() == adapter_of(other).keys()
    for key, tensor in adapter_of(folder).items():
        assert_near(tensor, adapter_of(other)[key], name=key)


def test_one_command_scores_selects_trains_and_reports(shop, finished):
    folder, run = finished
    result, adapter = run.json(), adapter_of(folder)
    config, scores = (json.loads((folder / name).read_text()) for name in ("expert_cfg.json", "expert_scores.json"))
    for layer, ids in config["experts"].items():
        shares = [scores["token_scores"][layer][str(expert)] for expert in ids]
        assert shares == sorted(scores["token_scores"][layer].values(), reverse=True)[: len(ids)]
        assert sum(shares[:-1]) < 0.4 <= sum(shares)
    assert adapter.keys() == {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"
        for layer, ids in config["experts"].items()
        for expert in ids
        for name in ("gate", "up", "down")
    }
    assert result["parameters"] == load_reference(shop.base).num_parameters()
    assert result["trained_parameters"] == sum(t.numel() for t in adapter.values()) == result["adapter_bytes"] / 4
    assert result["task_loss_before"] > result["task_loss_after"] == read_metrics(folder, "eval_loss")[-1]
    assert result["general_loss_before"] != result["general_loss_after"] == read_metrics(folder, "general_loss")[-1]
    assert json.loads((folder / "result.json").read_text()) == result
    assert (folder / "expert_scores.png").read_bytes().startswith(b"\x89PNG")


def test_a_stopped_run_continues_bit_for_bit_without_scoring_again(shop, finished, tmp_path):
    shop.train(tmp_path, *SAME, "--stop_after_steps", 3).ok()
    other = save_tiny_moe(tmp_path / "other", seed=1)
    assert "another base model" in shop.train(tmp_path, *SAME, "--base_model_path", other).refusal()
    resumed = shop.train(tmp_path, *SAME)
    assert resumed.json() == finished[1].json() and "Scoring" not in resumed.stderr
    torch.testing.assert_close(adapter_of(tmp_path), adapter_of(finished[0]), rtol=0, atol=0)


def test_a_checkpoint_continues_under_another_ep_size_and_one_adapter_comes_out(shop, finished, tmp_path):
    first = shop.train(tmp_path, *SAME, "--ep_size", 2, "--stop_after_steps", 1, nproc=2).ok()
    assert "rank 0: " in first.stderr and "rank 1: " in first.stderr
    shop.train(tmp_path, *SAME, "--stop_after_steps", 2).ok()
    last = shop.train(tmp_path, *SAME, "--ep_size", 2, "--activation_checkpointing", nproc=2)
    assert last.json() == pytest.approx(finished[1].json(), rel=1e-5)
    assert (tmp_path / "expert_scores.json").read_text() == (finished[0] / "expert_scores.json").read_text()
    assert_same_run(tmp_path, finished[0])


def test_a_run_started_from_another_keeps_its_selection(shop, finished, tmp_path):
    flags = ["--init_from", finished[0], "--train_steps", 5]
    assert "--top_p would have no effect" in shop.train(tmp_path, *flags, "--top_p", 0.9).refusal()
    shop.train(tmp_path, *flags).ok()
    assert read_metrics(tmp_path, "step")[:2] == [4, 5]  # The evaluation of the starting weights, and then a step.
    assert adapter_of(tmp_path).keys() == adapter_of(finished[0]).keys()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_ranks_with_nothing_to_train_save_resume_and_export(optimizer, shop, tmp_path):
    (tmp_path / "experts.json").write_text('{"experts": {"1": [7], "2": [6]}}')
    flags = ["--expert_config", tmp_path / "experts.json", "--optimizer", optimizer]
    shop.train(tmp_path / "alone", *flags).ok()
    shop.train(tmp_path / "spread", *flags, "--ep_size", 4, "--stop_after_steps", 2, nproc=4).ok()
    shop.train(tmp_path / "spread", *flags, "--ep_size", 2, nproc=4).ok()
    assert_same_run(tmp_path / "spread", tmp_path / "alone")


def test_general_data_is_mixed_in_but_never_scored(shop, finished, tmp_path):
    flags = ["--general_weight", 0.5, "--train_non_expert_modules", "--train_shared_experts"]
    result = shop.train(tmp_path, *SAME, *flags).json()
    assert (tmp_path / "expert_scores.json").read_text() == (finished[0] / "expert_scores.json").read_text()
    assert result["general_loss_before"] == finished[1].json()["general_loss_before"]
    assert read_metrics(tmp_path, "tokens") != read_metrics(finished[0], "tokens")
    assert read_metrics(finished[0], "balance_loss") == []
    assert {"model.layers.1.mlp.gate.weight", "model.layers.1.mlp.shared_experts.up_proj.weight"} < adapter_of(
        tmp_path
    ).keys()


def test_the_logged_balance_loss_is_the_formulas_mean_over_the_examples(shop, tmp_path):
    flags = ["--selection", "all", "--train_non_expert_modules", "--balance_loss_weight", 0.3, "--train_steps", 1]
    shop.train(tmp_path, *flags, "--val_set_size", 0, "--global_batch_size", 17).ok()
    tokenizer = tiny_tokenizer()
    texts = [tokenizer.apply_chat_template(turns, tokenize=False).rstrip() for turns in shop.conversations]
    branches = [Branch(tokenizer.encode(text), None) for text in texts]
    expected = 0.3 * reference_balance(load_reference(shop.base), branches).item() / 17
    assert read_metrics(tmp_path, "balance_loss") == [pytest.approx(expected, rel=1e-5)]


def test_the_original_command_line_trains_and_exports_the_best_step(shop, tmp_path):
    (tmp_path / "datasets" / "train").mkdir(parents=True)
    (tmp_path / "datasets" / "train" / "echo.jsonl").write_text(shop.data.read_text())
    (tmp_path / "experts.json").write_text('{"experts": {"1": [2]}, "shared_experts": true}')
    # Learning the task makes this answer less likely, so the last step is not the best.
    (tmp_path / "dev.jsonl").write_text(json.dumps({"prompt": "Echo 1", "completion": "QWXZ~@#JKVB^&|YUP"}))
    keys = {"seq_length": 128, "steps": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.05}
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(keys | {"eval_steps": 1, "save_steps": 1}))
    flags = [f"--base_model_path={shop.base}", "--expert_config=experts.json", "--train_dataset=echo"]
    flags += ["--train_config=base.yaml", "--output_dir=out", "--general_dataset", shop.general, "--dtype", "float32"]
    result = shop.script("train", "--config", "deepseek_v2_lite", *flags, "--dev_path=dev.jsonl", cwd=tmp_path).json()

    stored, losses = (
        yaml.safe_load((tmp_path / "out" / "run.yaml").read_text()),
        read_metrics(tmp_path / "out", "eval_loss"),
    )
    assert not {"train_config", "seq_length", "full_micro_batches"} & stored.keys()
    assert 4 <= stored["global_batch_size"] <= 9  # Two rows of 128 tokens, in examples of 30 to 60.
    assert result["task_loss_after"] == min(losses) != losses[-1]


def test_a_dry_run_plans_without_scoring_and_leaves_nothing(shop, tmp_path):
    result = shop.train(tmp_path / "run", "--dry_run").ok()
    assert f"({2 * 2 * 3 * 32 * 16:,} trained)" in result.stdout  # Two of eight experts in each of two layers.
    assert not (tmp_path / "run").exists()


def test_bad_input_is_refused_before_any_step_and_leaves_nothing(shop, tmp_path):
    (tmp_path / "experts.json").write_text('{"experts": {"1": [64]}}')
    for flags, message in [
        (["--base_model_path", save_tiny_model(tmp_path / "dense")], "is dense"),
        (["--expert_config", tmp_path / "experts.json"], "experts.json names expert 64 of layer 1"),
        (["--expert_config", tmp_path / "absent.json"], "absent.json"),
        (["--ep_size", 2], "--ep_size 2 does not divide the 1 process"),
    ]:
        assert message in shop.train(tmp_path / "run", *flags).refusal()
        assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_small_updates_in_bfloat16_move_the_experts_as_in_float32(shop, tmp_path):
    (tmp_path / "experts.json").write_text('{"experts": {"1": [0, 1, 2, 3]}}')
    flags = ["--expert_config", tmp_path / "experts.json", "--train_steps", 100, "--learning_rate", 1e-5]
    base, moves = load_file(shop.base / "model.safetensors"), []
    for dtype in ("float32", "bfloat16"):
        shop.train(tmp_path / dtype, *flags, "--dtype", dtype, "--lr_scheduler", "constant").ok()
        moves.append(torch.cat([(t - base[key]).flatten() for key, t in adapter_of(tmp_path / dtype).items()]))
    assert moves[1].norm().item() == pytest.approx(moves[0].norm().item(), rel=0.05)
    assert torch.cosine_similarity(*moves, dim=0) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_with_no_flags_a_toy_is_pretrained_and_learns_the_built_in_task(ranks, shop, tmp_path):
    run = shop.script("train", *["--ep_size", 2] * (ranks - 1), nproc=ranks, cwd=tmp_path)
    assert "is a toy" in run.stderr
    assert run.json()["task_loss_after"] < run.json()["task_loss_before"] - 0.3

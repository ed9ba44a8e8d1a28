import torch
from safetensors.torch import load_file

from tests.launch import read_metrics


def test_patience_on_two_sharded_ranks_exports_the_weights_of_the_best_step(train, tmp_path):
    # Training on other bytes only makes these less likely, so the loss soon rises.
    (tmp_path / "dev.txt").write_text("ÿþýüûú" * 20, "utf-8")
    flags = ["--dev_path", tmp_path / "dev.txt", "--eval_interval", 1, "--ddp_sharding_level", 3]
    flags += ["--lr_scheduler", "constant", "--tie_embeddings", "false"]
    train(tmp_path / "run", *flags, "--patience", 2, nproc=2).ok()
    losses = read_metrics(tmp_path / "run", "eval_loss")[1:]
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 2 < 8

    train(tmp_path / "short", *flags, "--train_steps", best, nproc=2).ok()
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "short"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_step_0_is_evaluated_only_for_a_curve_or_for_trained_weights(train, baseline, tmp_path):
    train(tmp_path / "random", "--eval_interval", 0, "--train_steps", 1).ok()
    assert read_metrics(tmp_path / "random", "step") == [1, 1]
    flags = ["--init_from", baseline, "--init_mode", "weights"]
    train(tmp_path / "trained", "--eval_interval", 0, "--train_steps", 1, *flags).ok()
    assert read_metrics(tmp_path / "trained", "step") == [0, 1, 1]
    assert read_metrics(tmp_path / "trained", "eval_loss")[0] == read_metrics(baseline, "eval_loss")[-1]

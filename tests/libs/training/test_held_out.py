"""evaluate.py of the pretraining recipes, with no --dev_path."""

import pytest

from libs.data import builtin_text
from tests.launch import read_metrics, run_script

TINY = {
    "pretrain_gpt": ["--d_model", 16, "--num_layers", 1, "--num_heads", 2, "--sample_tokens", 0],
    "picotron_tp": ["--hidden_size", 48, "--intermediate_size", 64, "--num_hidden_layers", 1],
}


@pytest.mark.parametrize("held_out", ["val_fraction", "dev_path"])
@pytest.mark.parametrize("recipe", TINY)
def test_evaluate_defaults_to_the_tokens_that_the_run_held_out(tmp_path, recipe, held_out):
    train, dev, run = tmp_path / "train.txt", tmp_path / "dev.txt", tmp_path / "run"
    train.write_text(builtin_text()[:1000], encoding="utf-8")
    dev.write_text(builtin_text()[2000:2100], encoding="utf-8")
    flags = [*TINY[recipe], "--train_path", train, f"--{held_out}", dev if held_out == "dev_path" else 0.1]
    flags += ["--seq_len", 16, "--train_steps", 1, "--dtype", "float32", "--output_dir", run]
    run_script(f"recipes/{recipe}/train.py", *flags).ok()
    evaluate = (f"recipes/{recipe}/evaluate.py", "--checkpoint", run)
    expected = pytest.approx(read_metrics(run, "eval_loss")[-1], rel=1e-5)
    assert run_script(*evaluate).json()["loss"] == expected

    train.write_text(builtin_text()[500:1500], encoding="utf-8")
    if held_out == "dev_path":
        assert run_script(*evaluate).json()["loss"] == expected
    else:
        assert "training data has changed" in run_script(*evaluate).refusal()

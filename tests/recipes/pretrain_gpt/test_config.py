import shutil

import numpy as np
import pytest

from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe, read_metrics, start_script

Settings = load_recipe("pretrain_gpt", "config").Settings


@pytest.mark.parametrize("flag", ["--d_model", "--depth", "--d_ff_ratio", "--vocab_size"])
def test_an_absurd_model_size_is_refused_with_the_largest_that_is_accepted(flag):
    with pytest.raises(UserError, match=f"{flag}.* is too large"):
        parse_flags(Settings, [flag, "1e12"])


@pytest.mark.parametrize(
    ("preset", "vocab_size", "tokenizer"),
    [("gpt2", 50304, "r50k_base"), ("gpt2", 512, "bytes"), ("modern", 50304, "bytes")],
)
def test_a_gpt2_with_a_padded_vocabulary_reads_text_with_gpt2s_tokenizer(preset, vocab_size, tokenizer):
    assert parse_flags(Settings, ["--config", preset, "--vocab_size", str(vocab_size)]).text_tokenizer == tokenizer


def test_a_padded_gpt2_that_began_on_bytes_keeps_them_after_its_folder_is_moved(train, tmp_path):
    run, moved = tmp_path / "run", tmp_path / "moved"
    flags = ("--architecture", "gpt2", "--vocab_size", 50304, "--val_fraction", 0.2)
    train(run, *flags, "--tokenizer", "bytes", "--stop_after_steps", 2).ok()
    # The first release chose bytes by itself.
    (run / "run.yaml").write_text((run / "run.yaml").read_text().replace("tokenizer: bytes", "tokenizer: null"))
    train(run, *flags).ok()
    shutil.rmtree(run.rename(moved) / "checkpoints")
    start_script("recipes/pretrain_gpt/evaluate.py", "--checkpoint", moved).wait().ok()
    start_script("recipes/pretrain_gpt/inspect_data.py", "--output_dir", moved).wait().ok()


def test_the_speedrun_preset_scales_its_rate_with_size_and_batch():
    def rate(flags):
        return parse_flags(Settings, flags.split()).with_scaled_rate().learning_rate

    assert rate("--config speedrun") == 2e-3
    assert rate("--config speedrun --depth 3") == pytest.approx(8e-3)
    assert rate("--config speedrun --global_batch_size 16") == pytest.approx(1e-3)
    assert rate("--config speedrun --depth 3 --scale_learning_rate false") == 2e-3


def test_a_speedrun_that_began_without_scaling_continues_and_branches_without_it(train, tmp_path):
    run, flags = tmp_path / "run", ("--config", "speedrun", "--lr_scheduler", "constant", "--val_fraction", 0.2)
    train(run, *flags, "--scale_learning_rate", "false", "--stop_after_steps", 2).ok()
    (run / "run.yaml").write_text((run / "run.yaml").read_text().replace("scale_learning_rate: false\n", ""))
    train(run, *flags, "--stop_after_steps", 3).ok()
    train(tmp_path / "branch", *flags, "--init_from", run, "--stop_after_steps", 4).ok()
    assert read_metrics(run, "lr") + read_metrics(tmp_path / "branch", "lr") == [2e-3] * 4


@pytest.mark.parametrize(("before", "after"), [(1, 16), (16, 1)])
def test_a_speedrun_branch_with_another_batch_moves_to_its_rate_without_a_jump(train, tmp_path, before, after):
    flags = ("--config", "speedrun", "--lr_scheduler", "constant", "--warmup_steps", 4, "--val_fraction", 0.2)
    train(tmp_path / "run", *flags, "--global_batch_size", before, "--train_steps", 5).ok()
    flags += ("--global_batch_size", after, "--train_steps", 13, "--init_from", tmp_path / "run")
    train(tmp_path / "branch", *flags, "--stop_after_steps", 7).ok()
    train(tmp_path / "branch", *flags).ok()
    rates = np.array(read_metrics(tmp_path / "branch", "lr")) / read_metrics(tmp_path / "run", "lr")[-1]
    assert np.abs(np.diff(rates, prepend=1)).max() < 0.26
    assert rates[-1] == pytest.approx((after / before) ** 0.25, abs=0.06)

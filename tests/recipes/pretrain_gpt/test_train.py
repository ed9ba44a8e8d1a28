"""Training as a user runs it: real processes, on one rank and on several."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file

from libs.training import open_checkpoint
from tests.launch import read_metrics, run_script

TRAIN = "recipes/pretrain_gpt/train.py"


def curves(folder):
    return [read_metrics(folder, key) for key in ("step", "loss", "grad_norm", "lr", "eval_loss")]


def assert_identical(folder, twin):
    assert curves(folder) == curves(twin)
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (folder, twin)), rtol=0, atol=0)


def assert_equal(folder, twin, rel=1e-5):
    for found, expected in zip(curves(folder), curves(twin), strict=True):
        assert found == pytest.approx(expected, rel=rel)


def test_the_run_folder_holds_what_is_promised(baseline):
    assert {"run.yaml", "metrics.jsonl", "checkpoints", "model.safetensors", "finished"} <= set(os.listdir(baseline))
    rows = [json.loads(line) for line in (baseline / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8]
    layers = ("embedding", "blocks.0", "blocks.1", "norm")
    norms = {f"{kind}/{layer}" for kind in ("grad_norm", "weight_norm") for layer in layers}
    assert sum(rows[1][f"grad_norm/{layer}"] ** 2 for layer in layers) == pytest.approx(rows[1]["grad_norm"] ** 2)
    assert set(rows[1]) ^ norms == {
        "step",
        "loss",
        "lr",
        "grad_norm",
        "tokens",
        "step_s",
        "tokens_per_s",
        "peak_memory_gib",
    }
    assert set(rows[0]) == set(rows[5]) == {"step", "eval_loss", "eval_bpb"}
    assert rows[1]["tokens"] == 6 * 16 > min(read_metrics(baseline, "tokens"))
    assert rows[-2]["loss"] < rows[1]["loss"]
    assert (baseline / "model.safetensors").stat().st_mode == (baseline / "run.yaml").stat().st_mode
    stored = yaml.safe_load((baseline / "run.yaml").read_text())
    assert (stored["vocab_size"], stored["ladle"]["device"]) == (257, "cpu")


@pytest.mark.parametrize("architecture", ["gpt2", "modern"])
def test_training_follows_transformers_model_in_a_plain_loop(train, text, tmp_path, architecture):
    from transformers import AutoModelForCausalLM

    # The first step's rate is 0, so its checkpoint holds the initial weights.
    flags = ["--architecture", architecture, "--tokenizer", "bytes", "--optimizer", "adamw", "--shuffle", "false"]
    flags += [
        "--train_steps",
        4,
        "--warmup_steps",
        1,
        "--save_interval",
        1,
        "--keep_checkpoints",
        9,
        "--weight_decay",
        0.1,
    ]
    train(tmp_path / "run", *flags, *(["--num_kv_heads", 1] if architecture == "modern" else [])).ok()
    first = tmp_path / "run/checkpoints/step-1"
    run_script("recipes/pretrain_gpt/export.py", "--checkpoint", first, "--output_dir", tmp_path / "hf").ok()

    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert model.lm_head.weight is model.get_input_embeddings().weight
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim == 2)} for p in model.parameters()]
    optimizer, found = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    windows = torch.tensor(list(text.read_bytes())).unfold(0, 17, 16)
    for rows, lr in zip(windows.split(6), [0, 0.01, 0.01 * 2 / 3, 0.01 / 3], strict=False):
        optimizer.zero_grad()
        loss = sum(F.cross_entropy(model(row[None, :-1]).logits[0], row[1:]) for row in rows) / len(rows)
        loss.backward()
        found += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()]
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    ours = np.array([read_metrics(tmp_path / "run", key) for key in ("loss", "grad_norm")]).T.ravel()
    assert ours == pytest.approx(found, rel=1e-5)


@pytest.mark.parametrize(("ranks", "level", "rows"), [(1, 0, 5), (2, 0, 2), (3, 3, 1)])
def test_every_layout_gives_the_same_curves(train, baseline, tmp_path, ranks, level, rows):
    flags = ["--ddp_sharding_level", level, "--micro_batch_size", rows, "--activation_checkpointing"]
    train(tmp_path, *flags, nproc=ranks).ok()
    assert_equal(tmp_path, baseline)


@pytest.mark.parametrize(("ranks", "optimizer", "level"), [(1, "muon", 0), (3, "adamw", 0), (2, "adafactor", 2)])
def test_stop_and_resume_is_bit_for_bit_with_dropout_across_an_epochs_end(train, tmp_path, ranks, optimizer, level):
    flags = ["--dropout", 0.2, "--optimizer", optimizer, "--ddp_sharding_level", level]
    train(tmp_path / "whole", *flags, nproc=ranks).ok()
    train(tmp_path / "parts", *flags, "--stop_after_steps", 3, nproc=ranks).ok()
    assert read_metrics(tmp_path / "parts", "step") == [0, 1, 2, 3] and not (tmp_path / "parts/finished").exists()
    train(tmp_path / "parts", *flags, "--stop_after_steps", 3, nproc=ranks).ok()
    assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_a_run_stopped_on_two_sharded_ranks_continues_on_one(train, baseline, tmp_path):
    train(tmp_path, "--ddp_sharding_level", 3, "--stop_after_steps", 5, nproc=2).ok()
    train(tmp_path, "--micro_batch_size", 3).ok()
    assert_equal(tmp_path, baseline)


def test_the_embedding_and_the_head_train_at_their_own_rates_on_shards(train, tmp_path):
    flags = ["--optimizer", "muon", "--weight_decay", 0, "--embedding_lr_ratio", 3, "--head_lr_ratio", 0.25]
    assert "--head_lr_ratio would have no effect" in train(tmp_path, *flags).refusal()
    flags += ["--tie_embeddings", "false", "--train_steps", 2, "--warmup_steps", 1, "--save_interval", 1]
    train(tmp_path, *flags, "--adam_beta1", 0, "--adam_beta2", 0, "--ddp_sharding_level", 3, nproc=2).ok()
    # With no averages, AdamW moves each weight by its rate.
    before, after = (open_checkpoint(tmp_path / f"checkpoints/step-{step}").weights() for step in (1, 2))
    moves = [(after[name] - before[name]).abs().max() for name in ("embedding.weight", "lm_head.weight", "norm.weight")]
    assert moves == pytest.approx([read_metrics(tmp_path, "lr")[1] * ratio for ratio in (3, 0.25, 1)], rel=1e-3)


def test_a_batch_given_by_accumulation_is_worked_out_once(text, tmp_path):
    flags = ["--train_path", text, "--output_dir", tmp_path, "--d_model", 16, "--seq_len", 8, "--train_steps", 3]
    flags += ["--micro_batch_size", 2, "--sample_tokens", 0, "--gradient_accumulation_steps"]
    run_script(TRAIN, *flags, 3, "--stop_after_steps", 1, nproc=2).ok()
    assert "--global_batch_size was 12 and is now 8" in run_script(TRAIN, *flags, 4).refusal()
    run_script(TRAIN, *flags, 3).ok()
    assert read_metrics(tmp_path, "tokens") == [12 * 8] * 3


def test_evaluation_leaves_training_bit_for_bit_alone(train, tmp_path):
    for name, interval in (("often", 1), ("last", 0)):
        train(tmp_path / name, "--dropout", 0.2, "--eval_interval", interval).ok()
    assert read_metrics(tmp_path / "often") == read_metrics(tmp_path / "last")


def test_run_yaml_as_config_repeats_the_run(baseline, tmp_path):
    run_script(TRAIN, "--config", baseline / "run.yaml", "--output_dir", tmp_path).ok()
    assert_identical(tmp_path, baseline)


def test_a_finished_run_is_left_alone_and_changed_maths_is_refused_by_name(train, baseline):
    before = {path: path.stat().st_mtime_ns for path in baseline.rglob("*")}
    assert "finished" in train(baseline).ok().stderr
    assert "--seed was 0 and is now 1" in train(baseline, "--seed", 1).refusal()
    assert {path: path.stat().st_mtime_ns for path in baseline.rglob("*")} == before


def test_changed_data_is_refused_on_resume_and_moved_data_is_not(train, text, baseline, tmp_path):
    train(tmp_path / "run", "--stop_after_steps", 2).ok()
    moved = tmp_path / "moved, #1.txt"
    moved.write_text(text.read_text().swapcase())
    assert "training data" in train(tmp_path / "run", "--train_path", moved).refusal()
    shutil.copy(text, moved)
    train(tmp_path / "run", "--train_path", moved).ok()
    assert_identical(tmp_path / "run", baseline)


def test_init_from_extends_a_wsd_run_as_if_it_had_been_that_long(train, tmp_path):
    wsd = [
        "--lr_scheduler",
        "wsd",
        "--decay_steps",
        3,
        "--warmup_steps",
        1,
        "--save_interval",
        1,
        "--keep_checkpoints",
        1,
    ]
    train(tmp_path / "short", *wsd).ok()
    source = ["--init_from", tmp_path / "short/checkpoints/step-5"]
    train(tmp_path / "extended", *wsd, *source, "--train_steps", 12).ok()
    train(tmp_path / "long", *wsd, "--train_steps", 12).ok()
    assert read_metrics(tmp_path / "extended") == read_metrics(tmp_path / "long")[5:]

    assert "--init_mode weights" in train(tmp_path / "wider", *source, "--optimizer", "adamw").refusal()
    train(tmp_path / "wider", *source, "--global_batch_size", 4, "--init_mode", "weights").ok()
    assert read_metrics(tmp_path / "wider", "step")[:2] == [0, 1]
    assert read_metrics(tmp_path / "wider")[0] < read_metrics(tmp_path / "short")[0] - 0.2


def test_triton_kernels_give_the_pytorch_paths_curves(train, tmp_path):
    for kernels in ("triton", "torch"):
        flags = ["--kernels", kernels, "--train_steps", 3, "--global_batch_size", 2, "--num_layers", 1]
        log = train(tmp_path / kernels, *flags).ok().stderr
        assert ("Triton" in log.splitlines()[0]) == (kernels == "triton")
    assert_equal(tmp_path / "triton", tmp_path / "torch", rel=1e-4)


@pytest.mark.slow
def test_a_compiled_sharded_run_gives_the_same_curves(train, baseline, tmp_path):
    train(tmp_path, "--compile", "--activation_checkpointing", "--ddp_sharding_level", 3, nproc=2).ok()
    assert_equal(tmp_path, baseline)


def test_a_headerless_token_file_needs_only_its_vocabulary_size(train, tmp_path):
    (np.arange(600) % 50).astype("<u2").tofile(tmp_path / "ids.bin")
    flags = ["--train_path", tmp_path / "ids.bin", "--sample_tokens", 5, "--vocab_size"]
    assert "49" in train(tmp_path / "run", *flags, 49).refusal()
    assert not (tmp_path / "run").exists()
    assert train(tmp_path / "run", *flags, 50).ok().stdout == ""


def test_a_dry_run_prints_the_plan_and_writes_nothing(train, tmp_path):
    out = train(tmp_path / "run", "--dry_run").ok().stdout
    block = 4 * 16 * 16 + 3 * 16 * 48 + 2 * 16 + 2 * 8
    assert f"parameters: {257 * 16 + 2 * block + 16:,}" in out and "96 in the first step" in out and "GiB" in out
    assert not (tmp_path / "run").exists()


def test_help_and_a_mistyped_flag_are_answered_once_before_any_work(tmp_path):
    assert run_script(TRAIN, "--help", nproc=2).ok().stdout.count("usage:") == 1
    assert run_script(TRAIN, "--num_layer", 2, nproc=2, cwd=tmp_path).refusal().count("Did you mean --num_layers") == 1
    assert run_script(TRAIN, "--train_path", "absent.txt", nproc=2, cwd=tmp_path).refusal().count("absent.txt") == 1
    assert not list(tmp_path.glob("runs/*"))


def test_a_restarted_job_gets_its_default_folder_again_and_a_new_job_does_not(train, tmp_path):
    for job, restarts in ((7, 0), (7, 1), (8, 0)):
        env = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts}
        train(None, "--stop_after_steps", 2, env=env, cwd=tmp_path).ok()
    assert sorted(len(read_metrics(folder)) for folder in (tmp_path / "runs").iterdir()) == [2, 8]


def test_trackers_and_the_profiler_get_the_run_and_wandb_continues_it(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = ["--tensorboard", "--wandb_project", "trial", "--wandb_watch", "all", "--wandb_log_model", "--profile"]
    env = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"), tmp_path / "wandb-home")
    env |= {"WANDB_API_KEY": "secret" * 7, "WANDB_ERROR_REPORTING": "false"}
    run = tmp_path / "my-run"
    logs = [train(run, *flags, "--stop_after_steps", 4, env=env).ok().stderr for _ in range(2)]
    # Without a driver, the profiler of a CUDA build says that it could not count the GPUs.
    assert "failed" not in "".join(logs).replace("viceCount failed with code", "")

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train_loss")] == pytest.approx(read_metrics(run))
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {
        f"run-{yaml.safe_load((run / 'run.yaml').read_text())['ladle']['id']}.wandb"
    }
    recorded = b"".join(file.read_bytes() for file in files)
    for word in (b"my-run", b"train_loss", b"eval_loss", b"gradients/embedding.weight", b"model.safetensors"):
        assert word in recorded
    assert not [path for path in run.rglob("*") if path.is_file() and b"secretsecret" in path.read_bytes()]
    assert json.loads((run / "profile/trace.json").read_text())["traceEvents"]
    assert len((run / "profile/top.txt").read_text().splitlines()) == 11


def test_each_step_and_rank_draws_its_own_dropout(train, tmp_path):
    def print_a_draw():
        from libs.training import TorchEngine

        accumulate = TorchEngine.accumulate
        TorchEngine.accumulate = lambda *args: (os.write(1, b"%f\n" % torch.rand(()).item()), accumulate(*args))

    assert len(set(train(tmp_path, "--train_steps", 2, before=print_a_draw, nproc=2).ok().stdout.split())) == 4


def test_init_from_refuses_another_tokenizer_of_the_same_size(train, text, tmp_path):
    (tmp_path / "other.txt").write_text("The quick brown foxes weren't there, were they? " * 40)
    train(tmp_path / "first", "--tokenizer", "bpe", "--vocab_size", 270).ok()
    flags = ["--init_from", tmp_path / "first", "--init_mode", "weights", "--train_path", tmp_path / "other.txt"]
    assert "another tokenizer" in train(tmp_path / "next", *flags, "--tokenizer", "bpe", "--vocab_size", 270).refusal()
    train(tmp_path / "next", *flags, "--tokenizer", tmp_path / "first").ok()

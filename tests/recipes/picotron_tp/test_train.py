"""The script as its users start it."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoTokenizer

from libs.data import builtin_text
from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from libs.training.run.file import write_run_file
from tests.launch import ROOT, free_port, load_recipe, read_metrics, run_script, start_script
from tests.recipes.picotron_tp.reference import SCRIPT, mean_loss, train_each
from tests.tiny_models import load_reference, save_tiny_model, tiny_config

recipe = load_recipe("picotron_tp", "train")
TINY = "--hidden_size 48 --intermediate_size 64 --num_hidden_layers 2 --seq_len 24 --dtype float32 --eval_iters 1"


def settings_of(flags, nproc=1):
    return parse_flags(recipe.Settings, flags.split() if isinstance(flags, str) else flags, nproc)


def test_the_default_preset_learns_and_exports_a_model_with_its_tokenizer(tmp_path):
    run_script(SCRIPT, *TINY.split(), "--train_steps", 30, "--learning_rate", 3e-3, "--output_dir", tmp_path).ok()
    losses = read_metrics(tmp_path)
    assert losses[0] > 5 and losses[-1] < 4
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path), load_reference(tmp_path)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == tokenizer.eos_token_id == 256
    assert mean_loss(model, torch.tensor([tokenizer.encode("    return the value of the list")])) < 4


def test_an_export_never_samples_an_id_that_the_tokenizer_lacks(tmp_path):
    train_each(1, [[*TINY.split(), "--vocab_size", "512", "--train_steps", "1", "--output_dir", str(tmp_path)]])
    sample = load_reference(tmp_path).generate(
        torch.tensor([[10]]), do_sample=True, top_k=0, min_new_tokens=30, max_new_tokens=30
    )
    assert sample.max() < 257


def test_an_early_checkpoint_is_exported_and_evaluated_without_the_training_data(tmp_path):
    for name, text in ("train", builtin_text()[:5000]), ("dev", builtin_text()[5000:5200]):
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    flags = [*TINY.split(), "--tp_size", "2", "--stop_after_steps", "2", "--tokenizer", "bpe", "--vocab_size", "300"]
    paths = {"train_path": "train.txt", "dev_path": "dev.txt", "output_dir": "run"}
    train_each(2, [flags + [f"--{flag}={tmp_path / name}" for flag, name in paths.items()]])
    (tmp_path / "train.txt").unlink()
    checkpoint, model = ("--checkpoint", tmp_path / "run/checkpoints/step-2"), tmp_path / "model"
    run_script("recipes/picotron_tp/export.py", *checkpoint, "--output_dir", model).ok()
    found = run_script(
        "recipes/picotron_tp/evaluate.py", *checkpoint, "--dev_path", tmp_path / "dev.txt", nproc=2
    ).json()

    ids = [
        *AutoTokenizer.from_pretrained(model).encode(builtin_text()[5000:5200]),
        load_reference(model).config.eos_token_id,
    ]
    rows = torch.tensor(ids).unfold(0, 25, 24)
    assert found["tokens"] == 24 * len(rows)
    assert found["loss"] == pytest.approx(mean_loss(load_reference(model), rows).item(), rel=1e-5)
    assert "not empty" in run_script("recipes/picotron_tp/export.py", *checkpoint, "--output_dir", model).refusal()


@pytest.mark.parametrize("nproc", [1, 2, 3, 4])
@pytest.mark.parametrize("axis", ["dp", "pp", "cp", "tp"])
def test_the_default_preset_fits_every_axis_up_to_four_ranks(monkeypatch, axis, nproc):
    monkeypatch.setenv("WORLD_SIZE", str(nproc))
    settings = settings_of(f"--{axis}_size {nproc}", nproc)
    assert settings.layout().world_size == nproc
    assert recipe.Source(settings, settings.layout()).read_data().vocab_size == 257


def test_the_tutorial_command_logs_once_from_the_last_stage_under_its_name(tmp_path):
    def watch_wandb():
        import wandb

        def init(start=wandb.init, **options):
            print("wandb", os.environ["RANK"], options["project"], options["name"])
            return start(**options)

        wandb.init = init

    flags = f"--pp_size 2 --run_name process_group_manager --use_wandb --omp_num_threads 1 --train_steps 2 {TINY}"
    result = run_script(SCRIPT, *flags.split(), "--output_dir", tmp_path, nproc=2, before=watch_wandb).ok()
    assert result.stdout.splitlines() == ["wandb 1 picotron_tutorial process_group_manager_DP(1)-PP(2)-TP(1)-Rank(1)"]
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 1
    stored = yaml.safe_load((tmp_path / "run.yaml").read_text())
    assert stored["cpu_threads"] == 1 and not {"run_name", "use_wandb", "omp_num_threads"} & stored.keys()
    assert settings_of(["--config", str(tmp_path / "run.yaml")], 2).pp_size == 2


def test_the_small_models_learning_rate_is_not_a_named_models():
    assert settings_of("").learning_rate == 3e-3
    assert settings_of("--model_name some/llama --pretrained").learning_rate == 3e-4


def test_the_tutorial_preset_has_the_scripts_defaults_and_resizes_the_heads(tmp_path):
    tiny_config(hidden_size=960, num_attention_heads=15, num_key_value_heads=5).save_pretrained(tmp_path)
    settings = settings_of(["--config", "tutorial", "--model_name", str(tmp_path)])
    expected = {"seed": 42, "seq_len": 32, "micro_batch_size": 1, "learning_rate": 3e-4, "pp_engine": "afab"}
    expected |= {"adam_beta2": 0.999, "weight_decay": 0.01, "grad_clip": 0, "pretrained": False}
    assert {name: getattr(settings, name) for name in expected} == expected
    config = recipe.Source(settings, settings.layout()).config
    assert (config.num_hidden_layers, config.num_attention_heads, config.num_key_value_heads) == (32, 16, 4)
    assert config.head_dim == 60


def test_an_export_has_the_changed_sizes_and_the_base_type_and_needs_no_tokenizer(bench, tmp_path):
    base = save_tiny_model(tmp_path / "base", dtype=torch.bfloat16, vocab_size=257)
    for file in [*base.glob("tokenizer*"), *base.glob("*.safetensors"), *base.glob("*.jinja")]:
        file.unlink()
    more = "--pretrained false --num_attention_heads 2 --num_hidden_layers 1 --tie_word_embeddings false"
    train_each(1, [bench.flags(base, tmp_path / "run", f"{more} --train_steps 1")])
    config = load_reference(tmp_path / "run").config
    assert (config.head_dim, config.num_hidden_layers, config.tie_word_embeddings) == (16, 1, False)
    assert json.loads((tmp_path / "run/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("nproc", "flags", "message"),
    [
        (4, "--tp_size 3", "does not divide the number of processes, 4.*multiple of 3.*one of 1, 2, 4"),
        (4, "--tp_size 2 --dp_size 3", "= 6 is not the number of processes, 4.*--dp_size 2"),
        (1, "--pp_size 2", "Start a multiple of 2 with torchrun"),
        (5, "--tp_size 5", "12 attention heads. Use one of 1, 2, 3, 4, 6, 12"),
        (2, "--cp_size 2 --seq_len 30", "multiple of 4, such as 28 or 32"),
        (6, "--cp_size 2 --tp_size 3 --seq_len 8", "multiple of 12, such as 12"),
        (3, "--tp_size 3 --seq_len 32", "multiple of 3, such as 30 or 33"),
        (5, "", "--global_batch_size 12 does not divide over 5.*10 or 15.*1, 2, 3, 4, 6, 12"),
        (5, "--pp_size 5", "more stages than the model's 4 layers. Use --pp_size 4"),
        (3, "--pp_size 3 --pp_engine interleaved", "--pp_chunks 2 makes more stages.*Use --pp_size 2"),
        (4, "--tp_size 4 --intermediate_size 6", "no part of the MLP"),
        (1, "--num_key_value_heads 5", "one of 1, 2, 3, 4, 6, 12"),
        (1, "--num_attention_heads 20", "not a multiple of the number of attention heads"),
        (1, "--hidden_size 36", "RoPE needs an even size"),
        (1, "--pp_chunks 3", "it is for --pp_engine interleaved"),
        (1, "--pretrained", "needs --model_name"),
        (1, '--architecture {"hiden_size":8}', '"hiden_size" is not one of'),
        (1, '--architecture {"hidden_act":"gelu"}', "hidden_act gelu"),
        (1, '--architecture {"attention_dropout":0.1}', "attention_dropout 0.1"),
        (1, "--model_name TIED --pretrained --num_hidden_layers 2", "are for num_hidden_layers 4, not 2"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_with_sizes_that_would(bench, monkeypatch, nproc, flags, message):
    monkeypatch.setenv("WORLD_SIZE", str(nproc))
    with pytest.raises(UserError, match=message):
        settings = settings_of(
            [str(bench.folder / "tied") if word == "TIED" else word for word in flags.split()], nproc
        )
        recipe.Source(settings, settings.layout())


def test_another_family_and_weights_that_do_not_match_their_config_are_refused(tmp_path):
    settings = settings_of(["--model_name", str(save_tiny_model(tmp_path / "qwen", "qwen2"))])
    with pytest.raises(UserError, match="is a qwen2 model"):
        recipe.Source(settings, settings.layout())
    config = save_tiny_model(tmp_path / "llama") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    settings = settings_of(["--model_name", str(config.parent), "--pretrained"])
    with pytest.raises(UserError, match=r"model\.layers\.2.*lacks it"):
        recipe.Source(settings, settings.layout())


def test_a_refusal_is_printed_once_and_leaves_no_folder(tmp_path):
    result = run_script(SCRIPT, "--cp_size", 2, "--seq_len", 30, "--output_dir", tmp_path / "run", nproc=2)
    assert result.refusal().count("error:") == 1 and not (tmp_path / "run").exists()


def test_when_one_rank_fails_inside_the_pipeline_all_exit_and_its_error_is_shown(bench, tmp_path):
    def fail_on_rank_three():
        from libs.kernels import Kernels

        if os.environ["RANK"] == "3":
            Kernels.swiglu = lambda *args: 1 / 0

    job = start_script(
        SCRIPT, *bench.flags("tied", tmp_path, "--pp_size 2 --cp_size 2"), nproc=4, before=fail_on_rank_three
    )
    result = job.wait(grace=15)
    assert result.status == 1 and "ZeroDivisionError" in result.stderr and "Connection" not in result.stderr


@pytest.mark.slow
def test_smollm2_on_three_ranks_has_transformers_loss_then_trains_and_exports(tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M", builtin_text()[:20000]
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    flags = "--config smollm2_135m --pretrained --tp_size 3 --seq_len 48 --global_batch_size 2 --train_steps 2"
    flags += " --shuffle false --learning_rate 1e-4 --val_fraction 0 --device cpu --dtype float32"
    run = tmp_path / "run"
    run_script(SCRIPT, *flags.split(), "--train_path", tmp_path / "text.txt", "--output_dir", run, nproc=3).ok()
    rows = torch.tensor(AutoTokenizer.from_pretrained(run).encode(text[:2000])[:97]).unfold(0, 49, 48)
    with torch.no_grad():
        before, after = (mean_loss(load_reference(folder), rows).item() for folder in (name, run))
    assert read_metrics(run)[0] == pytest.approx(before, rel=1e-5) and after < before - 0.1
    assert json.loads((run / "config.json").read_text())["torch_dtype"] == "bfloat16"


@pytest.mark.slow
def test_two_torchrun_agents_train_one_job(bench, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=2"]
    command += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    flags = bench.flags("tied", tmp_path, "--tp_size 2 --pp_size 2")
    agents = [
        subprocess.Popen([*command, f"--node_rank={node}", ROOT / SCRIPT, *flags], env=local_environment())
        for node in range(2)
    ]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    bench.check("tied", tmp_path)


def local_environment():
    return os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


# As much of Slurm as the script uses. Like the real srun, this one outlives a signal to the job.
_SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
trap : USR1 TERM
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & tasks[task]=$!; done
echo "${tasks[@]}" > "$(dirname "$0")/tasks"
wait "${tasks[0]}" && wait "${tasks[1]}"
"""
_SCONTROL = """#!/bin/bash
if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> "$(dirname "$0")/asked"; fi
"""


@pytest.mark.slow
def test_the_slurm_script_saves_when_preempted_requeues_and_finishes(bench, tmp_path):
    for name, text in ("srun", _SRUN), ("scontrol", _SCONTROL):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "n", "NTASKS": "2", "NTASKS_PER_NODE": "2", "CPUS_PER_TASK": "1"}
    env = local_environment() | {f"SLURM_{key}": value for key, value in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{env['PATH']}", "PYTHON": sys.executable, "MASTER_PORT": str(free_port())}
    run = tmp_path / "run"
    command = ["bash", ROOT / "docs/train.sbatch", ROOT / SCRIPT, run, *bench.flags("tied", run, "--tp_size 2")]

    job = subprocess.Popen(command, env=env)
    while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size):
        assert job.poll() is None
        time.sleep(0.01)
    for task in (tmp_path / "tasks").read_text().split():
        os.kill(int(task), signal.SIGTERM)
    assert job.wait(120) == 0 and len(read_metrics(run)) < 10

    subprocess.run(command, env=env, check=True, timeout=300)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    bench.check("tied", run)


def test_the_slurm_script_requeues_after_a_stall_but_not_for_ever_and_not_after_an_error(tmp_path):
    run = tmp_path / "run"
    (run / "checkpoints").mkdir(parents=True)
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "n", "NTASKS": "2", "NTASKS_PER_NODE": "2", "CPUS_PER_TASK": "1"}
    env = {f"SLURM_{key}": value for key, value in slurm.items()} | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    write_run_file(
        tmp_path, {}, {"status": "timed out in step 3 after --timeout_minutes 30: rank 1 stopped responding"}
    )

    def is_requeued(srun):
        for name, text in ("srun", f"#!/bin/bash\n{srun}\n"), ("scontrol", _SCONTROL):
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        (tmp_path / "asked").write_text("")
        subprocess.run(["bash", ROOT / "docs/train.sbatch", "train.py", run], env=env, check=False)
        return (tmp_path / "asked").read_text() == "requeue 7\n"

    assert is_requeued(f"cp {tmp_path / 'run.yaml'} {run}; exit 137")  # srun reports the frozen rank that it killed.
    assert not is_requeued("exit 2")  # run.yaml still tells of the earlier stall.
    assert [is_requeued("exit 124") for _ in range(2)] == [True, False]
    (run / "checkpoints" / "step-9").mkdir()
    assert is_requeued("exit 124")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("more", "tolerance"),
    [
        ("--kernels triton", 1e-4),
        ("--kernels triton --dtype bfloat16", 1e-2),
        ("--dtype bfloat16 --compile --activation_checkpointing", 1e-2),
    ],
)
def test_one_gpu_trains_as_transformers_does(bench, tmp_path, more, tolerance):
    run_script(SCRIPT, *bench.flags("untied", tmp_path, f"--device cuda {more}")).ok()
    expected = bench.trained("untied")
    np.testing.assert_allclose(read_metrics(tmp_path), expected.losses, rtol=tolerance)
    np.testing.assert_allclose(read_metrics(tmp_path, "grad_norm"), expected.norms, rtol=5 * tolerance)
    assert mean_loss(load_reference(tmp_path), bench.rows("dev")).item() == pytest.approx(
        expected.eval_loss, rel=tolerance
    )


@pytest.mark.gpu
@pytest.mark.parametrize("more", ["", "--activation_checkpointing"])
def test_one_gpu_needs_about_the_memory_that_was_planned(tmp_path, more):
    flags = "--hidden_size 1536 --intermediate_size 4096 --num_hidden_layers 4 --vocab_size 32000 --seq_len 4096"
    flags += f" --micro_batch_size 4 --global_batch_size 8 --train_steps 3 --val_fraction 0 --device cuda {more}"
    (planned,) = run_script(SCRIPT, *flags.split(), "--dry_run").json()["memory_bytes"]
    run_script(SCRIPT, *flags.split(), "--output_dir", tmp_path).ok()
    assert planned / 2**30 == pytest.approx(max(read_metrics(tmp_path, "peak_memory_gib")), rel=0.15)


def test_init_from_refuses_another_tokenizer_of_the_same_size(tmp_path):
    def train(name, text, *flags):
        (tmp_path / f"{name}.txt").write_text(text * 60)
        data = ["--train_path", tmp_path / f"{name}.txt", "--tokenizer", "bpe", "--vocab_size", 265]
        return run_script(SCRIPT, *TINY.split(), "--train_steps", 1, *data, "--output_dir", tmp_path / name, *flags)

    train("first", "The quick brown foxes weren't there, were they? ").ok()
    flags = ["--init_from", tmp_path / "first", "--init_mode", "weights"]
    assert "tokenizer" in train("next", "Pack my box with five dozen liquor jugs. ", *flags).refusal()

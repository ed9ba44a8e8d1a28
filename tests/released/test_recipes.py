"""The promised release's recipes run unchanged on today's libraries, and the runs that any release stopped continue.

The reference is always what the released code itself does with the same flags. Today's libraries run under the
released recipes, which users have copied, and under today's recipes.
"""

import functools
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from libs.training import open_checkpoint, read_run_file
from tests.launch import ROOT, read_metrics, run_script
from tests.released.conftest import PROMISED
from tests.tiny_models import save_tiny_model
from tests.tiny_moe import save_tiny_moe

pytestmark = pytest.mark.slow

STEPS, STOP = 6, 3  # 14 training chats in batches of 4, so the second epoch starts after the stop.
COMMON = f"--train_steps {STEPS} --global_batch_size 4 --eval_interval 2 --learning_rate 3e-3 --dtype float32"
TEXT = "--train_path {text} --seq_len 24 --val_fraction 0.05"
SFT = "--base_model {llama} --data_path {chats} --seq_len 128 --val_set_size 4"
LLAMA = "--hidden_size 48 --intermediate_size 64 --num_hidden_layers 2"

# name: (recipe, ranks, flags)
RUNS = {
    "pretrain": ("pretrain_gpt", 1, f"{TEXT} --num_layers 1 --d_model 32 --dropout 0.1 --sample_tokens 4"),
    "picotron": ("picotron_tp", 2, f"{TEXT} {LLAMA} --tp_size 2"),
    "sft_fsdp": ("sft_llama_fsdp", 2, f"{SFT} --preview_tokens 2"),
    "sft_lora": ("sft_llama_fsdp", 1, f"{SFT} --lora_rank 2 --preview_tokens 2"),
    "sft_zero": ("sft_llama_fsdp", 2, f"{SFT} --deepspeed_config zero2 --preview_tokens 0"),
    "esft": ("esft_deepseek_moe", 1, "--base_model_path {moe} --train_dataset {chats} --general_dataset {general} "
             "--seq_len 128 --val_set_size 4 --top_p 0.4"),
    "dpo": ("dpo", 1, "--base_model {llama} --data_path {pairs} --seq_len 128 --val_set_size 4"),
    "grpo": ("grpo", 1, "--base_model {llama} --data_path {prompts} --seq_len 128 --val_set_size 4 --beta 0.1 "
             "--reward {rewards}:spread --num_generations 4 --max_new_tokens 6"),
}  # fmt: skip
FIRST_RELEASE = [("182c2f4", name) for name in RUNS if name not in ("dpo", "grpo")]
# script: (the run that it reads, flags)
SCRIPTS = {
    "pretrain_gpt/prepare.py": (None, "--train_path {text} --tokenizer bytes --workers 1 --output_dir {out}"),
    "pretrain_gpt/evaluate.py": ("pretrain", "--checkpoint {run} --dev_path {text}"),
    # Greedy, because a seed's random draws are the same only within one release.
    "pretrain_gpt/sample.py": ("pretrain", "--checkpoint {run} --prompt the --max_new_tokens 8 --temperature 0 "
                               "--dtype float32"),
    "pretrain_gpt/export.py": ("pretrain", "--checkpoint {run} --output_dir {out}"),
    "picotron_tp/evaluate.py": ("picotron", "--checkpoint {run} --dev_path {text}"),
    "picotron_tp/export.py": ("picotron", f"--checkpoint {{run}}/checkpoints/step-{STEPS} --output_dir {{out}}"),
    "sft_llama_fsdp/inspect_data.py": (None, SFT),
    "sft_llama_fsdp/evaluate.py": ("sft_fsdp", "--checkpoint {run} --data_path {chats} --dtype float32"),
    "sft_llama_fsdp/chat.py": ("sft_lora", "--checkpoint {run} --prompt the --max_new_tokens 8 --dtype float32"),
    "sft_llama_fsdp/export.py": ("sft_lora", "--checkpoint {run} --merge --output_dir {out}"),
    "dpo/inspect_data.py": (None, "--base_model {llama} --data_path {pairs} --seq_len 128"),
    "esft_deepseek_moe/select_experts.py": (None, "--base_model_path {moe} --train_dataset {chats} --seq_len 128 "
                                            "--dtype float32 --output_path {out}/experts.json"),
    "esft_deepseek_moe/evaluate.py": ("esft", "--adapter_dir {run} --data_path {chats} --seq_len 128 --dtype float32"),
    "esft_deepseek_moe/merge.py": ("esft", "--adapter_dir {run} --output_dir {out}"),
}  # fmt: skip


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("inputs"), random.Random(0)

    def words(most):
        return " ".join(draw.choices(["the", "cat", "is", "of", "going", "to", "sea"], k=draw.randint(most // 4, most)))

    def turns(count):
        return [{"role": role, "content": words(5)} for role in ("user", "assistant") * count]

    texts = {
        "text.txt": words(800),
        "chats.jsonl": "\n".join(json.dumps({"messages": turns(1 + index % 2)}) for index in range(18)),
        "general.jsonl": "\n".join(json.dumps({"text": words(12)}) for _ in range(20)),
        "pairs.jsonl": "\n".join(
            json.dumps({"prompt": words(5), "chosen": f"a {words(5)}", "rejected": f"b {words(5)}"}) for _ in range(18)
        ),
        "prompts.jsonl": "\n".join(json.dumps({"prompt": f"{index} {words(5)}"}) for index in range(18)),
        "rewards.py": "def spread(completion_ids, **_):\n    return [sum(ids) % 7 / 7 for ids in completion_ids]",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    models = {"llama": save_tiny_model(folder / "llama"), "moe": save_tiny_moe(folder / "moe")}
    return models | {Path(name).stem: folder / name for name in texts}


def fill_in(flags, **paths):
    return [word.format(**paths) for word in flags.split()]


@pytest.fixture(scope="module")
def train(inputs):
    def train(run_script, name, folder, *more):
        recipe, nproc, flags = RUNS[name]
        flags = [*fill_in(f"{COMMON} {flags} --device cpu", **inputs), "--output_dir", folder, *more]
        run_script(f"recipes/{recipe}/train.py", *flags, nproc=nproc).ok()
        return folder

    return train


@pytest.fixture(scope="module")
def released_run(releases, train):
    """The folder of a run that the released code finished, or stopped."""

    def released_run(name, stopped=False, commit=PROMISED):
        release = releases(commit)
        folder = release.folder / f"{name}-{'stopped' if stopped else 'finished'}"
        flags = ["--stop_after_steps", STOP] * stopped
        return folder if folder.exists() else train(release.run_script, name, folder, *flags)

    return released_run


@pytest.fixture(scope="module")
def released_result(releases, released_run, inputs):
    """What the released code's script printed, and the folder that it wrote."""

    @functools.cache
    def released_result(script):
        release = releases(PROMISED)
        (run, flags), out = SCRIPTS[script], release.folder / script.replace("/", "-")
        flags = fill_in(flags, run=run and released_run(run), out=out, **inputs)
        return release.run_script(f"recipes/{script}", *flags).ok().stdout, out

    return released_result


@pytest.fixture(params=["released_recipes", "todays_recipes"])
def on_todays_libs(request, releases):
    tree = releases(PROMISED).tree if request.param == "released_recipes" else ROOT
    return lambda script, *flags, **options: run_script(tree / script, *flags, **options)


def assert_same_losses(folder, reference):
    def losses(folder):
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        keys = ("loss", "grad_norm", "eval_loss", "eval_reward")
        return {(row["step"], key): row[key] for row in rows for key in keys if key in row and row["step"] > 0}

    assert len([key for step, key in losses(reference) if step == STEPS]) == 3
    assert losses(folder) == pytest.approx(losses(reference), rel=1e-5)


def weights_in(folder):
    return {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_has_the_released_losses(name, on_todays_libs, train, released_run, tmp_path):
    assert_same_losses(train(on_todays_libs, name, tmp_path), released_run(name))
    assert weights_in(tmp_path).keys() == weights_in(released_run(name)).keys() != set()


@pytest.mark.parametrize(
    ("commit", "name", "copied"),
    [
        *((PROMISED, name, copied) for name in RUNS for copied in (True, False)),
        *((*run, False) for run in FIRST_RELEASE),
    ],
)
def test_a_run_that_the_release_stopped_continues(commit, name, copied, train, releases, released_run, tmp_path):
    release, folder = releases(commit), shutil.copytree(released_run(name, True, commit), tmp_path / "run")
    before, tree = (folder / "metrics.jsonl").read_text(), release.tree if copied else ROOT
    # With the release's cache, too.
    train(lambda script, *flags, **options: run_script(tree / script, *flags, env=release.env, **options), name, folder)
    assert_same_losses(folder, released_run(name, False, commit))
    # Those rows hold timings, so a run that had started again from step 1 would have other ones.
    assert before.count('"loss"') == STOP and (folder / "metrics.jsonl").read_text().startswith(before)
    kind = {"pretrain": "gpt"}.get(name, name.partition("_")[0])
    for run in (folder, released_run(name, True, commit)):
        assert read_run_file(run)[1]["kind"] == open_checkpoint(run).kind == kind


def test_a_mix_that_the_release_stopped_continues_with_its_short_steps(train, releases, inputs, tmp_path):
    (tmp_path / "short.txt").write_text(inputs["text"].read_text()[:130])
    (tmp_path / "other.txt").write_text(inputs["text"].read_text()[200:360])
    mix, released = ("--train_path", f"{tmp_path}/short.txt:1,{tmp_path}/other.txt:2"), releases(PROMISED).run_script
    whole = train(released, "pretrain", tmp_path / "whole", *mix)
    train(released, "pretrain", tmp_path / "run", *mix, "--stop_after_steps", 2)
    train(run_script, "pretrain", tmp_path / "run", *mix, "--stop_after_steps", 4)
    train(run_script, "pretrain", tmp_path / "run", *mix)
    assert read_metrics(tmp_path / "run") == pytest.approx(read_metrics(whole), rel=1e-5)
    assert len(set(read_metrics(whole, "tokens"))) == 2


def test_a_released_fine_tune_gets_exact_cursors_under_other_weights(train, releases, inputs, tmp_path):
    mix, released = "{chats}:{0},{general}:1", releases(PROMISED).run_script
    flags = ["--preview_tokens", 0, "--data_path"]
    train(released, "sft_lora", tmp_path / "run", *flags, mix.format(3, **inputs), "--stop_after_steps", 2)
    train(run_script, "sft_lora", tmp_path / "next", *flags, mix.format(1, **inputs), "--init_from", tmp_path / "run")
    start = read_run_file(tmp_path / "next")[1]["start"]["position"]["cursors"]
    assert [cursor["stretches"][0]["draws"] for cursor in start.values()] == [6, 2]
    assert open_checkpoint(tmp_path / "next").run_state["position"]["cursors"].keys() == start.keys()


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_other_scripts_give_the_released_results(
    script, on_todays_libs, released_run, released_result, inputs, tmp_path
):
    (run, flags), out = SCRIPTS[script], tmp_path / "out"
    flags = fill_in(flags, run=run and released_run(run), out=out, **inputs)
    result = on_todays_libs(f"recipes/{script}", *flags).ok()
    printed, written = released_result(script)
    assert {file.name for file in written.glob("*")} <= {file.name for file in out.glob("*")}
    if weights := weights_in(written):
        torch.testing.assert_close(weights_in(out), weights, rtol=1e-5, atol=1e-7)
    elif printed.rstrip().endswith("}"):
        for key, value in json.loads(printed.replace(str(written), str(out)).splitlines()[-1]).items():
            expected = pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
            assert key == "seconds" or result.json()[key] == expected, key
    else:
        assert result.stdout == printed != ""

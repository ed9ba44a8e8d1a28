"""Mixtures, anneals and branches in the recipes. Each token id occurs once in the data, so it says where it is from."""

import json
import re
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest

from libs.data import Examples
from libs.errors import UserError
from libs.training import TorchEngine, open_checkpoint, read_run_file
from libs.training.checkpoints.checkpoint import write_manifest
from tests.launch import ROOT, read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import call
from tests.tiny_models import save_tiny_model

TINY = {
    "pretrain_gpt": "--d_model 16 --num_layers 1 --num_heads 2 --sample_tokens 0 --optimizer adamw",
    "picotron_tp": "--hidden_size 48 --intermediate_size 32 --num_hidden_layers 1",
}
COMMON = "--vocab_size 1500 --dtype float32 --device cpu --lr_scheduler wsd --val_fraction 0.2 --eval_iters 1"


def record_targets():
    accumulate = TorchEngine.accumulate

    def recording(engine, batch):
        with open("seen.txt", "a") as file:
            file.write("".join(f"{i}\n" for micro in batch.micro_batches for i in micro["targets"].ravel() if i >= 0))
        accumulate(engine, batch)

    TorchEngine.accumulate = recording


def run(folder, recipe, flags, script="train.py", **options):
    flags = f"{TINY[recipe]} {COMMON} {flags}" if script == "train.py" else flags
    return run_script(f"recipes/{recipe}/{script}", *flags.split(), cwd=folder, before=record_targets, **options)


def seen(folder):
    ids = list(map(int, (folder / "seen.txt").read_text().split()))
    (folder / "seen.txt").unlink()
    return ids


@pytest.fixture
def folder(tmp_path):
    for index, name in enumerate("abc"):
        np.save(tmp_path / f"{name}.npy", np.arange(500 * index, 500 * index + 500))
    return tmp_path


@pytest.mark.parametrize(
    ("recipe", "nproc"),
    [
        ("pretrain_gpt", 2),
        pytest.param("pretrain_gpt", 1, marks=pytest.mark.slow),
        pytest.param("picotron_tp", 1, marks=pytest.mark.slow),
        pytest.param("picotron_tp", 3, marks=pytest.mark.slow),
    ],
)
def test_a_branch_with_other_weights_batch_and_length_repeats_no_token(folder, recipe, nproc):
    train = partial(run, folder, recipe)
    first = "--train_path a.npy:3,b.npy:1 --seq_len 4 --global_batch_size 8 --train_steps 10 --decay_steps 2"
    train(f"{first} --warmup_ratio 0.5 --stop_after_steps 8 --output_dir first").ok()
    before = seen(folder)
    second = "--train_path c.npy:1,b.npy:2,a.npy:3 --seq_len 8 --global_batch_size 6 --train_steps 40 --decay_steps 2"
    second += " --warmup_ratio 0.5 --init_from first --output_dir second"
    train(f"{second} --stop_after_steps 12", nproc=nproc).ok()
    shutil.rmtree(folder / "first")
    train(f"{second} --stop_after_steps 16").ok()
    everything = before + seen(folder)
    assert len(set(everything)) == len(everything) == 8 * 32 + 8 * 48
    counts = Counter(token // 500 for token in everything)
    assert counts == {0: 384, 1: 192, 2: 64} and max(token % 500 for token in everything) < 400
    for index, name in enumerate("abc"):
        assert read_metrics(folder / "second", f"epochs/{name}")[-1] == pytest.approx(counts[index] / 399, abs=0.02)
    rates = read_metrics(folder / "second", "lr")
    assert rates == pytest.approx([open_checkpoint(folder / "second").settings["learning_rate"]] * 8)

    shown = run(folder, recipe, "--output_dir second --step 16", "inspect_data.py").ok().stdout
    inputs = [int(word) for row in re.findall(r"^[\d ]+$", shown, re.MULTILINE) for word in row.split()]
    assert [token + 1 for token in inputs] == everything[-48:] and "3 from a, 2 from b, 1 from c" in shown


@pytest.mark.parametrize("recipe", ["pretrain_gpt", pytest.param("picotron_tp", marks=pytest.mark.slow)])
def test_an_anneal_changes_the_mix_for_the_decay_and_validation_keeps_its_weights(folder, recipe):
    flags = "--train_path a.npy:3,b.npy:1 --anneal_path c.npy:1,b.npy:1 --seq_len 8 --global_batch_size 8"
    flags += " --train_steps 8 --warmup_steps 1 --decay_steps 3 --output_dir run"
    run(folder, recipe, f"{flags} --stop_after_steps 6").ok()
    run(folder, recipe, f"{flags} --eval_iters 2").ok()
    tokens = seen(folder)
    assert len(set(tokens)) == len(tokens)
    assert [Counter(token // 500 for token in part) for part in (tokens[:320], tokens[320:])] == [
        {0: 240, 1: 80},
        {1: 96, 2: 96},
    ]
    logged = {name: read_metrics(folder / "run", f"eval_loss{name}") for name in ("", "/a", "/b", "/c")}
    assert logged[""] == pytest.approx(0.75 * np.array(logged["/a"]) + 0.25 * np.array(logged["/b"]))
    printed = run(folder, recipe, "--checkpoint run", "evaluate.py").json()
    for name, losses in logged.items():
        assert printed[f"loss{name}"] == pytest.approx(losses[-1], rel=1e-5)


def test_the_log_points_out_a_spike_and_one_command_rolls_it_back(folder):
    ids = np.tile([1, 2], 200)
    ids[241:249] = np.arange(700, 708)  # Step 31's targets.
    np.save(folder / "a.npy", ids)
    flags = "--train_path a.npy --shuffle false --seq_len 8 --global_batch_size 1 --train_steps 40 --learning_rate 0.1"
    flags += " --save_interval 9 --keep_checkpoints 1 --eval_interval 0 --output_dir run"
    assert "Loss spike at step 31" in run(folder, "pretrain_gpt", f"{flags} --stop_after_steps 38").ok().stderr
    seen(folder)
    assert "after step 27" in run(folder, "pretrain_gpt", f"{flags} --skip_steps 31-32").ok().stderr
    assert set(seen(folder)) == {1, 2} and len(read_metrics(folder / "run")) == 38


@pytest.mark.parametrize("sample", ["run-v1", pytest.param("run-v2", marks=pytest.mark.slow)])
def test_a_released_checkpoint_gets_its_cursors(tmp_path, sample):
    folder = shutil.copytree(ROOT / "tests" / "formats" / sample, tmp_path / "copy")
    (folder / "other.txt").write_text("Other words. " * 30)
    shown = partial(run, folder, "pretrain_gpt", script="inspect_data.py")

    def tokens(result):
        spans = re.findall(r"(\d+)-(\d+)", " ".join(re.findall(r"row \d+: text, tokens (.*)", result.ok().stdout)))
        return {at for first, last in spans for at in range(int(first), int(last) + 1)}

    before = tokens(shown("--output_dir run --step 1")) | tokens(shown("--output_dir run --step 2"))
    flags = "--config run/run.yaml --init_from run/checkpoints/step-2 --train_path other.txt:1,text.txt:2 --seq_len 3"
    flags += " --global_batch_size 9 --train_steps 3 --output_dir next"
    assert "not found" not in run_script("recipes/pretrain_gpt/train.py", *flags.split(), cwd=folder).ok().stderr
    after = tokens(shown("--output_dir next --step 3"))
    cursors = open_checkpoint(folder / "next").run_state["position"]["cursors"].values()
    assert len(after) == 18 and not before & after and max(len(cursor["stretches"]) for cursor in cursors) == 2


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Each step's examples, from a.jsonl and b.jsonl."""
    for name in "ab":
        texts = (json.dumps({"text": f"{name} " * (2 * count + (name == "a"))}) for count in range(1, 13))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(texts))
    examples, pack = [], Examples.pack

    def recording(self, indices, batching):
        examples.append([tuple(self[index][0].ids.tolist()) for index in indices])
        return pack(self, indices, batching)

    monkeypatch.setattr(Examples, "pack", recording)
    return examples


@pytest.fixture
def flags(tmp_path):
    flags = {"base_model": save_tiny_model(tmp_path / "base"), "val_set_size": 0, "preview_tokens": 0, "seq_len": 128}
    return flags | {"share_prefixes": False, "dtype": "float32", "device": "cpu"}


def test_a_fine_tuning_branch_with_other_weights_and_batch_repeats_no_example(tmp_path, examples, flags):
    a, b, first = tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path / "first"
    call("train", **flags, data_path=f"{a},{b}", global_batch_size=4, train_steps=2, output_dir=first)
    flags |= {"init_from": first, "data_path": f"{b}:1,{a}:1", "global_batch_size": 6}
    with pytest.raises(UserError, match="Give --train_steps"):
        call("train", **flags, num_epochs=2, output_dir=tmp_path / "second")
    call("train", **flags, train_steps=4, output_dir=tmp_path / "second")
    assert list(map(len, examples)) == [4, 4, 6, 6] and len({ids for step in examples for ids in step}) == 20
    assert sum(read_metrics(tmp_path / "second", f"epochs/{name}")[-1] for name in "ab") == pytest.approx(20 / 12)


def test_a_fine_tuning_checkpoint_without_cursors_gets_them_from_its_own_mix(tmp_path, examples, flags, caplog):
    a, b, first = tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path / "first"
    call("train", **flags, data_path=f"{a}:3,{b}:1", global_batch_size=4, train_steps=2, output_dir=first)
    stored = open_checkpoint(first)
    position = stored.run_state.pop("position")
    write_manifest(stored)
    flags |= {"init_from": first, "global_batch_size": 6, "train_steps": 3}
    call("train", **flags, data_path=a, output_dir=tmp_path / "second")
    assert read_run_file(tmp_path / "second")[1]["start"]["position"] == position
    assert len({ids for step in examples for ids in step}) == 14
    assert "not found" not in caplog.text and "from the beginning" not in caplog.text
    call("train", **flags | {"val_set_size": 2}, data_path=a, output_dir=tmp_path / "third")
    assert "Reading a from the beginning" in caplog.text


@pytest.mark.parametrize("recipe", ["picotron_tp", pytest.param("pretrain_gpt", marks=pytest.mark.slow)])
def test_a_plan_without_data_assumes_full_steps(tmp_path, recipe):
    flags = "--seq_len 8192 --global_batch_size 512 --dry_run --plan_gpu H100"
    assert "at most 4,194,304 in a step" in run(tmp_path, recipe, flags).ok().stdout

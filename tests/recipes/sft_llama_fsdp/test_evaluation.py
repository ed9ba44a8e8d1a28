"""Evaluation that can be trusted for comparisons, and the checks of the model against the data."""

import json

import pytest

from libs.errors import UserError
from tests.launch import read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import (
    COMMON,
    RECIPE,
    call,
    command_line,
    conversations,
    encode,
    mean_loss,
    relation_records,
    write_records,
)
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer


@pytest.fixture
def evaluate(capsys):
    def run(**flags):
        call("evaluate", dtype="float32", **flags)
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("kind", ["split", "dev_path", "relations"])
def test_evaluate_defaults_to_the_examples_that_the_run_held_out(inputs, tmp_path, evaluate, kind):
    flags = {
        "split": {"val_set_size": 4, "seed": 3, "lora_rank": 2, "random_concat_ratio": 0.5},
        "dev_path": {"dev_path": write_records(tmp_path / "dev.jsonl", conversations(seed=1)[5:9])},
        "relations": {
            **{"data_path": write_records(tmp_path / "relations.txt", relation_records(16)), "val_set_size": 4},
            **{"relation_prompt": "short", "max_per_relation": 2, "seq_len": 256},
        },
    }[kind]
    call("train", **COMMON | inputs | flags, train_steps=2, output_dir=tmp_path / "run")
    for checkpoint in (tmp_path / "run", tmp_path / "run/checkpoints/step-2"):
        result = evaluate(checkpoint=checkpoint)
        assert result["examples"] == 4 and ("micro_f1" in result) == (kind == "relations")
        assert result["loss"] == pytest.approx(read_metrics(tmp_path / "run", "eval_loss")[-1], rel=1e-5)


def test_held_out_examples_that_cannot_be_found_again_are_refused(inputs, tmp_path, evaluate):
    data_path, run = write_records(tmp_path / "chats.jsonl", conversations()), tmp_path / "run"
    call("train", **COMMON | inputs | {"data_path": data_path, "val_set_size": 4}, train_steps=1, output_dir=run)
    with pytest.raises(UserError, match="--seq_len could change which examples"):
        evaluate(checkpoint=run, seq_len=40)
    write_records(data_path, conversations()[::-1])
    with pytest.raises(UserError, match="training data has changed"):
        evaluate(checkpoint=run)
    with pytest.raises(UserError, match="--data_path is needed"):
        evaluate(checkpoint=inputs["base_model"])


def test_a_run_and_its_base_model_are_scored_on_the_same_examples_whatever_the_runs_seq_len(inputs, tmp_path, evaluate):
    lengths = sorted(len(encode(record)[0]) for record in conversations())
    call("train", **COMMON | inputs | {"seq_len": lengths[5]}, train_steps=1, output_dir=tmp_path)
    assert lengths[5] < lengths[-1]
    for model in (tmp_path, inputs["base_model"]):
        result = evaluate(checkpoint=model, data_path=inputs["data_path"])
        assert result["examples"] == len(lengths)
        assert result["loss"] == pytest.approx(mean_loss(load_reference(model), conversations()).item(), rel=1e-5)


def test_step_0_scores_the_base_model_on_examples_that_no_layout_changes(inputs, tmp_path):
    flags = (
        COMMON | inputs | {"dev_path": inputs["data_path"], "global_batch_size": 2, "eval_iters": 2, "train_steps": 1}
    )
    expected = mean_loss(load_reference(inputs["base_model"]), conversations()[:4]).item()
    for nproc, rows in ((1, None), (1, 5), (2, 3)):
        run = tmp_path / f"{nproc}-{rows}"
        words = command_line(flags | {"eval_micro_batch_size": rows, "output_dir": run})
        run_script(f"recipes/{RECIPE}/train.py", *words, nproc=nproc).ok()
        first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
        assert first["step"] == 0 and first["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_token_with_no_embedding_row_is_refused_by_name_and_smart_embedding_trains_it(tmp_path, evaluate):
    tokenizer = tiny_tokenizer()
    rows = len(tokenizer)
    tokenizer.add_tokens(["<verdict>"])
    base = save_tiny_model(tmp_path / "base", tokenizer=tokenizer, vocab_size=rows)
    data_path = write_records(tmp_path / "data.jsonl", [{"prompt": "the cat", "completion": "<verdict> is"}])
    flags = COMMON | {"base_model": base, "data_path": data_path, "train_steps": 1, "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=r"<verdict>.*--smart_embedding"):
        call("train", **flags)
    with pytest.raises(UserError, match="<verdict>"):
        evaluate(checkpoint=base, data_path=data_path)
    call("train", **flags, smart_embedding=True)
    assert load_reference(tmp_path / "run").config.vocab_size > tokenizer.convert_tokens_to_ids("<verdict>") == rows


def test_a_seq_len_above_the_models_positions_gets_a_warning(inputs, tmp_path):
    flags = COMMON | inputs | {"base_model": save_tiny_model(tmp_path, max_position_embeddings=128), "dry_run": True}
    logs = [run_script(f"recipes/{RECIPE}/train.py", *command_line(flags | {"seq_len": n})).ok() for n in (128, 129)]
    assert [log.stderr.count("more than the 128 positions") for log in logs] == [0, 1]


def test_patience_stops_the_run_and_exports_the_best_checkpoint(inputs, tmp_path):
    dev = conversations(seed=5)
    flags = {"dev_path": write_records(tmp_path / "dev.jsonl", dev), "learning_rate": 0.03, "lora_rank": 0}
    call("train", **COMMON | inputs | flags, train_steps=60, eval_interval=3, patience=2, output_dir=tmp_path / "run")
    losses = read_metrics(tmp_path / "run", "eval_loss")
    assert len(read_metrics(tmp_path / "run")) < 60 and min(losses) == losses[-3]
    call("export", checkpoint=tmp_path / "run", output_dir=tmp_path / "export")
    for folder in ("run", "export"):
        assert mean_loss(load_reference(tmp_path / folder), dev).item() == pytest.approx(min(losses), rel=1e-5)

"""evaluate.py, export.py and chat.py, against transformers on the exported model."""

import io
import json

import pytest
import torch
from safetensors.torch import load_file

from libs.errors import UserError
from tests.launch import load_recipe, run_script
from tests.recipes.sft_llama_fsdp.cases import (
    COMMON,
    RECIPE,
    RELATIONS,
    call,
    conversations,
    encode,
    mean_loss,
    relation_records,
    write_records,
)
from tests.tiny_models import load_reference, reference_loss
from tests.tiny_tokenizer import tiny_tokenizer


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    call("train", **COMMON | inputs | {"learning_rate": 0.02}, output_dir=folder, num_epochs=3, save_interval=5)
    return folder


@pytest.fixture
def evaluate(capsys):
    def run(**flags):
        call("evaluate", dtype="float32", **flags)
        return json.loads(capsys.readouterr().out)

    return run


def test_the_loss_is_transformers_on_any_number_of_ranks(run, inputs):
    flags = ["--checkpoint", run, "--data_path", inputs["data_path"], "--dtype", "float32"]
    result = run_script(f"recipes/{RECIPE}/evaluate.py", *flags, nproc=2).json()
    assert result["examples"] == 13 and "micro_f1" not in result
    assert result["loss"] == pytest.approx(mean_loss(load_reference(run), conversations()).item(), rel=1e-5)


def test_an_earlier_checkpoint_is_evaluated_and_exported(run, inputs, tmp_path, evaluate):
    checkpoint = run / "checkpoints" / "step-5"
    call("export", checkpoint=checkpoint, output_dir=tmp_path / "early")
    loss = evaluate(checkpoint=checkpoint, data_path=inputs["data_path"])["loss"]
    assert loss == pytest.approx(mean_loss(load_reference(tmp_path / "early"), conversations()).item(), rel=1e-5)
    assert loss > mean_loss(load_reference(run), conversations()) + 0.1

    call("export", checkpoint=run, output_dir=tmp_path / "half", export_dtype="float16")
    final, half = (load_file(folder / "model.safetensors") for folder in (run, tmp_path / "half"))
    assert all(torch.equal(half[name], tensor.half()) for name, tensor in final.items())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["early", "half"]


def test_export_overwrites_nothing_and_refuses_a_flag_that_would_do_nothing(run, tmp_path):
    with pytest.raises(UserError, match="is not empty"):
        call("export", checkpoint=run, output_dir=run)
    with pytest.raises(UserError, match="has no adapter"):
        call("export", checkpoint=run, output_dir=tmp_path / "out", merge=True)


def test_each_relation_is_the_valid_label_that_transformers_finds_likeliest(inputs, tmp_path, evaluate):
    records, run = relation_records(12), tmp_path / "run"
    data_path = write_records(tmp_path / "train.txt", records)
    (tmp_path / "prompt.txt").write_text("{head}, {tail}: {sentence}")
    flags = {"data_path": data_path, "relation_prompt": tmp_path / "prompt.txt", "learning_rate": 0.01}
    call("train", **COMMON | inputs | flags, output_dir=run, train_steps=40)
    (tmp_path / "prompt.txt").unlink()  # The run has its own copy.

    model, tokenizer = load_reference(run), tiny_tokenizer()

    def loss_of(record, label):
        prompt = f"{record['h']['name']}, {record['t']['name']}: {record['text']}"
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": label}]
        return reference_loss(model, [encode({"messages": messages}, tokenizer)]).item()

    records[0]["relation"] = "/never/seen"
    chosen = [min(RELATIONS, key=lambda label, record=record: loss_of(record, label)) for record in records]
    expected = load_recipe(RECIPE, "relations").score([record["relation"] for record in records], chosen)
    assert len(set(chosen)) > 1 and 0 < expected["micro_f1"] < 1
    test_path = write_records(tmp_path / "test.txt", records)
    result = evaluate(checkpoint=run, data_path=test_path)
    assert {key: result[key] for key in expected} == expected
    assert evaluate(checkpoint=run, data_path=test_path, max_examples=5)["examples"] == 5


def test_chat_answers_as_transformers_does_and_remembers_the_conversation(run, capsys, monkeypatch):
    model, tokenizer = load_reference(run), tiny_tokenizer()

    def answer(*turns):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True)

    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\nof the sea\n\ngoing to\n"))
    call("chat", checkpoint=run, max_new_tokens=8, dtype="float32")
    first = answer("the cat")
    expected = [first, answer("the cat", first.strip(), "of the sea"), answer("going to")]
    assert capsys.readouterr().out == "".join(f"{text}\n" for text in expected)

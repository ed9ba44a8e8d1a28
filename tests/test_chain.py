"""The commands of docs/from-scratch.md: what one recipe trains, the next goes on with, and plain transformers runs."""

import json
import math
import re
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ladle import commands
from tests.launch import ROOT, read_metrics, run_script

ANSWERS = {"Name a color.": "blue", "Name a plant.": "grass"}
SENTENCE = "Name a color. Name a plant. The sky is blue and the grass is green."
# The page's commands, at sizes that suit this test's few words.
SMALLER = {
    "pretrain_gpt": "--depth 1 --vocab_size 280 --train_steps 30 --global_batch_size 4 --sample_tokens 0",
    "sft_llama_fsdp": "--num_epochs 40 --global_batch_size 2 --learning_rate 3e-3 --val_set_size 0",
    "dpo": "--num_epochs 4 --global_batch_size 2 --val_set_size 0",
}


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model, AutoTokenizer.from_pretrained(folder)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_raw_text_becomes_a_model_that_chats_in_ladle_and_in_plain_transformers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(f"{SENTENCE}\n" * 400)
    write_lines(tmp_path / "chats.jsonl", ({"prompt": q, "completion": a} for q, a in ANSWERS.items()))
    write_lines(tmp_path / "pairs.jsonl", ({"prompt": q, "chosen": a, "rejected": "sky"} for q, a in ANSWERS.items()))
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs/from-scratch.md").read_text(), re.DOTALL)[1]
    *stages, chat = (shlex.split(line)[1:] for line in block.replace("\\\n", "").splitlines())
    for _, recipe, *flags in stages:
        script = flags.pop(0) if flags[0] == "export" else "train"
        smaller = f"{SMALLER[recipe]} --dtype float32".split() if script == "train" else []
        run_script(f"recipes/{recipe}/{script}.py", *flags, *smaller).ok()

    model, tokenizer = load("models/base")
    ids = tokenizer(SENTENCE, return_tensors="pt").input_ids
    with torch.no_grad():
        assert model(ids, labels=ids).loss < read_metrics("runs/pretrained")[0] / 3
    assert type(model).__name__ == "Qwen3ForCausalLM" and tokenizer.chat_template is None
    first, *_, last = read_metrics("runs/dpo")
    assert first == pytest.approx(math.log(2)) and last < first

    commands.main(chat)
    assert capsys.readouterr().out.strip() == "blue"
    model, tokenizer = load("runs/dpo")
    for question, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0]
        assert tokenizer.decode(reply) == f"<|endoftext|>User: {question}\n\nAssistant: {answer}<|endoftext|>"

"""The recipes chain: what one trains, the next fine-tunes, and plain transformers runs."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launch import read_metrics, run_script

ANSWERS = {"sky?": "blue", "grass?": "green"}


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model, AutoTokenizer.from_pretrained(folder)


def test_a_pretrained_model_is_exported_and_fine_tuned_and_then_answers_in_plain_transformers(tmp_path):
    text, chats, pretrained, base, tuned = (tmp_path / name for name in ("a.txt", "a.jsonl", "pre", "base", "tuned"))
    text.write_text("The sky is blue and the grass is green.\n" * 400)
    chats.write_text("".join(json.dumps({"prompt": q, "completion": a}) + "\n" for q, a in ANSWERS.items()))

    run_script(
        "recipes/pretrain_gpt/train.py",
        *("--config", "modern", "--depth", 1, "--seq_len", 48, "--train_path", text, "--output_dir", pretrained),
        *("--train_steps", 30, "--global_batch_size", 4, "--learning_rate", 1e-2, "--dtype", "float32"),
    ).ok()
    run_script("recipes/pretrain_gpt/export.py", "--checkpoint", pretrained, "--output_dir", base).ok()
    model, tokenizer = load(base)
    ids = tokenizer("The sky is blue and the grass is green.", return_tensors="pt").input_ids
    with torch.no_grad():
        assert model(ids, labels=ids).loss < read_metrics(pretrained)[0] / 3
    assert tokenizer.chat_template is None

    tuning = run_script(
        "recipes/sft_llama_fsdp/train.py",
        *("--base_model", base, "--data_path", chats, "--val_set_size", 0, "--seq_len", 48, "--output_dir", tuned),
        *("--train_steps", 80, "--global_batch_size", 2, "--learning_rate", 1e-2, "--dtype", "float32"),
    ).ok()
    assert "no chat template" in tuning.stderr
    model, tokenizer = load(tuned)
    for question, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0]
        assert tokenizer.decode(reply) == f"<|endoftext|>User: {question}\n\nAssistant: {answer}<|endoftext|>"

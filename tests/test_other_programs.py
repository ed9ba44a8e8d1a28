"""Exports in transformers 4.57. test_served_exports.py has the servers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from libs.models import Pretrained, export_model
from libs.models.vocabulary import add_special_tokens
from tests.launch import run_script
from tests.tiny_models import assert_near

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
TEXT = "The 12345 quick foxes weren't there.\n\n    def été(x):  return x ** 2  # 你好 <|turn|>"
IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57."), transformers.__version__
folders, text, question, output = json.loads(sys.argv[1])
results = {}
for folder in folders:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    ids = tokenizer.encode(text)[:64]
    prompt = tokenizer.chat_template and tokenizer.apply_chat_template(question, tokenize=False)
    results[folder] = ids, prompt, model.generation_config.eos_token_id, model(torch.tensor([ids])).logits.detach()
torch.save(results, output)
"""


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """SmolLM2-135M-Instruct after two steps of fine-tuning."""
    folder = tmp_path_factory.mktemp("smollm2")
    records = [{"prompt": f"What is {n} plus one?", "completion": f"It is {n + 1}."} for n in range(4)]
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    flags = ["--base_model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data_path", folder / "data.jsonl"]
    flags += ["--train_steps", 2, "--global_batch_size", 2, "--seq_len", 128, "--learning_rate", 1e-5]
    flags += ["--val_set_size", 0, "--preview_tokens", 0, "--dtype", "float32", "--output_dir", folder / "run"]
    run_script("recipes/sft_llama_fsdp/train.py", *flags).ok()
    shutil.rmtree(folder / "run" / "checkpoints")  # 1.6 GB, which no test here reads.
    return folder / "run"


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The exports of both pretraining recipes, with RoPE settings that are not transformers' defaults."""
    folder = tmp_path_factory.mktemp("pretrained")
    (folder / "text.txt").write_text(TEXT * 50)
    common = ["--train_path", folder / "text.txt", "--seq_len", 64, "--train_steps", 3, "--global_batch_size", 2]
    common += ["--tokenizer", "bpe", "--vocab_size", 280, "--dtype", "float32", "--learning_rate", 0.03]
    for name, flags in {"gpt2": [], "modern": ["--rope_theta", 50]}.items():
        flags = [*flags, "--architecture", name, "--num_layers", 1, "--d_model", 32, "--num_heads", 2]
        run = folder / f"{name}-run"
        run_script("recipes/pretrain_gpt/train.py", *common, *flags, "--sample_tokens", 0, "--output_dir", run).ok()
        run_script("recipes/pretrain_gpt/export.py", "--checkpoint", run, "--output_dir", folder / name).ok()
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    rope = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}, "initializer_range": 0.3}
    architecture = ["--architecture", json.dumps(sizes | rope)]
    run_script("recipes/picotron_tp/train.py", *common, *architecture, "--output_dir", folder / "llama").ok()
    return [folder / name for name in ("gpt2", "modern", "llama")]


def test_exports_give_the_same_ids_and_logits_in_transformers_4_57(smollm2, pretrained, tmp_path):
    # The edits that training can make to a real tokenizer: another template, and tokens that it lacked.
    base, tokenizer = Pretrained(smollm2), Pretrained(smollm2).tokenizer()
    tokenizer.chat_template += "<|turn|>"
    table = base.read("model.embed_tokens.weight")
    grown = [("model.embed_tokens.weight", torch.cat([table, table[: len(add_special_tokens(tokenizer))]]))]
    changes = {"config_changes": {"vocab_size": len(tokenizer)}, "stop_token_id": len(tokenizer) - 1}
    export_model(base, grown, tmp_path / "grown", tokenizer=tokenizer, **changes)

    packages = ["transformers==4.57.*", "tokenizers==0.22.*", "huggingface_hub>=0.34,<1"]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", tmp_path / "old"]
    subprocess.run([*install, *packages], check=True)
    folders = [str(folder) for folder in (smollm2, tmp_path / "grown", *pretrained)]
    arguments = json.dumps([folders, TEXT, QUESTION, str(tmp_path / "results.pt")])
    # The installed `kernels` package, if there is one, needs a newer huggingface_hub than transformers 4 allows.
    command = [sys.executable, "-c", f"import sys; sys.modules['kernels'] = None\n{IN_TRANSFORMERS_4}", arguments]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path / "old")}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    results = torch.load(tmp_path / "results.pt")
    for folder in folders:
        ids, prompt, stops, logits = results[folder]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert ids == tokenizer.encode(TEXT)[:64] and stops == model.generation_config.eos_token_id
        assert prompt == (tokenizer.chat_template and tokenizer.apply_chat_template(QUESTION, tokenize=False))
        assert_near(logits, model(torch.tensor([ids])).logits, name=folder)
    assert results[folders[1]][0][-1] == len(table) and "<|im_start|>user" in results[folders[0]][1]

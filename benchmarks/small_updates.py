"""How much of what fp32 learns is in a bf16 model, for SFT, DPO and GRPO, and beside TRL for DPO. It times nothing.

Each run's *gain* over the base model is measured on the run's own examples, by plain transformers in fp32. It is the
fall in the loss for SFT, the reward margin for DPO, and the rise in the probability of rewarded tokens for GRPO. A
result is a share of the gain of the fp32 run's unrounded weights, for each of three seeds.

So that 84 runs take minutes, the model is only the first two layers of SmolLM2-135M-Instruct, with its first 4,096
tokens. The data is preference/instruction-data-with-preference.json, in the folder that LADLE_BENCH_DATA names.
"""

import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Bench
from benchmarks.inputs import data_file
from benchmarks.post_training import _RandomText, _save_random_llama
from benchmarks.recipes import run_recipe
from libs.finetuning.export import ExportFlags, run_export
from libs.models import Pretrained
from libs.training import open_checkpoint

_LAYERS, _VOCABULARY = 2, 4096
_STEPS, _BATCH, _NEW_TOKENS, _BETA = 8, 4, 8, 0.1
_RATES = {0: (1e-6, 5e-5), 16: (1e-5, 2e-4)}
"""A tiny and an ordinary rate, for each --lora_rank."""


@dataclass(frozen=True)
class Trial:
    recipe: str
    base: Path
    pairs: list[dict[str, Any]]
    folder: Path
    lora_rank: int
    rate: float
    seed: int


def small_updates(recipe: str, bench: Bench) -> None:
    seeds, pairs, size = 1 if bench.toy else 3, _read_pairs(bench), _STEPS * _BATCH
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(_save_random_llama(bench, f"{scratch}/base") if bench.toy else _save_cut_model(f"{scratch}/base"))
        for rank, rate in ((rank, rate) for rank, rates in _RATES.items() for rate in rates):
            trial = Trial(recipe, base, [], Path(scratch, "trial"), rank, rate, 0)
            gains = [_gains(replace(trial, seed=seed, pairs=pairs[seed * size :][:size])) for seed in range(seeds)]
            shares = {side: [round(each[side] / each["fp32"], 2) for each in gains] for side in list(gains[0])[1:]}
            name = f"{recipe}, {f'LoRA of rank {rank}' if rank else 'whole'}, at {rate:g}: the share of fp32's gain"
            bench.save({"name": name, **shares, "details": gains})


def _gains(trial: Trial) -> dict[str, float]:
    from peft import PeftModel

    trial.folder.mkdir()
    model, runs = _load(trial.base), {dtype: _train(trial, dtype) for dtype in ("float32", "bfloat16")}
    before = _score(model, trial)
    if trial.lora_rank:
        model = PeftModel.from_pretrained(model, runs["float32"]).merge_and_unload()
        for dtype, run in runs.items():
            run_export(ExportFlags(checkpoint=str(run), output_dir=f"{run}-merged", merge=True))
            runs[dtype] = Path(f"{run}-merged")
    else:
        model.load_state_dict(open_checkpoint(runs["float32"]).weights(), strict=False)
    scores = {"fp32": _score(model, trial), "fp32, rounded to the nearest": _score(_rounded(model), trial)}
    scores |= {f"ladle in {dtype}, exported": _score(_load(run), trial) for dtype, run in runs.items()}
    if trial.recipe == "dpo" and not trial.lora_rank:
        scores["trl with bf16 weights"] = _score(_train_trl(trial, torch.bfloat16), trial)
        scores["trl with autocast, kept in fp32"] = _score(model := _train_trl(trial, torch.float32), trial)
        scores["trl with autocast, loaded in bf16"] = _score(_rounded(model), trial)
    shutil.rmtree(trial.folder)
    return {side: score - before for side, score in scores.items()}


def words(completions: list[Any], **_: Any) -> list[float]:
    """GRPO's reward: the spaces in an answer, nearly all of which begin a token."""
    return [answer[0]["content"].count(" ") / _NEW_TOKENS for answer in completions]


def _train(trial: Trial, dtype: str) -> Path:
    records, flags = trial.pairs, {"beta": _BETA}
    if trial.recipe == "sft_llama_fsdp":
        records, flags = [{"messages": pair["prompt"] + pair["chosen"]} for pair in records], {}
    elif trial.recipe == "grpo":
        records, flags = [{"prompt": pair["prompt"]} for pair in records], {"max_new_tokens": _NEW_TOKENS}
    (data := trial.folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    common = {"base_model": trial.base, "data_path": data, "output_dir": trial.folder / dtype, "dtype": dtype}
    common |= {"device": "cpu", "seq_len": 512, "global_batch_size": _BATCH, "val_set_size": 0, "shuffle": False}
    common |= {"train_steps": _STEPS, "learning_rate": trial.rate, "lr_scheduler": "constant", "warmup_ratio": 0}
    common |= {"weight_decay": 0, "lora_rank": trial.lora_rank, "seed": trial.seed}
    run_recipe(trial.recipe, common | flags | ({"reward": f"{__name__}:words"} if trial.recipe == "grpo" else {}))
    return trial.folder / dtype


def _train_trl(trial: Trial, weights: torch.dtype) -> Any:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    options = {"output_dir": str(trial.folder / "trl"), "bf16": True, "use_cpu": True, "beta": _BETA}
    options |= {"max_steps": _STEPS, "per_device_train_batch_size": _BATCH, "train_sampling_strategy": "sequential"}
    options |= {"learning_rate": trial.rate, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "seed": trial.seed}
    options |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    model, reference, tokenizer = (
        _load(trial.base, weights),
        _load(trial.base, weights),
        Pretrained(trial.base).tokenizer(),
    )
    DPOTrainer(
        model, reference, DPOConfig(**options), train_dataset=Dataset.from_list(trial.pairs), processing_class=tokenizer
    ).train()
    plain = _load(trial.base)  # The trained model's forward still has autocast around it.
    plain.load_state_dict(model.state_dict())
    return plain


@torch.no_grad()
def _score(model: Any, trial: Trial) -> float:
    tokenizer, total = Pretrained(trial.base).tokenizer(), 0.0
    encode = partial(tokenizer.apply_chat_template, return_dict=False)
    begins_word = torch.tensor([" " in tokenizer.decode([token]) for token in range(model.config.vocab_size)])
    for pair, side in product(trial.pairs, ("chosen", "rejected") if trial.recipe == "dpo" else ("chosen",)):
        start, ids = len(encode(pair["prompt"], add_generation_prompt=True)), encode(pair["prompt"] + pair[side])
        answer = ids[start : ids.index(tokenizer.eos_token_id, start) + 1]
        logits = model(torch.tensor([ids[:start] + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        log_probs = logits.log_softmax(1)[range(len(answer)), answer].double()
        if trial.recipe == "dpo":
            total += _BETA * float(log_probs.sum()) * (1 if side == "chosen" else -1)
        else:
            total += float((logits.softmax(1)[:, begins_word].sum(1) if trial.recipe == "grpo" else log_probs).mean())
    return total / len(trial.pairs)


def _load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def _rounded(model: Any) -> Any:
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def _read_pairs(bench: Bench) -> list[dict[str, Any]]:
    if bench.toy:
        text = _RandomText(bench)
        records = [{key: text(64) + " a" for key in ("instruction", "input", "chosen", "rejected")} for _ in range(32)]
    else:
        name = "instruction-data-with-preference.json"
        origin = f"ch07/04_preference-tuning-with-dpo/{name} of rasbt/LLMs-from-scratch"
        records = json.loads(data_file(f"preference/{name}", origin).read_bytes())
    return [
        {"prompt": [{"role": "user", "content": f"{record['instruction']}\n{record['input']}".strip()}]}
        | {side: [{"role": "assistant", "content": record[side]}] for side in ("chosen", "rejected")}
        for record in records
        if record["chosen"] != record["rejected"]
    ]


def _save_cut_model(folder: str) -> str:
    from tokenizers.models import BPE

    whole = Pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = _load(whole.folder, torch.bfloat16), whole.tokenizer()
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:_LAYERS], _LAYERS
    model.resize_token_embeddings(_VOCABULARY)
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    vocabulary = {token: index for token, index in bpe["vocab"].items() if index < _VOCABULARY}
    merges = [(left, right) for left, right in bpe["merges"] if left + right in vocabulary]
    tokenizer.backend_tokenizer.model = BPE(vocabulary, merges)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


CPU_PARTS = {
    f"small_updates_{recipe.partition('_')[0]}": partial(small_updates, recipe)
    for recipe in ("sft_llama_fsdp", "dpo", "grpo")
}

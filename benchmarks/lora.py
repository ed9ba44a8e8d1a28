"""LoRA and QLoRA against TRL with peft and bitsandbytes: a step's time and memory, and the longest example that fits.

Both sides compute in one type and start from the same adapters. TRL gets its best case, as in sft.py: examples sorted
by length, Ladle's matmul library, and no copy of an adapter's input to fp32, which autocast would only cast back. Its
gradient checkpointing is off for the timed steps, and on for the longest example.

The timed parts read gsm8k/train.jsonl from the folder that LADLE_BENCH_DATA names.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench, Report, _Finished, _peak_bytes
from benchmarks.runner import ROOT
from benchmarks.sft import _LLAMA_3_2_1B, _TOY_SIZES, Work, _pad_right, _random_weight, gsm8k_file
from libs.data import Batching, Branch, ChatData, ChatOptions, load_tokenizer
from libs.finetuning import FinetuneSettings, build_engine
from libs.kernels import Kernels
from libs.kernels.matmul import fastest_matmuls
from libs.models import CausalLM, Pretrained
from libs.models.lora import add_lora, initial_value
from libs.models.nf4.imports import import_bitsandbytes
from libs.models.nf4.model import quantize_frozen
from libs.models.weights import weight_reader
from libs.parallel import Mesh
from libs.training.flags.settings import choose_dtype

_SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
_RANK, _LEARNING_RATE, _EXAMPLES = 16, 1e-4, 8
_CPU_CAP, _GPU_CAP = 2 * 2**30, 24e9
_CUDA_CONTEXT = 2**29
_LONG = {"activation_checkpointing": True, "activation_offload": True}
_LLAMA_3_1_8B = _LLAMA_3_2_1B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_LLAMA_3_1_8B |= {"tie_word_embeddings": False}


@dataclass(frozen=True)
class LoraWork(Work):
    precision: str = "float32"
    nf4: bool = False
    long: bool = False
    """Whether each side uses its flags for long examples."""

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def tolerance(self) -> float:
        """How far the sides' losses may be apart, as a share of the loss."""
        return 1e-3 if self.dtype == torch.float32 else 2e-2

    @property
    def flags(self) -> dict[str, Any]:
        flags = {"lora_rank": _RANK, "dtype": self.precision, "seq_len": self.row_tokens, "global_batch_size": 1}
        return flags | ({"quantize": "nf4"} if self.nf4 else {}) | (_LONG if self.long else {})


def step(nf4: bool, bench: Bench) -> None:
    if bench.toy:
        work = _random_work(bench, _toy_config(), [24] * 3)
    else:
        base = Pretrained(_SMOLLM2)
        examples = ChatData(ChatOptions(str(gsm8k_file()), seq_len=512), base.tokenizer()).train
        batches = examples.batches(Batching(_EXAMPLES, 1, 512))
        steps = [[examples[index][0] for index in batches.indices(step)] for step in range(1, 7)]
        # In fp32. In bf16, peft rounds a young adapter's output away, so the two sides would not train alike.
        work = LoraWork(base.config, _SMOLLM2, steps, bench.device, 512, 4)
    work = replace(work, nf4=nf4)
    bench.compare(
        f"{'QLoRA' if nf4 else 'LoRA'} of rank {_RANK} on SmolLM2-360M-Instruct, {_EXAMPLES} GSM8K examples a step",
        {"ladle": partial(ladle, work), "trl": partial(trl, work)},
        steps=len(work.steps) - 1,
        tolerance=work.tolerance,
        precision=work.precision,
        target="1.5x the speed, in 0.6 of the memory",
    )


def longest(bench: Bench) -> None:
    """Each side trains on ever longer examples, until its process has passed the cap."""
    config = _toy_config() if bench.toy else Pretrained(_SMOLLM2, weights=False).config
    config.num_hidden_layers, config.max_position_embeddings = 2, 2**16
    lengths = [64, 1100] if bench.toy else [round(2 ** (power / 2)) for power in range(18, 32)]
    work = replace(_random_work(bench, config, lengths), long=True)
    steps = {name: _until_full(side, work, _CPU_CAP) for name, side in {"ladle": ladle, "trl": trl}.items()}
    fits = {name: [row["tokens"] for row in rows if row["peak_bytes"] <= _CPU_CAP] for name, rows in steps.items()}
    pairs = zip(*steps.values(), strict=False)
    agree = all(abs(ours["loss"] - theirs["loss"]) <= work.tolerance * theirs["loss"] for ours, theirs in pairs)
    name = f"The longest example in {_CPU_CAP / 2**30:g} GiB: LoRA on two layers of SmolLM2-360M's shape"
    result = {"longest": {side: max(tokens, default=0) for side, tokens in fits.items()}, "losses_agree": agree}
    bench.save({"name": name, **result, "precision": work.precision, "target": "4x", "details": steps})
    sys.exit(not agree)


def qlora_8b(bench: Bench) -> None:
    """Two steps on one example each, with the allocator limited to what a 24 GB card would leave it."""
    from transformers import LlamaConfig

    config, tokens = (_toy_config(), 1100) if bench.toy else (LlamaConfig(**_LLAMA_3_1_8B), 80_000)
    work = replace(_random_work(bench, config, [tokens] * 2), nf4=True, long=True)
    planned = _dry_run(work)
    rows = _until_full(_capped_ladle, work, float("inf"))
    error = planned / rows[-1]["peak_bytes"] - 1
    name = f"QLoRA at Llama-3.1-8B's shape in 24 GB, on an example of {tokens:,} tokens"
    bench.save({"name": name, **rows[-1], "planned_bytes": planned, "plan_error": error, "target": "within 10%"})
    sys.exit(abs(error) > 0.1 and not bench.toy)  # At toy size, the peak is that of a whole process on a CPU.


def ladle(work: LoraWork, report: Report) -> None:
    mesh = Mesh.from_env(work.device.type)
    settings = FinetuneSettings.model_validate(work.flags | {"learning_rate": _LEARNING_RATE, "weight_decay": 0})
    model = CausalLM(work.config, Kernels("auto", mesh.device), dtype=work.dtype, seq_len=work.row_tokens)
    assert settings.lora is not None
    add_lora(model, settings.lora)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def random(name: str, slices: tuple[slice, ...]) -> Tensor:
        if ".lora_" in name:
            return initial_value(name, shapes[name], 0)
        return _random_weight(name.replace(".base_layer", ""), shapes[name], mesh.device).to(work.dtype)

    read = weight_reader(model, Pretrained(work.weights)) if work.weights else random
    engine = build_engine(model, quantize_frozen(model, read) if work.nf4 else read, settings, mesh)
    for branches in work.steps:
        engine.accumulate(work.batch(branches))
        report(engine.update()["loss"])


def trl(work: LoraWork, report: Report) -> None:
    import_bitsandbytes()
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from peft.helpers import disable_input_dtype_casting
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Reporter(TrainerCallback):
        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            if "loss" in logs:
                report(logs["loss"])

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
        batch = _pad_right(rows)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    lora = LoraConfig(task_type="CAUSAL_LM", r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
    model = get_peft_model(_peer_base(work), lora)
    for name, parameter in model.base_model.model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(initial_value(name, parameter.shape, 0))
    ordered = (branch for step in work.steps for branch in sorted(step, key=lambda branch: len(branch.ids)))
    pairs = ((ids.astype(int), trained) for ids, trained, _ in ordered)
    rows = [{"input_ids": ids.tolist(), "labels": np.where(trained, ids, -100).tolist()} for ids, trained in pairs]
    tokenizer = Pretrained(work.weights).tokenizer() if work.weights else load_tokenizer("bytes").to_transformers()
    with tempfile.TemporaryDirectory() as out, fastest_matmuls(work.device, model), disable_input_dtype_casting(model):
        arguments = SFTConfig(
            out,
            per_device_train_batch_size=work.peer_examples,
            gradient_accumulation_steps=len(work.steps[0]) // work.peer_examples,
            gradient_checkpointing=work.long,
            bf16=work.dtype == torch.bfloat16,
            **{"learning_rate": _LEARNING_RATE, "lr_scheduler_type": "constant", "adam_beta2": 0.95},
            **{"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None, "num_train_epochs": 1},
            **{"train_sampling_strategy": "sequential", "optim": "adamw_torch_fused", "use_cpu": True},
            **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        )
        options = {"processing_class": tokenizer, "data_collator": collate, "callbacks": [Reporter()]}
        SFTTrainer(model, arguments, train_dataset=Dataset.from_list(rows), **options).train()


def _peer_base(work: LoraWork) -> Any:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options: dict[str, Any] = {"dtype": work.dtype, "use_cache": False}
    if work.nf4:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=work.dtype)
        options |= {"quantization_config": nf4, "device_map": "cpu"}
    if work.weights:
        return AutoModelForCausalLM.from_pretrained(Pretrained(work.weights).folder, **options)
    model = AutoModelForCausalLM.from_config(work.config, dtype=work.dtype)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(_random_weight(name, parameter.shape, work.device))
    if not work.nf4:
        return model
    with tempfile.TemporaryDirectory() as folder:  # transformers quantizes only while it loads.
        model.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder, **options)


def _capped_ladle(work: LoraWork, report: Report) -> None:
    if work.device.type == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (_GPU_CAP - _CUDA_CONTEXT) / total))
    ladle(work, report)


def _until_full(side: Callable[[LoraWork, Report], None], work: LoraWork, cap: float) -> list[dict[str, float]]:
    """Runs `side` in a process of its own, and lists its steps up to the first whose peak memory is over `cap`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_record_steps, side, work, cap).result()


def _record_steps(side: Callable[[LoraWork, Report], None], work: LoraWork, cap: float) -> list[dict[str, float]]:
    rows: list[dict[str, float]] = []
    ends = [time.perf_counter()]

    def report(loss: Any) -> None:
        row = {"tokens": len(work.steps[len(rows)][0].ids), "loss": float(loss), "peak_bytes": _peak_bytes(work.device)}
        ends.append(time.perf_counter())
        rows.append(row | {"seconds": ends[-1] - ends[-2]})
        print(rows[-1], file=sys.stderr, flush=True)
        if row["peak_bytes"] > cap:
            raise _Finished

    with suppress(_Finished):
        side(work, report)
    return rows


def _dry_run(work: LoraWork) -> int:
    """The peak that the SFT recipe's --dry_run prints, from the model's config.json alone."""
    with tempfile.TemporaryDirectory() as folder:
        work.config.save_pretrained(folder)
        flags = work.flags | {"base_model": folder, "micro_batch_size": 1, "plan_gpu": "24GB", "dry_run": True}
        script = [sys.executable, "-m", "ladle", "run", "sft_llama_fsdp"]
        plan = subprocess.check_output([*script, *(f"--{name}={x}" for name, x in flags.items())], cwd=ROOT, text=True)
    return json.loads(plan.splitlines()[-1])["memory_bytes"][0]


def _fastest_type(bench: Bench) -> str:
    """What --dtype auto chooses on this machine."""
    return str(choose_dtype("auto", bench.device)).removeprefix("torch.")


def _toy_config() -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(**_LLAMA_3_2_1B | _TOY_SIZES | {"hidden_size": 64, "intermediate_size": 64})


def _random_work(bench: Bench, config: Any, lengths: Sequence[int]) -> LoraWork:
    """Random weights, and a step for each of `lengths` that has one example, all of it trained."""
    random = np.random.default_rng(0)
    steps = [[Branch(random.integers(config.vocab_size, size=length), np.arange(length) > 0)] for length in lengths]
    return LoraWork(config, None, steps, bench.device, max(lengths), 1, _fastest_type(bench))


CPU_PARTS = {"lora": partial(step, False), "qlora": partial(step, True), "longest_example": longest}
GPU_PARTS = {"qlora_8b": qlora_8b}

"""Fine-tuning against the Hugging Face Trainer and TRL: SmolLM2 on a CPU, and a hybrid of Qwen3.5's shape on a CPU
and on a GPU.

The peers get the same token ids, and their best case. Each step's examples are sorted by length, so that
micro-batches carry next to no padding, and no mask is passed, so that attention takes its causal fast path. On the
GPU all examples are equally long, which is what a perfect packing with variable-length attention would give them.
On a CPU they get the same matmul library as Ladle, which they would not choose by themselves.

The CPU parts read gsm8k/train.jsonl and semeval/train.txt from the folder that LADLE_BENCH_DATA names.
"""

import runpy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench, Report
from benchmarks.inputs import data_file
from libs.data import Batch, Batching, Branch, ChatData, ChatOptions, Forest, load_tokenizer
from libs.data.packing import pack
from libs.kernels import Kernels, training_flops
from libs.kernels.matmul import fastest_matmuls
from libs.models import CausalLM, Pretrained
from libs.models.weights import weight_reader
from libs.parallel import Mesh, data_parallel, fill
from libs.parallel.shards import derive_seed
from libs.training import TorchEngine, TrainSettings, build_optimizer
from libs.training.flags.settings import choose_dtype

_RELATIONS = Path(__file__).resolve().parent.parent / "recipes" / "sft_llama_fsdp" / "relations.py"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEARNING_RATE = 1e-5
_EXAMPLES = 32
_LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
    | {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
}
_QWEN3_5_0_8B = {
    **{"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16, "max_position_embeddings": 262144},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# The same at half the width, with SmolLM2's vocabulary: 150M parameters.
_HYBRID_150M = _QWEN3_5_0_8B | {
    **{"vocab_size": 49152, "hidden_size": 512, "intermediate_size": 1792},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
}
_TOY_HYBRID = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TOY_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_TOY_SIZES = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_TOY_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@dataclass(frozen=True)
class Work:
    """What every side trains on."""

    config: Any
    weights: str | None
    """A model's name; None for random weights."""
    steps: list[list[Branch]]
    device: torch.device
    row_tokens: int
    """The most that Ladle puts in a pass."""
    peer_examples: int
    """What a peer puts in a pass: about as many tokens."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def batch(self, branches: list[Branch]) -> Batch:
        packing = pack([branch.ids for branch in branches], self.row_tokens, ranks=1)
        rows = [{"forest": Forest.of([branches[index] for index in row])} for row in packing.rows[0]]
        tokens = sum(int(branch.trained.sum()) for branch in branches)
        return Batch(rows, tokens, len(branches), sum(len(branch.ids) for branch in branches), packing.tokens)


class _InBfloat16(Work):
    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16


def gsm8k_file() -> Path:
    return data_file("gsm8k/train.jsonl", "grade_school_math/data/train.jsonl of openai/grade-school-math")


def gsm8k(bench: Bench) -> None:
    work = _smollm2_work(None if bench.toy else gsm8k_file(), None, bench)
    _compare(bench, "SmolLM2-135M-Instruct on GSM8K", work, _CPU_PEERS, "1.5x the speed, in no more memory")


def gsm8k_bf16(bench: Bench) -> None:
    """For a CPU with bf16 instructions, where that is the default type. Any other takes dozens of times as long."""
    work = _InBfloat16(**vars(_smollm2_work(None if bench.toy else gsm8k_file(), None, bench)))
    _compare(bench, "SmolLM2-135M-Instruct on GSM8K in bf16", work, {"trainer": trainer}, "1.5x")


def semeval(bench: Bench) -> None:
    work = _semeval_work(bench)
    _compare(bench, "SmolLM2-135M-Instruct on SemEval, with the relations listed", work, _CPU_PEERS, "4x")


def hybrid_gsm8k(bench: Bench) -> None:
    work = _on_hybrid(_smollm2_work(None if bench.toy else gsm8k_file(), None, bench), _HYBRID_150M, bench)
    _compare(bench, "A 150M hybrid of Qwen3.5's shape on GSM8K", work, {"trl": trl}, "1.2x")


def hybrid_semeval(bench: Bench) -> None:
    work = _on_hybrid(_semeval_work(bench), _HYBRID_150M, bench)
    name = "A 150M hybrid of Qwen3.5's shape on SemEval, with the relations listed"
    _compare(bench, name, work, {"trl": trl}, "2.5x")


def hybrid_on_gpu(bench: Bench) -> None:
    for shared, own, target in ((0, 256, "1.2x"), (768, 128, "2.5x")):
        work = _on_hybrid(_random_work(bench, shared, own, answer=own, row_tokens=4096), _QWEN3_5_0_8B, bench)
        name = f"Qwen3.5-0.8B's shape, {shared} shared, {own} own prompt and {own} answer tokens"
        _compare(bench, name, work, {"trl": trl}, target)


def ladle(work: Work, report: Report) -> None:
    mesh = Mesh.from_env(work.device.type)
    model = CausalLM(work.config, Kernels("auto", mesh.device), dtype=work.dtype, seq_len=work.row_tokens)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    read = weight_reader(model, Pretrained(work.weights)) if work.weights else None
    parallel = data_parallel(model, model.blocks, mesh)
    fill(model, read or (lambda name, _: _random_weight(name, shapes[name], mesh.device)))
    dtype = str(work.dtype).removeprefix("torch.")
    settings = TrainSettings.model_validate({"dtype": dtype, "learning_rate": _LEARNING_RATE})
    engine = TorchEngine(parallel, build_optimizer(model, settings), settings, mesh)
    for branches in work.steps:
        engine.accumulate(work.batch(branches))
        report(engine.update()["loss"])


def trainer(work: Work, report: Report) -> None:
    from transformers import Trainer, TrainingArguments

    _train_peer(work, report, partial(Trainer, data_collator=_pad_right), TrainingArguments, list)


def trl(work: Work, report: Report) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = Pretrained(work.weights).tokenizer() if work.weights else load_tokenizer("bytes").to_transformers()
    arguments = partial(SFTConfig, dataset_kwargs={"skip_prepare_dataset": True}, max_length=None)

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
        batch = _pad_right(rows)  # TRL insists on a mask, for its own count of tokens. A full one costs nothing.
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    make = partial(SFTTrainer, processing_class=tokenizer, data_collator=collate)
    _train_peer(work, report, make, arguments, Dataset.from_list)


def _train_peer(work: Work, report: Report, make: Any, make_arguments: Any, make_dataset: Any) -> None:
    from transformers import AutoModelForCausalLM, TrainerCallback

    if work.weights:
        model = AutoModelForCausalLM.from_pretrained(Pretrained(work.weights).folder, dtype=torch.float32)
    else:
        with work.device, torch.no_grad():
            model = AutoModelForCausalLM.from_config(work.config, dtype=torch.float32)
            for name, parameter in model.named_parameters():
                parameter.copy_(_random_weight(name, parameter.shape, work.device))
    model.config.use_cache = False
    ordered = (branch for step in work.steps for branch in sorted(step, key=lambda branch: len(branch.ids)))
    pairs = ((ids.astype(int), trained) for ids, trained, _ in ordered)
    rows = [{"input_ids": ids.tolist(), "labels": np.where(trained, ids, -100).tolist()} for ids, trained in pairs]

    class Reporter(TrainerCallback):
        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            if "loss" in logs:
                report(logs["loss"])

    with tempfile.TemporaryDirectory() as folder, fastest_matmuls(work.device, model):
        arguments = make_arguments(
            folder,
            per_device_train_batch_size=work.peer_examples,
            gradient_accumulation_steps=len(work.steps[0]) // work.peer_examples,
            train_sampling_strategy="sequential",
            learning_rate=_LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            optim="adamw_torch_fused",
            bf16=work.dtype == torch.bfloat16,
            gradient_checkpointing=False,
            use_cpu=work.device.type == "cpu",
            logging_steps=1,
            logging_nan_inf_filter=False,  # It waits for the device after every pass.
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        make(model, arguments, train_dataset=make_dataset(rows), callbacks=[Reporter()]).train()


def _pad_right(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """Causal attention never looks to the right, so this padding needs no mask."""
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    fillers = {"input_ids": 0, "labels": -100}
    return {key: pad([torch.tensor(row[key]) for row in rows], padding_value=value) for key, value in fillers.items()}


def _compare(bench: Bench, name: str, work: Work, peers: dict[str, Callable[..., None]], target: str) -> None:
    warmup = 2 if work.device.type == "cuda" else 1
    timed = [work.batch(branches) for branches in work.steps[warmup:]]
    # The work that is needed: the body on each distinct token, and the head on the trained ones.
    head = training_flops(work.config.vocab_size * work.config.hidden_size)
    body = CausalLM(work.config, Kernels("torch")).flops_per_token() - head
    targets = [sum(len(row["forest"].target_ids) for row in batch.micro_batches) for batch in timed]
    flops = [body * (batch.computed_tokens or 0) + head * count for batch, count in zip(timed, targets, strict=True)]
    bench.compare(
        f"{name}, {len(work.steps[0])} examples a step",
        {side: partial(function, work) for side, function in ({"ladle": ladle} | peers).items()},
        steps=len(timed),
        warmup=warmup,
        tolerance=1e-3 if work.dtype == torch.float32 else 1e-2,
        dtype=work.dtype,
        flops=float(np.median(flops)),
        tokens=float(np.median([batch.input_tokens for batch in timed])),
        computed_tokens=float(np.median([batch.computed_tokens or 0 for batch in timed])),
        target=target,
    )


def _semeval_work(bench: Bench) -> Work:
    path = None if bench.toy else data_file("semeval/train.txt", "dataset/semeval/train.txt of zjunlp/KnowPrompt")
    task = runpy.run_path(str(_RELATIONS))["RelationTask"].of(path and str(path), "listed")
    return _smollm2_work(path, task, bench)


def _on_hybrid(work: Work, sizes: dict[str, Any], bench: Bench) -> Work:
    """The same examples, for a model with random weights in which three layers of four use the gated delta rule."""
    from transformers import Qwen3_5TextConfig

    config = Qwen3_5TextConfig(**sizes | (_TOY_SIZES | _TOY_HYBRID if bench.toy else {}))
    work = replace(work, config=config, weights=None)
    if bench.device.type == "cpu":  # transformers' recurrence is slow there, so a step has fewer examples.
        work = replace(work, steps=[step[:8] for step in work.steps], peer_examples=2)
    return work


def _smollm2_work(path: Path | None, task: Any, bench: Bench) -> Work:
    if bench.toy:
        return _random_work(bench, shared=256, own=256, answer=256, row_tokens=2048)
    base = Pretrained(_SMOLLM2)
    examples = ChatData(ChatOptions(str(path), seq_len=1024), base.tokenizer(), convert=task).train
    batches = examples.batches(Batching(_EXAMPLES, 1, 1024))
    steps = [[examples[index][0] for index in batches.indices(step)] for step in range(1, 5)]
    return Work(base.config, _SMOLLM2, steps, bench.device, row_tokens=1024, peer_examples=4)


def _random_work(bench: Bench, shared: int, own: int, answer: int, row_tokens: int) -> Work:
    from transformers import LlamaConfig

    config = LlamaConfig(**_LLAMA_3_2_1B | (_TOY_SIZES if bench.toy else {}))
    peer_examples = 2 ** int(np.log2(row_tokens / (shared + own + answer)))
    if bench.toy:
        shared, own, answer, row_tokens = (size // 64 for size in (shared, own, answer, row_tokens))
    random, trained = np.random.default_rng(0), np.arange(shared + own + answer) >= shared + own
    prefix = random.integers(config.vocab_size, size=shared)
    tails = random.integers(config.vocab_size, size=(3 if bench.toy else 8, _EXAMPLES, own + answer))
    steps = [[Branch(np.append(prefix, tail), trained) for tail in step] for step in tails]
    return Work(config, None, steps, bench.device, row_tokens, peer_examples)


def _random_weight(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """A function of the name alone, so that the sides start alike with no file between them."""
    if name.endswith("dt_bias"):  # The state then fades slowly. Otherwise it underflows, which is slow on a CPU.
        return torch.full(shape, -4.0, device=device)
    if len(shape) == 1:
        return torch.ones(shape, device=device)
    torch.manual_seed(derive_seed(name))
    return torch.empty(shape, device=device).normal_(0, 0.02)


_CPU_PEERS: dict[str, Callable[..., None]] = {"trainer": trainer, "trl": trl}
CPU_PARTS = {"sft_gsm8k": gsm8k, "sft_semeval": semeval}
CPU_PARTS |= {"sft_gsm8k_bf16": gsm8k_bf16} if choose_dtype("auto", torch.device("cpu")) == torch.bfloat16 else {}
CPU_PARTS |= {"hybrid_gsm8k": hybrid_gsm8k, "hybrid_semeval": hybrid_semeval}
GPU_PARTS = {"sft_hybrid": hybrid_on_gpu}

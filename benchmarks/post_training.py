"""DPO and GRPO against TRL: SmolLM2 in fp32 on a CPU, and Llama-3.2-1B's shape in bf16 on a GPU.

Ladle's side is the recipe's own train.py. TRL runs without activation checkpointing and, on a CPU, with Ladle's choice
of matmul library. For DPO it gets the same token ids, sorted by length so that little padding is left, and it computes
the reference log-probabilities beforehand, so that it holds no second model either.

The CPU parts read preference/dpo_en_demo.json and gsm8k/train.jsonl from the folder that LADLE_BENCH_DATA names.
"""

import json
import math
import string
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.harness import Bench, Report
from benchmarks.inputs import data_file
from benchmarks.recipes import report_each_loss, run_recipe
from benchmarks.sft import _LLAMA_3_2_1B, _SMOLLM2, _TOY_SIZES, gsm8k_file
from libs.data import ChatData, ChatOptions, load_tokenizer
from libs.data.chat.template import read_template
from libs.kernels.matmul import fastest_matmuls
from libs.models import Pretrained
from libs.training import Run
from libs.training.run.metrics import read_metrics
from libs.training.run.origin import Origin

_LEARNING_RATE = 1e-6
_LEARNING_STEPS, _LEARNING_SEEDS, _LEARNING_TOKENS, _LEARNING_TASK_RATE = 60, 6, 8, 1e-2
_PAIRS, _PROMPTS, _SAMPLES, _NEW_TOKENS = 16, 4, 8, 96


@dataclass(frozen=True)
class Work:
    """What both sides train on. `folder` has the records, as data.jsonl."""

    model: str
    folder: Path
    device: torch.device
    steps: int
    seq_len: int
    rows: int
    """Ladle's --micro_batch_size."""
    peer_batch: int
    """The pairs or samples that TRL puts in a pass."""
    new_tokens: int = _NEW_TOKENS

    @property
    def data(self) -> Path:
        return self.folder / "data.jsonl"


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no sample is skipped."""
    return [index % _SAMPLES + sum(ids) % 97 / 97 for index, ids in enumerate(completion_ids)]


def dpo_demo(bench: Bench) -> None:
    if bench.toy:
        return dpo_llama(bench)
    path = data_file("preference/dpo_en_demo.json", "data/dpo_en_demo.json of hiyouga/LLaMA-Factory")
    data = ChatData(
        ChatOptions(str(path), seq_len=1024, kind="pairs", overlong="cut"), Pretrained(_SMOLLM2).tokenizer()
    )
    records = [record for record in json.loads(path.read_bytes()) if _fits(data, record)][: 2 * _PAIRS]
    _compare_dpo(bench, "SmolLM2-135M-Instruct on dpo_en_demo.json", _SMOLLM2, records, "2x, in 0.6 of the memory")


def dpo_long_prompt(bench: Bench) -> None:
    """The prompt is two worked GSM8K examples and a question. The answers are the right number and a wrong one."""
    if bench.toy:
        return dpo_llama(bench)
    records = []
    for prompt, answer in _gsm8k_prompts(2 * _PAIRS):
        number = answer.rpartition("#### ")[2]
        records.append({"prompt": prompt, "chosen": f"The answer is {number}.", "rejected": f"It must be 1{number}."})
    _compare_dpo(bench, "SmolLM2-135M-Instruct, long shared prompt and short answers", _SMOLLM2, records, "4x")


def dpo_llama(bench: Bench) -> None:
    steps, text = (2 if bench.toy else 8), _RandomText(bench)
    records = [
        {"prompt": text(320), "chosen": text(160, 480), "rejected": text(160, 480)} for _ in range(steps * _PAIRS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        _compare_dpo(bench, "Llama-3.2-1B's shape", _save_random_llama(bench, folder), records, "2x")


def grpo_gsm8k(bench: Bench) -> None:
    if bench.toy:
        return grpo_llama(bench)
    records = [{"prompt": prompt} for prompt, _ in _gsm8k_prompts(2 * _PROMPTS)]
    _compare_grpo(bench, "SmolLM2-135M-Instruct on GSM8K behind two worked examples", _SMOLLM2, records)


def digits(completions: list[Any], **_: Any) -> list[float]:
    """The number of digits in each answer, over the most that it could have."""
    return [sum(map(string.digits.__contains__, answer[0]["content"])) / _LEARNING_TOKENS for answer in completions]


def grpo_learning(bench: Bench) -> None:
    """The reward of each step, as a tiny random Llama learns to write digits. It is small enough for many seeds."""
    tiny, (seeds, steps) = replace(bench, toy=True), (2, 2) if bench.toy else (_LEARNING_SEEDS, _LEARNING_STEPS)
    text = _RandomText(tiny)
    records = [{"prompt": [{"role": "user", "content": text(64, 128)}]} for _ in range(steps * _PROMPTS)]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        model = _save_random_llama(tiny, f"{folder}/model")
        work = Work(model, _write(folder, records), bench.device, steps, 1024, 1, 32, _LEARNING_TOKENS)
        runs = [pool.submit(_learn, side, work, seeds) for side in (_ladle_rewards, _trl_rewards)]
        curves = {name: np.array(run.result()) for name, run in zip(("ladle", "trl"), runs, strict=True)}
    summary = {
        name: [
            f"{part.mean():.3f} ± {part.mean(1).std(ddof=1):.3f}" for part in np.array_split(curve, min(4, steps), 1)
        ]
        for name, curve in curves.items()
    }
    name = f"GRPO's mean reward in each quarter of {steps} steps, ± the standard deviation over {seeds} seeds"
    bench.save({"name": name, **summary, "details": {name: curve.tolist() for name, curve in curves.items()}})


def _learn(side: Callable[[Work, int], list[float]], work: Work, seeds: int) -> list[list[float]]:
    torch.set_num_threads(1)
    return [side(work, seed) for seed in range(seeds)]


def _ladle_rewards(work: Work, seed: int) -> list[float]:
    flags = {"reward": f"{__name__}:digits", "max_new_tokens": work.new_tokens, "train_steps": work.steps, "seed": seed}
    flags |= {"output_dir": (folder := work.folder / f"run-{seed}"), "learning_rate": _LEARNING_TASK_RATE}
    _run_recipe("grpo", work, **flags, global_batch_size=_PROMPTS)
    return [row["reward"] for row in read_metrics(folder / "metrics.jsonl")]


def _trl_rewards(work: Work, seed: int) -> list[float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    options = _peer_arguments(work, _PROMPTS * _SAMPLES) | {"learning_rate": _LEARNING_TASK_RATE, "seed": seed}
    options |= {"num_generations": _SAMPLES, "max_completion_length": work.new_tokens, "shuffle_dataset": False}
    dataset = Dataset.from_list([json.loads(line) for line in work.data.read_text().splitlines()])
    model, tokenizer = _peer_model(work)
    trainer = GRPOTrainer(model, digits, GRPOConfig(**options), dataset, processing_class=tokenizer)
    trainer.train()
    return [row["reward"] for row in trainer.state.log_history if "reward" in row]


def grpo_llama(bench: Bench) -> None:
    text = _RandomText(bench)
    examples = text(256)
    records = [{"prompt": [{"role": "user", "content": examples + text(32, 96)}]} for _ in range(4 * _PROMPTS)]
    with tempfile.TemporaryDirectory() as folder:
        _compare_grpo(bench, "Llama-3.2-1B's shape", _save_random_llama(bench, folder), records)


def grpo_memory(bench: Bench) -> None:
    """A long run with LoRA and activation checkpointing. Its memory must be flat, and every step must replay graphs."""
    text, steps, on_gpu = _RandomText(bench), 4 if bench.toy else 200, bench.device.type == "cuda"
    records = [{"prompt": [{"role": "user", "content": text(64, 384)}]} for _ in range(steps * _PROMPTS)]
    reserved, replays = list[float](), [0]

    def after_step(_: float) -> None:
        reserved.append(torch.cuda.memory_reserved() / 2**30 if on_gpu else 0)
        replays.append(0)

    def counted(graph: Any, replay: Any = torch.cuda.CUDAGraph.replay) -> None:
        replays[-1] += 1
        replay(graph)

    report_each_loss(after_step)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        model = _save_random_llama(bench, f"{folder}/model")
        work = Work(model, _write(folder, records), bench.device, steps, 1024, 8, 32, 4 if bench.toy else _NEW_TOKENS)
        flags: dict[str, Any] = {"reward": f"{__name__}:varied", "num_generations": _SAMPLES, "train_steps": steps}
        flags |= {"max_new_tokens": work.new_tokens, "lora_rank": 16, "activation_checkpointing": True}
        _run_recipe("grpo", work, global_batch_size=_PROMPTS, **flags)
    early, late, without = max(reserved[: steps // 2]), max(reserved), replays[:steps].count(0)
    result = {"gib_in_first_half": early, "gib_at_most": late, "steps_without_graphs": without}
    name = f"{steps} steps of GRPO with LoRA at Llama-3.2-1B's shape"
    bench.save({"name": name, **result, "target": "within 5%; none", "details": reserved})
    sys.exit(on_gpu and (late > 1.05 * early or without > 0))


def ladle_dpo(work: Work, report: Report) -> None:
    """The one timed turn is the reference pass and every step. It includes loading the weights, twice."""
    check, log = Origin.require_same_data, Run.log

    def before_reference(origin: Any, fingerprint: str) -> None:
        Origin.require_same_data = check  # type: ignore[method-assign]
        report(math.log(2))
        check(origin, fingerprint)

    def after_step(run: Any, step: int, **metrics: float) -> None:
        log(run, step, **metrics)
        if step == work.steps:
            report(metrics["loss"])

    Origin.require_same_data, Run.log = before_reference, after_step  # type: ignore[method-assign, assignment]
    _run_recipe("dpo", work, global_batch_size=_PAIRS)


def ladle_grpo(work: Work, report: Report) -> None:
    steps = Run.steps

    def reporting(run: Any) -> Any:
        for step in steps(run):
            report(0)
            yield step
        report(0)

    Run.steps = reporting  # type: ignore[method-assign, assignment]
    flags = {"reward": f"{__name__}:varied", "num_generations": _SAMPLES, "max_new_tokens": work.new_tokens}
    _run_recipe("grpo", work, global_batch_size=_PROMPTS, **flags)


def trl_dpo(work: Work, report: Report) -> None:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    model, tokenizer = _peer_model(work)
    examples, rows = ChatData(ChatOptions(str(work.data), seq_len=work.seq_len, kind="pairs"), tokenizer).train, []
    for start in range(0, len(examples), _PAIRS):
        for index in sorted(range(start, start + _PAIRS), key=lambda index: examples.lengths[index]):
            (ids, trained, _), (other, other_trained, _) = examples[index]
            parts = {"prompt_ids": ids[~trained], "chosen_ids": ids[trained], "rejected_ids": other[other_trained]}
            rows.append({name: part.tolist() for name, part in parts.items()})

    class Trainer(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset

        def log(self, logs: dict[str, float], *args: Any) -> None:
            if self.state.global_step == work.steps:
                report(logs["loss"])

    arguments = DPOConfig(**_peer_arguments(work, _PAIRS), precompute_ref_log_probs=True, max_length=None)
    dataset = Dataset.from_list(rows)
    report(math.log(2))
    with fastest_matmuls(work.device, model):
        Trainer(model, args=arguments, train_dataset=dataset, processing_class=tokenizer).train()


def trl_grpo(work: Work, report: Report) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Trainer(GRPOTrainer):
        def log(self, *args: Any) -> None:
            report(0)

    model, tokenizer = _peer_model(work)
    options = {"num_generations": _SAMPLES, "max_completion_length": work.new_tokens, "shuffle_dataset": False}
    arguments = GRPOConfig(**_peer_arguments(work, _PROMPTS * _SAMPLES), **options)
    dataset = Dataset.from_list([json.loads(line) for line in work.data.read_text().splitlines()])
    trainer = Trainer(model, varied, arguments, train_dataset=dataset, processing_class=tokenizer)
    report(0)
    with fastest_matmuls(work.device, model):
        trainer.train()


def _compare_dpo(bench: Bench, name: str, model: str, records: list[Any], target: str) -> None:
    on_gpu, steps = bench.device.type == "cuda", len(records) // _PAIRS
    with tempfile.TemporaryDirectory() as folder:
        work = Work(model, _write(folder, records), bench.device, steps, 1024, *((8, 4) if on_gpu else (1, 1)))
        bench.compare(
            f"DPO, {name}: the reference pass and {steps} steps of {_PAIRS} pairs",
            {"ladle": partial(ladle_dpo, work), "trl": partial(trl_dpo, work)},
            steps=1,
            tolerance=5e-2 if on_gpu else 1e-3,
            target=target,
        )


def _compare_grpo(bench: Bench, name: str, model: str, records: list[Any]) -> None:
    """The sides draw different samples, so there are no losses to compare. tests/recipes/grpo does that."""
    on_gpu, steps, new_tokens = bench.device.type == "cuda", len(records) // _PROMPTS, 4 if bench.toy else _NEW_TOKENS
    with tempfile.TemporaryDirectory() as folder:
        work = Work(
            model, _write(folder, records), bench.device, steps, 1024, *((8, 32) if on_gpu else (2, 4)), new_tokens
        )
        bench.compare(
            f"GRPO, {name}: {_PROMPTS} prompts with {_SAMPLES} samples of at most {new_tokens} tokens",
            {"ladle": partial(ladle_grpo, work), "trl": partial(trl_grpo, work)},
            steps=steps - on_gpu,
            warmup=1 + on_gpu,  # The first turn only sets up. On a GPU, the first step compiles.
            target="5x, in less memory",
        )


def _run_recipe(name: str, work: Work, **own_flags: Any) -> None:
    flags: dict[str, Any] = {
        "base_model": work.model,
        "data_path": work.data,
        "output_dir": work.folder / "run",
        "val_set_size": 0,
    }
    flags |= {"device": work.device.type, "dtype": "bfloat16" if work.device.type == "cuda" else "float32"}
    flags |= {"seq_len": work.seq_len, "micro_batch_size": work.rows, "shuffle": False, "warmup_ratio": 0}
    flags |= {"learning_rate": _LEARNING_RATE, "lr_scheduler": "constant", "eval_interval": 0}
    flags |= {"train_steps": work.steps + (name == "grpo")}  # A last step would also save, which TRL does not.
    run_recipe(name, flags | own_flags)


def _peer_model(work: Work) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM

    base = Pretrained(work.model)
    return AutoModelForCausalLM.from_pretrained(base.folder, dtype=torch.float32).to(work.device), base.tokenizer()


def _peer_arguments(work: Work, batch: int) -> dict[str, Any]:
    return {
        **{"output_dir": str(work.folder / "trl"), "max_steps": work.steps, "train_sampling_strategy": "sequential"},
        **{"per_device_train_batch_size": work.peer_batch, "gradient_accumulation_steps": batch // work.peer_batch},
        **{"learning_rate": _LEARNING_RATE, "lr_scheduler_type": "constant", "adam_beta2": 0.95},
        **{"optim": "adamw_torch_fused", "gradient_checkpointing": False, "logging_nan_inf_filter": False},
        **{"bf16": work.device.type == "cuda", "use_cpu": work.device.type == "cpu"},
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }


def _fits(data: ChatData, record: dict[str, Any]) -> bool:
    chosen, rejected = data.encode(record)
    return max(len(chosen.ids), len(rejected.ids)) <= 1024 and not np.array_equal(chosen.ids, rejected.ids)


def _gsm8k_prompts(count: int) -> list[tuple[list[dict[str, str]], str]]:
    """Each question behind the same two worked examples, and its answer."""
    records = [json.loads(line) for line in gsm8k_file().read_text(encoding="utf-8").splitlines()[: 2 + count]]
    roles = ("user", "question"), ("assistant", "answer")
    examples = [{"role": role, "content": record[key]} for record in records[:2] for role, key in roles]
    return [([*examples, {"role": "user", "content": record["question"]}], record["answer"]) for record in records[2:]]


class _RandomText:
    """Letters, which are one token each for the random model's tokenizer."""

    def __init__(self, bench: Bench) -> None:
        self._random, self._shrink = np.random.default_rng(0), 16 if bench.toy else 1

    def __call__(self, least: int, most: int | None = None) -> str:
        length = self._random.integers(least, (most or least) + 1) // self._shrink
        return "".join(self._random.choice(list(string.ascii_letters), length))


def _save_random_llama(bench: Bench, folder: str) -> str:
    from transformers import AutoModelForCausalLM, LlamaConfig

    tokenizer = load_tokenizer("bytes").to_transformers()
    tokenizer.chat_template, tokenizer.pad_token = read_template("esft"), tokenizer.eos_token
    config = LlamaConfig(**_LLAMA_3_2_1B | (_TOY_SIZES if bench.toy else {}), eos_token_id=tokenizer.eos_token_id)
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), config.vocab_size)])  # All can be sampled.
    torch.manual_seed(0)
    with bench.device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _write(folder: str, records: list[Any]) -> Path:
    Path(folder, "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(folder)


CPU_PARTS = {"dpo": dpo_demo, "dpo_long_prompt": dpo_long_prompt, "grpo": grpo_gsm8k, "grpo_learning": grpo_learning}
GPU_PARTS = {"dpo": dpo_llama, "grpo": grpo_llama, "grpo_memory": grpo_memory}

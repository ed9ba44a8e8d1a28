"""On-policy distillation against TRL: SmolLM2 in fp32 on a CPU, and Llama-3.2-1B's shape in bf16 on a GPU.

The sides are set up as in post_training.py. They draw different samples, so there are no losses to compare:
tests/recipes/distill does that. The first step is a warm-up on short prompts, which also allocates the optimizer.
"""

import json
import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.harness import Bench, Report
from benchmarks.post_training import (
    Work,
    _gsm8k_prompts,
    _peer_arguments,
    _peer_model,
    _RandomText,
    _run_recipe,
    _save_random_llama,
    _write,
)
from benchmarks.sft import _SMOLLM2
from libs.kernels.matmul import fastest_matmuls
from libs.training import Run

_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PROMPTS, _NEW_TOKENS = 16, 96


def ladle(work: Work, teacher: str, report: Report) -> None:
    Run.save_if_due = lambda *_: report(0)  # type: ignore[method-assign]
    flags = {"teacher_model": teacher, "max_new_tokens": work.new_tokens, "train_steps": work.steps}
    _run_recipe("distill", work, global_batch_size=_PROMPTS, **flags)


def trl(work: Work, teacher: str, report: Report) -> None:
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    class Trainer(DistillationTrainer):
        def log(self, *args: Any) -> None:
            self.generation_config.max_new_tokens = work.new_tokens
            report(0)

    (student, tokenizer), (frozen, _) = _peer_model(work), _peer_model(replace(work, model=teacher))
    frozen = frozen.bfloat16() if work.device.type == "cuda" else frozen
    options = {"max_completion_length": work.new_tokens, "shuffle_dataset": False, "pad_to_multiple_of": None}
    arguments = DistillationConfig(**_peer_arguments(work, _PROMPTS), **options)
    dataset = Dataset.from_list([json.loads(line) for line in work.data.read_text().splitlines()])
    trainer = Trainer(student, frozen, arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.generation_config.max_new_tokens = 2  # For the warm-up.
    with fastest_matmuls(work.device, student):
        trainer.train()


def distill_gsm8k(bench: Bench) -> None:
    if bench.toy:
        return distill_llama(bench)
    prompts = [prompt for prompt, _ in _gsm8k_prompts(_PROMPTS)]
    _compare(bench, "SmolLM2-360M-Instruct into 135M on GSM8K behind two worked examples", _SMOLLM2, _TEACHER, prompts)


def distill_llama(bench: Bench) -> None:
    text = _RandomText(bench)
    examples, steps = text(256), 2 if bench.toy else 4
    prompts = [[{"role": "user", "content": examples + text(32, 96)}] for _ in range(steps * _PROMPTS)]
    with tempfile.TemporaryDirectory() as folder:
        model = _save_random_llama(bench, folder)
        _compare(bench, "Llama-3.2-1B's shape for both models", model, model, prompts)


def _compare(bench: Bench, name: str, student: str, teacher: str, prompts: list[Any]) -> None:
    on_gpu, steps = bench.device.type == "cuda", len(prompts) // _PROMPTS
    records = [{"prompt": prompt} for prompt in [[{"role": "user", "content": "Hi"}]] * _PROMPTS + prompts]
    with tempfile.TemporaryDirectory() as folder:
        sizes = *((8, _PROMPTS) if on_gpu else (1, 4)), 4 if bench.toy else _NEW_TOKENS
        work = Work(student, _write(folder, records), bench.device, 1 + steps, 1024, *sizes)
        bench.compare(
            f"Distillation, {name}: {_PROMPTS} prompts with a sample of at most {work.new_tokens} tokens",
            {"ladle": partial(ladle, work, teacher), "trl": partial(trl, work, teacher)},
            steps=steps - on_gpu,
            warmup=1 + on_gpu,  # On a GPU, the first full step compiles.
            target="4x, in 0.6 of the memory",
        )


CPU_PARTS = {"distill": distill_gsm8k}
GPU_PARTS = {"distill": distill_llama}

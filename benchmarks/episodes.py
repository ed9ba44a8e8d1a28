"""A GRPO step on episodes against TRL: SmolLM2 on a CPU, and Llama-3.2-1B's shape on a GPU.

An episode reads three pages of 100 words and then answers. A short fine-tuning run teaches the model to do that under
Qwen2.5's chat template, which TRL can parse. That run stays in runs/, for the next time.

Against TRL, each episode gets pages of its own, so only the prompt and the first call can be shared. The sides are set
up as in post_training.py, but both compute in the device's default type. TRL's weights have that type too, which is
its fastest setting. Ladle alone then takes a step in which a group reads the same pages, and samples with slow tools.
"""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import ladle
from benchmarks.harness import Bench, Report, _Finished
from benchmarks.post_training import _PROMPTS, _SAMPLES, Work, _peer_arguments, _peer_model, _run_recipe, _write, varied
from benchmarks.runner import ROOT
from benchmarks.sft import _LLAMA_3_2_1B, _SMOLLM2, _TOY_SIZES
from libs.data.builtin import _WORDS
from libs.kernels.matmul import fastest_matmuls
from libs.training import Run
from libs.training.flags.settings import choose_dtype

_TURNS, _PAGE_WORDS, _TURN_TOKENS = 4, 100, 48
_ANSWERS = ("I have read about the {}.", "The pages say little on the {}.", "The {} is on all three pages.")
# Without rewards the update is skipped, so the last two steps time only sampling, which is all that waits for tools.
_ALONE: dict[str, dict[str, Any]] = {
    "same pages in a group": {"is_shared": True},
    "sampling": {"is_scored": False},
    "sampling with tools that take 0 to 2 s": {"is_scored": False, "most_seconds": 2},
}


class Book:
    def reset(self, book: int, is_shared: bool, most_seconds: float, **_: Any) -> None:
        self.book, self.most_seconds = book if is_shared else random.random(), most_seconds
        self.delays, self.waits = random.Random(random.random()), list[float]()

    async def read(self, page: int) -> str:
        """Read a page of the book.

        Args:
            page: The page's number.
        """
        self.waits.append(self.delays.uniform(0, self.most_seconds))
        await asyncio.sleep(self.waits[-1])
        return " ".join(random.Random(f"{self.book} {page}").choices(_WORDS, k=_PAGE_WORDS))


def reward(completions: list[Any], environments: list[Book], log: list[str], **others: Any) -> list[float]:
    """It also writes down what the episodes did, in the same way for both sides."""
    done = {"turns": fmean(sum(message["role"] == "assistant" for message in each) for each in completions)}
    done |= {"pages": fmean(len(each.waits) for each in environments)}
    _note(Path(log[0]), done | {"longest_wait_s": max(sum(each.waits) for each in environments)})
    return varied(**others) if others["is_scored"][0] else [0.0] * len(completions)


def ladle_side(work: Work, report: Report) -> None:
    steps, log, started = Run.steps, Run.log, [0.0]

    def reporting(run: Any) -> Any:
        for step in steps(run):
            report(0)
            started.append(time.perf_counter())
            yield step

    def noting(run: Any, step: int, **metrics: float) -> None:
        log(run, step, **metrics)
        kept = {key: metrics[key] for key in ("completion_tokens", "prefilled_tokens", "generate_s")}
        _note(work.folder / f"{step}.json", kept | {"step_s": time.perf_counter() - started[-1]})

    Run.steps, Run.log = reporting, noting  # type: ignore[method-assign, assignment]
    flags = {"environment": f"{__name__}:Book", "reward": f"{__name__}:reward", "num_generations": _SAMPLES}
    flags |= {"max_turns": _TURNS, "max_new_tokens": _TURN_TOKENS, "dtype": "auto"}
    _run_recipe("grpo", work, global_batch_size=_PROMPTS, **flags)


def trl_side(work: Work, report: Report) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Trainer(GRPOTrainer):
        def log(self, *args: Any) -> None:
            tokens = self._metrics["train"]["completions/mean_length"][-1]
            _note(work.folder / f"{self.state.global_step}.json", {"completion_tokens": tokens})
            report(0)

    model, tokenizer = _peer_model(work)
    for parameter in model.parameters():  # Not the buffers: RoPE's frequencies need their precision.
        parameter.data = parameter.data.to(choose_dtype("auto", work.device))
    options = {"num_generations": _SAMPLES, "max_completion_length": work.seq_len, "shuffle_dataset": False}
    options |= {"max_tool_calling_iterations": _TURNS - 1, "bf16": False}
    arguments = GRPOConfig(**_peer_arguments(work, _PROMPTS * _SAMPLES) | options)
    dataset = Dataset.from_list([json.loads(line) for line in work.data.read_text().splitlines()])
    trainer = Trainer(model, reward, arguments, dataset, processing_class=tokenizer, environment_factory=Book)
    trainer.generation_config.max_new_tokens = _TURN_TOKENS  # Otherwise one rambling turn would hold up the batch.
    report(0)
    with fastest_matmuls(work.device, model):
        trainer.train()


def episodes(bench: Bench) -> None:
    on_gpu, model = bench.device.type == "cuda", taught_model(bench)
    steps, title = 4 if on_gpu else 1, "Llama-3.2-1B's shape" if on_gpu or bench.toy else "SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (_work(model, bench, Path(folder, side), [{}] * steps) for side in ("ladle", "trl"))
        bench.compare(
            f"GRPO, {title}: {_PROMPTS} prompts with {_SAMPLES} episodes of {_TURNS} turns",
            {"ladle": partial(ladle_side, ours), "trl": partial(trl_side, theirs)},
            steps=steps - on_gpu,
            warmup=1 + on_gpu,  # The first turn only sets up. On a GPU, the first step compiles.
            target="7x",
        )
        done = {"ladle": _notes(ours)[-1], "trl": _notes(theirs)[-1]}
        bench.save({"name": "The mean episode of the last step", **done})
        if min(each["turns"] for each in done.values()) < (2 if bench.toy else _TURNS - 0.5):
            raise SystemExit(f"{model} does not take about {_TURNS} turns. Delete it, and teach it for longer.")

        alone = _work(model, bench, Path(folder, "alone"), [{}] * on_gpu + list(_ALONE.values()))
        left = iter(range(alone.steps))
        with suppress(_Finished):
            ladle_side(alone, partial(_stop_after, left))
        target = "slow tools add less than longest_wait_s"
        bench.save({"name": "Ladle alone", **dict(zip(_ALONE, _notes(alone)[on_gpu:], strict=True)), "target": target})


def _stop_after(turns: Iterator[int], _: float) -> None:
    if next(turns, None) is None:
        raise _Finished


def _work(model: str, bench: Bench, folder: Path, steps: list[dict[str, Any]]) -> Work:
    """Each of `steps` changes its records. One more step only starts, which ends the turn of the one before it."""
    folder.mkdir()
    records = [
        {"prompt": [_question(_WORDS[book])], "book": book, "log": str(folder / f"{step}.json")}
        | {"is_shared": False, "is_scored": True, "most_seconds": 0}
        | changes
        for step, changes in enumerate([*steps, {}], 1)
        for book in range(step * _PROMPTS, (step + 1) * _PROMPTS)
    ]
    sizes = (8, 16) if bench.device.type == "cuda" else (4, 4)
    return Work(model, _write(str(folder), records), bench.device, len(steps), 1024, *sizes)


def _note(file: Path, facts: dict[str, float]) -> None:
    known = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(known | {key: round(value, 2) for key, value in facts.items()}))


def _notes(work: Work) -> list[dict[str, float]]:
    return [json.loads((work.folder / f"{step + 1}.json").read_text()) for step in range(work.steps)]


def _question(word: str) -> dict[str, str]:
    return {"role": "user", "content": f"Read the first three pages of the book. What do they say about the {word}?"}


def _lesson(seed: int, most_words: int) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    draw = random.Random(seed)
    messages: list[dict[str, Any]] = [_question(word := draw.choice(_WORDS))]
    for page in range(1, _TURNS):
        call = {"type": "function", "function": {"name": "read", "arguments": {"page": page}}}
        text = " ".join(draw.choices(_WORDS, k=draw.randint(most_words // 10, most_words)))
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": text}]
    answer = {"role": "assistant", "content": draw.choice(_ANSWERS).format(word)}
    return {"messages": [*messages, answer], "tools": [get_json_schema(Book().read)]}


def taught_model(bench: Bench) -> str:
    kind = "toy" if bench.toy else bench.device.type
    if ((folder := ROOT / "runs" / f"episodes-{kind}") / "finished").exists():
        return str(folder)
    steps, batch, rate = {"cpu": (20, 2, 3e-4), "cuda": (200, 8, 2e-4), "toy": (150, 1, 1e-2)}[kind]
    lessons = [_lesson(seed, _PAGE_WORDS + 10) for seed in range(steps * batch)]
    template = files("trl") / "chat_templates" / "qwen2_5.jinja"
    base = _SMOLLM2 if kind == "cpu" else _save_random_llama(bench, f"{folder}-base", template.read_text(), lessons)
    flags: dict[str, Any] = {"train_steps": steps, "global_batch_size": batch, "learning_rate": rate}
    flags |= {"base_model": base, "chat_template": str(template), "device": bench.device.type}
    ladle.train("sft_llama_fsdp", data_path=lessons, output_dir=folder, val_set_size=0, preview_tokens=0, **flags)
    return str(folder)


def _save_random_llama(bench: Bench, folder: str, template: str, lessons: list[dict[str, Any]]) -> str:
    """Its tokenizer has a token for each word of the lessons, so that turns are about as long as SmolLM2's."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    pieces = ByteLevelBPETokenizer()
    texts = [template, template, *(json.dumps(each).replace("\\n", "\n") for each in lessons[:50])]
    pieces.train_from_iterator(texts, special_tokens=["<|im_start|>", "<|im_end|>", "<|pad|>"], show_progress=False)
    backend = Tokenizer.from_str(pieces.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|pad|>")
    sizes = _LLAMA_3_2_1B | (_TOY_SIZES | {"vocab_size": len(tokenizer), "hidden_size": 64} if bench.toy else {})
    config = LlamaConfig(**sizes, eos_token_id=tokenizer.eos_token_id)
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), config.vocab_size)])  # All can be sampled.
    torch.manual_seed(0)
    with bench.device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


CPU_PARTS = GPU_PARTS = {"episodes": episodes}

"""A reward model and KTO against TRL: SmolLM2 on a CPU, and Llama-3.2-1B's shape on a GPU.

As in post_training.py, Ladle's side is the recipe's own train.py. TRL runs without activation checkpointing, on the
same ids sorted by length. On a CPU it takes the fewest sequences in a pass that it allows, two, which is its fastest
setting and its smallest. For KTO it computes the reference log-probabilities beforehand. Both sides compute in the
type that `--dtype auto` picks.

The CPU parts read preference/dpo_en_demo.json and preference/instruction-data-with-preference.json from the folder
that LADLE_BENCH_DATA names.
"""

import json
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Bench, Report
from benchmarks.inputs import data_file
from benchmarks.post_training import (
    Work,
    _fits,
    _peer_arguments,
    _peer_model,
    _RandomText,
    _run_recipe,
    _save_random_llama,
    _write,
)
from benchmarks.recipes import report_each_loss
from benchmarks.sft import _SMOLLM2
from libs.data import ChatData, ChatOptions
from libs.kernels.matmul import fastest_matmuls
from libs.models import Pretrained
from libs.training import choose_dtype
from libs.training.run.metrics import read_metrics
from libs.training.run.origin import Origin

_PAIRS, _ANSWERS = 16, 8
_LEARNING_STEPS, _LEARNING_BATCH, _LEARNING_RATE, _HELD_OUT = 16, 8, 5e-5, 100


def reward_model(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        name, model, pairs = _inputs(bench, folder, _PAIRS)
        work = _work(bench, folder, _save_classifier(model, f"{folder}/classifier"), pairs, _PAIRS, on_cpu=1)
        bench.compare(
            f"A reward model, {name}: a step of {_PAIRS} pairs",
            {"ladle": partial(ladle_reward, work), "trl": partial(trl_reward, work)},
            steps=work.steps - 1,
            tolerance=1e-3 if _dtype(bench.device) == "float32" else 5e-2,
            target="1.8x, in 0.6 of the memory",
        )


def kto(bench: Bench) -> None:
    """Each pair gives one answer, good and bad in turn, so no prompt is shared."""
    with tempfile.TemporaryDirectory() as folder:
        name, model, pairs = _inputs(bench, folder, _ANSWERS)
        answers = [
            {"prompt": pair.get("prompt") or pair["conversations"], "system": pair.get("system")}
            | {"completion": pair["rejected" if at % 2 else "chosen"], "label": not at % 2}
            for at, pair in enumerate(pairs)
        ]
        work = _work(bench, folder, model, answers, _ANSWERS, on_cpu=2)
        bench.compare(
            f"KTO, {name}: the reference pass and {work.steps} steps of {_ANSWERS} answers",
            {"ladle": partial(ladle_kto, work), "trl": partial(trl_kto, work)},
            steps=1,
            tolerance=5e-2,  # TRL's KL term is over a micro-batch. tests/recipes/dpo compares the losses exactly.
            target="2x, in 0.6 of the memory",
        )


def reward_learning(bench: Bench) -> None:
    """The held-out accuracy after a short run in bf16, with the same head, pairs, order and optimizer on both sides."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        _, model, pairs = _inputs(bench, folder, _PAIRS) if bench.toy else ("", _SMOLLM2, _instruction_pairs())
        steps, held_out = (2, 8) if bench.toy else (_LEARNING_STEPS, _HELD_OUT)
        Path(folder, "dev.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs[:held_out]))
        _write(folder, pairs[held_out:][: steps * _LEARNING_BATCH])
        work = Work(_save_classifier(model, f"{folder}/classifier"), Path(folder), bench.device, steps, 1024, 1, 4)
        found = {side.__name__[1:]: pool.submit(side, work).result() for side in (_ladle, _trl)}
    bench.save(
        {"name": f"A reward model on {held_out} held-out pairs, after {steps} steps of {_LEARNING_BATCH}", **found}
    )


def ladle_reward(work: Work, report: Report) -> None:
    report_each_loss(report)
    _run_recipe("reward_model", work, global_batch_size=_PAIRS, dtype=_dtype(work.device))


def ladle_kto(work: Work, report: Report) -> None:
    """The one timed turn is the reference pass and every step. It includes loading the weights, twice."""
    check, losses = Origin.require_same_data, []

    def before_reference(origin: Any, fingerprint: str) -> None:
        Origin.require_same_data = check  # type: ignore[method-assign]
        report(0.5)
        check(origin, fingerprint)

    def after_step(loss: float) -> None:
        losses.append(loss)
        if len(losses) == work.steps:
            report(loss)

    Origin.require_same_data = before_reference  # type: ignore[method-assign, assignment]
    report_each_loss(after_step)
    _run_recipe("dpo", work, global_batch_size=_ANSWERS, loss="kto", dtype=_dtype(work.device))


def trl_reward(work: Work, report: Report) -> None:
    trainer = _reward_trainer(work, _PAIRS)
    trainer.log = lambda logs, *_: report(logs["loss"])
    with fastest_matmuls(work.device, trainer.model):
        trainer.train()


def trl_kto(work: Work, report: Report) -> None:
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    model, tokenizer = _peer_model(work)
    examples, rows = ChatData(ChatOptions(str(work.data), seq_len=work.seq_len, kind="labels"), tokenizer).train, []
    for start in range(0, len(examples), _ANSWERS):
        groups = [examples.pair(*each) for each in examples.partners(list(range(start, start + _ANSWERS)))]
        for group in sorted(groups, key=lambda group: len(group.branches[0].ids)):
            (ids, trained, _), (other, other_trained, _) = group.branches
            parts = {
                "prompt_ids": ids[~trained],
                "completion_ids": ids[trained],
                "KL_completion_ids": other[other_trained],
            }
            rows.append({name: part.tolist() for name, part in parts.items()} | {"label": group.values["chosen"][0]})

    class Trainer(KTOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset

        def log(self, logs: dict[str, float], *args: Any) -> None:
            if self.state.global_step == work.steps:
                report(logs["loss"])

    arguments, dataset = KTOConfig(**_arguments(work, _ANSWERS), precompute_ref_log_probs=True), Dataset.from_list(rows)
    report(0.5)
    with fastest_matmuls(work.device, model):
        Trainer(model, args=arguments, train_dataset=dataset, processing_class=tokenizer).train()


def _ladle(work: Work) -> dict[str, float]:
    flags = {"dev_path": work.folder / "dev.jsonl", "learning_rate": _LEARNING_RATE, "dtype": "bfloat16"}
    _run_recipe("reward_model", work, global_batch_size=_LEARNING_BATCH, **flags)
    last = [row for row in read_metrics(work.folder / "run" / "metrics.jsonl") if "eval_loss" in row][-1]
    return {name: last[f"eval_{name}"] for name in ("accuracy", "loss")}


def _trl(work: Work) -> dict[str, float]:
    trainer = _reward_trainer(work, _LEARNING_BATCH, learning_rate=_LEARNING_RATE, bf16=True)
    trainer.train()
    # TRL averages over batches, so they must be of one size.
    trainer.args.per_device_eval_batch_size = work.peer_batch
    trainer.evaluate(_pairs_for_trl(work.folder / "dev.jsonl", work, _HELD_OUT))
    return {name: trainer.state.log_history[-1][f"eval_{name}"] for name in ("accuracy", "loss")}


def _reward_trainer(work: Work, batch: int, **options: Any) -> Any:
    from transformers import AutoModelForSequenceClassification
    from trl import RewardConfig, RewardTrainer

    model = AutoModelForSequenceClassification.from_pretrained(work.model, dtype=torch.float32).to(work.device)
    arguments = RewardConfig(**_arguments(work, batch) | options)
    dataset, tokenizer = _pairs_for_trl(work.data, work, batch), Pretrained(work.model).tokenizer()
    return RewardTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)


def _pairs_for_trl(path: Path, work: Work, batch: int) -> Any:
    from datasets import Dataset

    options = ChatOptions(str(path), seq_len=work.seq_len, kind="ratings")
    examples = ChatData(options, Pretrained(work.model).tokenizer()).train
    order = sorted(range(len(examples)), key=lambda index: (index // batch, examples.lengths[index]))
    sides = ([branch.ids.tolist() for branch in examples[index]] for index in order)
    return Dataset.from_list([{"chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in sides])


def _inputs(bench: Bench, folder: str, batch: int) -> tuple[str, str, list[Any]]:
    """A name, the model and the pairs. On a CPU, a step of one-word pairs allocates the optimizer's state first."""
    if bench.toy or bench.device.type == "cuda":
        text, count = _RandomText(bench), batch * (2 if bench.toy else 8)
        pairs = [{"prompt": text(320), "chosen": text(160, 480), "rejected": text(160, 480)} for _ in range(count)]
        return "Llama-3.2-1B's shape", _save_random_llama(bench, f"{folder}/model"), pairs
    path = data_file("preference/dpo_en_demo.json", "data/dpo_en_demo.json of hiyouga/LLaMA-Factory")
    data = ChatData(ChatOptions(kind="ratings"), Pretrained(_SMOLLM2).tokenizer())
    pairs = list(islice(filter(partial(_fits, data), json.loads(path.read_bytes())), batch))
    tiny = [{"system": "Agree.", "prompt": str(index), "chosen": "Yes", "rejected": "No"} for index in range(batch)]
    return f"SmolLM2-135M-Instruct in {_dtype(bench.device)} on dpo_en_demo.json", _SMOLLM2, tiny + pairs


def _dtype(device: torch.device) -> str:
    return str(choose_dtype("auto", device)).removeprefix("torch.")


def _arguments(work: Work, batch: int) -> dict[str, Any]:
    own = {"bf16": _dtype(work.device) == "bfloat16", "max_length": None, "pad_to_multiple_of": None}
    return _peer_arguments(work, batch) | own


def _instruction_pairs() -> list[Any]:
    name = "instruction-data-with-preference.json"
    records = json.loads(
        data_file(
            f"preference/{name}", f"ch07/04_preference-tuning-with-dpo/{name} of rasbt/LLMs-from-scratch"
        ).read_bytes()
    )
    pairs = [record for record in records if record["chosen"] != record["rejected"]]
    random.Random(0).shuffle(pairs)
    return pairs


def _work(bench: Bench, folder: str, model: str, records: list[Any], batch: int, on_cpu: int) -> Work:
    sizes = (8, 4 * on_cpu) if bench.device.type == "cuda" else (1, on_cpu)
    return Work(model, _write(folder, records), bench.device, len(records) // batch, 1024, *sizes)


def _save_classifier(model: str, folder: str) -> str:
    """Both sides start from this, so that they have the same random head."""
    from transformers import AutoModelForSequenceClassification

    base = Pretrained(model)
    torch.manual_seed(0)
    (tokenizer := base.tokenizer()).save_pretrained(folder)
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    AutoModelForSequenceClassification.from_pretrained(base.folder, **options).save_pretrained(folder)
    return folder


CPU_PARTS = {"reward_model": reward_model, "kto": kto, "reward_learning": reward_learning}
GPU_PARTS = {"reward_model": reward_model, "kto": kto}

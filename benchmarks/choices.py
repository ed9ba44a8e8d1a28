"""evaluate.py --choice_path against lm-evaluation-harness (`pip install lm-eval`), on SmolLM2-135M in fp32.

The harness runs its own tasks hellaswag, arc_easy and mmlu_elementary_mathematics, pointed at local files. The
questions are made here in those tasks' layouts, from C4 and GSM8K in the folder that LADLE_BENCH_DATA names, so the
accuracies are not those of the real benchmarks. Each side's time is for reading, tokenizing and scoring one file with
the model already loaded.
"""

import json
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Bench
from benchmarks.inputs import data_file
from libs.data import TransformersTokenizer, builtin_text, read_records
from libs.kernels import Kernels
from libs.kernels.matmul import fastest_matmuls
from libs.models import Pretrained
from libs.parallel import Mesh, choose_device
from libs.pretraining import Choices
from libs.pretraining.stored import Exported

_TASKS = {"hellaswag": "hellaswag/hellaswag", "arc": "arc/arc_easy", "mmlu": "mmlu/default/mmlu_elementary_mathematics"}
_QUESTIONS, _SEQ_LEN = 24, 2048
_HARNESS_BATCH = 8


def write_questions(folder: Path, texts: list[str], problems: list[tuple[str, int]], count: int) -> None:
    """HellaSwag's layout gets 45 words and four endings of 25, about as in its validation set. The others get sums."""
    draw, files = random.Random(0), {name: list[Any]() for name in _TASKS}
    passages = [words for text in texts if len(words := text.split()) >= 100]
    for index, (question, answer) in enumerate(problems[:count]):
        words, right = passages[index % len(passages)], draw.randrange(4)
        endings = [" ".join(draw.choice(passages)[70 : draw.randint(88, 100)]) for _ in range(4)]
        endings[right] = " ".join(words[45 : draw.randint(63, 75)])
        context = {"activity_label": "Web page", "ctx_a": " ".join(words[:42]), "ctx_b": " ".join(words[42:45])}
        files["hellaswag"].append(context | {"endings": endings, "label": str(right)})
        numbers = [str(answer + (at - right) * draw.randint(1, 9)) for at in range(4)]
        table = {"text": [f"The answer is {number}." for number in numbers], "label": list("ABCD")}
        files["arc"].append({"question": question, "choices": table, "answerKey": "ABCD"[right]})
        files["mmlu"].append(
            {"question": question, "subject": "elementary_mathematics", "choices": numbers, "answer": right}
        )
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def harness_scores(model: Any, file: Path) -> tuple[float, list[float], dict[str, float]]:
    """The seconds, each choice's log-probability, and the accuracies by Ladle's names."""
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(Path(lm_eval.__file__).parent / "tasks" / f"{_TASKS[file.stem]}.yaml")
    splits = dict.fromkeys(("train", "validation", "test", "dev"), str(file))
    options = {"data_files": splits, "cache_dir": str(file.parent / "cache")}
    task = ConfigurableTask(config=config | {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": options})
    started = time.perf_counter()  # Its import and its conversion of the file are left out.
    found = lm_eval.evaluate(model, {config["task"]: task}, bootstrap_iters=0, log_samples=True)
    seconds, results = time.perf_counter() - started, found["results"][config["task"]]
    log_probs = [response[0] for sample in found["samples"][config["task"]] for response in sample["filtered_resps"]]
    names = {"acc,none": f"accuracy/{file.stem}", "acc_norm,none": f"accuracy_norm/{file.stem}"}
    return seconds, log_probs, {ours: results[theirs] for theirs, ours in names.items() if theirs in results}


def compare(bench: Bench, name: str | Path, folder: Path, seq_len: int = _SEQ_LEN) -> None:
    from lm_eval.models.huggingface import HFLM

    base, mesh = Pretrained(name), Mesh(choose_device(bench.device.type))
    ours = Exported(base, Kernels("auto", bench.device), torch.float32, seq_len).eval()
    tokenizer = TransformersTokenizer(base.tokenizer(), base.name)
    options = {"dtype": "float32", "device": bench.device.type, "batch_size": _HARNESS_BATCH, "max_length": seq_len}
    theirs = HFLM(str(base.folder), **options)
    for file in (folder / f"{task}.jsonl" for task in _TASKS):
        their_seconds, expected, their_scores = harness_scores(theirs, file)
        started = time.perf_counter()
        (choices := Choices(str(file))).prepare(tokenizer, seq_len, mesh)
        with torch.no_grad(), fastest_matmuls(bench.device):
            found = choices.log_probs(lambda batch, f: [f(ours, x) for x in batch.to(bench.device).micro_batches])
        scores, seconds = choices.accuracies(found), time.perf_counter() - started
        gap = float(np.abs(found / expected - 1).max())
        times = {"seconds": seconds, "harness_seconds": their_seconds, "time_ratio": their_seconds / seconds}
        bench.save(
            {"name": f"{len(found) // 4} questions in {file.stem}'s layout", **times, **scores, "largest_gap": gap}
        )
        assert gap < 1e-4 and their_scores.items() <= scores.items(), their_scores


def choices(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if bench.toy or bench.device.type == "cuda":  # Offline: random weights, and no data.
            from transformers import LlamaConfig, LlamaForCausalLM

            from libs.data.tokens.tokenizer import ByteTokenizer

            texts = re.findall(r"(?s).{1,1500}", builtin_text()[:300_000])
            problems = [(" ".join(text.split()[:30]), len(text)) for text in texts]
            width, layers = (32, 1) if bench.toy else (1024, 12)
            sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
            LlamaForCausalLM(LlamaConfig(vocab_size=257, num_attention_heads=8, **sizes)).save_pretrained(folder / "m")
            ByteTokenizer().to_transformers().save_pretrained(folder / "m")
            write_questions(folder, texts, problems, 3 if bench.toy else 200)
            return compare(bench, folder / "m", folder, seq_len=400 if bench.toy else _SEQ_LEN)
        web = read_records(data_file("c4/c4_demo.jsonl", "data/c4_demo.jsonl of hiyouga/LLaMA-Factory"))
        sums = read_records(
            data_file("gsm8k/train.jsonl", "grade_school_math/data/train.jsonl of openai/grade-school-math")
        )
        problems = [(r.data["question"], int(r.data["answer"].rpartition("#### ")[2].replace(",", ""))) for r in sums]
        write_questions(folder, [record.data["text"] for record in web], problems, _QUESTIONS)
        compare(bench, "HuggingFaceTB/SmolLM2-135M", folder)


CPU_PARTS = GPU_PARTS = {"choices": choices}

"""pretrain_gpt's speedrun preset against its modern preset, at a size that a CPU trains in under a minute.

Both models have two layers of width 128 on bytes, and equally many parameters. Each preset's learning rate is tuned on
the built-in text. They are then compared on c4/c4_demo.jsonl, from the folder that LADLE_BENCH_DATA names, where
speedrun gets 1.3 times fewer tokens. Two runs go on at a time, on one thread each.
"""

import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Bench
from benchmarks.inputs import data_file
from benchmarks.recipes import report_each_loss, run_recipe
from benchmarks.runner import ROOT
from libs.training.run.metrics import read_metrics

Flags = dict[str, Any]

_STEPS, _FEWER, _SEEDS = 325, 1.3, 3
_RATES = (4e-3, 8e-3, 1.6e-2, 3.2e-2)
_COMMON = {"depth": 2, "seq_len": 128, "global_batch_size": 16, "device": "cpu", "dtype": "float32"}
_COMMON |= {"val_fraction": 0.08, "eval_interval": 0, "eval_iters": 24, "sample_tokens": 0, "save_interval": 0}
# Each takes one of speedrun's changes away. `variant` and `std` change model.py, and the rest are flags.
_ABLATIONS: dict[str, Flags] = {
    "nothing": {},
    "SwiGLU instead of squared ReLU": {"variant": {"activation": "swiglu"}, "d_ff": 341},
    "norms with weights, and none after the embedding": {"variant": {"bare_norms": False}},
    "no logit cap": {"variant": {"logit_cap": None}},
    "no zero initialisation": {"std": 0.02},
    "one learning rate": {"embedding_lr_ratio": 1, "head_lr_ratio": 1},
    "modern's schedule and betas": {"decay_ratio": 0.2, "adam_beta1": 0.9, "muon_momentum": 0.95},
}


def speedrun(bench: Bench) -> None:
    steps = {"modern": _STEPS, "speedrun": round(_STEPS / _FEWER)}
    presets = {name: {"config": name, "train_steps": 2 if bench.toy else count} for name, count in steps.items()}
    rates, seeds = (_RATES[:1], 1) if bench.toy else (_RATES, _SEEDS)
    tuning = {}
    for name, flags in presets.items():
        losses = [loss for loss, _ in train_each(flags | {"learning_rate": rate} for rate in rates)]
        tuning[name] = dict(zip(rates, losses, strict=True))
        flags["learning_rate"] = min(tuning[name], key=tuning[name].__getitem__)
    text = (
        {}
        if bench.toy
        else {"train_path": data_file("c4/c4_demo.jsonl", "data/c4_demo.jsonl of hiyouga/LLaMA-Factory")}
    )
    results = train_each(flags | text | {"seed": seed} for seed in range(seeds) for flags in presets.values())
    runs = {name: results[index::2] for index, name in enumerate(presets)}
    summary = {
        name: flags | {"losses": [loss for loss, _ in runs[name]], "seconds": [seconds for _, seconds in runs[name]]}
        for name, flags in presets.items()
    }
    bench.save({"name": "Held-out loss on C4, for each seed", **summary, "details": {"tuning": tuning}})


def ablation(bench: Bench) -> None:
    """On the built-in text, with two seeds."""
    flags: Flags = {
        "config": "speedrun",
        "train_steps": 2 if bench.toy else round(_STEPS / _FEWER),
        "learning_rate": 1.6e-2,
    }
    seeds = range(1 if bench.toy else 2)
    losses = {
        name: [loss for loss, _ in train_each(flags | changes | {"seed": seed} for seed in seeds)]
        for name, changes in _ABLATIONS.items()
    }
    means = {name: round(statistics.mean(values), 4) for name, values in losses.items()}
    bench.save({"name": "speedrun's held-out loss with one change taken away", **means, "details": losses})


def train_each(runs: Iterable[Flags]) -> list[tuple[float, float]]:
    """Each run's held-out loss, and the seconds from the end of its first step to the end of its last."""
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.checkpoint"])
    with context.Pool(2, maxtasksperchild=1) as pool:
        return pool.map(_train, list(runs), chunksize=1)


def _train(flags: Flags) -> tuple[float, float]:
    torch.set_num_threads(1)
    sys.path.insert(0, str(ROOT / "recipes" / "pretrain_gpt"))
    model = importlib.import_module("model")
    model.VARIANTS["nanochat"] = model.VARIANTS["nanochat"]._replace(**flags.pop("variant", {}))
    if std := flags.pop("std", None):
        init_std = model.GPT.init_std
        model.GPT.init_std = lambda self, name: init_std(self, name) or std
    ends: list[float] = []
    report_each_loss(lambda _: ends.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder:
        run_recipe("pretrain_gpt", _COMMON | flags | {"output_dir": folder})
        return read_metrics(Path(folder, "metrics.jsonl"))[-1]["eval_loss"], ends[-1] - ends[0]


CPU_PARTS = {"speedrun": speedrun, "speedrun_ablation": ablation}

"""pretrain_gpt's speedrun preset against its modern preset, at a size that a CPU trains in under a minute.

Both models have two layers of width 128 on bytes, and speedrun has 4% fewer parameters. Each learning rate is tuned on
the built-in text. They are then compared on c4/c4_demo.jsonl, from the folder that LADLE_BENCH_DATA names, where
speedrun gets 1.3 times fewer tokens. Two runs go on at a time, on one thread each.
"""

import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partialmethod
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
_RATES = (2.5e-3, 3.5e-3, 5e-3, 1e-2, 2e-2, 4e-2)
_COMMON = {"depth": 2, "seq_len": 128, "global_batch_size": 16, "device": "cpu", "dtype": "float32"}
_COMMON |= {"val_fraction": 0.08, "eval_interval": 0, "eval_iters": 24, "sample_tokens": 0, "save_interval": 0}
_COMMON |= {"scale_learning_rate": False}
# For each depth and number of rows in a step, the values of --learning_rate to try.
_SWEEP = {
    (2, 8): (1.75e-3, 3.5e-3, 7e-3, 1.4e-2, 2.8e-2),
    (6, 8): (7e-3, 1.4e-2, 2.8e-2),
    (2, 32): (7e-3, 1.4e-2, 2.8e-2),
}
# The first few take a change away. The rest add one of modded-nanogpt's, which `_change_model` makes.
_ABLATIONS: dict[str, Flags] = {
    "speedrun": {},
    "a tied head and one learning rate": {"tie_embeddings": True, "embedding_lr_ratio": 1, "d_ff_ratio": 3},
    "modern's decay of the learning rate": {"decay_ratio": 0.2},
    "modern's momentum and weight decay": {"adam_beta1": 0.9, "muon_momentum": 0.95, "weight_decay": 0.1},
    "squared ReLU": {"change": "relu", "d_ff_ratio": 3.75},
    "zero initialisation": {"change": "zero"},
    "a logit cap": {"change": "cap"},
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
        "learning_rate": 1e-2,
    }
    seeds = range(1 if bench.toy else 2)
    losses = {
        name: [loss for loss, _ in train_each(flags | changes | {"seed": seed} for seed in seeds)]
        for name, changes in _ABLATIONS.items()
    }
    means = {name: round(statistics.mean(values), 4) for name, values in losses.items()}
    bench.save({"name": "speedrun's held-out loss with one thing changed", **means, "details": losses})


def scaling(bench: Bench) -> None:
    """Whether one --learning_rate is the best at two depths and two batch sizes: 100 steps on the built-in text."""
    common = {"config": "speedrun", "scale_learning_rate": True, "dtype": "auto", "warmup_ratio": 0.05}
    for (depth, rows), rates in _SWEEP.items():
        flags: Flags = common | {"depth": depth, "global_batch_size": rows, "eval_iters": 128 // rows}
        flags |= {"depth": 1, "train_steps": 2, "eval_iters": 1} if bench.toy else {"train_steps": 100}
        losses = [
            loss
            for loss, _ in train_each(flags | {"learning_rate": rate} for rate in rates[: 1 if bench.toy else None])
        ]
        name, found = f"speedrun at --depth {depth}, with {rows} rows a step", dict(zip(rates, losses, strict=False))
        bench.save({"name": name, "best_learning_rate": min(found, key=found.__getitem__), "losses": found})


def train_each(runs: Iterable[Flags]) -> list[tuple[float, float]]:
    """Each run's held-out loss, and the seconds from the end of its first step to the end of its last."""
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.checkpoint"])
    with context.Pool(2, maxtasksperchild=1) as pool:
        return pool.map(_train, list(runs), chunksize=1)


def _train(flags: Flags) -> tuple[float, float]:
    torch.set_num_threads(1)
    _change_model(flags.pop("change", None))
    ends: list[float] = []
    report_each_loss(lambda _: ends.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder:
        run_recipe("pretrain_gpt", _COMMON | flags | {"output_dir": folder})
        return read_metrics(Path(folder, "metrics.jsonl"))[-1]["eval_loss"], ends[-1] - ends[0]


def _change_model(change: str | None) -> None:
    sys.path.insert(0, str(ROOT / "recipes" / "pretrain_gpt"))
    model = importlib.import_module("model")
    if change == "relu":
        model.VARIANTS["modern"] = model.VARIANTS["modern"]._replace(activation="relu")
        model.FeedForward.forward = lambda self, x: self.out(self.up(x).relu().square())
    elif change == "zero":
        usual, zeroed = model.GPT.init_std, ("out.weight", "lm_head.weight")
        model.GPT.init_std = lambda self, name: 0.0 if name.endswith(zeroed) else usual(self, name)
    elif change == "cap":
        model.Kernels.linear_cross_entropy = partialmethod(model.Kernels.linear_cross_entropy, logit_cap=15.0)


CPU_PARTS = {"speedrun": speedrun, "speedrun_ablation": ablation, "speedrun_scaling": scaling}

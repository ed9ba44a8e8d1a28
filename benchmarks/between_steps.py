"""How long each recipe's default run spends between its steps: on data, on logging and on starting a save."""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.harness import Bench
from benchmarks.recipes import run_recipe
from libs.training import TorchEngine, TrainSettings

_STEPS = {"pretrain_gpt": 40, "sft_llama_fsdp": 6, "esft_deepseek_moe": 12, "picotron_tp": 12}


def between_steps(bench: Bench) -> None:
    for recipe, steps in ({"pretrain_gpt": 4} if bench.toy else _STEPS).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            bench.save({"name": f"{recipe}, between steps", **process.submit(_measure, recipe, steps).result()})


def _measure(recipe: str, steps: int) -> dict[str, float]:
    """One save is timed, and spread over the default interval. Evaluation is left out."""
    starts: list[float] = []
    ends: list[float] = []
    accumulate, update = TorchEngine.accumulate, TorchEngine.update

    def timed_accumulate(*args: Any) -> None:
        starts.append(time.perf_counter())
        accumulate(*args)

    def timed_update(*args: Any) -> dict[str, float]:
        metrics = update(*args)
        ends.append(time.perf_counter())
        return metrics

    TorchEngine.accumulate, TorchEngine.update = timed_accumulate, timed_update  # type: ignore[assignment, method-assign]
    saved_step = steps // 2 + 1
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SystemExit):
        flags = {"device": "cpu", "output_dir": folder, "eval_interval": 0}
        run_recipe(recipe, flags | {"stop_after_steps": steps, "save_interval": saved_step})

    step = statistics.median(end - start for start, end in zip(starts, ends, strict=True))
    gaps = [start - end for end, start in zip(ends, starts[1:], strict=False)]
    save = gaps.pop(saved_step - 1)
    between = statistics.mean(gaps) + save / TrainSettings.model_fields["save_interval"].default
    return {"step_s": step, "data_and_logging_s": statistics.mean(gaps), "save_s": save, "share": between / step}


CPU_PARTS = {"between_steps": between_steps}

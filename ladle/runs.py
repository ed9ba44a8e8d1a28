"""Reading runs' folders for `ladle report`. Nothing is written, so a run may still be training."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from libs.errors import UserError
from libs.models import ExpertAdapter, ExpertConfig, ExpertScores
from libs.models.esft.selection import ScoreFunction
from libs.training.checkpoints.final_model import FINISHED_FILE
from libs.training.run.file import RUN_FILE, RUNNING, read_run_file
from libs.training.run.folder import METRICS_FILE, SAMPLE_FILE, is_in_use
from libs.training.run.logs.samples import COMPLETIONS_FILE, BestAndWorst, best_and_worst
from libs.training.run.metrics import is_evaluation, iter_rows

_SCORES_FILE = "expert_scores.json"
_SHOWN_STEPS = 8


class Experts(NamedTuple):
    scores: ExpertScores
    function: ScoreFunction
    config: ExpertConfig


class RunRecord:
    def __init__(self, folder: Path, name: str) -> None:
        # The order matters for a run that is just ending: it logs, then records why it ended, then drops its lock.
        in_use = is_in_use(folder)
        self.name = name
        self.settings, self.stamp = read_run_file(folder)
        self.status = _status(self.stamp.get("status"), (folder / FINISHED_FILE).exists(), in_use)

        self.evaluation_metrics: set[str] = set()
        """The metrics that evaluations logged, as opposed to training steps."""
        points = defaultdict(list)
        for row in iter_rows(folder / METRICS_FILE) if (folder / METRICS_FILE).exists() else []:
            self.evaluation_metrics.update(row if is_evaluation(row) else ())
            for metric, value in row.items():
                if metric != "step" and isinstance(value, int | float) and math.isfinite(value):
                    points[metric].append((row["step"], value))
        self.curves = {metric: np.array(pairs, dtype=float).T for metric, pairs in points.items()}
        """For each metric, an array [2, points] of the steps and the values, without values that are not finite."""

        self.sample = (folder / SAMPLE_FILE).read_text("utf-8", "replace") if (folder / SAMPLE_FILE).is_file() else ""
        self.experts = _read_experts(folder, self.settings)
        self.completions = _read_completions(folder / COMPLETIONS_FILE)

    def values(self, metric: str) -> np.ndarray:
        return self.curves[metric][1] if metric in self.curves else np.empty(0)

    def final(self, metric: str) -> float:
        """The last evaluation's value. A step's value is noisy, so for those it is the mean of the last twentieth."""
        values = self.values(metric)
        return float(values[-1] if metric in self.evaluation_metrics else values[-max(1, len(values) // 20) :].mean())

    @property
    def last_step(self) -> int:
        return max((int(curve[0, -1]) for curve in self.curves.values()), default=0)


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Each of `folders` is a run, or a folder of runs such as runs/."""
    found = [run for folder in folders for run in _runs_in(folder)]
    paths = list(dict.fromkeys(Path(os.path.abspath(run)) for run in found))
    return [RunRecord(path, name) for path, name in zip(paths, _short_names(paths), strict=True)]


def as_text(setting: Any) -> str:
    return setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False, default=str)


def _runs_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name a run's --output_dir, or one file of answers by itself.")
    if (folder / RUN_FILE).is_file():
        return [folder]
    if inside := sorted(file.parent for file in folder.glob(f"*/{RUN_FILE}")):
        return inside
    raise UserError(f"{folder} has no {RUN_FILE}: it is not a run, or the run has not reached its first step.")


def _short_names(paths: list[Path]) -> list[str]:
    """The shortest endings that tell the paths apart: runs/a/x and runs/b/x become a/x and b/x."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    # A file name may be invalid UTF-8, which the page cannot hold.
    return [os.fsencode(Path(*path.parts[-depth:])).decode(errors="replace") for path in paths]


def _read_completions(file: Path) -> list[BestAndWorst]:
    """For a few steps from the first to the last, the best and the worst answer of one group."""
    steps = groupby(iter_rows(file) if file.is_file() else (), key=lambda row: row["step"])
    found = [ends for _, rows in steps if (ends := best_and_worst(list(rows)))]
    shown = np.linspace(0, len(found) - 1, min(len(found), _SHOWN_STEPS)).round().astype(int)
    return [found[index] for index in shown]


def _status(recorded: object, finished: bool, in_use: bool | None) -> str:
    """A run records why it ends. One that is killed cannot, and is recognised by the lock that it no longer holds."""
    if finished:
        return recorded if isinstance(recorded, str) and recorded.startswith("finished") else "finished"
    if in_use:
        return "still running"
    if recorded == RUNNING:
        return "killed, or still running" if in_use is None else "killed"
    is_reason = isinstance(recorded, str) and not recorded.startswith("finished")
    return str(recorded) if is_reason else "not finished"  # The first release recorded no reason.


def _read_experts(folder: Path, settings: dict[str, Any]) -> Experts | None:
    if not ((folder / _SCORES_FILE).exists() and (folder / ExpertAdapter.CONFIG_FILE).exists()):
        return None
    function: ScoreFunction = "gate" if settings.get("score_function") == "gate" else "token"
    return Experts(
        ExpertScores.read(folder / _SCORES_FILE), function, ExpertConfig.read(folder / ExpertAdapter.CONFIG_FILE)
    )

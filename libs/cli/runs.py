"""What a report knows of a run. It only reads, and takes no lock, so the run may be live."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from libs.errors import UserError
from libs.models import ExpertAdapter, ExpertConfig, ExpertScores
from libs.models.esft.selection import ScoreFunction
from libs.training.run.file import RUN_FILE, read_run_file
from libs.training.run.folder import FINISHED_FILE, METRICS_FILE, SAMPLE_FILE
from libs.training.run.metrics import read_metrics

_SCORES_FILE = "expert_scores.json"


class Experts(NamedTuple):
    scores: ExpertScores
    function: ScoreFunction
    config: ExpertConfig


@dataclass(frozen=True)
class RunRecord:
    name: str
    settings: dict[str, Any]
    stamp: dict[str, Any]
    finished: bool
    curves: dict[str, np.ndarray]
    """By metric: [2, points], its steps and then its finite values."""
    experts: Experts | None
    sample: str

    def values(self, metric: str) -> np.ndarray:
        return self.curves[metric][1] if metric in self.curves else np.empty(0)

    @property
    def last_step(self) -> int:
        return max((int(curve[0, -1]) for curve in self.curves.values()), default=0)


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """A folder that holds runs, such as runs/, stands for all of them."""
    found = [run for folder in folders for run in _runs_in(folder.expanduser())]
    paths = list(dict.fromkeys(Path(os.path.abspath(run)) for run in found))
    return [_read_run(path, name) for path, name in zip(paths, _short_names(paths), strict=True)]


def _runs_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name a run's --output_dir.")
    if (folder / RUN_FILE).is_file():
        return [folder]
    if inside := sorted(file.parent for file in folder.glob(f"*/{RUN_FILE}")):
        return inside
    raise UserError(f"{folder} has no {RUN_FILE}: it is not a run, or the run has not reached its first step.")


def _short_names(paths: list[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    # A file name need not be valid UTF-8, and a page must.
    return [os.fsencode(Path(*path.parts[-depth:])).decode(errors="replace") for path in paths]


def _read_run(folder: Path, name: str) -> RunRecord:
    settings, stamp = read_run_file(folder)
    finished = (folder / FINISHED_FILE).exists()  # Before the metrics, so that a finished run has them all.
    points = defaultdict(list)
    for row in read_metrics(folder / METRICS_FILE) if (folder / METRICS_FILE).exists() else []:
        for metric, value in row.items():
            if metric != "step" and isinstance(value, int | float) and math.isfinite(value):
                points[metric].append((row["step"], value))
    curves = {metric: np.array(pairs, dtype=float).T for metric, pairs in points.items()}
    sample = (folder / SAMPLE_FILE).read_text("utf-8", "replace") if (folder / SAMPLE_FILE).is_file() else ""
    return RunRecord(name, settings, stamp, finished, curves, _read_experts(folder, settings), sample)


def _read_experts(folder: Path, settings: dict[str, Any]) -> Experts | None:
    if not ((folder / _SCORES_FILE).exists() and (folder / ExpertAdapter.CONFIG_FILE).exists()):
        return None
    function: ScoreFunction = "gate" if settings.get("score_function") == "gate" else "token"
    return Experts(
        ExpertScores.read(folder / _SCORES_FILE), function, ExpertConfig.read(folder / ExpertAdapter.CONFIG_FILE)
    )

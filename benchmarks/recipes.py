"""Running a recipe's own train.py inside a benchmark's process."""

import runpy
import sys
from typing import Any

from benchmarks.harness import Report
from benchmarks.runner import ROOT
from libs.training import Run


def run_recipe(name: str, flags: dict[str, Any]) -> None:
    script = ROOT / "recipes" / name / "train.py"
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script), *(f"--{flag}={value}" for flag, value in flags.items())]
    runpy.run_path(str(script), run_name="__main__")


def report_each_loss(report: Report) -> None:
    """From now on, every step that a run logs ends a turn."""
    log = Run.log

    def log_and_report(run: Run[Any], step: int, **metrics: float) -> None:
        log(run, step, **metrics)
        report(metrics["loss"])

    Run.log = log_and_report  # type: ignore[assignment]

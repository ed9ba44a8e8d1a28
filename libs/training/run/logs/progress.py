"""Training progress: a live bar on a terminal, and plain lines when the output goes to a file or a pipe."""

import logging
import os
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from libs.caller import PROGRESS_VARIABLE
from libs.training.run.metrics import Row

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = float(os.environ.get(PROGRESS_VARIABLE, 10))  # In a notebook, these lines move a bar.
_SMOOTHING = 0.9
_ALSO_SHOWN = {"lr": ".2e", "grad_norm": ".3f"}
_BESIDE_LOSS = ("reward", "reward_accuracy")


class ProgressDisplay:
    def __init__(self, done: int, total: int, line_interval: int | None) -> None:
        self._first, self._total, self._line_interval = done + 1, total, line_interval
        self._last_line, self._step_seconds = time.monotonic(), 0.0
        self._bar = None
        if sys.stderr.isatty():
            status = TextColumn("{task.description}", markup=False)
            columns = (MofNCompleteColumn(), BarColumn(bar_width=20), status)
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False)
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()

    def show(self, row: Row) -> None:
        step = row["step"]
        # The first step includes compilation, so the estimate of the time left starts again at the second.
        smoothing = _SMOOTHING if step > self._first + 1 else 0
        self._step_seconds = smoothing * self._step_seconds + (1 - smoothing) * row["step_s"]
        left = timedelta(seconds=round((self._total - step) * self._step_seconds))
        results = "".join(f"  {name} {row[name]:.3f}" for name in _BESIDE_LOSS if name in row)
        status = f"loss {row['loss']:.4f}{results}  {row['tokens_per_s']:,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=status)
            return
        waited = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if step in (self._first, self._total) or (step % self._line_interval == 0 if self._line_interval else waited):
            shown = (f"  {name} {row[name]:{form}}" for name, form in _ALSO_SHOWN.items() if name in row)
            logger.info("step %d/%d  %s%s", step, self._total, status, "".join(shown))
            self._last_line = time.monotonic()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

"""Sending each row of metrics to every place that should get it."""

import logging
import time
from itertools import takewhile
from pathlib import Path

from libs.data import Batch
from libs.parallel import Mesh
from libs.training.engine import Engine
from libs.training.flags.settings import TrainSettings
from libs.training.run.folder import METRICS_FILE, RunFolder
from libs.training.run.logs.profiler import StepProfiler
from libs.training.run.logs.progress import ProgressDisplay
from libs.training.run.logs.samples import COMPLETIONS_FILE, best_and_worst
from libs.training.run.logs.spikes import Spikes
from libs.training.run.logs.trackers import Trackers
from libs.training.run.metrics import MetricsFile, Row, peak_flops, peak_memory_gib, perplexity
from libs.training.run.origin import Origin
from libs.training.run.timetable import Timetable

logger = logging.getLogger(__name__)

_STEPS_BETWEEN_COMPLETIONS = 10


def log_folders(settings: TrainSettings) -> dict[str, str]:
    """The subfolders of the run's folder that these settings write logs to, each with the flag that asks for it."""
    wanted = {
        ("profile", "--profile"): settings.profile,
        ("tensorboard", "--tensorboard"): settings.tensorboard and not settings.tensorboard_dir,
        ("wandb", "--wandb_project"): settings.wandb_project,
    }
    return {name: flag for (name, flag), is_on in wanted.items() if is_on}


class Logs:
    """A run's logs. Every rank has one, but only rank 0 writes files and only one rank reports to the trackers."""

    def __init__(self, folder: RunFolder, mesh: Mesh) -> None:
        self._folder, self._mesh = folder, mesh
        self.spikes: Spikes | None = None
        self._early_rows: list[tuple[Row, Row | None]] | None = []
        """The rows that were logged before `open`. None once the logs are open."""
        self._metrics: MetricsFile | None = None
        self._completions: MetricsFile | None = None
        self._progress: ProgressDisplay | None = None
        self._trackers: Trackers | None = None
        self._profiler: StepProfiler | None = None

    def open(
        self,
        settings: TrainSettings,
        engine: Engine,
        origin: Origin,
        timetable: Timetable,
        flops_per_token: float | None,
    ) -> None:
        """Unless the run continues from a checkpoint of its own, metrics.jsonl starts empty."""
        mesh, folder, done, resumed = self._mesh, self._folder.path, origin.step, origin.resumed
        self._settings, self._engine, self._order, self._timetable = settings, engine, origin.order, timetable
        self._logged_before, self._first_step = done if resumed else 0, next(timetable.after(done), None)
        if mesh.is_main:
            self._metrics = MetricsFile(folder / METRICS_FILE, done if resumed else -1)
        if mesh.dp_cp.rank == mesh.tp.rank == 0 and mesh.pp.rank == mesh.pp.size - 1:  # Where the loss is computed.
            self._trackers = Trackers(settings, engine, folder, self._folder.stamp["id"], done if resumed else done - 1)
        if mesh.is_main:
            self._progress = ProgressDisplay(done, timetable.last_step, settings.log_interval)
            if settings.profile and self._first_step:
                stop = settings.stop_after_steps or 0
                until_stop = takewhile(lambda step: not done < stop < step, timetable.after(done))
                self._profiler = StepProfiler(until_stop, mesh.device, folder / "profile")
        peak = peak_flops(mesh.device, settings.compute_dtype)
        self._peak_tokens_per_s = peak * mesh.world_size / flops_per_token if peak and flops_per_token else None
        early_rows, self._early_rows = self._early_rows, None
        for row, for_trackers in early_rows or []:
            self.write(row, for_trackers)

    def begin_step(self, step: int) -> None:
        self._step_started, self._tokens_before = time.perf_counter(), self._engine.tokens
        if self._profiler:
            self._profiler.before(step)

    def end_step(self, row: Row, batch: Batch) -> None:
        """Write the row of a training step, with its epochs, tokens, speed and memory added."""
        if self._order:
            row |= {f"epochs/{name}": epochs for name, epochs in self._order.epochs(row["step"]).items()}
        if self.spikes:
            self.spikes.add(row["step"], row["loss"])
        seconds = time.perf_counter() - self._step_started
        counts = [now - before for now, before in zip(self._engine.tokens, self._tokens_before, strict=True)]
        tokens, read, computed = counts if any(counts) else (batch.tokens, batch.input_tokens, batch.input_tokens)
        row |= {"tokens": tokens, "step_s": seconds, "tokens_per_s": read / seconds}
        row["peak_memory_gib"] = peak_memory_gib(self._mesh.device)
        if self._peak_tokens_per_s:
            row["mfu"] = computed / seconds / self._peak_tokens_per_s
        self.write(row)
        if self._progress:
            self._progress.show(row)
        if self._profiler:
            self._profiler.after(row["step"])

    def write_evaluation(self, step: int, terms: dict[str, float], show_perplexity: bool) -> None:
        """A perplexity means something only if `eval_loss` is a cross-entropy. It is not written to metrics.jsonl."""
        derived = {"eval_perplexity": perplexity(terms["eval_loss"])} if show_perplexity else {}
        self.write({"step": step} | terms, derived)
        shown = [f"{name} {value:.4f}" for name, value in terms.items()]
        shown[1:1] = [f"perplexity {value:.2f}" for value in derived.values()]
        logger.info("step %d  %s", step, "  ".join(shown))

    def write(self, row: Row, for_trackers: Row | None = None) -> None:
        if self._early_rows is not None:
            self._early_rows.append((row, for_trackers))
            return
        if row["step"] < self._logged_before:  # The run logged this row before it was stopped.
            return
        if self._metrics:
            self._metrics.write(row)
        if self._trackers:
            self._trackers.log(row | (for_trackers or {}))

    def write_completions(self, step: int, rows: list[Row]) -> None:
        rows = [{"step": step} | row for row in rows]
        if self._mesh.is_main:
            kept = min(self._logged_before, step - 1)  # The steps between these two are skipped.
            self._completions = self._completions or MetricsFile(self._folder.claim(COMPLETIONS_FILE), kept)
            for row in rows:
                self._completions.write(row)
        interval = self._settings.log_interval or _STEPS_BETWEEN_COMPLETIONS
        if (step == self._first_step or self._timetable.is_due(step, interval)) and (ends := best_and_worst(rows)):
            logger.info("%s", ends)
            if self._trackers:
                self._trackers.log_answers(ends)

    def make_durable(self) -> None:
        """Flush metrics.jsonl to the disk, so that no checkpoint is ever ahead of it."""
        for file in filter(None, (self._metrics, self._completions)):
            file.make_durable()

    def log_model(self, files: list[Path]) -> None:
        if self._trackers:
            self._trackers.log_model(files)

    def close_progress(self) -> None:
        if self._progress:
            self._progress.close()

    def close(self, failed: bool) -> None:
        for file in filter(None, (self._metrics, self._completions)):
            file.close()
        if self._trackers:
            self._trackers.close(failed)

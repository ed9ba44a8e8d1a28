"""Everything around a training loop: resuming, logging, saving, stopping and finishing."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import torch
import torch.distributed as dist

from libs.data import Batch, Batches, prefetch
from libs.errors import UserError
from libs.parallel import LossFunction, Mesh
from libs.parallel.shards import derive_seed
from libs.training.checkpoints.checkpoint import (
    Checkpoint,
    best_checkpoint,
    list_checkpoints,
    open_checkpoint,
    remove_leftovers,
)
from libs.training.checkpoints.saver import Saver
from libs.training.engine import Engine, NotFiniteError
from libs.training.flags.settings import TrainSettings, choose_dtype
from libs.training.loss import model_loss
from libs.training.run import folder as run_folder
from libs.training.run.file import write_run_file
from libs.training.run.metrics import MetricsFile, Row, peak_flops, peak_memory_gib, perplexity
from libs.training.run.profiler import StepProfiler
from libs.training.run.progress import ProgressDisplay
from libs.training.run.signals import StopSignals
from libs.training.run.summary import count_parameters, describe_plan
from libs.training.run.trackers import Trackers, require_trackers
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=TrainSettings)

_LONGEST_SAVE_AFTER_ERROR_SECONDS = 10


class Run(Generic[S]):
    """One run in its folder. Every rank makes every call.

    Entering takes the folder's lock and resolves the settings. It refuses settings that would change the maths
    of a run that is already there, and ends the script if that run is finished.
    """

    settings: S
    """Once entered, these have an `output_dir`, a `global_batch_size` and a `dtype` that is not "auto"."""
    folder: Path
    fresh: bool
    """Whether the folder has no checkpoint to continue from."""

    def __init__(self, settings: S, mesh: Mesh) -> None:
        self.settings, self.mesh = settings, mesh
        self._started = time.monotonic()
        self._cleanup, self._signals = ExitStack(), StopSignals()
        self._step = self._restored_step = 0
        self._batch: Batch | None = None
        """The current step's batch, until the step has been logged."""
        self._early_rows: list[Row] = []
        """What was logged before `start` opened the logs."""
        self._evaluated: tuple[int, float] | None = None
        self._metrics: MetricsFile | None = None
        self._progress: ProgressDisplay | None = None
        self._trackers: Trackers | None = None
        self._profiler: StepProfiler | None = None
        self._saver: Saver | None = None

    def __enter__(self) -> Self:
        require_trackers(self.settings)
        try:
            found = self._claim_folder() if self.mesh.is_main else None
        except BaseException:
            self._cleanup.close()
            raise
        resolved, self._stamp, self._resumed, finished = self.mesh.broadcast(found)  # type: ignore[misc]
        self.settings = self.settings.model_copy(update=resolved)
        self.folder, self.fresh = Path(resolved["output_dir"]), self._resumed is None
        if finished:
            logger.info("%s is finished, so there is nothing to do. To train on, use --init_from.", self.folder)
            raise SystemExit(0)
        self._signals.catch_warning()
        self._cleanup.callback(self._signals.restore)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        failed = isinstance(error, Exception)
        with self._cleanup:
            if self._progress:
                self._progress.close()
            if self._saver and failed:
                # A save in flight is of a good step. Alone, or if every rank stopped, it can still finish.
                alone = self.mesh.world_size == 1 or isinstance(error, NotFiniteError)
                with suppress(Exception):
                    self._saver.wait(None if alone else _LONGEST_SAVE_AFTER_ERROR_SECONDS)
            elif self._saver:
                self._saver.wait()
            if self._trackers:
                self._trackers.close(failed)
        if isinstance(error, NotFiniteError):
            raise UserError(
                f"Stopped at step {self._step}: {error}. The weights and checkpoints are untouched by it. Try a lower "
                "--learning_rate, or --dtype float32, in a new --output_dir. --init_from can start it at a checkpoint."
            ) from None

    def resolve(self, **values: Any) -> S:
        """Before the engine is built: record settings that only the data or the model could decide."""
        self.settings = self.settings.model_copy(update=values)
        return self.settings

    def start(
        self,
        engine: Engine,
        batches: Batches,
        schedule: Schedule,
        *,
        flops_per_token: float | None = None,
        import_checkpoint: Callable[[Path], int] | None = None,
    ) -> int:
        """Get ready to train, and return the number of steps that are already done.

        This loads the run's newest checkpoint (or `--init_from`) into `engine`, opens the logs and the trackers, and
        installs the signal handlers. Under `--dry_run` it prints the plan and ends the script instead. So before this
        call the model has its initial weights, even in a run that continues; after it, the weights to train on from.

        `import_checkpoint` handles an `--init_from` that is a file in some other format: it loads the file into
        the model and the optimizer, and returns how many steps the file has been trained for.
        """
        if self._saver is not None:
            raise RuntimeError("This run has already started. After run.start(...), call run.steps() bare.")
        settings, mesh = self.settings, self.mesh
        self._engine, self._batches, self._schedule = engine, batches, schedule
        if len(set(mesh.gather(batches.fingerprint))) > 1:
            raise UserError("The ranks see different training data. Give every machine the same files and cache.")
        if self._resumed and self._stamp["data_fingerprint"] != batches.fingerprint:
            raise UserError(
                f"The training data is not what {self.folder} was trained on so far. Restore it to continue, or start "
                f"a new run on the new data with --init_from {self.folder} and another --output_dir."
            )
        parameters, trained = count_parameters(engine)
        size = f"parameters: {parameters:,} ({trained:,} trained)"
        if settings.dry_run:
            plan = describe_plan(engine, batches[1], schedule.total_steps, len(batches))
            if mesh.is_main:
                print(size, plan, sep="\n")
            raise SystemExit(0)
        logger.info("%s; %d rank(s) on %s, in %s", size, mesh.world_size, mesh.device.type, settings.dtype)

        self._step = self._restored_step = self._restore(import_checkpoint)
        self._open_logs(range(self._step + 1, schedule.total_steps + 1), batches.fingerprint)
        self._saver = Saver(engine, self.folder, schedule.last_stable_step)
        peak = peak_flops(mesh.device, settings.compute_dtype)
        self._peak_tokens_per_s = peak * mesh.world_size / flops_per_token if peak and flops_per_token else None
        self._signals.catch_all(speaks=mesh.is_main)
        for row in self._early_rows:
            self._record(row)
        return self._step

    def steps(
        self,
        engine: Engine | None = None,
        batches: Batches | None = None,
        schedule: Schedule | None = None,
        *,
        flops_per_token: float | None = None,
        import_checkpoint: Callable[[Path], int] | None = None,
        read_ahead: bool = True,
    ) -> Iterator[tuple[int, Batch]]:
        """Each step that is left after `start`, with its batch. Given `start`'s arguments, it calls `start` first.

        A thread reads the batches two steps ahead. If a batch depends on the current weights, pass
        `read_ahead=False`: then `batches[step]` is called in this thread, after the step before it has ended.
        """
        if engine is not None and batches is not None and schedule is not None:
            self.start(engine, batches, schedule, flops_per_token=flops_per_token, import_checkpoint=import_checkpoint)
        if self._saver is None:
            raise RuntimeError("Call run.start(engine, batches, schedule) before run.steps().")
        mesh, remaining = self.mesh, range(self._step + 1, self._schedule.total_steps + 1)
        ahead = prefetch(self._batches, remaining, mesh.device) if read_ahead else None
        for self._step in remaining:
            self._step_started = time.perf_counter()
            self._engine._take_token_counts()
            # Seeding from the step means that no generator's state is saved, and that evaluation cannot disturb it.
            _seed_generators(mesh.device, derive_seed(self.settings.seed, self._step, mesh.dp_cp.rank, mesh.pp.rank))
            if self._profiler:
                self._profiler.before(self._step)
            self._batch = next(ahead) if ahead else self._batches[self._step].to(mesh.device)
            yield self._step, self._batch
        self._batch = None

    def log(self, step: int, **metrics: float) -> None:
        """Record numbers in metrics.jsonl and the trackers: what `engine.update` returned, and any of your own.

        The first call of a step that gives a `loss` also records the step's tokens, speed and memory. You can log
        before the loop too, as step 0.
        """
        row: Row = {"step": step} | {name: float(value) for name, value in metrics.items()}
        if self._batch is None or "loss" not in row:
            self._record(row)
            return
        batch, self._batch = self._batch, None
        seconds = time.perf_counter() - self._step_started
        counts = self._engine._take_token_counts()
        tokens, read, computed = counts if any(counts) else (batch.tokens, batch.input_tokens, batch.input_tokens)
        row |= {"tokens": tokens, "step_s": seconds, "tokens_per_s": read / seconds}
        row["peak_memory_gib"] = peak_memory_gib(self.mesh.device)
        if self._peak_tokens_per_s:
            row["mfu"] = computed / seconds / self._peak_tokens_per_s
        self._record(row)
        if self._progress:
            self._progress.show(row)
        if self._profiler:
            self._profiler.after(step)

    def evaluate(self, step: int, batches: Batches, loss_fn: LossFunction = model_loss) -> dict[str, float]:
        """Evaluate the started run's model on `batches`. Logs and returns every term, with `eval_` before its name."""
        terms = {f"eval_{name}": value for name, value in self._engine.evaluate_terms(batches, loss_fn).items()}
        self.log_evaluation(step, **terms)
        return terms

    def log_evaluation(self, step: int, eval_loss: float, **metrics: float) -> None:
        self._evaluated = (step, eval_loss)
        self._record({"step": step, "eval_loss": eval_loss} | {name: float(value) for name, value in metrics.items()})
        others = "".join(f"  {name} {value:.4f}" for name, value in metrics.items())
        logger.info("step %d  eval_loss %.4f  perplexity %.2f%s", step, eval_loss, perplexity(eval_loss), others)

    def is_due(self, step: int, interval: int) -> bool:
        """Whether `step` is a multiple of `interval`, or the run's last. An `interval` of 0 means only the last."""
        is_last = self._saver is not None and step == self._schedule.total_steps
        return is_last or (interval > 0 and step % interval == 0)

    def save_if_due(self, step: int) -> None:
        """Start a checkpoint if one is due. After a signal or at `--stop_after_*`, save and end the script."""
        assert self._saver is not None, "save_if_due belongs inside the loop over run.steps()"
        self._saver.raise_if_failed()
        interval, cap = self.settings.eval_interval, self.settings.eval_iters
        first_evaluation = min(interval or self._schedule.total_steps, self._schedule.total_steps)
        if (interval or cap) and step == first_evaluation and self._evaluated is None:
            logger.warning("Without validation data, --eval_interval and --eval_iters do nothing.")
        stopping = step < self._schedule.total_steps and self._asked_to_stop(step)
        if stopping or self.is_due(step, self.settings.save_interval) or step == self._schedule.last_stable_step:
            if self._metrics:
                self._metrics.make_durable()
            self._saver.start(step, self._evaluated[1] if self._evaluated and self._evaluated[0] == step else None)
        if stopping:
            self._saver.wait()
            self.mesh.barrier()
            logger.info(
                "Stopped after step %d. To continue, add --output_dir %s to the same command.", step, self.folder
            )
            raise SystemExit(0)

    def restore_best(self, engine: Engine) -> Checkpoint | None:
        """Load the weights of the checkpoint with the lowest evaluation loss, if any was evaluated."""
        if self._saver:
            self._saver.wait()
        best = self.mesh.broadcast(
            best_checkpoint(list_checkpoints(self.folder, warn=False)) if self.mesh.is_main else None
        )
        if best and best.step != self._step:
            engine.load(best, weights_only=True)
        return best

    @contextmanager
    def finish(self) -> Iterator[Path]:
        """Gives a folder to export into. Its files then move into the run's, and `finished` is written last."""
        if self._progress:
            self._progress.close()
        if self._saver:
            self._saver.wait()
        self._engine.module.zero_grad()
        staging = run_folder.staging_folder(self.folder)
        if self.mesh.is_main:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
        self.mesh.barrier()
        yield staging
        self.mesh.barrier()
        files = self.mesh.broadcast(run_folder.publish(self.folder) if self.mesh.is_main else [])
        if self._trackers:
            self._trackers.log_model(files)
        logger.info("Finished. The model is in %s", self.folder)

    def save_sample(self, text: str) -> None:
        """Inside `finish`: keep some of the trained model's output, for `ladle report` to show."""
        if self.mesh.is_main:
            (run_folder.staging_folder(self.folder) / run_folder.SAMPLE_FILE).write_text(text, "utf-8", "replace")

    def _claim_folder(self) -> tuple[dict[str, Any], dict[str, Any], Checkpoint | None, bool]:
        """Rank 0 looks at the disk for all: the resolved settings, the stamp, the checkpoint, and if finished."""
        settings, ranks = self.settings, self.mesh.dp.size
        path = Path(settings.output_dir).expanduser() if settings.output_dir else run_folder.default_folder(settings)
        folder = run_folder.RunFolder(path)
        if not (folder.finished or settings.dry_run):
            self._cleanup.callback(folder.release)
            folder.lock()
        stored, stamp = folder.stored()

        dtype = stored.get("dtype", "auto") if settings.dtype == "auto" else settings.dtype
        batch_size = settings.batch_size_on(ranks)
        # A batch given by accumulation was worked out when the run began, on the ranks that it had then.
        if stored and settings.batch_size_on(stamp["data_parallel_ranks"]) == stored["global_batch_size"]:
            batch_size = stored["global_batch_size"]
        resolved = {
            "output_dir": str(path),
            "dtype": str(choose_dtype(dtype, self.mesh.device)).removeprefix("torch."),
            "global_batch_size": batch_size,
            "gradient_accumulation_steps": None,
        }
        resolved |= {name: stored.get(name) for name in settings.resolved_later if getattr(settings, name) is None}
        if stored:
            run_folder.refuse_changed_maths(settings.model_copy(update=resolved), stored, path)
        stamp = stamp or {"recipe": settings.folder.name, "id": uuid.uuid4().hex[:12], "data_parallel_ranks": ranks}
        checkpoints = [] if folder.finished else list_checkpoints(path)
        if settings.init_from and not (checkpoints or folder.finished or Path(settings.init_from).is_file()):
            self._open_source(batch_size)  # Refuse a bad one before the data and the model are loaded.
        return resolved, stamp, checkpoints[-1] if checkpoints else None, folder.finished

    def _open_source(self, batch_size: int | None) -> Checkpoint:
        settings = self.settings
        source = open_checkpoint(str(settings.init_from))
        ours = {"global_batch_size": batch_size, "seq_len": settings.seq_len, "optimizer": settings.optimizer}
        for name, value in ours.items():
            if settings.init_mode == "full" and source.settings[name] != value:
                raise UserError(
                    f"--init_from {settings.init_from} has --{name} {source.settings[name]}, not {value}, so its "
                    "optimizer and data position do not carry over. Give the same value, or add --init_mode weights."
                )
        return source

    def _restore(self, import_checkpoint: Callable[[Path], int] | None) -> int:
        """Load what the run starts from, and return the last step that is done."""
        settings, engine, source = self.settings, self._engine, self._resumed
        weights_only = source is None and settings.init_mode == "weights"
        if source is None and not settings.init_from:
            return 0
        if source is None and import_checkpoint and Path(str(settings.init_from)).is_file():
            path = Path(str(settings.init_from))
            step = import_checkpoint(path)
        else:
            source = source or self.mesh.broadcast(self._open_source(settings.global_batch_size))
            path, step = source.path, source.step
            if not weights_only and source.engine != engine.checkpoint_format:
                raise UserError(
                    f"{path} holds the optimizer state of the {source.engine} engine, which this one cannot read. Use "
                    "that engine, or start a new run with --init_from and --init_mode weights."
                )
            engine.load(source, weights_only)
        if weights_only:
            logger.info("Starting from the weights of %s", path)
            return 0
        if self.fresh and step >= self._schedule.total_steps:
            raise UserError(
                f"--init_from {path} is at step {step}, and this run ends at {self._schedule.total_steps}. The length "
                "counts from the start of that run: raise it, or add --init_mode weights to count from 1."
            )
        logger.info("Continuing after step %d, from %s", step, path)
        return step

    def _open_logs(self, remaining: range, fingerprint: str) -> None:
        settings, mesh = self.settings, self.mesh
        if mesh.is_main:
            remove_leftovers(self.folder)
            # Not among the settings, where "auto" lets this file serve as --config on another machine.
            ran_on = {"data_fingerprint": fingerprint, "device": mesh.device.type}
            write_run_file(self.folder, run_folder.stored_form(settings), self._stamp | ran_on)
            self._metrics = MetricsFile(self.folder / run_folder.METRICS_FILE, -1 if self.fresh else self._step)
            self._cleanup.callback(self._metrics.close)
        if mesh.dp_cp.rank == mesh.tp.rank == 0 and mesh.pp.rank == mesh.pp.size - 1:  # Where the loss is computed.
            self._trackers = Trackers(settings, self._engine, self.folder, self._stamp["id"], self._step)
        if mesh.is_main:
            self._progress = ProgressDisplay(self._step, self._schedule.total_steps, settings.log_interval)
            until_stop = [step for step in remaining[:5] if not self._step < (settings.stop_after_steps or 0) < step]
            if settings.profile and until_stop:
                self._profiler = StepProfiler(
                    range(until_stop[0], until_stop[-1] + 1), mesh.device, self.folder / "profile"
                )
        mesh.barrier()

    def _record(self, row: Row) -> None:
        if self._saver is None:
            self._early_rows.append(row)
            return
        if row["step"] < self._restored_step and not self.fresh:  # The run logged this before it was stopped.
            return
        if self._metrics:
            self._metrics.write(row)
        if self._trackers:
            self._trackers.log(row)

    def _asked_to_stop(self, step: int) -> bool:
        minutes = self.settings.stop_after_minutes
        late = minutes is not None and time.monotonic() - self._started >= 60 * minutes
        stop = late or self._signals.received is not None or step == self.settings.stop_after_steps
        if self.mesh.world_size == 1:
            return stop
        votes = torch.tensor(int(stop), device="cpu")  # A signal may reach one rank only, and clocks differ.
        dist.all_reduce(votes, group=self.mesh.host_group)
        return bool(votes)


def _seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)

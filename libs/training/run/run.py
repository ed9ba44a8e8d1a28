"""`Run`: what a training loop calls to resume, log, evaluate, save, stop and export.

It keeps the order of these calls. The work is done by `RunFolder`, `Origin`, `Timetable`, `Logs`, `Validation`,
`RunSaver` and `StopRequests`, each in a file of its own.
"""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch

from libs.caller import tell_caller
from libs.data import Batch, Batches, Batching
from libs.data.batches import prefetch
from libs.data.tokens.validation import HeldOut
from libs.errors import UserError
from libs.parallel import Mesh
from libs.parallel.model import LossFunction
from libs.parallel.shards import derive_seed
from libs.training.checkpoints.checkpoint import CHECKPOINTS, Checkpoint
from libs.training.engine import Engine, Gradient, NotFiniteError
from libs.training.flags.script import claim_first_error, is_out_of_memory
from libs.training.flags.settings import TrainSettings
from libs.training.loss import model_loss
from libs.training.planning.choices import fit_to_device
from libs.training.planning.job import Planner, Stages
from libs.training.planning.machines import real_device
from libs.training.run.file import RUNNING
from libs.training.run.folder import SAMPLE_FILE, RunFolder, stored_form
from libs.training.run.logs.spikes import Spikes
from libs.training.run.logs.writer import Logs, log_folders
from libs.training.run.origin import Origin, resolve_settings
from libs.training.run.saving import RunSaver
from libs.training.run.stopping import StopRequests, describe_error, require_gradient
from libs.training.run.summary import announce_plan, explain_running_out, require_packages
from libs.training.run.timetable import Timetable
from libs.training.run.validation import NEEDS_VALIDATION, Validation
from libs.training.run.watchdog import Watchdog, side_store
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=TrainSettings)

# One step can lack a gradient, as when no token reaches a trained expert. This many in a row are a mistake.
_MOST_STEPS_WITHOUT_GRADIENT = 20


class Run(Generic[S]):
    """One training run and its folder. Use it in a `with` block, and make the same calls on every rank.

    Entering the block locks the folder. If the folder already holds this run, the run will continue from its newest
    checkpoint, and settings that would change its result are refused. If that run is finished, the script exits.
    `code` lists Python files outside the recipe, such as rewards. A run that continues says if one has changed.
    """

    settings: S
    """The given settings, with what they left open filled in: `output_dir`, `global_batch_size`, `dtype`, and the
    values from `resolve` and `plan`. Build the engine and the optimizer with these."""
    folder: Path
    fresh: bool
    """True unless the folder has a checkpoint to continue from."""
    origin: Origin

    def __init__(self, settings: S, mesh: Mesh, *, code: Sequence[Path] = ()) -> None:
        self.settings, self.mesh, self._given, self._code = settings, mesh, settings, code
        self._disk = RunFolder(mesh)
        self._logs, self._stop_requests = Logs(self._disk, mesh), StopRequests(settings, mesh)
        self._watchdog = Watchdog(settings.timeout_minutes, mesh, self._disk.record_ending)
        self._step = 0
        self._batch: Batch | None = None
        """The current step's batch, until the step has been logged."""
        self._saver: RunSaver | None = None
        """None until the run has started."""
        self._measures: list[Callable[[int], dict[str, float]]] = []
        self._planner: Planner | None = None

    def __enter__(self) -> Self:
        settings, mesh, disk = self.settings, self.mesh, self._disk
        require_packages(settings, mesh.device)
        with ExitStack() as cleanup:
            cleanup.callback(disk.release)
            disk.open(settings, log_folders(settings))
            resolved, disk.stamp = mesh.broadcast(resolve_settings(settings, disk, mesh) if mesh.is_main else ({}, {}))
            self.settings, self.folder = settings.model_copy(update=resolved), disk.path
            tell_caller(folder=str(self.folder))
            if disk.finished:
                logger.info("%s is finished, so there is nothing to do. To train further, use --init_from.", disk.path)
                raise SystemExit(0)
            self._store = side_store(mesh)
            self._watchdog.start(self._store)
            cleanup.callback(self._watchdog.stop)
            self._stop_requests.catch_warning(self._store)
            cleanup.callback(self._stop_requests.restore_handlers)
            self.origin = Origin(self.settings, disk, mesh, self._code)
            self._validation = Validation(self.settings, disk, mesh)
            self.fresh, self._cleanup = self.origin.resumed is None, cleanup.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        failure = error if isinstance(error, Exception) else None
        if failure and self._planner and is_out_of_memory(failure):
            explain_running_out(failure, self._planner, self.settings)
        with self._cleanup:
            self._logs.close_progress()
            try:
                if self._saver and failure:
                    with suppress(Exception):  # No second error may hide the first.
                        if step := self._saver.save_after_error(failure, self._store):
                            logger.info("Saved step %d, the last before the error. %s", step, self._how_to_continue())
                elif self._saver:
                    self._saver.wait()
            except UserError as failed_save:
                failure = failed_save
                raise
            finally:
                self._logs.close(failure is not None)
                # The first rank to fail knows the cause. The others only see their connection to it break.
                if failure and self._saver and claim_first_error():
                    self._disk.record_ending(describe_error(failure, self._step))
                elif not failure and self.mesh.is_main and self._disk.stamp.get("status") == RUNNING:
                    self._disk.record_ending(f"ended after step {self._step:,}, with no export")
        if isinstance(error, NotFiniteError):
            raise UserError(
                f"Stopped at step {self._step}: {error}. That step changed neither the weights nor any checkpoint. Try "
                "a lower --learning_rate or --dtype float32, in a new --output_dir. With --init_from, the new run can "
                f"start from a checkpoint of this one. Or leave that step's data out, with --skip_steps {self._step}."
            ) from None

    @property
    def dtype(self) -> torch.dtype:
        """The type to compute in."""
        return self.settings.compute_dtype

    @property
    def batching(self) -> Batching:
        """How to cut the training data into steps. Read it after `plan`."""
        return self.settings.batching(self.mesh)

    @property
    def needs_evaluation(self) -> bool:
        """After `start`: whether to evaluate before the loop. A new run does, as does one whose evaluation failed."""
        return self.fresh or self._validation.owed

    def resolve(self, **values: Any) -> S:
        """Before building the engine: record settings that depend on the data or the model, such as `vocab_size`."""
        self.settings = self.settings.model_copy(update=values)
        return self.settings

    def plan(self, model: torch.nn.Module, *, stages: Stages | None = None) -> S:
        """Before making the batches: choose `--micro_batch_size` and `--fsdp`, if they are left to the device.

        The arguments are those of `print_plan`. If memory runs out later, the message suggests flags for this model.
        """
        if getattr(model, "path", None) == "stock" and self.settings.workload().share_prefixes:
            # Such a model computes each sequence whole, so a row that shares prefixes would need more memory.
            self.resolve(share_prefixes=False)
        self._planner = Planner(model, real_device(self.mesh.device), stages)
        self.settings = fit_to_device(self._planner, self.settings, self.mesh)
        return self.settings

    def write_files(self, write: Callable[[Path], object]) -> None:
        """Add files to the run's folder before the export, without overwriting any file that is the user's.

        On rank 0, `write(folder)` is called on an empty folder, whose files are then moved. A dry run writes nothing.
        """
        if self.mesh.is_main and not self.settings.dry_run:
            self._disk.add_files(write)

    def require_same(self, what: str, fingerprint: str) -> None:
        """Refuse to continue if `what`, an input that checkpoints do not hold, had another fingerprint before."""
        self.origin.require_same(what, fingerprint)

    def start(
        self,
        engine: Engine,
        batches: Batches,
        schedule: Schedule,
        *,
        flops_per_token: float | None = None,
        import_checkpoint: Callable[[Path], int] | None = None,
        watch_spikes: bool = False,
    ) -> int:
        """Get ready to train, and return the number of steps that are already done.

        This loads the run's newest checkpoint (or `--init_from`) into `engine`, opens the logs and the trackers, and
        installs the signal handlers. Under `--dry_run` it prints the plan and ends the script instead. So before this
        call the model has its initial weights, even in a run that continues; after it, the weights to train on from.

        `import_checkpoint` handles an `--init_from` that is a file in some other format: it loads the file into
        the model and the optimizer, and returns how many steps the file has been trained for. With
        `watch_spikes`, the log points out a spike in the loss, and the last checkpoint before it is kept.
        """
        settings, mesh, origin = self.settings, self.mesh, self.origin
        if self._saver is not None:
            raise RuntimeError("This run has already started.")
        if (engine.settings.dtype, engine.settings.global_batch_size) != (settings.dtype, settings.global_batch_size):
            raise RuntimeError("Build the engine with run.settings, which has the run's dtype and global batch size.")
        origin.require_same_data(batches.fingerprint)
        self._engine, self._batches, self._timetable = engine, batches, Timetable(settings, schedule)
        self._planner = self._planner or Planner(engine.module, real_device(mesh.device))
        announce_plan(engine, batches, schedule, settings, self._given)
        if settings.dry_run:
            raise SystemExit(0)

        origin.load(engine, schedule.total_steps, import_checkpoint)
        origin.place(batches, schedule)
        self._step = origin.step
        if watch_spikes:
            self._logs.spikes = Spikes(origin.resumed.run_state if origin.resumed else {})
        self._validation.start(self._step, origin.resumed)
        if self.fresh:
            engine.dither_weights()
        work = {"flops_per_token": float(flops_per_token)} if flops_per_token else {}
        # The device is not among the settings, where "auto" lets run.yaml serve as --config on another machine.
        self._disk.begin(stored_form(settings), data_fingerprint=batches.fingerprint, device=mesh.device.type, **work)
        self._logs.open(settings, engine, origin, self._timetable, flops_per_token)
        mesh.barrier()
        self._saver = RunSaver(engine, self.folder, self._timetable, origin, self._validation, self._logs)
        self._cleanup.callback(self._saver.close)
        self._stop_requests.catch_all()
        self._seed_generators()
        return self._step

    def steps(self, *, read_ahead: bool = True) -> Iterator[tuple[int, Batch]]:
        """Each step that is left after `start`, with its batch.

        A thread reads the batches two steps ahead. If a batch depends on the current weights, pass
        `read_ahead=False`: then `batches[step]` is called in this thread, after the step before it has ended.

        With `--patience` the steps may end early, and afterwards the model has the best checkpoint's weights.
        """
        if self._saver is None:
            raise RuntimeError("Call run.start(engine, batches, schedule) before run.steps().")
        device = self.mesh.device
        ahead = prefetch(self._batches, self._timetable.after(self._step), device) if read_ahead else None
        for step in self._timetable.after(self._step):
            if self._validation.out_of_patience:
                logger.info("Stopping early: the last %d evaluation(s) did not improve.", self.settings.patience)
                break
            self._step, self._saver.restored_step, self._watchdog.step = step, None, step
            self._seed_generators()
            self._logs.begin_step(step)
            self._batch = next(ahead) if ahead else self._batches[step].to(device)
            try:
                yield step, self._batch
            finally:  # The loop may end with a `break`.
                self._watchdog.step = None
        self._batch = None
        self._restore_best_for_patience(self._saver)

    def log(self, step: int, **metrics: float) -> None:
        """Record numbers in metrics.jsonl and the trackers: what `engine.update` returned, and any of your own.

        The first call of a step that gives a `loss` also records the step's tokens, speed and memory. You can log
        before the loop too, as step 0.
        """
        row = {"step": step} | {name: float(value) for name, value in metrics.items()}
        if self._batch is None or "loss" not in row:
            return self._logs.write(row)
        self._logs.end_step(row, self._batch)
        self._batch = None
        if self._saver and not self._engine.has_buffers:  # The loop may yet update buffers, as part of this step.
            self._saver.mark_whole(self._step)

    def add_to_evaluations(self, measure: Callable[[int], dict[str, float]]) -> None:
        """Have `evaluate` also log the numbers that `measure(step)` returns. They do not choose the best checkpoint."""
        self._measures.append(measure)

    def evaluate_before_training(self, batches: Batches | None, loss_fn: LossFunction = model_loss) -> None:
        """After `start`: evaluate the starting weights, if the run `needs_evaluation`. A new run logs that as step 0.

        Pass None if there is no validation data, so that `--patience` is refused before any training.
        """
        if batches is None and self.settings.patience:
            raise UserError(NEEDS_VALIDATION)
        if batches is not None and self.needs_evaluation:
            self.evaluate(self._step, batches, loss_fn)

    def evaluate(self, step: int, batches: Batches, loss_fn: LossFunction = model_loss) -> dict[str, float]:
        """Evaluate the started run's model on `batches`. Logs and returns every term, with `eval_` before its name."""
        own = self._engine.evaluate_terms(batches, loss_fn)
        if isinstance(batches, HeldOut):
            own = batches.summarise(own, self.settings.eval_iters)
            if loss_fn is not model_loss:  # Only a cross-entropy is a number of bits.
                own.pop("bpb", None)
        results = [own, *(measure(step) for measure in self._measures)]
        terms = {f"eval_{name}": value for result in results for name, value in result.items()}
        self._log_evaluation(step, terms, batches, show_perplexity=loss_fn is model_loss)
        return terms

    def log_evaluation(
        self, step: int, eval_loss: float | None = None, *, batches: Batches | None = None, **metrics: float
    ) -> None:
        """Log an evaluation that you computed yourself.

        The lowest `eval_loss` decides `--patience` and the best checkpoint. If there is none, the highest
        `eval_reward` does. Give the `batches` that it was measured on, and the run notices if their data changes.
        """
        terms = ({} if eval_loss is None else {"eval_loss": eval_loss}) | metrics
        terms = {name: float(value) for name, value in terms.items()}
        self._log_evaluation(step, terms, batches, show_perplexity=eval_loss is not None)

    def log_completions(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Add a step's samples to completions.jsonl. Each row has a `prompt`, and lists `completions` and `rewards`.

        Every --log_interval steps (10 by default), the console gets the best and worst answer of one group.
        """
        self._logs.write_completions(step, rows)

    def is_due(self, step: int, interval: int) -> bool:
        """Whether `step` is a multiple of `interval`, or the run's last. An `interval` of 0 means only the last."""
        if self._saver and self._batch is None:  # The step has been logged, and the loop has come to its evaluation.
            self._saver.mark_whole(self._step)
        return self._timetable.is_due(step, interval)

    def save_if_due(self, step: int) -> None:
        """Start saving a checkpoint if one is due. After a signal or at `--stop_after_*`, save and end the script."""
        assert self._saver is not None, "save_if_due belongs inside the loop over run.steps()"
        self._saver.raise_if_failed()
        validation, total = self._validation, self._timetable.last_step
        if step == total or self._engine.updates >= _MOST_STEPS_WITHOUT_GRADIENT:
            require_gradient(self._engine, self._step)
        validation.end_step(step, total)
        self._saver.mark_whole(self._step)
        reason = None if step >= total or validation.out_of_patience else self._stop_requests.reason(step)
        if reason or self._timetable.is_saved(step) or validation.needs_checkpoint(step):
            self._saver.save(step)
        if reason:
            self._saver.wait()
            self.mesh.barrier()
            self._disk.record(status=f"stopped by {reason} after step {step:,}")
            logger.info("Stopped after step %d. %s", step, self._how_to_continue())
            raise SystemExit(0)

    def restore_best(self, engine: Engine) -> Checkpoint | None:
        """Load the weights of the best checkpoint (see `log_evaluation`). Returns None if none was evaluated."""
        return self._saver.restore_best(engine, self._step) if self._saver else None

    @contextmanager
    def finish(self) -> Iterator[Path]:
        """Gives an empty folder to export the model into. Its files then move into the run's, which is finished."""
        assert self._saver is not None, "finish comes after run.start() and the loop"
        self._watchdog.step = None
        self._logs.close_progress()
        self._saver.end_training()
        require_gradient(self._engine, self._step)
        self._restore_best_for_patience(self._saver)
        self._engine.round_weights()
        self._engine.module.zero_grad()
        status, best_step, learnt = "finished", self._saver.restored_step, self._engine.gradient != Gradient.ZERO
        if self._validation.out_of_patience and self._step < self._timetable.last_step:
            status += f" early by --patience {self.settings.patience} after step {self._step:,}"
        if not learnt:
            status += ", but every gradient was 0"
        if best_step is not None:
            status += f"; exported the best step, {best_step:,}"
            self._disk.record(exported_step=best_step)
        with self._disk.staged() as staging:
            self.mesh.barrier()  # The other ranks may write there too.
            try:
                yield staging
            except UserError as error:
                saved = self.folder / CHECKPOINTS / f"step-{best_step or self._step}"
                error.args = (f"{error} The trained weights are safe in {saved}.",) if saved.is_dir() else error.args
                raise
            files = self._disk.publish(status, best_step if self.settings.patience else None)
        self._logs.log_model(files)
        if learnt:
            logger.info("Finished. The model is in %s", self.folder)
        else:
            logger.warning(
                "The model in %s has learnt nothing: the gradient was 0 in every step. That happens if no token is "
                "trained, or if all the answers to each prompt get the same reward.",
                self.folder,
            )

    def save_sample(self, text: str) -> None:
        """Call this inside `finish` to keep some of the trained model's output, which `ladle report` shows."""
        if self.mesh.is_main:
            (self._disk.staging / SAMPLE_FILE).write_text(text, "utf-8", "replace")

    def _seed_generators(self) -> None:
        """Seeding from the step means that no generator's state is saved, and that evaluation cannot disturb it."""
        mesh = self.mesh
        seed = derive_seed(self.settings.seed, self._step, mesh.dp_cp.rank, mesh.pp.rank)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if mesh.device.type != "cpu":
            torch.get_device_module(mesh.device).manual_seed(seed)

    def _log_evaluation(
        self, step: int, terms: dict[str, float], batches: Batches | None, show_perplexity: bool
    ) -> None:
        self._logs.write_evaluation(step, terms, show_perplexity)
        if self._saver is not None:
            was_owed, resumed = self._validation.owed, self.origin.resumed
            self._validation.add(step, terms, batches)
            if was_owed and resumed and step == resumed.step:
                self._saver.add_evaluation(resumed)

    def _restore_best_for_patience(self, saver: RunSaver) -> None:
        if not self.settings.patience or saver.restored_step is not None:
            return
        if best := saver.restore_best(self._engine, self._step):
            logger.info("Using the weights of step %d, whose evaluation is the best.", best.step)
        else:
            logger.warning("No evaluated step has a usable checkpoint, so the last step's weights are used.")

    def _how_to_continue(self) -> str:
        how = "run the same command" if self._given.output_dir else f"add --output_dir {self.folder} to the command"
        return f"To continue, {how}."

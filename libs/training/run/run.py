"""`Run`: what a training loop calls to resume, log, evaluate, save, stop and export."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import torch

from libs.data import Batch, Batches
from libs.data.batches import prefetch
from libs.errors import UserError
from libs.parallel import LossFunction, Mesh
from libs.parallel.shards import derive_seed
from libs.training.adamw_8bit import require_torchao
from libs.training.checkpoints.checkpoint import CHECKPOINTS, Checkpoint
from libs.training.checkpoints.saver import Saver
from libs.training.engine import Engine, NotFiniteError
from libs.training.flags.script import claim_first_error, is_out_of_memory
from libs.training.flags.settings import TrainSettings
from libs.training.fp8 import require_fp8
from libs.training.loss import model_loss
from libs.training.planning.job import Planner, Stages
from libs.training.run.file import RUNNING, write_run_file
from libs.training.run.folder import SAMPLE_FILE, RunFolder, default_folder, staging_folder, stored_form
from libs.training.run.logs.samples import COMPLETIONS_FILE
from libs.training.run.logs.trackers import require_trackers
from libs.training.run.logs.writer import Logs, log_folders
from libs.training.run.metrics import Row
from libs.training.run.origin import Origin, resolve_settings
from libs.training.run.stopping import StopRequests, describe_error
from libs.training.run.summary import announce_plan, choose_micro_batch, explain_running_out, planner_for
from libs.training.run.validation import Validation, best_undamaged, name_validation_set
from libs.training.run.watchdog import Watchdog, side_store
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=TrainSettings)

_LONGEST_SAVE_AFTER_ERROR_SECONDS = 10
_STEPS_BETWEEN_COMPLETIONS = 10
_NEEDS_VALIDATION = "--patience needs validation data, and this run has none. Give --dev_path, or hold some data out."


class Run(Generic[S]):
    """One training run and its folder. Use it in a `with` block, and make the same calls on every rank.

    Entering the block locks the folder. If the folder already holds this run, the run will continue from its newest
    checkpoint, and settings that would change its result are refused. If that run is finished, the script exits.
    """

    settings: S
    """Inside the `with` block, these have an `output_dir`, a `global_batch_size`, and a `dtype` that is not "auto"."""
    folder: Path
    fresh: bool
    """True unless the folder has a checkpoint to continue from."""

    def __init__(self, settings: S, mesh: Mesh) -> None:
        self.settings, self.mesh = settings, mesh
        self._cleanup, self._logs = ExitStack(), Logs(mesh)
        self._stop_requests, self._validation = StopRequests(settings, mesh), Validation(settings.patience)
        self._step = self._restored_step = self._save_checked_step = 0
        self._weights_step: int | None = None
        """The step whose weights `restore_best` has put in the model."""
        self._batch: Batch | None = None
        """The current step's batch, until the step has been logged."""
        self._saver: Saver | None = None
        """None until the run has started."""
        self._finished = False
        self._given = settings
        self._measures: list[Callable[[int], dict[str, float]]] = []
        self._planner: Planner | None = None
        self._watchdog = Watchdog(settings.timeout_minutes, mesh, self._record_timeout)

    def __enter__(self) -> Self:
        require_trackers(self.settings)
        if self.settings.optimizer == "adamw_8bit":
            require_torchao()
        if getattr(self.settings, "fp8", False):
            require_fp8(self.mesh.device)
        with ExitStack() as cleanup:
            resolved, self._stamp, finished = self.mesh.broadcast(self._claim_folder(cleanup))
            self.settings, self.folder = self.settings.model_copy(update=resolved), Path(resolved["output_dir"])
            if finished:
                logger.info(
                    "%s is finished, so there is nothing to do. To train further, use --init_from.", self.folder
                )
                raise SystemExit(0)
            store = side_store(self.mesh)
            self._watchdog.start(store)
            cleanup.callback(self._watchdog.stop)
            self._stop_requests.catch_warning(store)
            cleanup.callback(self._stop_requests.restore_handlers)
            self._origin = Origin(self.settings, self.mesh)
            self.fresh, self._cleanup = self._origin.resumed is None, cleanup.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        failed = isinstance(error, Exception)
        if error and self._planner and is_out_of_memory(error):
            explain_running_out(error, self._planner, self.settings)
        with self._cleanup:
            self._logs.close_progress()
            try:
                if self._saver and failed:
                    # A save in progress is of a good step. It can still finish, unless it is waiting for a failed rank.
                    alone = self.mesh.world_size == 1 or isinstance(error, NotFiniteError)
                    with suppress(Exception):
                        self._saver.wait(None if alone else _LONGEST_SAVE_AFTER_ERROR_SECONDS)
                elif self._saver:
                    self._saver.wait()
            except UserError as failed_save:
                error, failed = failed_save, True
                raise
            finally:
                self._logs.close(failed)
                self._record_ending(error if failed else None)
        if isinstance(error, NotFiniteError):
            raise UserError(
                f"Stopped at step {self._step}: {error}. That step changed neither the weights nor any checkpoint. Try "
                "a lower --learning_rate or --dtype float32, in a new --output_dir. With --init_from, the new run can "
                "start from a checkpoint of this one."
            ) from None

    def resolve(self, **values: Any) -> S:
        """Before building the engine: record settings that depend on the data or the model, such as `vocab_size`."""
        self.settings = self.settings.model_copy(update=values)
        return self.settings

    def plan(self, model: torch.nn.Module, *, stages: Stages | None = None) -> S:
        """Before making the batches: returns the settings with a number in place of `--micro_batch_size auto`.

        The arguments are those of `print_plan`. If memory runs out later, the message suggests flags for this model.
        """
        if getattr(model, "path", None) == "stock" and getattr(self.settings, "share_prefixes", False):
            # Such a model computes each sequence whole, so a row that shares prefixes would need more memory.
            self.settings = self.settings.model_copy(update={"share_prefixes": False})
        self._planner = planner_for(model, self.mesh, stages)
        if self.settings.wants_auto_micro_batch:
            self.settings = choose_micro_batch(self._planner, self.settings, self.mesh)
        return self.settings

    def write_files(self, write: Callable[[Path], object]) -> None:
        """Add files to the run's folder before the export, without overwriting any file that is the user's.

        On rank 0, `write(folder)` is called on an empty folder, whose files are then moved. A dry run writes nothing.
        """
        if self.mesh.is_main and not self.settings.dry_run:
            self._disk.add_files(write)

    def require_same_data(self, batches: Batches) -> None:
        """Refuse to continue on other training data. `start` does this too; call it first if long work comes before."""
        self._origin.require_same_data(batches.fingerprint, self._stamp)

    def require_same(self, what: str, fingerprint: str) -> None:
        """Refuse to continue if `what`, an input that checkpoints do not hold, had another fingerprint before."""
        known = self._stamp.setdefault("fingerprints", {})
        if not self.fresh and known.get(what, fingerprint) != fingerprint:
            raise UserError(
                f"{self.folder} cannot continue, because {what} has changed since the run began. Restore it, or start "
                f"a new run with --init_from {self.folder} and another --output_dir."
            )
        known[what] = fingerprint
        if self._saver is not None:
            self._update_stamp()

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
            raise RuntimeError("This run has already started. After run.start(...), give run.steps() no engine.")
        settings, mesh, resumed = self.settings, self.mesh, self._origin.resumed
        self._engine, self._batches, self._schedule = engine, batches, schedule
        self.require_same_data(batches)
        self._planner = self._planner or planner_for(engine.module, mesh)
        announce_plan(engine, batches, schedule, settings, self._given)
        if settings.dry_run:
            raise SystemExit(0)

        self._step = self._restored_step = self._origin.load(engine, schedule.total_steps, import_checkpoint)
        if self._origin.init_step is not None:
            self._stamp["init_step"] = self._origin.init_step
        if resumed:
            self._validation.resume(resumed, settings, mesh)
        # The device is not among the settings, where "auto" lets run.yaml serve as --config on another machine.
        self._stamp |= {"data_fingerprint": batches.fingerprint, "device": mesh.device.type, "status": RUNNING}
        self._stamp.pop("exported_step", None)
        if mesh.is_main:
            self._disk.begin(stored_form(settings), self._stamp)
        mesh.barrier()
        remaining = range(self._step + 1, schedule.total_steps + 1)
        self._logs.open(settings, engine, self._stamp["id"], remaining, not self.fresh, flops_per_token)
        mesh.barrier()
        self._saver = Saver(engine, self.folder, schedule.last_stable_step)
        self._stop_requests.catch_all()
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

        With `--patience` the steps may end early, and afterwards the model has the best checkpoint's weights.
        """
        if engine is not None and batches is not None and schedule is not None:
            self.start(engine, batches, schedule, flops_per_token=flops_per_token, import_checkpoint=import_checkpoint)
        if self._saver is None:
            raise RuntimeError("Call run.start(engine, batches, schedule) before run.steps().")
        mesh, remaining = self.mesh, range(self._step + 1, self._schedule.total_steps + 1)
        ahead = prefetch(self._batches, remaining, mesh.device) if read_ahead else None
        for step in remaining:
            if self._validation.out_of_patience:
                logger.info("Stopping early: the last %d evaluation(s) did not improve.", self.settings.patience)
                break
            self._step, self._weights_step, self._watchdog.step = step, None, step
            # Seeding from the step means that no generator's state is saved, and that evaluation cannot disturb it.
            _seed_generators(mesh.device, derive_seed(self.settings.seed, step, mesh.dp_cp.rank, mesh.pp.rank))
            self._logs.begin_step(step)
            self._batch = next(ahead) if ahead else self._batches[step].to(mesh.device)
            try:
                yield step, self._batch
            finally:  # The loop may end with a `break`.
                self._watchdog.step = None
        self._batch = None
        self._restore_best_for_patience()

    def log(self, step: int, **metrics: float) -> None:
        """Record numbers in metrics.jsonl and the trackers: what `engine.update` returned, and any of your own.

        The first call of a step that gives a `loss` also records the step's tokens, speed and memory. You can log
        before the loop too, as step 0.
        """
        row: Row = {"step": step} | {name: float(value) for name, value in metrics.items()}
        if self._batch is None or "loss" not in row:
            self._logs.write(row)
        else:
            self._logs.end_step(row, self._batch)
            self._batch = None

    def add_to_evaluations(self, measure: Callable[[int], dict[str, float]]) -> None:
        """Have `evaluate` also log the numbers that `measure(step)` returns. They do not choose the best checkpoint."""
        self._measures.append(measure)

    def evaluate_before_training(self, batches: Batches | None, loss_fn: LossFunction = model_loss) -> None:
        """After `start`: log the evaluation of the starting weights as step 0. A resumed run has logged it already.

        Pass None if there is no validation data, so that `--patience` is refused before any training.
        """
        if batches is None and self.settings.patience:
            raise UserError(_NEEDS_VALIDATION)
        if batches is not None and self.fresh:
            self.evaluate(self._step, batches, loss_fn)

    def evaluate(self, step: int, batches: Batches, loss_fn: LossFunction = model_loss) -> dict[str, float]:
        """Evaluate the started run's model on `batches`. Logs and returns every term, with `eval_` before its name."""
        results = [self._engine.evaluate_terms(batches, loss_fn), *(measure(step) for measure in self._measures)]
        terms = {f"eval_{name}": value for result in results for name, value in result.items()}
        self._log_evaluation(step, terms, show_perplexity=loss_fn is model_loss)
        return terms

    def log_evaluation(self, step: int, eval_loss: float | None = None, **metrics: float) -> None:
        """Log an evaluation that you computed yourself.

        The lowest `eval_loss` decides `--patience` and the best checkpoint. If there is none, the highest
        `eval_reward` does.
        """
        terms = ({} if eval_loss is None else {"eval_loss": eval_loss}) | metrics
        self._log_evaluation(step, {name: float(value) for name, value in terms.items()}, eval_loss is not None)

    def log_completions(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Add a step's samples to completions.jsonl. Each row has a `prompt`, and lists `completions` and `rewards`.

        Every --log_interval steps (10 by default), the console and W&B get the best and worst answer of one group.
        """
        is_first = step == self._restored_step + 1
        if is_first and self.mesh.is_main:
            self._disk.claim(COMPLETIONS_FILE)
        show = is_first or self.is_due(step, self.settings.log_interval or _STEPS_BETWEEN_COMPLETIONS)
        self._logs.write_completions(self.folder, step, rows, show)

    def is_due(self, step: int, interval: int) -> bool:
        """Whether `step` is a multiple of `interval`, or the run's last. An `interval` of 0 means only the last."""
        is_last = self._saver is not None and step == self._schedule.total_steps
        return is_last or (interval > 0 and step % interval == 0)

    def save_if_due(self, step: int) -> None:
        """Start saving a checkpoint if one is due. After a signal or at `--stop_after_*`, save and end the script."""
        assert self._saver is not None, "save_if_due belongs inside the loop over run.steps()"
        self._saver.raise_if_failed()
        settings, validation, total = self.settings, self._validation, self._schedule.total_steps
        self._save_checked_step = step
        if step == min(settings.eval_interval or total, total) and not validation.has_evaluated:
            if settings.patience:
                raise UserError(_NEEDS_VALIDATION)
            if settings.eval_interval or settings.eval_iters:
                logger.warning("Without validation data, --eval_interval and --eval_iters do nothing.")
        reason = None if step >= total or validation.out_of_patience else self._stop_requests.reason(step)
        scheduled = self.is_due(step, settings.save_interval) or step == self._schedule.last_stable_step
        if reason or scheduled or validation.needs_checkpoint(step):
            self._logs.make_durable()
            self._saver.start(
                step,
                validation.loss_at(step),
                validation.state() | {"code": self._origin.code, "kind": settings.run_kind},
            )
        if reason:
            self._saver.wait()
            self.mesh.barrier()
            self._update_stamp(status=f"stopped by {reason} after step {step:,}")
            how = "run the same command" if self._given.output_dir else f"add --output_dir {self.folder} to the command"
            logger.info("Stopped after step %d. To continue, %s.", step, how)
            raise SystemExit(0)

    def restore_best(self, engine: Engine) -> Checkpoint | None:
        """Load the weights of the checkpoint with the lowest validation loss. Returns None if none was evaluated."""
        if self._saver:
            self._saver.wait()
        loaded = self._step if self._weights_step is None else self._weights_step
        if best := best_undamaged(self.folder, self._step, self.mesh, verified_step=loaded):
            if best.step != loaded:
                engine.load(best, weights_only=True)
            self._weights_step = best.step
        return best

    @contextmanager
    def finish(self) -> Iterator[Path]:
        """Gives an empty folder to export the model into. Its files then move into the run's, which is finished."""
        self._watchdog.step = None
        self._logs.close_progress()
        if self._saver:
            self._saver.wait()
        self._restore_best_for_patience()
        self._engine.module.zero_grad()
        status, best_step = "finished", self._weights_step
        if self._validation.out_of_patience and self._step < self._schedule.total_steps:
            status += f" early by --patience {self.settings.patience} after step {self._step:,}"
        if best_step is not None:
            status += f"; exported the best step, {best_step:,}"
            self._update_stamp(exported_step=best_step)
        with self._disk.staging() if self.mesh.is_main else ExitStack():
            self.mesh.barrier()
            try:
                yield staging_folder(self.folder)
            except UserError as error:
                saved = self.folder / CHECKPOINTS / f"step-{best_step or self._step}"
                error.args = (f"{error} The trained weights are safe in {saved}.",) if saved.is_dir() else error.args
                raise
            self.mesh.barrier()
            self._update_stamp(status=status)
            files = self._disk.publish(best_step if self.settings.patience else None) if self.mesh.is_main else []
        self._logs.log_model(self.mesh.broadcast(files))
        self._finished = True
        logger.info("Finished. The model is in %s", self.folder)

    def save_sample(self, text: str) -> None:
        """Call this inside `finish` to keep some of the trained model's output, which `ladle report` shows."""
        if self.mesh.is_main:
            (staging_folder(self.folder) / SAMPLE_FILE).write_text(text, "utf-8", "replace")

    def _claim_folder(self, cleanup: ExitStack) -> tuple[dict[str, Any], dict[str, Any], bool]:
        """Rank 0 locks the folder. Returns the resolved settings, the stamp, and whether the run is finished."""
        if not self.mesh.is_main:
            return {}, {}, False
        settings = self.settings
        path = Path(os.path.expanduser(settings.output_dir)) if settings.output_dir else default_folder(settings)
        self._disk = RunFolder(path, log_folders(settings))
        if not (self._disk.finished or settings.dry_run):
            cleanup.callback(self._disk.release)
            self._disk.lock()
        return *resolve_settings(settings, self._disk, self.mesh), self._disk.finished

    def _log_evaluation(self, step: int, terms: dict[str, float], show_perplexity: bool) -> None:
        self._logs.write_evaluation(step, terms, show_perplexity)
        if self._saver is None:
            return
        loss = terms["eval_loss"] if "eval_loss" in terms else -terms.get("eval_reward", math.nan)
        is_trained = step > self._restored_step
        is_comparable = (is_trained or self.fresh) and math.isfinite(loss)
        if is_comparable and self._validation.use_set(name_validation_set(self._engine, loss), self.settings):
            self._update_stamp(validation_changed_at=step)
        if is_trained:  # The starting weights have no checkpoint, so they cannot be the best.
            if self.settings.patience and step <= self._save_checked_step:
                raise UserError("--patience needs the training loop to evaluate before it calls run.save_if_due.")
            # Every rank must come to the same decision, so all of them go by rank 0's loss.
            self._validation.add(step, self.mesh.broadcast(loss) if self.settings.patience else loss)

    def _restore_best_for_patience(self) -> None:
        if not self.settings.patience or self._weights_step is not None:
            return
        if best := self.restore_best(self._engine):
            logger.info("Using the weights of step %d, whose evaluation is the best.", best.step)
        else:
            logger.warning("No evaluated step has a usable checkpoint, so the last step's weights are used.")

    def _update_stamp(self, **values: Any) -> None:
        self._stamp |= values
        if self.mesh.is_main:
            write_run_file(self.folder, stored_form(self.settings), self._stamp)

    def _record_timeout(self, status: str) -> None:
        if self._saver is not None and not self._finished:
            write_run_file(self.folder, stored_form(self.settings), self._stamp | {"status": status})

    def _record_ending(self, error: BaseException | None) -> None:
        """Write to run.yaml why the run ended, for `ladle report`, unless a stop or `finish` has done so."""
        if self._saver is None or self._finished or (error is None and self._stamp["status"] != RUNNING):
            return
        # The first rank to fail knows the cause. The others only see their connection to it break.
        if claim_first_error() if error else self.mesh.is_main:
            status = describe_error(error, self._step) if error else f"ended after step {self._step:,}, with no export"
            with suppress(OSError):  # The disk may be full, and the first error is the one to show.
                write_run_file(self.folder, stored_form(self.settings), self._stamp | {"status": status})


def _seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)

"""`Run`: what a training loop calls to resume, log, evaluate, save, stop and export.

It keeps the order of these calls. The work is done by `RunFolder`, `Origin`, `Logs`, `Validation`, `Saver` and
`StopRequests`, each in a file of its own.
"""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch

from libs.caller import tell_caller
from libs.data import Batch, Batches, Batching
from libs.data.batches import prefetch
from libs.data.order import Order
from libs.data.tokens.validation import HeldOut
from libs.errors import UserError
from libs.parallel import Mesh
from libs.parallel.model import LossFunction
from libs.parallel.shards import derive_seed
from libs.training.checkpoints.checkpoint import CHECKPOINTS, Checkpoint, write_manifest
from libs.training.checkpoints.saver import Saver
from libs.training.engine import Engine, Gradient, NotFiniteError
from libs.training.flags.script import claim_first_error, is_out_of_memory
from libs.training.flags.settings import TrainSettings
from libs.training.loss import model_loss
from libs.training.planning.choices import fit_to_device
from libs.training.planning.job import Planner, Stages
from libs.training.planning.machines import real_device
from libs.training.run.file import RUNNING
from libs.training.run.folder import SAMPLE_FILE, RunFolder, stored_form
from libs.training.run.logs.samples import COMPLETIONS_FILE
from libs.training.run.logs.writer import Logs, log_folders
from libs.training.run.origin import Origin, resolve_settings
from libs.training.run.spikes import Spikes
from libs.training.run.stopping import StopRequests, all_failed_after, describe_error
from libs.training.run.summary import announce_plan, explain_running_out, require_packages
from libs.training.run.validation import NEEDS_VALIDATION, Validation
from libs.training.run.watchdog import Watchdog, side_store
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=TrainSettings)

_LONGEST_SAVE_AFTER_ERROR_SECONDS = 10
_STEPS_BETWEEN_COMPLETIONS = 10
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
        self._cleanup, self._logs, self._disk = ExitStack(), Logs(mesh), RunFolder(mesh)
        self._stop_requests = StopRequests(settings, mesh)
        self._watchdog = Watchdog(settings.timeout_minutes, mesh, self._disk.record_ending)
        self._step = self._saved_step = 0
        self._weights_step: int | None = None
        """The step whose weights `restore_best` has put in the model."""
        self._whole: tuple[int, int] | None = None
        """The last step that is known to be complete, and the engine's number of updates at that moment."""
        self._batch: Batch | None = None
        """The current step's batch, until the step has been logged."""
        self._saver: Saver | None = None
        """None until the run has started."""
        self._measures: list[Callable[[int], dict[str, float]]] = []
        self._planner: Planner | None = None
        self._order: Order | None = None
        self._spikes: Spikes | None = None

    def __enter__(self) -> Self:
        settings, mesh, disk = self.settings, self.mesh, self._disk
        require_packages(settings, mesh.device)
        with ExitStack() as cleanup:
            cleanup.callback(disk.release)
            disk.open(settings, log_folders(settings))
            resolved, disk.stamp = mesh.broadcast(resolve_settings(settings, disk, mesh) if mesh.is_main else ({}, {}))
            self.settings, self.folder = settings.model_copy(update=resolved), disk.path
            self._skipped = self.settings.skipped_steps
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
                        self._save_after_error(self._saver, failure)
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
        settings, mesh = self.settings, self.mesh
        if self._saver is not None:
            raise RuntimeError("This run has already started.")
        if (engine.settings.dtype, engine.settings.global_batch_size) != (settings.dtype, settings.global_batch_size):
            raise RuntimeError("Build the engine with run.settings, which has the run's dtype and global batch size.")
        self._engine, self._batches, self._schedule = engine, batches, schedule
        self.origin.require_same_data(batches.fingerprint)
        if max(self._skipped, default=0) >= schedule.total_steps:
            raise UserError(f"--skip_steps must end before the run's last step, which is {schedule.total_steps}.")
        self._planner = self._planner or Planner(engine.module, real_device(mesh.device))
        announce_plan(engine, batches, schedule, settings, self._given)
        if settings.dry_run:
            raise SystemExit(0)

        self._step = self._saved_step = self.origin.load(engine, schedule.total_steps, import_checkpoint)
        self._order = self.origin.place(batches, schedule)
        if watch_spikes:
            self._spikes = Spikes(self.origin.resumed.run_state if self.origin.resumed else {})
        self._stable_step = schedule.last_stable_step and self._trained_before(schedule.last_stable_step + 1)
        self._validation.start(self._step, self.origin.resumed)
        if not self.origin.resumed:
            engine.dither_weights()
        work = {"flops_per_token": float(flops_per_token)} if flops_per_token else {}
        # The device is not among the settings, where "auto" lets run.yaml serve as --config on another machine.
        self._disk.begin(stored_form(settings), data_fingerprint=batches.fingerprint, device=mesh.device.type, **work)
        self._remaining = range(self._step + 1, schedule.total_steps + 1)
        self._logs.open(settings, engine, self._disk.stamp["id"], self._remaining, not self.fresh, flops_per_token)
        mesh.barrier()
        self._saver = self._cleanup.enter_context(Saver(engine, self.folder, self._stable_step))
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
        device, remaining = self.mesh.device, range(self._step + 1, self._remaining.stop)
        ahead = (
            prefetch(self._batches, filterfalse(self._skipped.__contains__, remaining), device) if read_ahead else None
        )
        for step in filterfalse(self._skipped.__contains__, remaining):
            if self._validation.out_of_patience:
                logger.info("Stopping early: the last %d evaluation(s) did not improve.", self.settings.patience)
                break
            self._step, self._weights_step, self._watchdog.step = step, None, step
            self._seed_generators()
            self._logs.begin_step(step)
            self._batch = next(ahead) if ahead else self._batches[step].to(device)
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
        row = {"step": step} | {name: float(value) for name, value in metrics.items()}
        if self._batch is None or "loss" not in row:
            return self._logs.write(row)
        if self._order:
            row |= {f"epochs/{name}": epochs for name, epochs in self._order.epochs(step).items()}
        if self._spikes:
            self._spikes.add(step, row["loss"])
        self._logs.end_step(row, self._batch)
        self._batch = None
        if not self._engine.has_buffers:  # Otherwise the loop may yet update them, as part of this step.
            self._mark_whole()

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
        is_first = step == self._remaining.start
        if is_first and self.mesh.is_main:
            self._disk.claim(COMPLETIONS_FILE)
        show = is_first or self._falls_on(step, self.settings.log_interval or _STEPS_BETWEEN_COMPLETIONS)
        self._logs.write_completions(step, rows, show)

    def is_due(self, step: int, interval: int) -> bool:
        """Whether `step` is a multiple of `interval`, or the run's last. An `interval` of 0 means only the last."""
        if self._saver and self._batch is None:  # The step has been logged, and the loop has come to its evaluation.
            self._mark_whole()
        return self._falls_on(step, interval)

    def save_if_due(self, step: int) -> None:
        """Start saving a checkpoint if one is due. After a signal or at `--stop_after_*`, save and end the script."""
        assert self._saver is not None, "save_if_due belongs inside the loop over run.steps()"
        self._saver.raise_if_failed()
        validation, total = self._validation, self._schedule.total_steps
        if step == total or self._engine.updates >= _MOST_STEPS_WITHOUT_GRADIENT:
            self._require_gradient()
        validation.end_step(step, total)
        self._mark_whole()
        reason = None if step >= total or validation.out_of_patience else self._stop_requests.reason(step)
        scheduled = self._falls_on(step, self.settings.save_interval) or step == self._stable_step
        if reason or scheduled or self._is_kept(step) or validation.needs_checkpoint(step):
            self._save(self._saver, step)
        if reason:
            self._saver.wait()
            self.mesh.barrier()
            self._disk.record(status=f"stopped by {reason} after step {step:,}")
            logger.info("Stopped after step %d. %s", step, self._how_to_continue())
            raise SystemExit(0)

    def restore_best(self, engine: Engine) -> Checkpoint | None:
        """Load the weights of the checkpoint with the lowest validation loss. Returns None if none was evaluated."""
        if self._saver:
            self._saver.wait()
        loaded = self._step if self._weights_step is None else self._weights_step
        if best := self._validation.best(self._step, verified_step=loaded):
            self._weights_step, self._whole = best.step, None
            if best.step != loaded:
                engine.load(best, weights_only=True)
        return best

    @contextmanager
    def finish(self) -> Iterator[Path]:
        """Gives an empty folder to export the model into. Its files then move into the run's, which is finished."""
        assert self._saver is not None, "finish comes after run.start() and the loop"
        self._watchdog.step = self._whole = None
        self._logs.close_progress()
        self._saver.wait()
        self._require_gradient()
        self._restore_best_for_patience()
        self._engine.round_weights()
        self._engine.module.zero_grad()
        status, best_step, learnt = "finished", self._weights_step, self._engine.gradient != Gradient.ZERO
        if self._validation.out_of_patience and self._step < self._schedule.total_steps:
            status += f" early by --patience {self.settings.patience} after step {self._step:,}"
        if not learnt:
            status += ", but every gradient was 0"
        if best_step is not None:
            status += f"; exported the best step, {best_step:,}"
            self._disk.record(exported_step=best_step)
        with self._disk.exporting() as staging:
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

    def _falls_on(self, step: int, interval: int) -> bool:
        is_last = self._saver is not None and step == self._schedule.total_steps
        return is_last or (interval > 0 and step // interval > self._trained_before(step) // interval)

    def _trained_before(self, step: int) -> int:
        """The last step before `step` that is not skipped. What was due in between is done after `step`."""
        return next(earlier for earlier in range(step - 1, -2, -1) if earlier not in self._skipped)

    def _is_kept(self, step: int) -> bool:
        every = self.settings.keep_every
        return every is not None and step // every > self._trained_before(step) // every

    def _seed_generators(self) -> None:
        """Seeding from the step means that no generator's state is saved, and that evaluation cannot disturb it."""
        mesh = self.mesh
        seed = derive_seed(self.settings.seed, self._step, mesh.dp_cp.rank, mesh.pp.rank)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if mesh.device.type != "cpu":
            torch.get_device_module(mesh.device).manual_seed(seed)

    def _require_gradient(self) -> None:
        if self._engine.updates and self._engine.gradient == Gradient.NONE:
            raise UserError(
                f"No weight has had a gradient in {self._step} step(s), so nothing was trained. The loss does not "
                "depend on the trained weights: look for torch.no_grad(), torch.inference_mode() or detach() in the "
                "loss function. Then start again in a new --output_dir."
            )

    def _log_evaluation(
        self, step: int, terms: dict[str, float], batches: Batches | None, show_perplexity: bool
    ) -> None:
        self._logs.write_evaluation(step, terms, show_perplexity)
        if self._saver is not None:
            validation, resumed = self._validation, self.origin.resumed
            was_owed = validation.owed and resumed and step == resumed.step
            validation.add(step, terms, batches)
            if resumed and was_owed and self.mesh.is_main:
                self._logs.make_durable()
                write_manifest(replace(resumed, eval_loss=validation.loss_at(step), run_state=self._run_state(step)))

    def _restore_best_for_patience(self) -> None:
        if not self.settings.patience or self._weights_step is not None:
            return
        if best := self.restore_best(self._engine):
            logger.info("Using the weights of step %d, whose evaluation is the best.", best.step)
        else:
            logger.warning("No evaluated step has a usable checkpoint, so the last step's weights are used.")

    def _run_state(self, step: int) -> dict[str, Any]:
        own: dict[str, Any] = {"kind": self.settings.run_kind, "gradient": self._engine.gradient}
        own |= {"lr_factor": self._schedule(step), "keep": self._is_kept(step)}
        own |= {"position": self._order.position(step)._asdict()} if self._order else {}
        own |= self._spikes.state() if self._spikes else {}
        return own | self._validation.state(step, self._falls_on(step, self.settings.eval_interval)) | self.origin.code

    def _save(self, saver: Saver, step: int) -> None:
        self._logs.make_durable()
        self._saved_step = step
        saver.start(step, self._validation.loss_at(step), self._run_state(step))

    def _mark_whole(self) -> None:
        if not self._engine.mid_update and self._weights_step is None:
            self._whole = self._step, self._engine.updates

    def _save_after_error(self, saver: Saver, error: Exception) -> None:
        """If the engine still holds the last whole step, and on several ranks if all have failed there, save it."""
        engine, (step, updates) = self._engine, self._whole or (0, None)
        intact = updates == engine.updates and not engine.mid_update and engine.gradient != Gradient.NONE
        claim_first_error()  # Before the wait for the other ranks, who may fail only because this one has.
        if all_failed_after(step if intact and step > self._saved_step else None, self._store, self.mesh):
            self._save(saver, step)
            saver.wait()
            self.mesh.barrier()
            logger.info("Saved step %d, the last before the error. %s", step, self._how_to_continue())
        else:
            # A save in progress is of a good step. It can still finish, unless it is waiting for a failed rank.
            alone = self.mesh.world_size == 1 or isinstance(error, NotFiniteError)
            saver.wait(None if alone else _LONGEST_SAVE_AFTER_ERROR_SECONDS)

    def _how_to_continue(self) -> str:
        how = "run the same command" if self._given.output_dir else f"add --output_dir {self.folder} to the command"
        return f"To continue, {how}."

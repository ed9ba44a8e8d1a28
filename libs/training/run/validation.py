"""Following the validation loss through a run: which evaluation was the best, and when `--patience` has run out."""

import logging
import math
from typing import Any

from libs.data import Batches
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training.checkpoints.checkpoint import Checkpoint, best_checkpoint, list_checkpoints, newest_undamaged
from libs.training.engine import evaluated_parts
from libs.training.flags.settings import TrainSettings
from libs.training.run.folder import RunFolder
from libs.training.run.timetable import Timetable

logger = logging.getLogger(__name__)

NEEDS_VALIDATION = "--patience needs validation data, and this run has none. Give --dev_path, or hold some data out."


class Validation:
    """Counts the evaluations since the lowest loss so far. Only losses on the same validation set are compared.

    Every rank must make the same calls.
    """

    def __init__(self, settings: TrainSettings, folder: RunFolder, mesh: Mesh) -> None:
        self._settings, self._patience, self._folder, self._mesh = settings, settings.patience, folder, mesh
        self._flags = repr([settings.dev_path, settings.eval_iters])
        self._set: str | None = None
        """Text that identifies the data of the losses so far. The flags stand in if the recipe names no data."""
        self._flags_of_set = self._flags
        self._best_loss, self._since_best = math.inf, 0
        self._last: tuple[int, float] | None = None
        self.owed = False
        """Whether the run's checkpoint was saved after an error, before the evaluation that was due at its step."""

    def start(self, step: int, resumed: Checkpoint | None) -> None:
        """Training starts after `step`. Take up the count where the `resumed` checkpoint left it."""
        self._first_step = self._ended_step = step
        self._is_fresh = resumed is None
        if resumed:
            state = resumed.run_state
            self._set, self._flags_of_set = state["validation_set"], state["validation_flags"]
            self.owed = state["evaluation_owed"]
            if self._patience:
                self._since_best, best = state["evaluations_since_best"], self.best(step, verified_step=step)
                self._best_loss = math.inf if best is None or best.eval_loss is None else best.eval_loss

    def state(self, step: int, timetable: Timetable) -> dict[str, Any]:
        """What the checkpoint of `step` stores for `start`, and for choosing the best checkpoint."""
        is_due = timetable.is_due(step, self._settings.eval_interval)
        return {
            "validation_set": self._set,
            "validation_flags": self._flags_of_set,
            "evaluations_since_best": self._since_best,
            "evaluation_owed": is_due and step > self._ended_step and self.loss_at(step) is None,
        }

    def add(self, step: int, terms: dict[str, float], batches: Batches | None) -> None:
        """Count the evaluation of `step`, which was measured on `batches` if those are known."""
        loss = terms["eval_loss"] if "eval_loss" in terms else -terms.get("eval_reward", math.nan)
        is_trained = step > self._first_step or (self.owed and step == self._first_step)
        if (is_trained or self._is_fresh) and math.isfinite(loss):
            self._use_set(step, batches)
        if not is_trained:  # The starting weights have no checkpoint, so they cannot be the best.
            return
        self.owed = False
        if self._patience:
            if self._first_step < step <= self._ended_step:
                raise UserError("--patience needs the training loop to evaluate before it calls run.save_if_due.")
            loss = self._mesh.broadcast(loss)  # Every rank must come to the same decision.
            self._best_loss, self._since_best = (
                (loss, 0) if loss < self._best_loss else (self._best_loss, self._since_best + 1)
            )
        self._last = step, loss

    def end_step(self, step: int, total_steps: int) -> None:
        """A recipe that has not evaluated by the first step at which that was due has no validation data."""
        settings, self._ended_step = self._settings, step
        if step == min(settings.eval_interval or total_steps, total_steps) and self._last is None:
            if self._patience:
                raise UserError(NEEDS_VALIDATION)
            if settings.eval_interval or settings.eval_iters:
                logger.warning("Without validation data, --eval_interval and --eval_iters do nothing.")

    @property
    def out_of_patience(self) -> bool:
        return bool(self._patience and self._since_best >= self._patience)

    def loss_at(self, step: int) -> float | None:
        return self._last[1] if self._last and self._last[0] == step else None

    def needs_checkpoint(self, step: int) -> bool:
        """With `--patience`, every new best step is saved, and so is the step at which the run stops."""
        is_best = self._patience and self.loss_at(step) is not None and self._since_best == 0
        return bool(is_best or self.out_of_patience)

    def best(self, last_step: int, verified_step: int) -> Checkpoint | None:
        """The best checkpoint up to `last_step` that passes its checksums.

        The checkpoint of `verified_step` is not read: its weights are in the model already.
        """
        found = self._mesh.broadcast(list_checkpoints(self._folder.path) if self._mesh.is_main else [])
        found = [checkpoint for checkpoint in found if checkpoint.step <= last_step]
        while best := best_checkpoint(found):
            if best.step == verified_step or newest_undamaged([best], self._mesh):
                return best
            found.remove(best)
        return None

    def _use_set(self, step: int, batches: Batches | None) -> None:
        if batches is None or self._set == self._flags:  # The data of this loss, or of the earlier ones, is not known.
            name = self._set if self._set and self._flags_of_set == self._flags else self._flags
        else:  # The number of batches may depend on the number of ranks. It matters only if --eval_iters cut the data.
            most = self._settings.eval_iters
            name = ",".join(
                getattr(part, "fingerprint", "") + (f":{most}" if most and most <= len(part) else "")
                for part in evaluated_parts(batches).values()
            )
        if self._set not in (None, name):
            logger.warning(
                "The validation data or --eval_iters has changed. Earlier losses are not comparable, so the best "
                "checkpoint%s from here on.",
                " is chosen, and --patience counts," if self._patience else " is chosen",
            )
            self._best_loss, self._since_best = math.inf, 0
            self._folder.record(validation_changed_at=step)
        self._set, self._flags_of_set = name, self._flags

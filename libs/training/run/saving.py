"""A run's own checkpoints: what they record of the run, saving one after an error, and going back to the best."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from libs.training.checkpoints.checkpoint import Checkpoint, write_manifest
from libs.training.checkpoints.saver import Saver
from libs.training.engine import Engine, Gradient, NotFiniteError
from libs.training.flags.script import claim_first_error
from libs.training.run.logs.writer import Logs
from libs.training.run.origin import Origin
from libs.training.run.stopping import all_failed_after
from libs.training.run.timetable import Timetable
from libs.training.run.validation import Validation

_LONGEST_SAVE_AFTER_ERROR_SECONDS = 10


class RunSaver(Saver):
    """A `Saver` that knows which step the engine holds. Every rank must make the same calls."""

    def __init__(
        self, engine: Engine, run_dir: Path, timetable: Timetable, origin: Origin, validation: Validation, logs: Logs
    ) -> None:
        super().__init__(engine, run_dir, timetable.stable_step)
        self._timetable, self._origin, self._validation, self._logs = timetable, origin, validation, logs
        self._saved_step = origin.step
        self._whole: tuple[int, int] | None = None
        """The last step that is known to be complete, and the engine's number of updates at that moment."""
        self.restored_step: int | None = None
        """The step whose weights `restore_best` has put in the model."""

    def save(self, step: int) -> None:
        self._logs.make_durable()
        self._saved_step = step
        self.start(step, self._validation.loss_at(step), self._run_state(step))

    def add_evaluation(self, saved: Checkpoint) -> None:
        """Complete a checkpoint that was saved after an error, now that its step has been evaluated."""
        if self._engine.mesh.is_main:
            self._logs.make_durable()
            loss, state = self._validation.loss_at(saved.step), self._run_state(saved.step)
            write_manifest(replace(saved, eval_loss=loss, run_state=state))

    def mark_whole(self, step: int) -> None:
        """The loop has done all of `step`, so an error may save it, until the engine changes."""
        if not self._engine.mid_update and self.restored_step is None:
            self._whole = step, self._engine.updates

    def save_after_error(self, error: Exception, store: Any) -> int | None:
        """Save the last whole step and return it, if the engine still holds it and all ranks have failed there."""
        engine, mesh, (step, updates) = self._engine, self._engine.mesh, self._whole or (0, None)
        intact = updates == engine.updates and not engine.mid_update and engine.gradient != Gradient.NONE
        claim_first_error()  # Before the wait for the other ranks, who may fail only because this one has.
        if all_failed_after(step if intact and step > self._saved_step else None, store, mesh):
            self.save(step)
            self.wait()
            mesh.barrier()
            return step
        # A save in progress is of a good step. It can still finish, unless it is waiting for a failed rank.
        alone = mesh.world_size == 1 or isinstance(error, NotFiniteError)
        self.wait(None if alone else _LONGEST_SAVE_AFTER_ERROR_SECONDS)
        return None

    def restore_best(self, engine: Engine, step: int) -> Checkpoint | None:
        """Load the weights of the best checkpoint up to `step`, which is the last one trained."""
        self.wait()
        loaded = step if self.restored_step is None else self.restored_step
        if best := self._validation.best(step, verified_step=loaded):
            self.restored_step, self._whole = best.step, None
            if best.step != loaded:
                engine.load(best, weights_only=True)
        return best

    def end_training(self) -> None:
        """Wait for the last save. The export rounds the weights, so no later error may save them."""
        self._whole = None
        self.wait()

    def _run_state(self, step: int) -> dict[str, Any]:
        return {
            "gradient": self._engine.gradient,
            "lr_factor": self._timetable.schedule(step),
            "keep": self._timetable.is_kept(step),
            **self._origin.state(step),
            **self._validation.state(step, self._timetable),
            **(self._logs.spikes.state() if self._logs.spikes else {}),
        }

"""Saving a checkpoint while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from libs.errors import UserError
from libs.training.checkpoints import checkpoint
from libs.training.engine import Engine
from libs.training.run.folder import stored_form


class Saver:
    """At most one save is in flight. Old checkpoints go only once the new one is durable."""

    def __init__(self, engine: Engine, run_dir: Path, pinned_step: int | None) -> None:
        self._engine, self._run_dir, self._pinned_step = engine, run_dir, pinned_step
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._pending: Future[None] | None = None

    def start(self, step: int, eval_loss: float | None) -> None:
        """Every rank calls this. It returns once the state is copied, so the next step may change it."""
        self.wait()
        state = self._engine.scalar_state()
        written = self._engine.save(checkpoint.draft_folder(self._run_dir, step))
        self._pending = self._thread.submit(self._complete, written, step, state, eval_loss)

    def wait(self, timeout: float | None = None) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result(timeout)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def _complete(self, written: Callable[[], object], step: int, state: dict, eval_loss: float | None) -> None:
        engine, run_dir = self._engine, self._run_dir
        try:
            written()
            if engine.mesh.is_main:
                checkpoint.commit(
                    run_dir, step, stored_form(engine.settings), engine.checkpoint_format, state, eval_loss
                )
                checkpoint.prune(run_dir, engine.settings.keep_checkpoints, self._pinned_step)
        except OSError as error:
            if engine.mesh.is_main:
                checkpoint.remove_leftovers(run_dir)
            raise UserError(
                f"The checkpoint of step {step} could not be written in {run_dir}: {error.strerror}. Earlier ones are "
                "intact. Once that is fixed, the same command continues from the newest."
            ) from None

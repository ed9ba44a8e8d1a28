"""Following the validation loss through a run: which evaluation was the best, and when `--patience` has run out."""

import logging
import math
from pathlib import Path
from typing import Any

from libs.parallel import Mesh
from libs.training.checkpoints.checkpoint import (
    Checkpoint,
    best_checkpoint,
    list_checkpoints,
    newest_undamaged,
)
from libs.training.engine import Engine
from libs.training.flags.settings import TrainSettings

logger = logging.getLogger(__name__)


class Validation:
    """Counts the evaluations since the lowest loss so far. Only losses on the same validation set are compared."""

    def __init__(self, patience: int | None) -> None:
        self._patience = patience
        self._validation_set: str | None = None
        self._best_loss, self._since_best = math.inf, 0
        self._last: tuple[int, float] | None = None

    def resume(self, resumed: Checkpoint, settings: TrainSettings, mesh: Mesh) -> None:
        """Take up the count where the checkpoint left it. Every rank must call this."""
        self._validation_set = resumed.run_state.get("validation_set")
        if self._patience:
            self._since_best = resumed.run_state.get("evaluations_since_best", 0)
            best = best_undamaged(Path(str(settings.output_dir)), resumed.step, mesh, verified_step=resumed.step)
            self._best_loss = math.inf if best is None or best.eval_loss is None else best.eval_loss

    def state(self) -> dict[str, Any]:
        """What a checkpoint stores for `resume`, and for choosing the best checkpoint."""
        return {"validation_set": self._validation_set, "evaluations_since_best": self._since_best}

    def use_set(self, validation_set: str, settings: TrainSettings) -> bool:
        """Say which data the next loss is measured on. Returns True if it differs from the data of the earlier ones."""
        if self._validation_set == _name_by_flags(settings):  # Nothing more is known of the earlier ones' data.
            return False
        changed = self._validation_set not in (None, validation_set)
        if changed:
            logger.warning(
                "The validation data or --eval_iters has changed. Earlier losses are not comparable, so the best "
                "checkpoint%s from here on.",
                " is chosen, and --patience counts," if self._patience else " is chosen",
            )
            self._best_loss, self._since_best = math.inf, 0
        self._validation_set = validation_set
        return changed

    def add(self, step: int, loss: float) -> None:
        self._last = step, loss
        if not self._patience:
            return
        if loss < self._best_loss:
            self._best_loss, self._since_best = loss, 0
        else:
            self._since_best += 1

    @property
    def has_evaluated(self) -> bool:
        return self._last is not None

    @property
    def out_of_patience(self) -> bool:
        return bool(self._patience and self._since_best >= self._patience)

    def loss_at(self, step: int) -> float | None:
        return self._last[1] if self._last and self._last[0] == step else None

    def needs_checkpoint(self, step: int) -> bool:
        """With `--patience`, every new best step is saved, and so is the step at which the run stops."""
        is_best = self._patience and self.loss_at(step) is not None and self._since_best == 0
        return bool(is_best or self.out_of_patience)


def name_validation_set(engine: Engine, loss: float) -> str:
    """Text that identifies the examples on which `engine` measured `loss`.

    If the recipe computed the loss in some other way, the flags that choose the validation data stand in.
    """
    if loss not in engine._measured_on:
        return _name_by_flags(engine.settings)
    # Each part is FINGERPRINT:BATCHES. The count may depend on the number of ranks, and matters only where
    # --eval_iters cut the data short.
    parts, cut = engine._measured_on[loss].split(","), f":{engine.settings.eval_iters}"
    return ",".join(part if part.endswith(cut) else part.rpartition(":")[0] for part in parts)


def _name_by_flags(settings: TrainSettings) -> str:
    return repr([settings.dev_path, settings.eval_iters])


def best_undamaged(run_dir: Path, last_step: int, mesh: Mesh, verified_step: int) -> Checkpoint | None:
    """The best checkpoint up to `last_step` that passes its checksums. Every rank must call this.

    The checkpoint of `verified_step` is not read: its weights are in the model already.
    """
    found = mesh.broadcast(list_checkpoints(run_dir) if mesh.is_main else [])
    found = [checkpoint for checkpoint in found if checkpoint.step <= last_step]
    while best := best_checkpoint(found):
        if best.step == verified_step or newest_undamaged([best], mesh):
            return best
        found.remove(best)
    return None

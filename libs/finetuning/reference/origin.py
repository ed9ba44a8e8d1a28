"""Finds the weights that a run began with."""

from pathlib import Path
from typing import Any

from libs.errors import UserError
from libs.training import Checkpoint, TrainSettings, open_checkpoint, read_run_file
from libs.training.checkpoints.checkpoint import list_checkpoints


def starting_checkpoint(settings: TrainSettings) -> Checkpoint | None:
    """The checkpoint that the run's training began from, or None if it began from the base model.

    A run that only makes an earlier run with the same loss longer (`--init_from` with `--init_mode full`) began where
    that earlier run began. So the two have the same reference model.
    """
    own = values = settings.model_dump()
    run_dir = Path(settings.output_dir) if settings.output_dir else None
    while values.get("init_from"):
        checkpoint = _opened_by(run_dir, values["init_from"])
        if values.get("init_mode") == "weights" or checkpoint.settings.get("loss") != own.get("loss"):
            return checkpoint
        values, run_dir = checkpoint.settings, checkpoint.run_dir
        _require_same_reference(own, values, run_dir)
    return None


def _opened_by(run_dir: Path | None, init_from: str) -> Checkpoint:
    """If `init_from` is a run that has trained on since, its newest checkpoint is not the one that was loaded."""
    newest = open_checkpoint(init_from)
    step = read_run_file(run_dir)[1].get("init_step") if run_dir and list_checkpoints(run_dir) else None
    if step in (None, newest.step):
        return newest
    if not (loaded := newest.path.with_name(f"step-{step}")).is_dir():
        raise UserError(
            f"{run_dir} began from {loaded}, which is its reference model and is gone. Restore that folder."
        )
    return open_checkpoint(loaded)


def _require_same_reference(own: dict[str, Any], earlier: dict[str, Any], run_dir: Path) -> None:
    for flag in ("reference_model", "base_model"):
        if own.get(flag) != earlier.get(flag):
            raise UserError(
                f"--init_from makes {run_dir} longer, which took its reference from --{flag} {earlier.get(flag)}. Give "
                "that flag again. To use that run's trained weights as the reference, add --init_mode weights."
            )

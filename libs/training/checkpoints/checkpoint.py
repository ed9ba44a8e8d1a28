"""A run's checkpoints on disk: which are complete, which to keep, and how one becomes visible.

An engine writes into a hidden folder. Rank 0 adds a manifest with each file's size, and renames the folder to
`step-N`. So a folder of that name was once complete, and the manifest tells whether it still is.
"""

import json
import logging
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Size, Tensor

from libs.data.files.cache import flush_to_disk
from libs.errors import UserError, check_format_version
from libs.training.run.file import write_atomically

logger = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
_MANIFEST = "checkpoint.json"
_FORMAT_VERSION = 1
_HIDDEN = r"\.step-\d+\.(partial|removed)"


class _DamagedError(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """One complete checkpoint."""

    path: Path
    step: int
    settings: dict[str, Any]
    """The run's settings, as in its run.yaml."""
    engine: str
    """The format of the engine that wrote it: "torch" or "deepspeed"."""
    engine_state: dict[str, Any]
    eval_loss: float | None
    """Set if the run was evaluated at this step."""
    files: dict[str, int]

    @property
    def run_dir(self) -> Path:
        return self.path.resolve().parent.parent

    def weights(self) -> Mapping[str, Tensor]:
        """Every trained parameter, whole, by name. It needs no ranks, whatever layout wrote the checkpoint."""
        from libs.training.checkpoints.sharded_state import StoredWeights
        from libs.training.checkpoints.zero_state import read_weights

        return read_weights(self.path) if self.engine == "deepspeed" else StoredWeights(self.path)

    def require_shapes(self, stored: Mapping[str, Size], wanted: Mapping[str, Size]) -> None:
        """Refuses to load into a model whose trained parameters are not the stored ones."""
        for name in sorted(wanted.keys() | stored.keys()):
            if wanted.get(name) != stored.get(name):
                here, there = (
                    f"has shape {list(s[name])}" if name in s else "is not trained" for s in (wanted, stored)
                )
                raise UserError(
                    f"{self.path} is of another model: {name} {there} there, and {here} here. "
                    "Give the settings in that run's run.yaml."
                )


def open_checkpoint(path: str | Path) -> Checkpoint:
    """The checkpoint at `path`, or the newest complete one of the run at `path`."""
    path = Path(path)
    if (path / _MANIFEST).exists() or (re.fullmatch(r"step-\d+", path.name) and path.is_dir()):
        return _read(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run's folder, or one of its {CHECKPOINTS}/step-N.")
    if found := list_checkpoints(path.parent if path.name == CHECKPOINTS else path):
        return found[-1]
    raise UserError(f"{path} holds no complete checkpoint. Name a run's folder, or one of its {CHECKPOINTS}/step-N.")


def list_checkpoints(run_dir: Path, warn: bool = True) -> list[Checkpoint]:
    """A run's complete checkpoints, oldest first."""
    found = []
    for path in (run_dir / CHECKPOINTS).glob("step-*"):
        try:
            if re.fullmatch(r"step-\d+", path.name):
                found.append(_read(path))
        except _DamagedError as damage:
            if warn:
                logger.warning("%s Passing over it.", damage)
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def best_checkpoint(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    evaluated = [checkpoint for checkpoint in checkpoints if checkpoint.eval_loss is not None]
    return min(evaluated, key=lambda checkpoint: checkpoint.eval_loss or 0.0, default=None)


def draft_folder(run_dir: Path, step: int) -> Path:
    return run_dir / CHECKPOINTS / f".step-{step}.partial"


def commit(
    run_dir: Path, step: int, settings: dict[str, Any], engine: str, state: dict[str, Any], eval_loss: float | None
) -> None:
    """Make the draft of `step`, whose files every rank has finished, durable and then visible."""
    draft, final = draft_folder(run_dir, step), run_dir / CHECKPOINTS / f"step-{step}"
    for path in draft.rglob("*"):
        flush_to_disk(path)
    manifest = {
        "format_version": _FORMAT_VERSION,
        "step": step,
        "settings": settings,
        "engine": engine,
        "engine_state": state,
        "eval_loss": eval_loss if eval_loss is not None and math.isfinite(eval_loss) else None,
        "files": {str(file.relative_to(draft)): file.stat().st_size for file in draft.rglob("*") if file.is_file()},
    }
    write_atomically(draft / _MANIFEST, json.dumps(manifest, indent=1))
    if final.exists():  # A damaged one, which the run passed over. What it holds may not all be the run's.
        names = (final.with_name(f"{final.name}.damaged{count or ''}") for count in range(1000))
        final.rename(next(name for name in names if not name.exists()))
    draft.rename(final)
    flush_to_disk(final.parent)


def prune(run_dir: Path, keep: int, pinned_step: int | None) -> None:
    """Remove all but the newest `keep` checkpoints, the best one and the pinned one."""
    checkpoints = list_checkpoints(run_dir, warn=False)
    best = best_checkpoint(checkpoints)
    for checkpoint in checkpoints[:-keep]:
        if checkpoint is best or checkpoint.step == pinned_step:
            continue
        path = checkpoint.path
        held = {str(file.relative_to(path)) for file in path.rglob("*") if not file.is_dir()}
        if held <= {_MANIFEST, *checkpoint.files} and not path.is_symlink():  # Else someone has made it theirs.
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.removed")))


def remove_leftovers(run_dir: Path) -> None:
    """Clear what a save or a removal left when it was cut short."""
    for path in (run_dir / CHECKPOINTS).glob(".step-*"):
        if re.fullmatch(_HIDDEN, path.name):
            shutil.rmtree(path, ignore_errors=True)


def _read(path: Path) -> Checkpoint:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        check_format_version(manifest.pop("format_version"), _FORMAT_VERSION, path)
        checkpoint = Checkpoint(path, **manifest)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, AttributeError):
        raise _DamagedError(f"{path} is damaged: its {_MANIFEST} is missing or cut short.") from None
    for name, size in checkpoint.files.items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise _DamagedError(f"{path} is damaged: {name} is missing or is not its {size:,} bytes.")
    return checkpoint

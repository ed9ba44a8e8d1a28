"""The file `finished`, which a run writes last. It holds the checksums of the files that the run exported."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from libs.data.files.atomic import write_atomically
from libs.errors import UserError
from libs.training import migrate
from libs.training.checkpoints.checksums import changed_files, checked_json, file_checksums, read_checked_json
from libs.training.run.file import RUN_FILE

logger = logging.getLogger(__name__)

FINISHED_FILE = "finished"
_FORMAT_VERSION = 1
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".bin")


class FinalModel(NamedTuple):
    """What `finished` says."""

    checksums: dict[str, str]
    """For each exported file, by its path inside the run's folder."""
    best_step: int | None
    """The step whose weights were exported, if `--patience` chose it."""


def mark_finished(run_dir: Path, exported: Iterable[Path], best_step: int | None) -> None:
    checksums = file_checksums(run_dir, (str(file.relative_to(run_dir)) for file in exported))
    fields = {"format_version": _FORMAT_VERSION} | FinalModel(checksums, best_step)._asdict()
    write_atomically(run_dir / FINISHED_FILE, checked_json(fields))


def read_final_model(run_dir: Path) -> FinalModel:
    """The record has no files unless `run_dir` is a finished run. Raises ValueError if `finished` is damaged."""
    file = run_dir / FINISHED_FILE
    if not (os.path.isfile(file) and migrate.has_checksums(file) and (run_dir / RUN_FILE).exists()):
        return FinalModel({}, None)
    return FinalModel(**read_checked_json(file, _FORMAT_VERSION))


def verify_model(folder: str | Path) -> None:
    """If `folder` is a finished run, raise `UserError` unless its exported weights still match their checksums.

    Any other folder or Hub name passes. So do changes to the config, the tokenizer and the model card, which people
    edit on purpose, and weights that were deleted: whatever tries to load those reports it.
    """
    run_dir = Path(os.path.expanduser(folder))
    try:
        checksums = read_final_model(run_dir).checksums
    except ValueError:
        logger.warning("%s is damaged, so the model's files cannot be checked.", run_dir / FINISHED_FILE)
        return
    weights = {name: checksum for name, checksum in checksums.items() if name.endswith(_WEIGHT_SUFFIXES)}
    if changed := [name for name in changed_files(run_dir, weights) if (run_dir / name).exists()]:
        raise UserError(
            f"{run_dir / changed[0]} is damaged: it does not match the checksum that the run recorded. Copy it again, "
            f"or use one of the run's checkpoints/step-N. If you changed the file on purpose, empty "
            f"{run_dir / FINISHED_FILE}, which holds the checksums."
        )

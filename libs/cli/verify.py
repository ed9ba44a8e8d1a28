"""`ladle doctor PATH`: compare a run's stored files, or token files, with their checksums."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from libs.errors import UserError, printable
from libs.training.checkpoints.checkpoint import CHECKPOINTS, checkpoint_folders, is_checkpoint, read_checkpoint
from libs.training.checkpoints.checksums import changed_files
from libs.training.checkpoints.final_model import FINISHED_FILE, read_final_model
from libs.training.run.file import RUN_FILE, read_run_file

Check = tuple[Path, Callable[[], str]]
"""What is checked, and a function that says what it found, or raises `UserError` if it found damage."""

_NO_CHECKSUMS = "written by Ladle 0.1, which recorded no checksums"


def verify_paths(paths: Sequence[Path]) -> bool:
    """Print one line for each checkpoint, final model and token file in `paths`. Returns whether all are undamaged."""
    checks = [check for path in paths for check in _checks_of(Path(os.path.expanduser(path)))]
    failures = 0
    for path, check in checks:
        try:
            line = f"{path}: {check()}"
        except UserError as damage:
            failures += 1
            line = f"FAILED: {damage}"
        print(printable(line), flush=True)
    print(f"{failures} of {len(checks)} check(s) failed." if failures else "No damage found.")
    return not failures


def _checks_of(path: Path) -> list[Check]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run's folder, a checkpoint or a token file.")
    if not (checks := list(_find_checks(path))):
        raise UserError(f"{path} holds no run, checkpoint or token file, so there is nothing to check.")
    return checks


def _find_checks(path: Path) -> Iterator[Check]:
    if is_checkpoint(path):
        yield path, partial(_checkpoint, path)
        return
    if (path / RUN_FILE).exists():
        yield path / RUN_FILE, partial(_run_file, path)
    for folder in checkpoint_folders(path.parent if path.name == CHECKPOINTS else path):
        yield folder, partial(_checkpoint, folder)
    if (path / RUN_FILE).exists() and (path / FINISHED_FILE).exists():
        yield path, partial(_final_model, path)


def _run_file(run_dir: Path) -> str:
    read_run_file(run_dir)
    return "readable"


def _checkpoint(path: Path) -> str:
    checkpoint = read_checkpoint(path)
    checkpoint.verify()
    if not checkpoint.checksums:
        return f"{_NO_CHECKSUMS}; its files have the right sizes"
    return f"{len(checkpoint.checksums) + 1} files match their checksums"


def _final_model(run_dir: Path) -> str:
    try:
        checksums = read_final_model(run_dir).checksums
    except ValueError:
        raise UserError(f"{run_dir / FINISHED_FILE}, which holds the final model's checksums, is damaged.") from None
    if changed := changed_files(run_dir, checksums):
        raise UserError(f"{run_dir}: missing, or changed since the run exported it: {', '.join(changed)}.")
    if not (run_dir / FINISHED_FILE).stat().st_size:
        return f"the final model was {_NO_CHECKSUMS}"
    return f"the final model's {len(checksums)} files match their checksums"

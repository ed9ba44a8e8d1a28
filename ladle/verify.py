"""`ladle doctor PATH`: compare a run's stored files, or token files, with their checksums."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from libs.data.tokens.verify import verify_tokens
from libs.errors import UserError, printable
from libs.training.checkpoints.checkpoint import checkpoint_folders, is_checkpoint, read_checkpoint, run_folder
from libs.training.checkpoints.checksums import changed_files
from libs.training.checkpoints.final_model import FINISHED_FILE, read_final_model
from libs.training.run.file import RUN_FILE, read_run_file

Check = Callable[[], list[str]]
"""Returns a sentence for each thing that it checked, or raises `UserError` if it found damage."""

_NO_CHECKSUMS = "written by Ladle's first release, which recorded no checksums"


def verify_paths(paths: Sequence[Path]) -> bool:
    """Print one line for each checkpoint, final model and token file in `paths`. Returns whether all are undamaged."""
    if absent := [path for path in paths if not path.exists()]:
        raise UserError(f"{absent[0]} does not exist. Name a run's folder, a checkpoint or a token file.")
    undamaged = True
    for path in paths:
        found_any = False
        for check in _checks_of(path):
            try:
                lines = check()
            except UserError as damage:
                undamaged, lines = False, [f"FAILED: {line}" for line in str(damage).splitlines()]
            for line in lines:
                found_any = True
                print(printable(line), flush=True)
        if not found_any:
            raise UserError(f"{path} holds no run, checkpoint or token file, so there is nothing to check.")
    print("No damage found." if undamaged else "Damage found: see the lines that start with FAILED.")
    return undamaged


def _checks_of(path: Path) -> Iterator[Check]:
    if is_checkpoint(path):
        yield partial(_checkpoint, path)
        return
    if (path / RUN_FILE).exists():
        yield partial(_run_file, path)
    for folder in checkpoint_folders(run_folder(path)):
        yield partial(_checkpoint, folder)
    if (path / RUN_FILE).exists() and (path / FINISHED_FILE).exists():
        yield partial(_final_model, path)
    yield partial(verify_tokens, path)


def _run_file(run_dir: Path) -> list[str]:
    read_run_file(run_dir)
    return [f"{run_dir / RUN_FILE}: can be read. It has no checksum."]


def _checkpoint(path: Path) -> list[str]:
    checkpoint = read_checkpoint(path)
    checkpoint.verify()
    if not checkpoint.checksums:
        return [f"{path}: was {_NO_CHECKSUMS}. Its files have the right sizes."]
    return [f"{path}: intact."]


def _final_model(run_dir: Path) -> list[str]:
    try:
        checksums = read_final_model(run_dir).checksums
    except ValueError:
        raise UserError(f"{run_dir / FINISHED_FILE}, which holds the final model's checksums, is damaged.") from None
    if changed := changed_files(run_dir, checksums):
        raise UserError("\n".join(f"{run_dir / name} is missing, or has changed since the export." for name in changed))
    if not (run_dir / FINISHED_FILE).stat().st_size:
        return [f"{run_dir}: the final model was {_NO_CHECKSUMS}."]
    return [f"{run_dir}: the final model's {len(checksums)} file(s) are intact."]

"""Writes a file or a folder so that, after a crash or a power cut, it is either whole or not there."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from libs.arguments import path_fault
from libs.errors import UserError


def make_folder(folder: Path) -> None:
    """Creates `folder` and its parents. A Path reads s3://bucket as the folder "s3:", so such a name is refused."""
    if fault := path_fault(f"{folder}/", is_written=True):
        raise UserError(f"{folder}: {fault}.")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Gives a hidden path beside `target`, at which to create a file or a folder. It is published if nothing fails."""
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        yield draft
        publish(draft, target)
    finally:
        remove(draft)


def remove_drafts(target: Path) -> None:
    """Deletes the drafts of `target` that killed processes left. Nobody else may be writing it."""
    for draft in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        with suppress(OSError):
            remove(draft)


def write_atomically(file: Path, text: str) -> None:
    try:
        with drafting(file) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:  # The user does not know the draft's name.
        raise OSError(error.errno, error.strerror, str(file)) from None


def publish(draft: Path, target: Path) -> None:
    """Renames a finished file or folder. That replaces a file or an empty folder, but never a folder that has files."""
    for path in [*draft.rglob("*"), draft]:
        flush_to_disk(path)
    draft.replace(target)
    flush_to_disk(target.parent)


def flush_to_disk(path: Path) -> None:
    """Calls fsync. Without that, a power cut just after a rename can leave an empty file under the new name."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

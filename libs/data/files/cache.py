"""Work that is done once and kept. An entry is named by all that it depends on, and is whole or absent."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from libs.errors import UserError

logger = logging.getLogger(__name__)


def cache_dir() -> Path:
    """$LADLE_CACHE, else `ladle` in the user's cache directory. It may be deleted between runs."""
    if chosen := os.environ.get("LADLE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ladle"


def cache_entry(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder that `build(folder)` filled for `key`, which is any JSON value.

    Every rank may call this at once: one builds, and the others wait for it. Put the entry's format version
    in the key, so that other versions of the code make their own.
    """
    name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    entry = cache_dir() / kind / name
    if entry.is_dir():
        return entry
    staging = entry.with_suffix(".partial")
    try:
        with locked(entry.with_suffix(".lock")):
            if entry.is_dir():
                return entry
            shutil.rmtree(staging, ignore_errors=True)  # Left by a builder that was killed.
            staging.mkdir()
            try:
                build(staging)
                for path in [*staging.rglob("*"), staging]:
                    flush_to_disk(path)
                staging.rename(entry)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"{entry.parent}: cannot write the cache: {error.strerror or error}. "
            "Set LADLE_CACHE to a writable folder with room."
        ) from None
    return entry


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the lock at `path`, waiting for its turn. The system frees it if the process dies."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=5)
    except Timeout:
        logger.info("Waiting for another process that prepares the same data (%s).", path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def flush_to_disk(path: Path) -> None:
    """Without this, a power cut after a rename can leave the new name on an empty file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""A cache on disk for slow work, such as tokenizing.

An entry is a folder, named by a hash of everything that its content depends on. It appears only once it is complete.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from libs.data.files.atomic import drafting, make_folder, remove_drafts
from libs.errors import UserError

logger = logging.getLogger(__name__)


def cache_dir() -> Path:
    """$LADLE_CACHE, else `ladle` in the user's cache directory. It may be deleted between runs."""
    if chosen := os.environ.get("LADLE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ladle"


def cache_entry(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder that `build(folder)` filled for `key`, which is any JSON value.

    Every rank may call this at the same time: one builds the entry, and the others wait for it. Put a format version in
    the key, so that a different version of your code builds an entry of its own.
    """
    name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    entry = cache_dir() / kind / name
    if entry.is_dir():
        return entry
    try:
        with locked(entry.with_suffix(".lock")):
            if entry.is_dir():
                return entry
            remove_drafts(entry)
            with drafting(entry) as draft:
                draft.mkdir()
                build(draft)
    except OSError as error:
        raise UserError(
            f"{entry.parent}: cannot write the cache: {error.strerror or error}. "
            "Set LADLE_CACHE to a writable folder with room."
        ) from None
    return entry


def locked(path: Path) -> AbstractContextManager[object]:
    """Waits for the file lock at `path`, and holds it. The operating system releases it if the process dies."""
    from filelock import FileLock, Timeout

    make_folder(path.parent)
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=5)
    except Timeout:
        logger.info("Waiting for another process that prepares the same data (%s).", path)
        return lock.acquire()

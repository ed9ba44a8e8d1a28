"""A frozen tower's outputs on disk, one file for each image, under a limit that all runs and ranks share."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save

from libs.data.files.atomic import drafting, make_folder
from libs.data.files.cache import cache_dir, locked
from libs.models.images.tower import Encoded

logger = logging.getLogger(__name__)

_LOCKS = 256


class TowerCache:
    """`name` stands for the tower's weights, the processor's settings and the compute type.

    Epochs go round all the images, so dropping the least recently used would drop each just before its next use.
    Instead, only files that this run has not used make room, and after those no more are added.
    """

    def __init__(self, name: str, most_bytes: float) -> None:
        self._root, self._most, self._started = cache_dir() / "towers", most_bytes, time.time() - 1
        self._folder, self._is_full = self._root / name, False

    def path(self, key: int) -> Path:
        return self._folder / f"{-key:016x}.safetensors"

    def get(self, key: int, encode: Callable[[], Encoded]) -> Encoded:
        """If two ranks have the same image, one waits for the other."""
        if found := self._read(key):
            return found
        if self._is_full:
            return encode()
        with locked(self._root / "locks" / str(key % _LOCKS)):
            if not (encoded := self._read(key)):
                encoded = encode()
                self._write(key, save({name: x.contiguous() for name, x in encoded.items()}))
            return encoded

    def _read(self, key: int) -> Encoded:
        with suppress(OSError, SafetensorError):  # A damaged file is written again.
            os.utime(self.path(key))
            return load(self.path(key).read_bytes())
        return {}

    def _write(self, key: int, data: bytes) -> None:
        try:
            with locked(self._root / "locks" / "size"):
                counter = self._root / "size"
                text = counter.read_text() if counter.exists() else ""
                used = int(text) if text.isdigit() and int(text) + len(data) <= self._most else self._evict(len(data))
                if used + len(data) > self._most:
                    raise OSError(f"it has reached --image_cache_gb {self._most / 1e9:g}")
                counter.write_text(str(used + len(data)))
                make_folder(self._folder)
                with drafting(self.path(key)) as draft:
                    draft.write_bytes(data)
        except OSError as error:
            self._is_full = True
            logger.warning("Images that are not yet in %s will be encoded in every epoch: %s.", self._root, error)

    def _evict(self, needed: int) -> int:
        """Free that much and a tenth of the limit, oldest first. Returns the bytes that are still used."""
        files = sorted((each.stat().st_mtime, each.stat().st_size, each) for each in self._root.glob("*/*.safetensors"))
        used = sum(size for _, size, _ in files)
        for touched, size, file in files if used + needed > self._most else ():
            if touched < self._started and used + needed > 0.9 * self._most:
                file.unlink()
                used -= size
        return used

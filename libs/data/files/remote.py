"""Files at s3://, gs:// and hf:// URLs, read through fsspec, with retries and a bounded cache on the local disk.

Training reads a few kilobytes from each of many places, so a file is fetched and cached in small blocks, never whole.
"""

import functools
import hashlib
import io
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, cast

from zlib_ng.zlib_ng import crc32

from libs.data.files.atomic import make_folder
from libs.data.files.cache import cache_dir
from libs.errors import UserError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BLOCK_BYTES = 2**16
_MOST_READ_AHEAD = 2**24
_THREADS = 32
_RETRY_SECONDS = 300
_SECONDS_BETWEEN_CHECKS = 60
_OPTIONS: dict[str, dict[str, Any]] = {
    "s3": {"use_listings_cache": False},
    "gs": {"use_listings_cache": False},
    "hf": {"block_size": 1},  # Or it would add 5 MB to every read.
}


def as_path(name: str | Path) -> Path:
    """A local path with ~ expanded, or for a URL a `RemoteFile`, which the readers take in a `Path`'s place."""
    if isinstance(name, str) and name.startswith(tuple(f"{protocol}://" for protocol in _OPTIONS)):
        return cast(Path, RemoteFile(name.rstrip("/")))
    return name if isinstance(name, RemoteFile) else Path(os.path.expanduser(name))


def for_each(function: Callable[[Any], T], items: Sequence[Any], files: Sequence[object]) -> list[T]:
    """`function` of each item. If it reads `files` that are remote, threads wait for the answers at the same time."""
    if len(items) < 2 or not isinstance(files[0], RemoteFile):
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="remote") as threads:
        return list(threads.map(function, items))


@dataclass(unsafe_hash=True)
class RemoteFile:
    """A file or a folder in object storage, with the methods of `Path` that reading needs."""

    url: str
    listed: dict[str, Any] | None = field(default=None, compare=False)
    """fsspec's `info`, once it is known."""
    checked_at: float = field(default_factory=time.monotonic, compare=False)

    def __str__(self) -> str:
        return self.url

    __fspath__ = __str__

    def __truediv__(self, name: str) -> "RemoteFile":
        return RemoteFile(f"{self.url}/{name}")

    name = property(lambda self: PurePosixPath(self.url).name)
    suffix = property(lambda self: PurePosixPath(self.url).suffix)
    parent = property(lambda self: RemoteFile(self.url.rpartition("/")[0]))

    def with_name(self, name: str) -> "RemoteFile":
        return self.parent / name

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return self._info()["type"] == "file"
        return False

    def stat(self) -> os.stat_result:
        return os.stat_result((0, 0, 0, 1, 0, 0, self._info()["size"], 0, 0, 0))

    def open(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), 2**13)  # From Python 3.14, the default is two blocks.

    def read_bytes(self) -> bytes:
        return self.read_spans([(0, self.stat().st_size)])[0]

    @property
    def version(self) -> str:
        """Text that changes when the content does: S3, Cloud Storage and the Hub each have their own field for it."""
        info = self._info()
        return repr([info["size"], *(info.get(name) for name in ("ETag", "etag", "blob_id"))])

    def find(self) -> list["RemoteFile"]:
        """Every file below this folder, or below whatever this glob matches."""

        def search(storage: Any) -> dict[str, Any]:
            found: dict[str, Any] = {}
            matches = storage.glob(self.url, detail=True) if set(self.url) & set("*?[") else {self.url: {}}
            for key, info in matches.items():
                found |= {key: info} if info.get("type") == "file" else storage.find(key, detail=True)
            return found

        with suppress(FileNotFoundError):
            protocol, found = self.url.partition(":")[0], self._ask(search).items()
            # Web consoles make a folder by adding an empty object whose name ends in a slash.
            return [RemoteFile(f"{protocol}://{key}", info) for key, info in found if not key.endswith("/")]
        return []

    def read_spans(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes from each start to its stop. Each run of blocks that the cache lacks is one request."""
        size, key = self.stat().st_size, f"{self.url} {self.version}"
        numbers = [range(start // _BLOCK_BYTES, -(-min(stop, size) // _BLOCK_BYTES)) for start, stop in spans]
        blocks = {number: _cached(f"{key} {number}") for number in sorted(set().union(*numbers))}
        missing = enumerate(number for number, block in blocks.items() if not block)
        runs = [[number for _, number in run] for _, run in groupby(missing, lambda pair: pair[1] - pair[0])]

        def fetch(run: list[int]) -> None:
            data = self._fetch(run[0] * _BLOCK_BYTES, min((run[-1] + 1) * _BLOCK_BYTES, size))
            for index, number in enumerate(run):
                blocks[number] = data[index * _BLOCK_BYTES : (index + 1) * _BLOCK_BYTES]
                _keep(f"{key} {number}", blocks[number])

        for_each(fetch, runs, [self])
        joined = (b"".join(blocks[number] for number in own) for own in numbers)
        return [data[at % _BLOCK_BYTES :][: stop - at] for data, (at, stop) in zip(joined, spans, strict=True)]

    def _fetch(self, start: int, stop: int) -> bytes:
        def read(storage: Any) -> bytes:
            data, now = storage.cat_file(self.url, start=start, end=stop), self
            if len(data) != stop - start or time.monotonic() - self.checked_at > _SECONDS_BETWEEN_CHECKS:
                self.checked_at, now = time.monotonic(), RemoteFile(self.url, storage.info(self.url))
            if now.version != self.version:
                raise UserError(f"{self}: changed while it was being read. Put the file back as it was.")
            if len(data) != stop - start:
                raise OSError(f"got {len(data):,} bytes of {stop - start:,}")
            return data

        return self._ask(read, _RETRY_SECONDS)

    def _info(self) -> dict[str, Any]:
        self.listed = self.listed or self._ask(lambda storage: storage.info(self.url))
        return self.listed

    def _ask(self, request: Callable[[Any], T], retry_seconds: float = 0) -> T:
        """Any error is worth another try: a server that is starting may even deny having a file that it has."""
        import fsspec

        protocol, deadline, pause = self.url.partition(":")[0], time.monotonic() + retry_seconds, 0.5
        while True:
            try:
                return request(fsspec.filesystem(protocol, **_OPTIONS[protocol]))
            except ImportError:
                raise UserError(f"{self}: reading it needs s3fs or gcsfs. Run: pip install s3fs gcsfs") from None
            except Exception as error:  # The clients' errors share no base class.
                if isinstance(error, UserError) or (isinstance(error, FileNotFoundError) and not retry_seconds):
                    raise
                cause = f"{self}: cannot be read ({type(error).__name__}: {first_line(error)})."
                if time.monotonic() >= deadline:
                    raise UserError(f"{cause} Check the URL, the credentials and the network.") from None
                if pause == 0.5:
                    logger.warning("%s Trying again for up to %d s.", cause, retry_seconds)
                time.sleep(pause)
                pause = min(2 * pause, 10)


class _Reader(io.RawIOBase):
    """Reads further ahead while its caller goes on in order: a header costs one block, and a stream few requests."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._size, self._at, self._start, self._held = file, file.stat().st_size, 0, 0, b""

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if not self._start <= self._at < self._start + len(self._held):
            ahead = min(4 * len(self._held), _MOST_READ_AHEAD) if self._at == self._start + len(self._held) else 0
            (self._held,) = self._file.read_spans([(self._at, self._at + max(len(buffer), ahead))])
            self._start = self._at
        part = memoryview(self._held)[self._at - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)


def _place(key: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()
    return cache_dir().joinpath("remote", name[:2], name[2:32])


def _cached(key: str) -> bytes:
    """The block, or nothing. Its checksum takes the place of locks: another rank may be writing or deleting it."""
    with suppress(OSError):
        stored = (path := _place(key)).read_bytes()
        if crc32(block := stored[4:]).to_bytes(4) == stored[:4]:
            os.utime(path)
            return block
    return b""


def _keep(key: str, block: bytes) -> None:
    """Each of the cache's 256 folders gets an equal part of the limit, so making room lists only one of them."""
    path, limit = _place(key), os.environ.get("LADLE_REMOTE_CACHE_GB") or "16"
    if not limit.replace(".", "", 1).isdecimal():
        raise UserError(f'LADLE_REMOTE_CACHE_GB is "{limit}", and must be a number of gigabytes, such as 16.')
    if not (most := int(float(limit) * 1e9 / 256 / (_BLOCK_BYTES + 4))):
        return
    try:
        make_folder(path.parent)
        path.write_bytes(crc32(block).to_bytes(4) + block)
        if len(names := os.listdir(path.parent)) > most:
            with suppress(FileNotFoundError):  # Another rank is making room too.
                by_last_use = sorted((path.parent / name for name in names), key=os.path.getmtime)
                for old in by_last_use[: len(names) - most + most // 8]:
                    old.unlink(missing_ok=True)
    except OSError as error:
        _warn_once(f"{cache_dir()}: cannot keep remote data there: {error.strerror}. It is fetched again when needed.")


_warn_once = functools.cache(logger.warning)

"""Checksums of stored files, and JSON files that carry a checksum of their own text.

The checksum is XXH3-128 in hexadecimal, as `xxhsum -H2 FILE` prints it. It finds accidental damage, and is no defence
against someone who edits a file on purpose. It is faster than most disks, and the `xxhash` package releases the GIL,
so a background thread can compute it while training goes on.
"""

import errno
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from libs.errors import check_format_version

# Reading and hashing each take the GIL back once per chunk, which interrupts the training thread. So chunks are large.
_CHUNK_BYTES = 16 * 2**20
_FILES_AT_ONCE = 4


def file_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The checksum of each of the named files in `folder`."""
    names = list(names)
    with ThreadPoolExecutor(_FILES_AT_ONCE, thread_name_prefix="checksum") as pool:
        return dict(zip(names, pool.map(_checksum, (folder / name for name in names)), strict=True))


def changed_files(folder: Path, checksums: Mapping[str, str]) -> list[str]:
    """The names of the files in `folder` that are missing, or no longer have these checksums."""

    def has_changed(name: str) -> bool:
        try:
            return _checksum(folder / name) != checksums[name]
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EISDIR, errno.EIO):  # A missing permission is not damage.
                raise
            return True

    with ThreadPoolExecutor(_FILES_AT_ONCE, thread_name_prefix="checksum") as pool:
        return [name for name, changed in zip(checksums, pool.map(has_changed, checksums), strict=True) if changed]


def checked_json(fields: dict[str, Any]) -> str:
    """`fields` as JSON, with a last key "checksum" that covers the others. One of them is "format_version"."""
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(fields).encode())
    return json.dumps(fields | {"checksum": checksum}, indent=1)


def read_checked_json(file: Path, version: int, unchecked_versions: tuple[int, ...] = ()) -> dict[str, Any]:
    """The fields that `checked_json` wrote, without the version and the checksum.

    Raises ValueError if any byte of the file has changed, and UserError if its format is newer than `version`.
    Files of the `unchecked_versions` were written before they had a checksum.
    """
    text = file.read_bytes().decode()
    fields = json.loads(text)
    if not isinstance(fields, dict) or not isinstance(found := fields.get("format_version"), int):
        raise ValueError("it has no format version")
    checksum = fields.pop("checksum", None)
    as_known = (json.loads(checked_json(fields | {"format_version": known})) for known in range(1, version + 1))
    # If the checksum fits once a known version is put back, then it is the version's digit that was damaged.
    if found > version and all(checksum != each["checksum"] for each in as_known):
        check_format_version(found, version, file)
    if text != checked_json(fields) and not (found in unchecked_versions and checksum is None):
        raise ValueError("it does not match its checksum")
    del fields["format_version"]
    return fields


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()

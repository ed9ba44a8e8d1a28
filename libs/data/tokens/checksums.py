"""Checksums of a token file's ids, which can be checked a block at a time.

The ids are divided into blocks of 8 KiB, and each block has a CRC-32. The table of these is stored beside the token
file, as .NAME.checksums, so that training can check just the blocks that it reads. A digest of the table is in the
token file's header, so the whole file can be verified even if the table was not copied with it.
"""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from zlib_ng.zlib_ng import crc32  # The same values as zlib's, several times faster.

BLOCK_BYTES = 2**13
DIGEST_CHARS = 16


def table_path(token_file: Path) -> Path:
    """The table's file. It has the table's digest in hex, then one little-endian uint32 per block."""
    return token_file.with_name(f".{token_file.name}.checksums")


def block_checksums(data: bytes) -> bytes:
    """The table entries for `data`, which starts at a block's start."""
    view = memoryview(data)
    values = [crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]
    return struct.pack(f"<{len(values)}I", *values)


def read_chunks(path: Path, offset: int) -> Iterator[bytes]:
    """The file from `offset` on, in chunks that are whole numbers of blocks."""
    with path.open("rb") as file:
        file.seek(offset)
        while chunk := file.read(128 * BLOCK_BYTES):
            yield chunk


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:DIGEST_CHARS]


def digest_of_json(value: object) -> str:
    return digest_of([json.dumps(value, sort_keys=True).encode()])


def write_table(token_file: Path, offset: int) -> str:
    """Writes the table for the ids that start at `offset`, and returns its digest, the header's "checksum"."""
    with open(table_path(token_file), "wb") as table:
        table.seek(DIGEST_CHARS)
        table.writelines(map(block_checksums, read_chunks(token_file, offset)))
        table.flush()
        checksum = digest_of(read_chunks(table_path(token_file), DIGEST_CHARS))
        table.seek(0)
        table.write(checksum.encode())
    return checksum

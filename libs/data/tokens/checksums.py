"""Checksums of a token file's ids, which can be checked a block at a time.

The ids are divided into blocks of 8 KiB, and each block has a CRC-32. The table of these is stored beside the token
file, as .NAME.checksums, so that training can check just the blocks that it reads. A digest of the table is in the
token file's header, so the whole file can be verified even if the table was not copied with it.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

BLOCK_BYTES = 2**13
_DIGEST_CHARS = 16
_CHUNK_BYTES = 128 * BLOCK_BYTES


def table_path(token_file: Path) -> Path:
    """The table's file. It has the table's digest in hex, then one little-endian uint32 per block."""
    return token_file.with_name(f".{token_file.name}.checksums")


def block_checksums(data: bytes | memoryview) -> bytes:
    """The table entries for `data`, which starts at a block's start."""
    view = memoryview(data)
    values = [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]
    return struct.pack(f"<{len(values)}I", *values)


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """The rest of an open file, in chunks that are whole numbers of blocks."""
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def digest_of_ids(token_file: Path, offset: int) -> str:
    """Reads every id, and returns the value that the header's "checksum" should have."""
    digest = hashlib.sha256()
    with open(token_file, "rb") as file:
        file.seek(offset)
        for chunk in read_chunks(file):
            digest.update(block_checksums(chunk))
    return digest.hexdigest()[:_DIGEST_CHARS]


def digest_of_table(token_file: Path) -> str:
    """The same value, computed from the stored table rather than from the ids."""
    with open(table_path(token_file), "rb") as table:
        table.seek(_DIGEST_CHARS)
        return hashlib.file_digest(table, "sha256").hexdigest()[:_DIGEST_CHARS]


def has_table(token_file: Path, checksum: str) -> bool:
    """Whether the table is there, and belongs to the file with this header checksum rather than to an earlier one."""
    try:
        with open(table_path(token_file), "rb") as table:
            return table.read(_DIGEST_CHARS) == checksum.encode()
    except OSError:
        return False


def stored_checksums(table: IO[bytes], first_block: int, blocks: int) -> bytes:
    table.seek(_DIGEST_CHARS + 4 * first_block)
    return table.read(4 * blocks)


class TableWriter:
    """Writes the table to an open file while the ids are being written, so that they need not be read again."""

    def __init__(self, table: IO[bytes]) -> None:
        self._table, self._unfinished_block = table, b""
        table.write(bytes(_DIGEST_CHARS))

    def add(self, data: bytes) -> None:
        missing = -len(self._unfinished_block) % BLOCK_BYTES
        self._unfinished_block += data[:missing]
        if len(data) >= missing:
            rest = memoryview(data)[missing:]
            whole = len(rest) - len(rest) % BLOCK_BYTES
            self._table.write(block_checksums(self._unfinished_block) + block_checksums(rest[:whole]))
            self._unfinished_block = bytes(rest[whole:])


def finish_table(token_file: Path, offset: int) -> str:
    """Completes the table once the token file has its final length, and returns the header's "checksum".

    The file may have been truncated since the table was written, so its last, partial block is read again.
    """
    whole_blocks = (token_file.stat().st_size - offset) // BLOCK_BYTES
    with open(token_file, "rb") as file, open(table_path(token_file), "r+b") as table:
        file.seek(offset + whole_blocks * BLOCK_BYTES)
        table.truncate(table.seek(_DIGEST_CHARS + 4 * whole_blocks))
        table.write(block_checksums(file.read()))
        table.flush()
        checksum = digest_of_table(token_file)
        table.seek(0)
        table.write(checksum.encode())
    return checksum

"""Reads token files: Ladle's own format, headerless uint16, llm.c's shards and .npy.

Only the bytes of each batch are read. With a long-lived memory map, every page that had been read would count as this
process's memory, which on a large file grows until a job scheduler kills the job.
"""

import copy
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from libs.data.files.cache import cache_dir
from libs.data.files.opening import FORM_OF_SUFFIX, file_form, read_head, read_spans, reading
from libs.data.files.remote import for_each
from libs.data.tokens.checksums import BLOCK_BYTES, DIGEST_CHARS, block_checksums, digest_of, read_chunks, table_path
from libs.errors import UserError, check_format_version, printable

FORMAT_VERSION = 1
HEADER_BYTES = 1024

_MAGIC = b"LADLETOK"
_NPY_MAGIC = b"\x93NUMPY"
_LLMC = {(20240520).to_bytes(4, "little"): (1, "<u2"), (20240801).to_bytes(4, "little"): (7, "<u4")}
"""llm.c's magic numbers for GPT-2's and Llama 3's tokens, each with its format version and dtype."""
_VERIFIED_AT_START_BYTES = 2**26
_SAMPLES, _SAMPLE_TOKENS = 256, 4096


def is_token_file(path: Path) -> bool:
    """Whether the file holds token ids. Its header decides, then its suffix, and then whether its content is binary."""
    with reading(path), path.open("rb") as file:
        start = file.read(16)
    suffix = path.suffix.lower()
    if start.startswith((_MAGIC, _NPY_MAGIC, *_LLMC)) or suffix in (".bin", ".npy"):
        return True
    if suffix in (".txt", ".md", *FORM_OF_SUFFIX) or not read_head(path).startswith(start):  # Or it is compressed.
        return False
    # Small ids have zero high bytes, and so look like UTF-16. Real UTF-16 text starts with a byte-order mark.
    unmarked_wide = b"\0" in start[:8] and json.detect_encoding(start) not in ("utf-16", "utf-32")
    return (form := file_form(path)) == "binary" or (form == "text" and unmarked_wide)


def pack_header(**fields: Any) -> bytes:
    """Ladle's header: the magic bytes, then JSON padded with spaces, so that `head -c 1024` shows it.

    A header that has the ids' "checksum" also gets a "header_crc32" of its other fields.
    """
    fields = {"version": FORMAT_VERSION, **fields}
    fields.pop("header_crc32", None)
    if "checksum" in fields:
        fields["header_crc32"] = zlib.crc32(json.dumps(fields).encode())
    text = _MAGIC + json.dumps(fields).encode()
    if len(text) >= HEADER_BYTES:
        raise ValueError("the header is too long")
    return text.ljust(HEADER_BYTES - 1) + b"\n"


@dataclass(frozen=True)
class TokenFile:
    """A token file's layout. The file itself is opened again for each read."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    """Bytes before the first token."""
    tokens: int
    header: dict[str, Any] = field(default_factory=dict)
    """Empty unless Ladle wrote the file."""

    @classmethod
    def open(cls, path: Path) -> "TokenFile":
        try:
            with reading(path), path.open("rb") as stream:
                size = path.stat().st_size
                file = cls._describe(path, stream, size)
        except (ValueError, KeyError, TypeError, SyntaxError) as error:
            raise UserError(f"{path}: its header is damaged ({printable(str(error))}). {_remedy(path)}") from None
        if file.size != size:
            held = max(size - file.offset, 0) // file.dtype.itemsize
            raise UserError(
                f"{path}: its header says {file.tokens:,} tokens, but it holds {held:,}. "
                f"It was cut short or not finished. {_remedy(path)}"
            )
        if not file.tokens:
            raise UserError(f"{path}: has no tokens.")
        return file

    @classmethod
    def _describe(cls, path: Path, stream: IO[bytes], size: int) -> "TokenFile":
        head = stream.read(HEADER_BYTES)
        if head.startswith(_MAGIC):
            header = json.loads(head[len(_MAGIC) :])
            check_format_version(header["version"], FORMAT_VERSION, path)
            if header.keys() & {"checksum", "header_crc32"} and pack_header(**header) != head:
                raise ValueError("it does not match its checksum")
            if "tokens" not in header:
                raise UserError(f"{path}: was left by a preparation that did not finish. Prepare it again.")
            dtype = {"uint16": "<u2", "uint32": "<u4"}[header["dtype"]]
            return cls(path, np.dtype(dtype), HEADER_BYTES, int(header["tokens"]), header)
        if head.startswith(b'{"version": ', len(_MAGIC)):  # Or the header would be read as headerless ids.
            raise ValueError(f"it does not start with {_MAGIC.decode()}")
        if head.startswith(_NPY_MAGIC):
            stream.seek(0)
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, by_column, kind = read_header(stream)
            if kind.kind not in "iu" or (by_column and len(shape) > 1):
                raise UserError(f"{path}: holds {kind}, and token ids must be integers in row order.")
            return cls(path, kind, stream.tell(), math.prod(shape))
        if head[:4] in _LLMC:
            known, dtype = _LLMC[head[:4]]
            version, tokens = np.frombuffer(head, "<u4", count=3)[1:].tolist()
            if version != known:
                raise UserError(f"{path}: is an llm.c shard of version {version}, and only {known} is known.")
            return cls(path, np.dtype(dtype), HEADER_BYTES, tokens)
        if head.startswith((b"PK\x03\x04", b"\x1f\x8b\x08", b"version https://git-lfs")):
            raise UserError(f"{path}: is an archive, a torch.save file or a Git LFS pointer, not raw token ids.")
        if size % 2:
            raise UserError(
                f"{path}: has an odd number of bytes ({size:,}), so it is not uint16 token ids. "
                "It may be cut short, or be text with a token file's name."
            )
        return cls(path, np.dtype("<u2"), 0, size // 2)

    @property
    def size(self) -> int:
        return self.offset + self.tokens * self.dtype.itemsize

    def verify(self) -> None:
        """Reads the whole file, and raises a UserError if its ids do not match the header's checksum, if it has one."""
        if "checksum" not in self.header:
            return
        with reading(self.path):
            found = digest_of(map(block_checksums, read_chunks(self.path, self.offset)))
        if found != self.header["checksum"]:
            raise UserError(f"{self.path}: is damaged: its ids do not match their checksum. {_remedy(self.path)}")

    @cached_property
    def _table(self) -> Path:
        return table_path(self.path)

    @cached_property
    def has_block_checksums(self) -> bool:
        """Whether the table of block checksums is there, and belongs to this file rather than to an earlier one."""
        with suppress(OSError, KeyError):
            checksum = self.header["checksum"].encode()
            with self._table.open("rb") as table:
                return table.read(DIGEST_CHARS) == checksum
        return False

    def verify_block_checksums(self) -> None:
        """Raises a UserError if the table of block checksums is itself damaged."""
        table = self._table
        if self.has_block_checksums and digest_of(read_chunks(table, DIGEST_CHARS)) != self.header["checksum"]:
            raise UserError(
                f"{table}: is damaged. Copy it again, or delete it to read "
                f"{self.path.name} without checking each block."
            )

    def read(self, spans: Sequence[tuple[int, int]], vocab_size: int | None = None) -> list[NDArray[np.int64]]:
        """The ids in each (start, stop) span. Damaged blocks and ids that are not below `vocab_size` are refused."""
        with reading(self.path):
            if self.path.stat().st_size != self.size:
                raise UserError(f"{self.path}: changed while it was being read. Put the file back as it was.")
        width = self.dtype.itemsize
        unit = BLOCK_BYTES // width if self.has_block_checksums else 1
        whole = [(start - start % unit, stop + -stop % unit) for start, stop in spans]
        in_bytes = [(self.offset + start * width, self.offset + stop * width) for start, stop in whole]
        blocks = read_spans(self.path, in_bytes)
        if self.has_block_checksums:
            self._check_blocks(blocks, whole, unit)
        parts = []
        for data, (start, stop) in zip(blocks, spans, strict=True):
            ids = np.frombuffer(data, self.dtype)[start % unit :][: stop - start].astype(np.int64)
            parts.append(ids)
            # Viewed as unsigned, a negative id is too large as well.
            if vocab_size is not None and (wrong := ids.view(np.uint64) >= vocab_size).any():
                at = int(wrong.argmax())
                raise UserError(
                    f"{self.path}: token {start + at:,} has id {ids[at]}, outside the vocabulary size of "
                    f"{vocab_size}. Give the --vocab_size or --tokenizer that the file was made with."
                )
        return parts

    def _check_blocks(self, blocks: list[bytes], spans: list[tuple[int, int]], block_tokens: int) -> None:
        entries = [
            (DIGEST_CHARS + 4 * start // block_tokens, DIGEST_CHARS + 4 * stop // block_tokens) for start, stop in spans
        ]
        for data, expected, (start, stop) in zip(blocks, read_spans(self._table, entries), spans, strict=True):
            if block_checksums(data) != expected:
                self.verify_block_checksums()
                raise UserError(
                    f"{self.path}: is damaged: the ids between tokens {start:,} and {min(stop, self.tokens):,} do "
                    f"not match their checksum. {_remedy(self.path)}"
                )

    def sample(self, count: int, vocab_size: int) -> bytes:
        """What identifies the file: its length, its digest, and the ids of `count` evenly spread spans."""
        if self.tokens <= count * _SAMPLE_TOKENS:
            spans = [(0, self.tokens)]
        else:
            starts = [(self.tokens - _SAMPLE_TOKENS) * index // (count - 1) for index in range(count)]
            spans = [(start, start + _SAMPLE_TOKENS) for start in starts]
        if not self.offset:
            (ids,) = self.read([(0, min(self.tokens, _SAMPLE_TOKENS))])
            if len(ids) >= 64 and ids[1::2].max() <= 3 and len(np.unique(ids[::2])) > 16:
                raise UserError(
                    f"{self.path}: every second uint16 is near zero, so it seems to hold wider ids, and a file "
                    "with no header is read as uint16. Save it with numpy.save, which records the type."
                )
        sampled = np.concatenate(self.read(spans, vocab_size), dtype="<i8")
        return f"{self.tokens} {self.header.get('digest')}".encode() + sampled.tobytes()


class TokenStream:
    """The tokens of several files (shards) as one sequence, or a part of that sequence. A window may cross files.

    Creating a stream verifies its files in full if they are small. Otherwise, blocks are verified as they are read.
    """

    def __init__(self, name: str, files: Sequence[TokenFile], vocab_size: int) -> None:
        self.name, self.files, self.vocab_size = name, files, vocab_size
        self._ends = np.cumsum([file.tokens for file in files])
        self.start, self.stop = 0, int(self._ends[-1])
        if sum(file.size for file in files) <= _VERIFIED_AT_START_BYTES:
            for file in files:
                file.verify()
        paths, count = [file.path for file in files], max(_SAMPLES // len(files), 4)
        self.digest = digest_of(for_each(lambda file: file.sample(count, vocab_size), files, paths))
        """Of all the files, also in a part of the stream."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def fingerprint(self) -> str:
        """Depends on the tokens alone, so moving or renaming the files does not change it."""
        return f"{self.digest}:{self.start}:{self.stop}"

    def split(self, at: int) -> tuple["TokenStream", "TokenStream"]:
        """The first `at` tokens, and the rest."""
        head, tail = copy.copy(self), copy.copy(self)
        head.stop = tail.start = self.start + at
        return head, tail

    def read(self, starts: Sequence[int], lengths: Sequence[int]) -> list[NDArray[np.int64]]:
        """The ids of the windows that begin at `starts`."""
        windows = [np.empty(length, np.int64) for length in lengths]
        spans, places = defaultdict(list), defaultdict(list)  # For each shard: what to read, and where it goes.
        for window, start in zip(windows, starts, strict=True):
            done = 0
            while done < len(window):
                position = self.start + start + done
                shard = int(np.searchsorted(self._ends, position, side="right"))
                left = int(self._ends[shard]) - position
                first, count = self.files[shard].tokens - left, min(left, len(window) - done)
                spans[shard].append((first, first + count))
                places[shard].append(window[done : done + count])
                done += count

        def fill(shard: int) -> None:
            for place, ids in zip(places[shard], self.files[shard].read(spans[shard], self.vocab_size), strict=True):
                place[:] = ids

        for_each(fill, list(spans), [self.files[0].path])
        return windows


def _remedy(path: Path) -> str:
    if Path(path).is_relative_to(cache_dir() / "tokens"):
        return f"It is in the cache: delete the folder {path.parent}, and it will be made again."
    return "Copy or prepare it again."

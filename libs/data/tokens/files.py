"""Token files: Ladle's own, headerless uint16, llm.c's shards and .npy, all read through a memory map.

A file is mapped for one batch and then let go. The pages that a long-lived map had touched would count as
this process's memory, which on a large file grows until a job scheduler kills it.
"""

import copy
import hashlib
import json
import mmap
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from libs.data.files.file_types import CONTROL_CHARACTERS, is_compressed
from libs.data.files.records import FORM_OF_SUFFIX, file_form
from libs.data.files.text_files import open_text
from libs.errors import UserError, check_format_version

FORMAT_VERSION = 1
HEADER_BYTES = 1024

_MAGIC = b"LADLETOK"
_NPY_MAGIC = b"\x93NUMPY"
_LLMC = {(20240520).to_bytes(4, "little"): (1, "<u2"), (20240801).to_bytes(4, "little"): (7, "<u4")}
"""llm.c's magic numbers, for GPT-2's and Llama 3's tokens, with each one's version and type."""
_SAMPLES, _SAMPLE_TOKENS = 256, 4096


def is_token_file(path: Path) -> bool:
    """Whether it holds ids rather than text: by its header, else by its name, else by not looking like text."""
    try:
        with open(path, "rb") as file:
            start = file.read(16)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    suffix = path.suffix.lower()
    if start.startswith((_MAGIC, _NPY_MAGIC, *_LLMC)) or suffix in (".bin", ".npy"):
        return True
    if suffix in (".txt", ".md", *FORM_OF_SUFFIX) or is_compressed(start):
        return False
    if (form := file_form(path)) != "text":
        return form == "binary"
    with open_text(path) as text:
        head = text.read(4096)
    # Small ids, with their zero high bytes, pass for UTF-16. Real UTF-16 starts with a byte-order mark.
    unmarked_wide = b"\0" in start[:8] and not start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return unmarked_wide or len(CONTROL_CHARACTERS.findall(head)) > len(head) // 100


def pack_header(**fields: Any) -> bytes:
    """Ladle's header: the magic, then JSON that `head -c 1024` shows, padded with spaces."""
    text = _MAGIC + json.dumps({"version": FORMAT_VERSION, **fields}).encode()
    assert len(text) < HEADER_BYTES
    return text.ljust(HEADER_BYTES - 1) + b"\n"


def unpack_header(data: bytes) -> dict[str, Any]:
    return json.loads(data[len(_MAGIC) :])


@dataclass(frozen=True)
class TokenFile:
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
            with open(path, "rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                file = cls._describe(path, stream, size)
        except OSError as error:
            raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, SyntaxError) as error:
            raise UserError(f"{path}: its header is damaged ({error}). Copy or prepare it again.") from None
        if file.size != size:
            held = max(size - file.offset, 0) // file.dtype.itemsize
            raise UserError(
                f"{path}: its header says {file.tokens:,} tokens, but it holds {held:,}. "
                "It was cut short or not finished: copy or prepare it again."
            )
        if not file.tokens:
            raise UserError(f"{path}: has no tokens.")
        return file

    @classmethod
    def _describe(cls, path: Path, stream: IO[bytes], size: int) -> "TokenFile":
        head = stream.read(HEADER_BYTES)
        if head.startswith(_MAGIC):
            header = unpack_header(head)
            check_format_version(header["version"], FORMAT_VERSION, path)
            if "tokens" not in header:
                raise UserError(f"{path}: was left by a preparation that did not finish. Prepare it again.")
            dtype = {"uint16": "<u2", "uint32": "<u4"}[header["dtype"]]
            return cls(path, np.dtype(dtype), HEADER_BYTES, int(header["tokens"]), header)
        if head.startswith(_NPY_MAGIC):
            array = np.load(path, mmap_mode="r", allow_pickle=False)
            if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
                raise UserError(f"{path}: holds {array.dtype}, and token ids must be integers in row order.")
            return cls(path, array.dtype, array.offset, array.size)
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

    def read(self, spans: Sequence[tuple[int, int]], vocab_size: int | None = None) -> list[NDArray[np.int64]]:
        """The ids from each start to before its stop. Any id that is not below `vocab_size` is refused."""
        try:
            with open(self.path, "rb") as file:
                if os.fstat(file.fileno()).st_size != self.size:
                    raise UserError(f"{self.path}: changed while it was being read. Put the file back as it was.")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
                    mapping.madvise(mmap.MADV_RANDOM)  # Or each window costs the disk a long read-ahead.
                    tokens = np.frombuffer(mapping, self.dtype, self.tokens, self.offset)
                    parts = [tokens[start:stop].astype(np.int64) for start, stop in spans]
                    del tokens  # A map cannot close while an array points into it.
        except OSError as error:
            raise UserError(f"{self.path}: cannot be read: {error.strerror}.") from None
        for (start, _), ids in zip(spans, parts, strict=True):
            # Seen as unsigned, a negative id is too large as well.
            if vocab_size is not None and (wrong := ids.view(np.uint64) >= vocab_size).any():
                at = int(wrong.argmax())
                raise UserError(
                    f"{self.path}: token {start + at:,} has id {ids[at]}, outside the vocabulary size of "
                    f"{vocab_size}. Give the --vocab_size or --tokenizer that the file was made with."
                )
        return parts

    def sample(self, count: int, vocab_size: int | None) -> NDArray[np.int64]:
        """`count` evenly spread stretches, from the first token to the last; all of a small file."""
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
        return np.concatenate(self.read(spans, vocab_size))


class TokenStream:
    """Shards end to end, or a stretch of them. How tokens are cut into shards does not change a window."""

    def __init__(self, name: str, files: Sequence[TokenFile], vocab_size: int) -> None:
        self.name, self.files, self.vocab_size = name, files, vocab_size
        self._ends = np.cumsum([file.tokens for file in files])
        self.start, self.stop = 0, int(self._ends[-1])
        digest = hashlib.sha256()
        for file in files:
            digest.update(f"{file.tokens} {file.header.get('digest')}".encode())
            digest.update(file.sample(max(_SAMPLES // len(files), 4), vocab_size).astype("<i8").tobytes())
        self._digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def fingerprint(self) -> str:
        """Of the tokens, so it is the same wherever the files lie."""
        return f"{self._digest}:{self.start}:{self.stop}"

    def split(self, at: int) -> tuple["TokenStream", "TokenStream"]:
        """The first `at` tokens, and the rest."""
        head, tail = copy.copy(self), copy.copy(self)
        head.stop = tail.start = self.start + at
        return head, tail

    def read(self, starts: Sequence[int], length: int) -> NDArray[np.int64]:
        """[len(starts), length] ids, each checked against the vocabulary."""
        spans, places = defaultdict(list), defaultdict(list)
        for row, start in enumerate(starts):
            done = 0
            while done < length:
                position = self.start + start + done
                shard = int(np.searchsorted(self._ends, position, side="right"))
                left = int(self._ends[shard]) - position
                first, count = self.files[shard].tokens - left, min(left, length - done)
                spans[shard].append((first, first + count))
                places[shard].append((row, slice(done, done + count)))
                done += count
        windows = np.empty((len(starts), length), np.int64)
        for shard in spans:
            parts = self.files[shard].read(spans[shard], self.vocab_size)
            for place, ids in zip(places[shard], parts, strict=True):
                windows[place] = ids
        return windows

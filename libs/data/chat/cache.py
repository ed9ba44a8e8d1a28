"""Chat records, tokenized once on all cores into flat files that are then memory-mapped.

    tokens.bin     uint32 [tokens]        the id, with the top bit set where it is trained
    branches.bin   int64  [branches, 2]   length, and position of the first trained token
    examples.bin   int64  [examples, 2]   number of branches, and a digest of the label
    report.json    version, sizes, a digest of the tokens, and what was skipped or odd

Nothing here depends on the row length, the seed or the split, so changing those tokenizes nothing.
"""

import hashlib
import inspect
import json
import logging
import pickle
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from libs.data.builtin import builtin_task
from libs.data.chat import encoding as chat_encoding
from libs.data.chat import schemas as chat_schemas
from libs.data.chat import template as chat_template
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.schemas import RecordError, parse_record
from libs.data.files.cache import cache_entry
from libs.data.files.records import BadRecords, Record, file_form, file_records
from libs.data.files.sources import stamp_files
from libs.data.files.text_files import read_json
from libs.data.files.workers import map_in_order
from libs.errors import UserError, check_format_version

logger = logging.getLogger(__name__)

Converter = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a record into one of a known schema, or raises RecordError. Its pickle is part of the cache's key."""

TRAINED_BIT = np.uint32(1 << 31)
ALL_MASKED = "have every assistant turn masked, and were left out"

_VERSION = 1
_DTYPES = {"tokens": "<u4", "branches": "<i8", "examples": "<i8"}
_CHUNK_RECORDS, _CHUNK_CHARS = 256, 2**19
_PROGRESS_SECONDS = 15


class TokenizedChats:
    """One source's cache entry."""

    def __init__(self, folder: Path) -> None:
        self.report = read_json(folder / "report.json")
        check_format_version(self.report["version"], _VERSION, folder)
        self._tokens, branches, examples = (self._open(folder, name) for name in _DTYPES)
        self.branch_lengths, self.first_trained = branches.reshape(-1, 2).T
        branch_counts, self.labels = examples.reshape(-1, 2).T
        self._token_starts = np.concatenate([[0], np.cumsum(self.branch_lengths)])
        self.branch_starts = np.concatenate([[0], np.cumsum(branch_counts)])

    def __len__(self) -> int:
        return len(self.labels)

    def branches(self, index: int, seq_len: int) -> list[np.ndarray]:
        """An example's branches, cut to `seq_len`, without those that then train nothing."""
        return [
            self._tokens[self._token_starts[branch] : self._token_starts[branch + 1]][:seq_len]
            for branch in range(self.branch_starts[index], self.branch_starts[index + 1])
            if self.first_trained[branch] < seq_len
        ]

    def per_example(self, reduce: np.ufunc, branch_values: np.ndarray) -> np.ndarray:
        return reduce.reduceat(branch_values, self.branch_starts[:-1])

    def _open(self, folder: Path, name: str) -> np.ndarray:
        path, size = folder / f"{name}.bin", self.report["bytes"][name]
        if not path.is_file() or path.stat().st_size != size:
            raise UserError(f"{folder}: this cache entry is damaged. Delete the folder, and run again.")
        return np.asarray(np.memmap(path, _DTYPES[name], "r")) if size else np.zeros(0, _DTYPES[name])


@dataclass
class _Encoded:
    """What a worker makes of a chunk of records."""

    arrays: dict[str, bytes] = field(default_factory=dict)
    faults: list[tuple[str, str]] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    columns_seen: set[str] = field(default_factory=set)
    added_ids: set[int] = field(default_factory=set)
    conversations: int = 0


@dataclass(frozen=True)
class ChatTokenizer:
    """All that decides a record's tokens."""

    encoder: ChatEncoder
    columns: Mapping[str, str]
    convert: Converter | None
    skip_bad_records: bool

    def tokenize(self, files: Sequence[Path] | None) -> TokenizedChats:
        """The entry for `files`, or for the built-in task, made now if there is none."""
        builtin = builtin_task() if files is None else []
        key = [_VERSION, builtin, stamp_files(files or []), self._key()]

        def build(folder: Path) -> None:
            bad = BadRecords(self.skip_bad_records)
            records = (Record(data, "built-in task", line) for line, data in enumerate(builtin, 1))
            self._write(folder, records if files is None else _read(files, bad), bad)

        return TokenizedChats(cache_entry("chats", key, build))

    def _key(self) -> list[Any]:
        template = self.encoder.template
        tokenizer = template.tokenizer
        # The code is in the key too, so that an edit to it, or to a recipe's converter, takes effect.
        modules = (chat_schemas, chat_template, chat_encoding, sys.modules[__name__])
        code = [inspect.getsource(module) for module in modules]
        if module := self.convert and inspect.getmodule(getattr(self.convert, "func", self.convert)):
            with suppress(OSError, TypeError):  # Typed at a prompt.
                code.append(inspect.getsource(module))
        state = (type(self.convert).__name__, vars(self.convert)) if is_dataclass(self.convert) else self.convert
        return [
            code,
            hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest(),
            hashlib.sha256(pickle.dumps(state)).hexdigest(),
            {name: str(token) for name, token in tokenizer.special_tokens_map.items() if name != "pad_token"},
            [tokenizer.chat_template, template.kwargs, self.encoder.last_turn_only],
            [dict(self.columns), self.skip_bad_records],
        ]

    def _write(self, folder: Path, records: Iterable[Record], bad: BadRecords) -> None:
        digests = {name: hashlib.sha256() for name in _DTYPES}
        notes: Counter[str] = Counter()
        first_noted: dict[str, str] = {}
        columns_seen: set[str] = set()
        added_ids: set[int] = set()
        conversations, reported = 0, time.monotonic()
        with ExitStack() as stack:
            files = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in _DTYPES}
            for chunk in map_in_order(self._encode, _chunks(records), processes=True):
                for where, cause in chunk.faults:
                    bad.reject(where, cause)
                for where, note in chunk.notes:
                    notes[note] += 1
                    first_noted.setdefault(note, where)
                for name, data in chunk.arrays.items():
                    files[name].write(data)
                    digests[name].update(data)
                columns_seen |= chunk.columns_seen
                added_ids |= chunk.added_ids
                conversations += chunk.conversations
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    reported = time.monotonic()
                    logger.info("Tokenized %s examples.", f"{files['examples'].tell() // 16:,}")
            sizes = {name: file.tell() for name, file in files.items()}
        report = {
            "version": _VERSION,
            "bytes": sizes,
            "digest": "".join(digest.hexdigest()[:16] for digest in digests.values()),
            "conversations": conversations,
            "columns_seen": sorted(columns_seen),
            "added_ids": sorted(added_ids),
            "bad_count": bad.count,
            "bad_examples": bad.examples,
            "notes": {note: [count, first_noted[note]] for note, count in notes.items()},
        }
        (folder / "report.json").write_text(json.dumps(report, indent=1))

    def _encode(self, records: list[Record]) -> _Encoded:
        result = _Encoded()
        tokens, branches, examples = [np.zeros(0, np.uint32)], [], []
        for record in records:
            try:
                data = self.convert(record.data) if self.convert else record.data
                example = parse_record(data, self.columns)
                encoded = self.encoder.encode(example)
            except RecordError as error:
                result.faults.append((record.where, str(error)))
                continue
            except UserError as error:
                raise UserError(f"{record.where}: {error}") from None
            result.columns_seen |= {key.strip().lower() for key in data} & {*self.columns.values()}
            notes = self.encoder.oddities(example) if encoded else [ALL_MASKED]
            result.notes += [(record.where, note) for note in notes]
            if not encoded:
                continue
            result.conversations += not isinstance(example, str)
            label = str(data.get("label", "")) if self.convert else ""
            examples.append((len(encoded), zlib.crc32(label.encode())))
            for ids, trained, _ in encoded:
                tokens.append(ids.astype(np.uint32) | trained * TRAINED_BIT)
                branches.append((len(ids), int(trained.argmax())))
        arrays: dict[str, Any] = {
            "tokens": np.concatenate(tokens),
            "branches": branches,
            "examples": examples,
        }
        distinct = np.unique(arrays["tokens"] & ~TRAINED_BIT).tolist()
        result.added_ids = set(distinct) & self.encoder.template.added_ids
        result.arrays = {name: np.asarray(arrays[name], dtype).tobytes() for name, dtype in _DTYPES.items()}
        return result


def _read(files: Sequence[Path], bad: BadRecords) -> Iterator[Record]:
    for path in files:
        is_parquet = file_form(path) == "parquet"
        for record in file_records(path, bad):
            yield record._replace(data=_without_filler(record.data)) if is_parquet else record


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Bounded by size too, so that memory stays flat when each record is a book."""
    chunk: list[Record] = []
    chars = 0
    for record in records:
        chunk.append(record)
        chars += len(repr(record.data))
        if len(chunk) == _CHUNK_RECORDS or chars >= _CHUNK_CHARS:
            yield chunk
            chunk, chars = [], 0
    if chunk:
        yield chunk


def _without_filler(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls: a call would get others' arguments."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_filler(item) for item in value] if isinstance(value, list) else value

"""The cache of tokenized chat records: flat files that are written once, on all cores, and then memory-mapped.

    tokens.bin     uint32 [tokens]        the id, with the top bit set if the token is trained
    branches.bin   int64  [branches, 2]   length, and position of the first trained token
    examples.bin   int64  [examples, 2]   number of branches, and a digest of the label
    details.bin    int64  [examples, 9]   see `Details`
    prompts.bin    bytes                  if asked for, each example's `Prompt` as JSON
    report.json    version, sizes, a digest of the tokens, and what was skipped, unused or odd

A branch is one token sequence. Most examples have one; see `Branch` for those that have more. The cache does not
depend on the seed, the split or (up to 32,768) `seq_len`, so changing those tokenizes nothing again.
"""

import hashlib
import inspect
import json
import logging
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from libs.data.builtin import builtin_pairs, builtin_prompts, builtin_task
from libs.data.chat.parsing.tools import without_arrow_nulls
from libs.data.chat.report import Finding, Place, Tally
from libs.data.chat.tokenizing import DTYPES, Details, Item, RecordTokenizer
from libs.data.files.cache import cache_entry
from libs.data.files.records import BadRecords, Record, file_form, file_records
from libs.data.files.sources import stamp_files
from libs.data.files.text_files import read_json
from libs.data.files.workers import map_in_order
from libs.errors import UserError, check_format_version

logger = logging.getLogger(__name__)

_VERSION = 1
_IN_FINGERPRINT = ("tokens", "branches", "examples")  # Stored runs compare this digest, so it must not change.
_CHUNK_RECORDS, _CHUNK_CHARS = 256, 2**19
_PROGRESS_SECONDS = 15
_BUILTIN: dict[str, Callable[[], list[Any]]] = {
    "answers": builtin_task,
    "pairs": builtin_pairs,
    "prompts": builtin_prompts,
}


class TokenizedChats:
    """One source's cache entry."""

    def __init__(self, folder: Path) -> None:
        self.report = read_json(folder / "report.json")
        check_format_version(self.report["version"], _VERSION, folder)
        self._tokens, branches, examples, details, self._prompts = (self._open(folder, name) for name in DTYPES)
        self.branch_lengths, self.first_trained = branches.reshape(-1, 2).T
        branch_counts, self.labels = examples.reshape(-1, 2).T
        self.details = Details(*details.reshape(-1, len(Details._fields)).T)
        """Each field is an array with a value for every example."""
        self.findings = [Finding(**row | {"first": Place(*row["first"])}) for row in self.report["findings"]]
        self._token_starts = np.concatenate([[0], np.cumsum(self.branch_lengths)])
        self.branch_starts = np.concatenate([[0], np.cumsum(branch_counts)])
        self._prompt_starts = np.concatenate([[0], np.cumsum(self.details.prompt_bytes)])

    def __len__(self) -> int:
        return len(self.labels)

    def branches(self, index: int, seq_len: int) -> list[np.ndarray]:
        """An example's branches, cut to `seq_len`. A branch with no trained token before the cut is left out."""
        return [
            self._tokens[self._token_starts[branch] : self._token_starts[branch + 1]][:seq_len]
            for branch in range(self.branch_starts[index], self.branch_starts[index + 1])
            if self.first_trained[branch] < seq_len
        ]

    def read_many(self, indices: np.ndarray, seq_len: int) -> tuple[list[np.ndarray], np.ndarray]:
        """What `branches` gives for each of `indices`, in one list, and how many of those branches each one has."""
        counts = self.branch_starts[indices + 1] - self.branch_starts[indices]
        owners = np.repeat(np.arange(len(indices)), counts)
        branches = ranges(self.branch_starts[indices], counts)
        kept = self.first_trained[branches] < seq_len
        starts = self._token_starts[branches[kept]]
        stops = starts + np.minimum(self.branch_lengths[branches[kept]], seq_len)
        tokens = [self._tokens[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        return tokens, np.bincount(owners[kept], minlength=len(indices))

    def chosen_branches(self, index: int, seq_len: int) -> int:
        """How many of a pair's `branches` are the chosen answer's."""
        first = self.branch_starts[index]
        return int((self.first_trained[first : first + self.details.chosen_branches[index]] < seq_len).sum())

    def prompt_fields(self, index: int) -> list[Any]:
        return json.loads(self._prompts[self._prompt_starts[index] : self._prompt_starts[index + 1]].tobytes())

    def per_example(self, reduce: np.ufunc, branch_values: np.ndarray) -> np.ndarray:
        return reduce.reduceat(branch_values, self.branch_starts[:-1])

    def place(self, index: int) -> Place:
        return Place(int(self.details.file[index]), int(self.details.line[index]))

    def _open(self, folder: Path, name: str) -> np.ndarray:
        path, size = folder / f"{name}.bin", self.report["bytes"][name]
        if not path.is_file() or path.stat().st_size != size:
            raise UserError(f"{folder}: this cache entry is damaged. Delete the folder, and run again.")
        return np.asarray(np.memmap(path, DTYPES[name], "r")) if size else np.zeros(0, DTYPES[name])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@dataclass
class _PlacedBadRecords(BadRecords):
    """Also finds the first bad record. The reader runs ahead of the tokenizer, so they do not arrive in order."""

    file_indices: dict[str, int] = field(default_factory=dict)
    first: tuple[Place, str] | None = None

    def reject(self, where: str, cause: str) -> None:
        super().reject(where, cause)
        name, _, line = where.rpartition(":")
        found = Place(self.file_indices.get(name, 0), int(line) if line.isdigit() else 0), cause.rstrip(".")
        self.first = min(found, self.first or found)


def tokenize(tokenizer: RecordTokenizer, files: Sequence[Path] | None, skip_bad_records: bool) -> TokenizedChats:
    """The cache entry for `files`, or for the built-in task if that is None. It is written now if it is missing."""
    builtin = _BUILTIN[tokenizer.kind]() if files is None else []
    key = [_VERSION, builtin, stamp_files(files or []), _key(tokenizer), skip_bad_records]

    def build(folder: Path) -> None:
        bad = _PlacedBadRecords(skip_bad_records, file_indices={str(path): at for at, path in enumerate(files or [])})
        items = (Item.of(Record(data, "built-in task", line), 0, False) for line, data in enumerate(builtin, 1))
        _write(folder, tokenizer, items if files is None else read_items(files, bad, tokenizer.columns.values()), bad)

    return TokenizedChats(cache_entry("chats", key, build))


def _key(tokenizer: RecordTokenizer) -> list[Any]:
    """Everything besides the files that decides a record's tokens, or what is reported about it."""
    template, convert = tokenizer.encoder.template, tokenizer.convert
    vocabulary = template.tokenizer
    code = [_library_digest()]
    if module := convert and inspect.getmodule(getattr(convert, "func", convert)):
        with suppress(OSError, TypeError):  # A function that was typed at a prompt has no source file.
            code.append(inspect.getsource(module))
    state = (type(convert).__name__, vars(convert)) if is_dataclass(convert) else convert
    return [
        code,
        hashlib.sha256(vocabulary.backend_tokenizer.to_str().encode()).hexdigest(),
        hashlib.sha256(pickle.dumps(state)).hexdigest(),
        {name: str(token) for name, token in vocabulary.special_tokens_map.items() if name != "pad_token"},
        [vocabulary.chat_template, template.kwargs, tokenizer.encoder.last_turn_only],
        [dict(tokenizer.columns), sorted(tokenizer.ignored), tokenizer.token_limit],
        [tokenizer.kind, tokenizer.plain_text, tokenizer.keeps_prompts, tokenizer.answer_turn],
    ]


@cache
def _library_digest() -> str:
    """A digest of all the code that reads, parses and renders records, so that any edit to it takes effect."""
    chat = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted([*chat.rglob("*.py"), *(chat.parent / "files").rglob("*.py"), chat.parent / "forest.py"]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _write(folder: Path, tokenizer: RecordTokenizer, items: Iterable[Item], bad: _PlacedBadRecords) -> None:
    # Rewards read the rest of a prompt's record, so there it decides the result as the tokens do.
    digests = {name: hashlib.sha256() for name in (*_IN_FINGERPRINT, *["prompts"] * (tokenizer.kind == "prompts"))}
    findings = Tally()
    columns_seen: set[str] = set()
    added_ids: set[int] = set()
    conversations, candidates, reported = 0, 0, time.monotonic()
    with ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in DTYPES}
        for chunk in map_in_order(tokenizer.encode_chunk, _chunks(items), processes=True):
            for where, cause in chunk.faults:
                bad.reject(where, cause)
            for finding in chunk.findings:
                findings.add(finding)
            chunk.arrays["details"][:, Details._fields.index("position")] += candidates
            for name, array in chunk.arrays.items():
                files[name].write(data := array.tobytes())
                if name in digests:
                    digests[name].update(data)
            columns_seen |= chunk.columns_seen
            added_ids |= chunk.added_ids
            conversations += chunk.conversations
            candidates += chunk.candidates
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("Tokenized %s examples.", f"{files['examples'].tell() // 16:,}")
        sizes = {name: file.tell() for name, file in files.items()}
    report = {
        "version": _VERSION,
        "bytes": sizes,
        "digest": "".join(digest.hexdigest()[:16] for digest in digests.values()),
        "conversations": conversations,
        "candidates": candidates,
        "columns_seen": sorted(columns_seen),
        "added_ids": sorted(added_ids),
        "bad_count": bad.count,
        "bad_examples": bad.examples,
        "first_bad": bad.first,
        "findings": [asdict(finding) for finding in findings],
    }
    (folder / "report.json").write_text(json.dumps(report, indent=1))


def read_items(files: Sequence[Path], bad: BadRecords, columns: Collection[str]) -> Iterator[Item]:
    """The records of `files`, in order. `columns` are the keys that the user has named, in lower case."""
    for index, path in enumerate(files):
        form = file_form(path)
        for record in file_records(path, bad, expected=columns):
            if form in ("parquet", "arrow"):  # They give each object the keys of all the others, as nulls.
                record = record._replace(data=without_arrow_nulls(record.data))
            yield Item.of(record, index, from_table=form in ("csv", "excel"))


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Chunks are limited in characters too, so that memory stays flat when each record is a book."""
    chunk: list[Item] = []
    chars = 0
    for item in items:
        chunk.append(item)
        chars += item.chars
        if len(chunk) == _CHUNK_RECORDS or chars >= _CHUNK_CHARS:
            yield chunk
            chunk, chars = [], 0
    if chunk:
        yield chunk

"""The cache of tokenized chat records: flat files that are written once, on all cores, and then memory-mapped.

    tokens.bin     uint32 [tokens]        the id, with the top bit set if the token is trained
    branches.bin   int64  [branches, 2]   length, and position of the first trained token
    examples.bin   int64  [examples, 2]   number of branches, and a digest of the class or the bits of the verdict
    details.bin    int64  [examples, 11]  see `Details`
    prompts.bin    bytes                  if asked for, each example's `Prompt` as JSON
    images.bin     int64  [uses, 2]       an example's `position`, and the key of an image in it. In tokens.bin, that
                                          image's tokens are the number of this row, with the second bit set
    images.json    each image's key, file and tokens; and the size and time of every file that was looked for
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
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from libs.data.builtin import blank_records, builtin_pairs, builtin_prompts, builtin_task
from libs.data.chat.conversation import Prompt
from libs.data.chat.items import Item, Skipped, read_items, with_numbers
from libs.data.chat.report import Finding, Tally
from libs.data.chat.tokenizing import DTYPES, IMAGE_BIT, TRAINED_BIT, Details, RecordTokenizer
from libs.data.files.cache import cache_entry
from libs.data.files.records import BadRecords, Record
from libs.data.files.sources import stamp_files
from libs.data.files.text_files import read_json
from libs.data.files.workers import chunked, map_in_order
from libs.data.images.files import Stamps, stamp
from libs.data.images.processor import Known
from libs.data.tokens.checksums import digest_of
from libs.errors import UserError, check_format_version

logger = logging.getLogger(__name__)

_VERSION = 1
_IN_FINGERPRINT = ("tokens", "branches", "examples")  # Stored runs compare this digest, so it must not change.
_CHUNK_RECORDS, _CHUNK_CHARS = 256, 2**19
_PROGRESS_SECONDS = 15
_BUILTIN_FILE = "built-in task"
_BUILTIN_TASKS: dict[str, Any] = {"answers": builtin_task, "prompts": builtin_prompts}


class TokenizedChats:
    """The cache entry for `files`, or for the built-in task if there are none. It is written now if it is missing."""

    def __init__(self, tokenizer: RecordTokenizer, files: Sequence[Path]) -> None:
        self.files = [str(file) for file in files] or [_BUILTIN_FILE]
        self.kind = tokenizer.options.kind
        folder, listed = _entry(tokenizer, files)
        if images := tokenizer.template.images:
            images.known.update({key: Known(Path(path), tokens) for key, path, tokens in listed})
        self.images = images if listed else None

        self.report = read_json(folder / "report.json")
        check_format_version(self.report["version"], _VERSION, folder)
        self.seen = defaultdict(set, {name: set(values) for name, values in self.report["seen"].items()})
        """As in `EncodedChunk`."""
        self._tokens, branches, examples, details, self._prompts, uses = (self._open(folder, name) for name in DTYPES)
        self.branch_lengths, self.first_trained = branches.reshape(-1, 2).T
        branch_counts, self.labels = examples.reshape(-1, 2).T
        self.details = Details(*details.reshape(-1, len(Details._fields)).T)
        """Each field is an array with a value for every example."""
        self.image_keys = uses[1::2]
        self.image_examples = np.searchsorted(self.details.position, uses[::2])
        """[uses] The example that has each of `image_keys`."""
        self.findings = [Finding(**row) for row in self.report["findings"]]
        self._token_starts = np.concatenate([[0], np.cumsum(self.branch_lengths)])
        self.branch_starts = np.concatenate([[0], np.cumsum(branch_counts)])
        self._prompt_starts = np.concatenate([[0], np.cumsum(self.details.prompt_bytes)])
        self.candidates: int = self.report["candidates"]
        self.split = np.zeros(0, int)
        """The first row of each document that was split. From here on, each of its rows is an example."""
        self._row_start: list[int] = []
        if (self.details.is_document & (self.details.length > tokenizer.options.seq_len)).any():
            self._split_documents(tokenizer.options.seq_len)
            vocabulary = tokenizer.template.tokenizer
            self._row_start = [token for token in vocabulary.encode("a")[:1] if token == vocabulary.bos_token_id]

    def __len__(self) -> int:
        return len(self.labels)

    def branches(self, index: int, seq_len: int) -> list[np.ndarray]:
        """An example's branches, cut to `seq_len`. A branch with no trained token before the cut is left out."""
        return [
            self._read(self._token_starts[branch], min(self.branch_lengths[branch], seq_len))
            for branch in range(self.branch_starts[index], self.branch_starts[index + 1])
            if self.first_trained[branch] < seq_len
        ]

    def read_many(self, indices: np.ndarray, seq_len: int) -> tuple[list[np.ndarray], np.ndarray]:
        """What `branches` gives for each of `indices`, in one list, and how many of those branches each one has."""
        counts = self.branch_starts[indices + 1] - self.branch_starts[indices]
        owners = np.repeat(np.arange(len(indices)), counts)
        branches = ranges(self.branch_starts[indices], counts)
        kept = self.first_trained[branches] < seq_len
        starts, lengths = self._token_starts[branches[kept]], np.minimum(self.branch_lengths[branches[kept]], seq_len)
        if self.images or len(self.split):
            tokens = list(map(self._read, starts.tolist(), lengths.tolist()))
        else:  # The same, without a call for each of a step's thousands of branches.
            tokens = [self._tokens[start:stop] for start, stop in np.stack([starts, starts + lengths], 1).tolist()]
        return tokens, np.bincount(owners[kept], minlength=len(indices))

    def chosen_branches(self, index: int, seq_len: int) -> int:
        """How many of a pair's `branches` are the chosen answer's."""
        first = self.branch_starts[index]
        return int((self.first_trained[first : first + self.details.chosen_branches[index]] < seq_len).sum())

    def prompt(self, index: int) -> Prompt:
        stored = self._prompts[self._prompt_starts[index] :][: self.details.prompt_bytes[index]]
        prompt = Prompt.parse(stored.tobytes(), self.where(index))
        return prompt._replace(record=with_numbers(prompt.record, self.seen["text_keys"]))

    def where(self, index: int) -> str:
        return f"{self.files[self.details.file[index]]}:{self.details.line[index]}"

    def _split_documents(self, seq_len: int) -> None:
        """Each row starts at the last token of the row before it, so every token is predicted exactly once."""
        details, stride = self.details, max(1, seq_len - 1)
        counts = np.where(details.is_document, -(-(details.length - 1) // stride), 1)
        example, offset = np.repeat(np.arange(len(self)), counts), stride * ranges(np.zeros_like(counts), counts)
        rows = Details(*(values[example] for values in details))
        length = np.where(rows.is_document, np.minimum(rows.length - offset, seq_len), rows.length)
        self.details = rows._replace(
            position=rows.position + np.arange(len(example)) - example,
            length=length,
            digest=rows.digest + offset,
            trained=np.where(rows.is_document, length - 1, rows.trained),
        )
        parts = np.diff(self.branch_starts)[example]
        branch, self.branch_starts = ranges(self.branch_starts[example], parts), np.append(0, np.cumsum(parts))
        self._token_starts = self._token_starts[branch] + np.repeat(offset, parts)
        is_row = np.repeat(rows.is_document, parts)
        self.branch_lengths = np.where(is_row, np.repeat(length, parts), self.branch_lengths[branch])
        self.first_trained, self._prompt_starts = self.first_trained[branch], self._prompt_starts[example]
        self.candidates += len(example) - len(self)
        self.image_examples = np.searchsorted(example, self.image_examples)
        self.labels, self.split = self.labels[example], (np.cumsum(counts) - counts)[counts > 1]

    def _read(self, start: int, length: int) -> np.ndarray:
        tokens = self._tokens[start : start + length]
        if self.images:  # No image is trained, so a cut after the last trained token goes through none.
            tokens = tokens[: length - (tokens[::-1] >= TRAINED_BIT).argmax()].astype(np.int64)
            is_image = tokens >> 30 == 1
            tokens[is_image] = self.image_keys[tokens[is_image] - IMAGE_BIT]
        if not len(self.split) or tokens[0] < TRAINED_BIT:
            return tokens
        # A later row of a document. A model whose texts open with a start token does badly without one.
        return np.concatenate([np.array(self._row_start or tokens[:1] & ~TRAINED_BIT, np.uint32), tokens[1:]])

    def _open(self, folder: Path, name: str) -> np.ndarray:
        path, size = folder / f"{name}.bin", self.report["bytes"][name]
        if not path.is_file() or path.stat().st_size != size:
            raise UserError(f"{folder}: this cache entry is damaged. Delete the folder, and run again.")
        return np.asarray(np.memmap(path, DTYPES[name], "r")) if size else np.zeros(0, DTYPES[name])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _entry(tokenizer: RecordTokenizer, files: Sequence[Path]) -> tuple[Path, list[Any]]:
    """The entry's folder, and each image's key, file and tokens."""
    options = tokenizer.options
    task = blank_records if options.optional_prompt else _BUILTIN_TASKS.get(options.kind, builtin_pairs)
    builtin = [] if files else task()

    def build(draft: Path) -> None:
        items = read_items(files, tokenizer.columns.values(), tokenizer.as_released, tokenizer.splits_documents)
        made_up = (Item.of(Record(data, _BUILTIN_FILE, line)) for line, data in enumerate(builtin, 1))
        _write(draft, tokenizer, items if files else made_up)

    key = [builtin, _key(tokenizer, files)]
    while True:  # Only an entry says which files hold the images. If some have changed, that makes another entry.
        folder = cache_entry("chats", key, build)
        listed, stamps = json.loads((folder / "images.json").read_bytes())  # It may be too large for `read_json`.
        if not (changed := [[path, now] for path, then in stamps.items() if (now := stamp(path)) != then]):
            return folder, listed
        key.append(changed)


def _key(tokenizer: RecordTokenizer, files: Sequence[Path]) -> list[Any]:
    """Everything that decides the records' tokens, or what is reported about them."""
    options, template, convert = tokenizer.options, tokenizer.template, tokenizer.convert
    vocabulary, images = template.tokenizer, template.images
    state = (type(convert).__name__, vars(convert)) if is_dataclass(convert) else convert
    return [
        [_library_digest(), convert and _source_of(convert)],
        stamp_files(files),
        hashlib.sha256(vocabulary.backend_tokenizer.to_str().encode()).hexdigest(),
        hashlib.sha256(pickle.dumps(state)).hexdigest(),
        {name: str(token) for name, token in vocabulary.special_tokens_map.items() if name != "pad_token"},
        vocabulary.pad_token_id if options.kind == "ratings" else None,
        [vocabulary.chat_template, template.kwargs, options.system, tokenizer.columns, sorted(tokenizer.ignored)],
        [options.kind, options.plain_text, options.answer_turn, options.last_turn_only, options.optional_prompt],
        [options.skip_bad_records, options.reader_version, tokenizer.token_limit, tokenizer.keeps_prompts],
        # An image's path is relative to the data file as it was named, but the stamp of a link is its target's.
        images and [images.settings, images.fetch, [str(Path(file).parent.resolve()) for file in files]],
    ]


def _source_of(convert: Any) -> str:
    """The text of the converter's module. In a notebook there is none to show an edit, so no entry is reused."""
    module: Any = inspect.getmodule(getattr(convert, "func", convert))
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        return uuid4().hex


@cache
def _library_digest() -> str:
    """A digest of all the code that reads, parses and renders records, so that any edit to it takes effect."""
    data = Path(__file__).parents[1]
    patterns = ("chat/**/*", "files/*", "images/*", "forest", "tokens/documents")
    paths = sorted(path for pattern in patterns for path in data.glob(f"{pattern}.py"))
    return digest_of(path.read_bytes() for path in paths)


def _write(folder: Path, tokenizer: RecordTokenizer, items: Iterable[Item | Skipped]) -> None:
    # Rewards read the rest of a prompt's record, so there it decides the result as the tokens do.
    names = (*_IN_FINGERPRINT, *["prompts"] * (tokenizer.options.kind == "prompts"))
    digests = {name: hashlib.sha256() for name in names}
    findings, bad, first_bad = Tally(), BadRecords(tokenizer.options.skip_bad_records), None
    seen: dict[str, set[Any]] = defaultdict(set)
    images, stamps = dict[int, Known](), Stamps()
    read, candidates, uses, reported = 0, 0, 0, time.monotonic()
    # Chunks are limited in characters too, so that memory stays flat when each record is a book.
    least = _CHUNK_CHARS // _CHUNK_RECORDS
    chunks = chunked(items, lambda item: max(least, item.chars if isinstance(item, Item) else 0), _CHUNK_CHARS)
    with ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in DTYPES}
        for chunk in map_in_order(tokenizer.encode_chunk, chunks):
            for fault in chunk.faults:
                bad.reject(*fault)
                first_bad = first_bad or fault
            for finding in chunk.findings:
                findings.add(finding)
            for name, values in chunk.seen.items():
                seen[name] |= values
            chunk.arrays["details"][:, Details._fields.index("position")] += candidates
            stamps |= chunk.stamps
            if chunk.images:
                chunk.arrays["images"][:, 0] += candidates
                chunk.arrays["tokens"][chunk.arrays["tokens"] >> 30 == 1] += uses
                uses += len(chunk.arrays["images"])
                images |= chunk.images
                digests.setdefault("images", hashlib.sha256())
            for name, array in chunk.arrays.items():
                files[name].write(data := array.tobytes())
                if name in digests:
                    digests[name].update(data)
            read, candidates = read + chunk.read, candidates + chunk.candidates
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("Tokenized %s records.", f"{read:,}")
        sizes = {name: file.tell() for name, file in files.items()}
    rows = list(findings)
    if first_bad:
        rows.insert(0, Finding("fate", f"skipped as bad. The first: {first_bad.cause}", first_bad.where, bad.count))
    report = {
        "version": _VERSION,
        "bytes": sizes,
        "digest": "".join(digest.hexdigest()[:16] for digest in digests.values()),
        "read": read,
        "candidates": candidates,
        "seen": {name: sorted(values) for name, values in seen.items()},
        "bad_count": bad.count,
        "bad_examples": bad.examples,
        "findings": [asdict(finding) for finding in rows],
    }
    listed = [[key, str(path), tokens] for key, (path, tokens) in images.items()]
    (folder / "images.json").write_text(json.dumps([listed, stamps]))
    (folder / "report.json").write_text(json.dumps(report, indent=1))

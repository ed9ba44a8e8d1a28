"""Reads pretraining text from files, the Hub or the standard library, as a stream of pieces of bounded size."""

import hashlib
import logging
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from libs.data.builtin import builtin_text
from libs.data.files.opening import COMPRESSED_SUFFIXES, data_suffix, file_form, import_reader
from libs.data.files.records import BadRecords, read_records
from libs.data.files.sources import parse_sources, stamp_files, weights_of
from libs.data.files.tables import CSV_VERSION
from libs.data.files.text_files import open_text, require_text
from libs.data.tokens.files import is_token_file
from libs.data.tokens.tokenizer import END_OF_TEXT
from libs.errors import UserError, first_line

logger = logging.getLogger(__name__)

PIECE_CHARS = 2**17

# Long text is cut where every common tokenizer starts a new word: before a single space or after a single line break.
_WORD_STARTS = (re.compile(r"(?<=\S)(?= \w)"), re.compile(r"(?<=\S\n)(?=\w)"))


class Piece(NamedTuple):
    """A document, or a part of a long document. The cuts are placed so that they do not change the tokens."""

    text: str
    ends_document: bool


class Corpus(ABC):
    """Documents that can be read any number of times."""

    def __init__(self, name: str, text_column: str = "text", skip_bad_records: bool = False) -> None:
        self.name, self.text_column = name, text_column
        self.bad = BadRecords(skip_bad_records)
        """The bad records that the latest call of `pieces` has met."""

    def pieces(self) -> Iterator[Piece]:
        self.bad = BadRecords(self.bad.skip)
        return self._pieces()

    def key(self) -> object:
        """A JSON value that changes when the documents do."""
        return [self.text_column, self.bad.skip, self._identity()]

    def chars(self) -> int | None:
        """The approximate number of characters, or None if that is unknown without reading the text."""
        return None

    @abstractmethod
    def _pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def _identity(self) -> object: ...

    def _record_pieces(self, record: dict[str, Any], where: str) -> Iterator[Piece]:
        column = self.text_column
        if column not in record:
            column = next((key for key in record if key.strip().lower() == column.lower()), column)
        if column not in record:
            keys = ", ".join(list(record)[:10]) or "no keys"
            self.bad.reject(where, f'has no "{column}" (it has {keys}); --text_column names the one to read')
        elif isinstance(record[column], str):
            yield from cut_text([record[column]])
        elif record[column] is None or record[column] != record[column]:  # pandas writes a missing value as NaN.
            self.bad.reject(where, f'"{column}" has no value')
        else:
            self.bad.reject(where, f'"{column}" must be a string, not {reprlib.repr(record[column])[:40]}')


class FileCorpus(Corpus):
    """Documents from files. A document is a record, a plain text file, or a part of one between <|endoftext|> marks."""

    def __init__(self, name: str, files: Sequence[Path], text_column: str, skip_bad_records: bool) -> None:
        super().__init__(name, text_column, skip_bad_records)
        self.files = files
        if tokenized := next(filter(is_token_file, files), None):
            raise UserError(
                f"{tokenized}: is a token file or another binary file, but text is needed here. Name only text files."
            )

    def chars(self) -> int | None:
        packed = any(path.suffix.lower() in (*COMPRESSED_SUFFIXES, ".parquet", ".xlsx") for path in self.files)
        return None if packed else sum(path.stat().st_size for path in self.files)

    def _identity(self) -> object:
        has_csv = any(data_suffix(path) in (".csv", ".tsv") for path in self.files)
        return [CSV_VERSION, stamp_files(self.files)] if has_csv else stamp_files(self.files)

    def _pieces(self) -> Iterator[Piece]:
        for path in self.files:
            if file_form(path) == "text":
                if not path.stat().st_size:
                    logger.warning("%s is empty.", path)
                yield from cut_text(_blocks(path), END_OF_TEXT)
                continue
            for record in read_records([path], self.bad, [self.text_column.lower()]):
                yield from self._record_pieces(record.data, record.where)


class BuiltinCorpus(Corpus):
    def __init__(self) -> None:
        super().__init__("the built-in text")
        self.text = builtin_text()

    def _identity(self) -> object:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def _pieces(self) -> Iterator[Piece]:
        return cut_text([self.text])


class HubCorpus(Corpus):
    """A data set on the Hugging Face Hub, streamed. Only the part that is read is downloaded, and it is not kept."""

    def __init__(
        self,
        dataset: str,
        subset: str | None = None,
        split: str = "train",
        text_column: str = "text",
        skip_bad_records: bool = False,
    ) -> None:
        super().__init__(dataset, text_column, skip_bad_records)
        self.subset, self.split = subset, split
        self.start: dict[str, Any] | None = None
        """A `position` that `pieces` starts from, instead of the beginning."""
        self._stream: Any = None
        self._row = 0

    def position(self) -> dict[str, Any] | None:
        """A JSON value for the place after the document that was read last."""
        if self._stream is None:
            return None
        stream = {"shards": self._stream.n_shards, "state": self._stream.state_dict()}
        return stream | {"row": self._row, "bad_records": self.bad.count}

    def _identity(self) -> object:
        return [self.name, self.subset, self.split]

    def _pieces(self) -> Iterator[Piece]:
        self._row, self.bad.count = (self.start["row"], self.start["bad_records"]) if self.start else (0, 0)
        for record in self._rows():
            self._row += 1
            yield from self._record_pieces(record, f"{self.name}:{self._row}")

    def _rows(self) -> Iterator[dict[str, Any]]:
        datasets = import_reader("datasets", "from the Hub", self.name)
        try:
            rows = datasets.load_dataset(self.name, self.subset, split=self.split, streaming=True)
            if self.text_column in (rows.column_names or ()):
                rows = rows.select_columns([self.text_column])
            if self.start and self.start["shards"] != rows.n_shards:
                raise UserError(
                    f"{self.name}: has changed on the Hub since its preparation began. To start again, delete the "
                    "hidden folder .ladle.partial in the output folder."
                )
            if self.start:
                rows.load_state_dict(self.start["state"])
            self._stream = rows
            yield from rows
        except UserError:
            raise
        except Exception as error:  # datasets, fsspec, pyarrow and the HTTP client raise different types.
            raise UserError(
                f"{self.name}: cannot be read from the Hub ({type(error).__name__}: {first_line(error)}). Check the "
                "name, the subset, the split and the network, or download its files and pass their path."
            ) from None


def corpora_of(
    path: str | Path | Sequence[str] | None, text_column: str = "text", skip_bad_records: bool = False
) -> list[Corpus]:
    """One corpus for each source in `path`, or the built-in text if `path` is None."""
    if path is None:
        return [BuiltinCorpus()]
    sources = parse_sources(path)
    if weights_of(sources):
        raise UserError(
            f"{path}: weights apply only in training. Prepare each source separately, and mix them in train.py."
        )
    return [FileCorpus(source.name, source.files, text_column, skip_bad_records) for source in sources]


def _blocks(path: Path) -> Iterator[str]:
    line = 1
    with open_text(path) as file:
        while block := file.read(PIECE_CHARS):
            yield require_text(block, path, line)
            line += block.count("\n")


def cut_text(blocks: Iterable[str], mark: str | None = None) -> Iterator[Piece]:
    """The text of `blocks` as pieces. It is one document, unless `mark` occurs in it: each mark ends a document."""
    held, begun = "", False
    for block in blocks:
        *finished, held = (held + block).split(mark) if mark else [held + block]
        for text in finished:
            if begun or text.strip():
                yield Piece(text, True)
            begun = False
        start = 0
        while len(held) - start > PIECE_CHARS:
            end = _word_start(held, start + PIECE_CHARS // 2, start + PIECE_CHARS - len(END_OF_TEXT))
            yield Piece(held[start:end], False)
            start, begun = end, True
        held = held[start:]
    if begun or held.strip():
        yield Piece(held, True)


def _word_start(text: str, earliest: int, latest: int) -> int:
    for pattern in _WORD_STARTS:
        if found := pattern.search(text, earliest, latest):
            return found.start()
    return latest

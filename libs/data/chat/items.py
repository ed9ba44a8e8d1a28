"""Records on their way from the files to the tokenizer, with the unreadable ones in their place."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from libs.data.chat.parsing.tools import without_arrow_nulls
from libs.data.files.opening import data_suffix, file_form
from libs.data.files.records import Record, parse_file, parse_float
from libs.data.tokens.documents import FileCorpus

_TEXT_SUFFIXES = (".txt", ".md")
_DOCUMENT_CHARS = 2**24  # A longer document of a text file goes on as a new one, so that memory stays flat.
_NUMBER_OR_NOTHING = re.compile(r"\s*(-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?)?\s*")


class Item(NamedTuple):
    record: Record
    file: int
    """The index of its file within the source."""
    from_table: bool
    chars: int

    @classmethod
    def of(cls, record: Record, file: int = 0, from_table: bool = False) -> "Item":
        return cls(record, file, from_table, len(repr(record.data)))

    def text_keys(self) -> Iterator[str]:
        """The keys whose value is no number. A table has only strings, so there a cell may spell one, or be empty."""
        for key, value in self.record.data.items():
            is_number = self.from_table and isinstance(value, str) and _NUMBER_OR_NOTHING.fullmatch(value)
            if not (is_number or isinstance(value, int | float | None)):
                yield key


class Skipped(NamedTuple):
    """A record that cannot be used."""

    where: str
    cause: str


def read_items(
    files: Sequence[Path], columns: Collection[str], as_released: bool = False, text_files: bool = False
) -> Iterator[Item | Skipped]:
    """The records of `files`, in order. `columns` are the keys that the user has named.

    With `text_files`, each document of a text file is a record too.
    """
    for index, path in enumerate(files):
        form = file_form(path)
        if text_files and form == "text" and data_suffix(path) in _TEXT_SUFFIXES:
            yield from (Item.of(record, index) for record in _documents(path))
            continue
        for line, data in parse_file(path, expected=[key.strip().lower() for key in columns]):
            if isinstance(data, str):
                yield Skipped(f"{path}:{line}", data.rstrip("."))
                continue
            if form in ("parquet", "arrow"):  # They give each object the keys of all the others, as nulls.
                data = without_arrow_nulls(data, as_released)
            yield Item.of(Record(data, str(path), line), index, from_table=form in ("csv", "excel"))


def _documents(path: Path) -> Iterator[Record]:
    """As in pretraining, a text file is one document, unless <|endoftext|> separates several."""
    text, line = "", 1
    for piece in FileCorpus(str(path), [path], "text", False).pieces():
        text += piece.text
        if piece.ends_document or len(text) >= _DOCUMENT_CHARS:
            if text.strip():
                yield Record({"text": text}, str(path), line)
            text, line = "", line + text.count("\n")


def with_numbers(record: dict[str, Any], text_keys: Collection[str]) -> dict[str, Any]:
    """A table's row as JSON would give it. `text_keys` are the columns that have a text in any row: they stay text."""
    cells = {key: value.strip() for key, value in record.items() if isinstance(value, str) and key not in text_keys}
    return record | {key: json.loads(cell or "null", parse_float=parse_float) for key, cell in cells.items()}

"""Records, streamed from JSON Lines, JSON arrays, CSV or Parquet, each with the place that it came from."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from libs.data.files.sources import find_files
from libs.data.files.tables import table_rows
from libs.data.files.text_files import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    describe_json_error,
    encoding_fault,
    nests_too_deeply,
    open_bytes,
    open_text,
)
from libs.errors import UserError

logger = logging.getLogger(__name__)

FileForm = Literal["json", "csv", "parquet", "text"]
_Parsed = Iterator[tuple[int, dict[str, Any] | str]]
"""A line number, with the record that starts there or with what is wrong with it."""

_BLOCK_CHARS = 2**20
_PARQUET_ROWS = 256
_EXAMPLES_KEPT = 3
_TOO_DEEP = f"is nested over the limit of {MAX_NESTING} levels"
_TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARS:,} characters"
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV UTF-8 or as text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it; gzip is read as it is",
    b"\xfd7zXZ": "compressed with xz. Unpack it; gzip is read as it is",
    b"BZh91AY": "compressed with bzip2. Unpack it; gzip is read as it is",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class Record(NamedTuple):
    """One JSON object, or one row of a table."""

    data: dict[str, Any]
    file: str
    line: int
    """Where it starts, from 1. In Parquet, its row."""

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class BadRecords:
    """A record that cannot be used is refused or, if the user asked, skipped and counted."""

    skip: bool = False
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def reject(self, where: str, cause: str) -> None:
        message = f"{where}: {cause.rstrip('.')}."
        if not self.skip:
            raise UserError(f"{message} Fix it, or pass --skip_bad_records to train without such records.")
        self.count += 1
        if len(self.examples) < _EXAMPLES_KEPT:
            self.examples.append(message)

    def log(self) -> None:
        if self.count:
            logger.warning("Skipped %d bad record(s), such as:\n  %s", self.count, "\n  ".join(self.examples))


def read_records(files: str | Path | Iterable[Path], bad: BadRecords | None = None) -> Iterator[Record]:
    """The records of a file, a folder, a glob or a list of files, in order and in flat memory."""
    bad = bad or BadRecords()
    for path in find_files(files) if isinstance(files, str | Path) else files:
        yield from file_records(path, bad)


def file_records(path: Path, bad: BadRecords, columns: Sequence[str] = ()) -> Iterator[Record]:
    """One file's records. `columns`, in lower case, are all that is needed: Parquet skips the rest."""
    form, name = file_form(path), str(path)
    if form == "parquet":
        parsed = _parquet_rows(path, columns)
    else:
        # What is plain text to a reader of documents can only be broken JSON Lines here.
        parsed = table_rows(path) if form == "csv" else _json_records(path)
    line = 0
    for line, data in parsed:
        if isinstance(data, str):
            bad.reject(f"{name}:{line}", data)
        else:
            yield Record(data, name, line)
    if not line:
        logger.warning("%s has no records.", name)


def file_form(path: Path) -> FileForm:
    """By content where that is certain, as JSON Lines often comes in a .txt file; else by name."""
    with open_bytes(path) as file:
        magic = file.read(32)
    if magic.startswith(b"PAR1"):
        return "parquet"
    for start, what in _UNREADABLE.items():
        if magic.startswith(start):
            raise UserError(f"{path}: is {what}.")
    with open_text(path) as text:
        head = text.read(4096)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(head):
        return "json"
    return "csv" if suffix in (".csv", ".tsv") else "parquet" if suffix == ".parquet" else "text"


def _json_records(path: Path) -> _Parsed:
    with open_text(path) as file:
        head = file.read(4096).lstrip()
    # An indented object opens with a line of its own, or with one that ends in a comma or a bracket.
    spans_lines = re.match(r'\[|\{[ \t]*\n|\{.*[,\[{][ \t]*\n\s*("|[ \t]\{)', head)
    with open_text(path) as file:
        yield from _JsonStream(file, path).records() if spans_lines else _json_lines(file)


def _json_lines(file: IO[str]) -> _Parsed:
    line = 0
    while text := file.readline(MAX_RECORD_CHARS + 1):
        line += 1
        if len(text) > MAX_RECORD_CHARS:
            yield line, _TOO_LONG
            while text and not text.endswith("\n"):
                text = file.readline(_BLOCK_CHARS)
        # Files joined with `cat` keep their byte-order marks, and lines cut from an array their commas.
        elif text := text.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield line, _checked(json.loads(text, strict=False), text)
            except json.JSONDecodeError as error:
                fault = encoding_fault(text)
                yield line, fault[1] if fault else f"{describe_json_error(error)} (column {error.colno})"
            except ValueError as error:
                yield line, f"is not valid JSON: {error}"
            except RecursionError:
                yield line, _TOO_DEEP


def _checked(value: Any, text: str) -> dict[str, Any] | str:
    if not isinstance(value, dict):
        return f'a record must be an object such as {{"text": "..."}}, not {text[:40]}'
    if fault := encoding_fault(text):
        return fault[1]
    if text.count("{") + text.count("[") > MAX_NESTING and nests_too_deeply(value):
        return _TOO_DEEP
    if _SURROGATE_ESCAPE.search(text) and encoding_fault(json.dumps(value, ensure_ascii=False)):
        return "has half of a \\uD800-\\uDFFF pair, as when an emoji is cut in two"
    return value


class _JsonStream:
    """The items of an array, or indented objects one after another, without holding the whole file."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.start, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(strict=False)

    def records(self) -> _Parsed:
        in_array = self._next_char() == "["
        self._advance(self.start + in_array)
        while char := self._next_char():
            if in_array and char == "]":
                self._advance(self.start + 1)
                if self._next_char():
                    raise self._refusal("there is more after the array's end. Keep one array to a file")
                return
            value, end = self._decode()
            yield self.line, _checked(value, self.text[self.start : end])
            self._advance(end)
        if in_array:
            raise self._refusal("the array has no closing bracket, so the file may be cut short")

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.start)
            except json.JSONDecodeError as error:
                # A string or a word that the block's end cut in two is no error until the file ends there.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut and self._read_more()):
                    fault = encoding_fault(self.text[self.start : error.pos + 1])
                    self._advance(error.pos)
                    raise self._refusal(fault[1] if fault else describe_json_error(error)) from None
            except ValueError as error:
                raise self._refusal(f"is not valid JSON: {error}") from None
            except RecursionError:
                raise self._refusal(_TOO_DEEP) from None
            else:
                return value, end

    def _next_char(self) -> str:
        while True:
            gap = _BETWEEN_VALUES.match(self.text, self.start)
            assert gap
            self._advance(gap.end())
            if self.start < len(self.text) or not self._read_more():
                return self.text[self.start : self.start + 1]

    def _read_more(self) -> bool:
        held = len(self.text) - self.start
        if held >= MAX_RECORD_CHARS:
            raise self._refusal(_TOO_LONG)
        more = self.file.read(min(max(held, _BLOCK_CHARS), MAX_RECORD_CHARS - held))
        if more:
            self.text, self.start = self.text[self.start :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.start, position)
        self.start = position

    def _refusal(self, cause: str) -> UserError:
        # Never skipped: past broken syntax there is no telling where the next record starts.
        return UserError(f"{self.path}:{self.line}: {cause}.")


def _parquet_rows(path: Path, columns: Sequence[str]) -> _Parsed:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path}: reading Parquet needs pyarrow. Install it with: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BLOCK_CHARS, pre_buffer=False) as table:
            wanted = [name for name in table.schema_arrow.names if name.strip().lower() in columns]
            batches = table.iter_batches(_PARQUET_ROWS, columns=wanted or None)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: is not a whole Parquet file ({error}). Copy it again.") from None

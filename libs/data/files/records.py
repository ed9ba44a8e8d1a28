"""Streams records from JSON, CSV, Excel, Parquet and Arrow files, each with the file and line that it came from."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from libs.data.files.arrow import arrow_rows
from libs.data.files.excel import sheet_rows
from libs.data.files.opening import file_form
from libs.data.files.sources import find_files
from libs.data.files.tables import Parsed, csv_records, table_records
from libs.data.files.text_files import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    TOO_DEEP,
    describe_json_error,
    encoding_fault,
    nests_too_deeply,
    open_text,
)
from libs.errors import UserError, printable

logger = logging.getLogger(__name__)

_BLOCK_CHARS = 2**20
_EXAMPLES_KEPT = 3
_TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARS:,} characters"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_BETWEEN_VALUES = re.compile(r"[^\s,\ufeff]")


class Record(NamedTuple):
    """One JSON object, or one row of a table."""

    data: dict[str, Any]
    file: str
    line: int
    """The line on which the record starts, counted from 1. For Parquet, Arrow and Excel, the row number."""

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class BadRecords:
    """Decides what happens to an unusable record: it raises a UserError or, with `skip`, is skipped and counted."""

    skip: bool = False
    count: int = 0
    examples: list[str] = field(default_factory=list)
    """The messages of the first few skipped records."""

    def reject(self, where: str, cause: str) -> None:
        message = printable(f"{where}: {cause.rstrip('.')}.")
        if not self.skip:
            raise UserError(f"{message} Fix it, or pass --skip_bad_records to train without such records.")
        self.count += 1
        if len(self.examples) < _EXAMPLES_KEPT:
            self.examples.append(message)

    def log(self) -> None:
        if self.count:
            logger.warning("Skipped %d bad record(s), such as:\n  %s", self.count, "\n  ".join(self.examples))


class SpelledFloat(float):
    """A JSON number such as 3.10, which Python would print differently. `spelling` is the text in the file."""

    spelling: str


def read_records(
    files: str | Path | Iterable[Path], bad: BadRecords | None = None, columns: Sequence[str] = ()
) -> Iterator[Record]:
    """The records of a file, a folder, a glob or a list of files, in order. Memory does not grow with the files.

    Of a folder with train, validation and test splits, only the train split is read. Write "folder@test" or
    "folder@all" for the others. `columns`, in lower case, says that only these are needed, as plain text.
    """
    for path in find_files(files) if isinstance(files, str | Path) else files:
        name = str(path)
        for line, data in parse_file(path, columns):
            if isinstance(data, str):
                (bad or BadRecords()).reject(f"{path}:{line}", data)
            else:
                yield Record(data, name, line)


def parse_file(path: Path, columns: Sequence[str] = (), *, expected: Collection[str] = ()) -> Parsed:
    """The records of one file, and the faults of its bad ones.

    `columns` says that only these columns are needed, as plain text, so that Parquet and Arrow can skip the others.
    `expected` has column names that the user gave, which help to find a table's header. Both are in lower case.
    """
    form = file_form(path)
    parsed: Parsed
    if form in ("parquet", "arrow"):
        parsed = arrow_rows(path, form.title(), columns)
    elif form == "excel":
        parsed = table_records(sheet_rows(path), path, {*columns, *expected}, as_text=bool(columns))
    elif form == "csv":
        parsed = csv_records(path, {*columns, *expected}, as_text=bool(columns))
    elif form == "binary":
        raise UserError(
            f"{path}: is damaged, or is a binary file that Ladle does not read. Export the data as JSON Lines, JSON, "
            "CSV, Excel (.xlsx), Parquet or Arrow."
        )
    else:  # The caller wants records, so a file that looks like plain text is read as JSON Lines, and reported as such.
        parsed = _json_records(path)
    if first := next(parsed, None):
        return chain([first], parsed)
    logger.warning("%s has no records.", path)
    return parsed


def parse_float(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    spelled = SpelledFloat(number)
    spelled.spelling = text
    return spelled


# Not strict, so that a string may contain a raw tab or line break.
_DECODER = json.JSONDecoder(strict=False, parse_float=parse_float)


def _json_records(path: Path) -> Parsed:
    with open_text(path) as file:
        head = file.read(4096).lstrip()
    # Records span several lines in an array, and in a pretty-printed object. The first line of such an object is a
    # lone brace, or ends in a comma or a bracket.
    spans_lines = re.match(r'\[|\{[ \t]*\n|\{.*[,\[{][ \t]*\n\s*("|[ \t]\{)', head)
    with open_text(path) as file:
        yield from _json_stream(file, path) if spans_lines else _json_lines(file)


def _json_lines(file: IO[str]) -> Parsed:
    line = 0
    while text := file.readline(MAX_RECORD_CHARS + 1):
        line += 1
        if len(text) > MAX_RECORD_CHARS:
            yield line, _TOO_LONG
            while text and not text.endswith("\n"):
                text = file.readline(_BLOCK_CHARS)
        # Files joined with `cat` have byte-order marks in the middle, and lines copied from an array end in a comma.
        elif text := text.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield line, _checked(_DECODER.decode(text), text)
            except (ValueError, RecursionError) as error:
                yield line, encoding_fault(text) or describe_json_error(error)


def _checked(value: Any, text: str) -> dict[str, Any] | str:
    """`value`, which was parsed from `text`, if it is a usable record. Otherwise a message that says why not."""
    if not isinstance(value, dict):
        return f'a record must be an object such as {{"text": "..."}}, not {text[:40]}'
    if fault := encoding_fault(text):
        return fault
    if text.count("{") + text.count("[") > MAX_NESTING and nests_too_deeply(value):
        return TOO_DEEP
    if _SURROGATE_ESCAPE.search(text) and encoding_fault(json.dumps(value, ensure_ascii=False)):
        return "has half of a \\uD800-\\uDFFF pair, as when an emoji is cut in two"
    return value


def _json_stream(file: IO[str], path: Path) -> Parsed:
    """Reads the items of a JSON array, or a series of pretty-printed objects, without holding the whole file.

    Python's `json` module does the parsing; this feeds it blocks and counts lines. ijson cannot replace it:
    ijson gives no line numbers, rejects the NaN that pandas writes, and turns half of a surrogate pair into "?".
    """
    text, start, line = "", 0, 1

    def refusal(cause: str) -> UserError:
        # --skip_bad_records does not apply: after a syntax error, the start of the next record is unknown.
        return UserError(f"{path}:{line}: {cause}.")

    def read_more() -> bool:
        nonlocal text, start
        if (held := len(text) - start) >= MAX_RECORD_CHARS:
            raise refusal(_TOO_LONG)
        if more := file.read(min(max(held, _BLOCK_CHARS), MAX_RECORD_CHARS - held)):
            text, start = text[start:] + more, 0
        return bool(more)

    def next_char(position: int) -> str:
        """Moves to the first character from `position` on that is not between values. Gives "" at the file's end."""
        nonlocal start, line
        while True:
            position = found.start() if (found := _NOT_BETWEEN_VALUES.search(text, position)) else len(text)
            line, start = line + text.count("\n", start, position), position
            if found or not read_more():
                return text[start : start + 1]
            position = 0

    in_array = next_char(0) == "["
    end = start + in_array
    while (char := next_char(end)) and not (in_array and char == "]"):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The end of the block may have cut a string or a word in two. Read on before calling it an error.
            if (error.msg.startswith("Unterminated") or error.pos > len(text) - 16) and read_more():
                end = start
                continue
            line += text.count("\n", start, error.pos)
            raise refusal(encoding_fault(text[start : error.pos + 1]) or describe_json_error(error, False)) from None
        except (ValueError, RecursionError) as error:
            raise refusal(describe_json_error(error)) from None
        yield line, _checked(value, text[start:end])
    if in_array and not char:
        raise refusal("the array has no closing bracket, so the file may be cut short")
    if in_array and next_char(start + 1):
        raise refusal("there is more after the array's end. Keep one array to a file")

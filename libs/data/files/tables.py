"""Reads CSV, TSV and spreadsheet rows as records.

Files may use any common separator, have a title above the header, and have empty rows and unnamed columns.
"""

import csv
import io
import itertools
import logging
from collections import Counter, deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from libs.data.files.opening import data_suffix
from libs.data.files.python_lists import parse_list_cell
from libs.data.files.text_files import MAX_RECORD_CHARS, encoding_fault, open_text, require_text
from libs.errors import UserError, printable

logger = logging.getLogger(__name__)

CSV_VERSION = 2
"""For cache keys. Raise it whenever this reader starts to give different records for the same file."""

_Row = tuple[int, list[str]]
"""The line on which a row starts, and the row's cells."""
Parsed = Iterator[tuple[int, dict[str, Any] | str]]
"""Pairs of a line number and either the record that starts on that line or a message that says why it is bad."""

_SEPARATORS = ",;\t|"
_SAMPLE_CHARS = 2**18
# When either of two rows could be the header, the row with more of these names is taken.
_COMMON_NAMES = {
    *("text", "messages", "conversations", "conversation", "system", "instruction", "input", "output", "context"),
    *("prompt", "completion", "response", "question", "answer", "chosen", "rejected", "label", "id"),
}


def csv_records(path: Path, expected: Collection[str] = (), *, as_text: bool = False) -> Parsed:
    """The records of a CSV or TSV file. See `table_records` for the arguments."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    with open_text(path) as file:
        separator = _separator(file.read(_SAMPLE_CHARS), expected)
    with open_text(path, keep_line_ends=True) as file:
        rows = _CsvRows(file, separator or ",", path).rows()
        yield from table_records(rows, path, expected, as_text=as_text, one_column=separator is None)


def table_records(
    rows: Iterator[_Row], path: Path, expected: Collection[str], *, as_text: bool, one_column: bool | None = None
) -> Parsed:
    """Finds the header among `rows`, and gives each row below it as a record.

    `expected` has column names that the user gave, in lower case. Unless `as_text` is set, cells that hold lists of
    messages are parsed. `one_column` says whether the table has a single column; by default the first rows decide.
    """
    if one_column is None:
        first = list(itertools.islice(rows, 16))
        one_column, rows = all(_filled(cells) == 1 for _, cells in first), itertools.chain(first, rows)
    header, below = next(rows, None), next(rows, None)
    while header and below and not one_column and not _is_header(header[1], below[1], expected):
        text = require_text(" ".join(header[1]), path, header[0]).strip()
        logger.info("%s:%d: read as a title, not as the header: %s", path, header[0], printable(text[:60]))
        header, below = below, next(rows, None)
    if header is None:
        return
    require_text("".join(header[1]), path, header[0])
    names = [cell.strip() for cell in header[1]]
    if names[0].startswith("```"):
        raise UserError(f"{path}:{header[0]}: is not a table: remove the Markdown fence.")
    repeated = [name for name, count in Counter(map(str.lower, names)).items() if name and count > 1]
    if repeated:
        raise UserError(f'{path}:{header[0]}: the header has the column "{printable(repeated[0])}" twice. Rename one.')
    width = max(index for index, name in enumerate(names) if name) + 1
    unnamed = [index for index, name in enumerate(names) if not name]
    for line, cells in itertools.chain([below] if below else [], rows):
        if cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names:
            continue  # Files that were joined with `cat` repeat their header.
        if fault := encoding_fault("".join(cells)):
            yield line, fault
        elif len(cells) < width or (len(cells) != len(names) and _filled(cells[width:])):
            advice = "Put a cell that holds a separator or a line break in double quotes"
            advice = "Remove the Markdown fence" if cells[0].startswith("```") else advice
            yield line, f"has {len(cells)} cell(s) where the header has {width}. {advice}"
        else:
            for index in [index for index in unnamed if index < len(cells) and cells[index].strip()]:
                unnamed.remove(index)
                if index or not cells[0].isdigit():  # pandas writes its row numbers as an unnamed first column.
                    logger.warning(
                        "%s:%d: column %d has no name in the header, so it is not read.", path, line, index + 1
                    )
            named = ((name, cell) for name, cell in zip(names, cells, strict=False) if name)
            yield line, {name: cell if as_text else parse_list_cell(cell, name) for name, cell in named}


def _is_header(cells: list[str], below: list[str], expected: Collection[str]) -> bool:
    """Whether `cells` is the header, rather than a title or a row of headings over groups of columns."""
    known, known_below = _known_names(cells, expected), _known_names(below, expected)
    named = [index for index, cell in enumerate(cells) if cell.strip()]
    if len(named) == 1:
        after_row_numbers = named == [1] and below[0].isdigit()
        return len(cells) > 1 and (known > known_below or after_row_numbers)
    # A merged cell is saved as its text followed by empty cells, which looks the same as an unnamed column.
    has_gaps = named[-1] - named[0] >= len(named)
    return not (has_gaps and _filled(below) >= len(cells) and known_below > known)


def _known_names(cells: list[str], expected: Collection[str]) -> int:
    names = {cell.strip().lower() for cell in cells}
    return len(names & {*expected, *_COMMON_NAMES})


class _CsvRows:
    """Splits a file into rows with Python's `csv` module, keeping the lines of the current row to look at again."""

    def __init__(self, file: IO[str], separator: str, path: Path) -> None:
        self.file, self.separator, self.path = file, separator, path
        self.line, self.chars, self.quotes = 1, 0, 0
        self.taken: list[str] = []
        self.put_back: deque[str] = deque()

    def rows(self) -> Iterator[_Row]:
        """The rows that are not empty. Spaces around a cell are removed, unless they are inside its quotes."""
        # Strict, or a quote that is never closed would silently swallow the rows after it.
        reader = csv.reader(self, delimiter=self.separator, skipinitialspace=True, strict=True)
        is_tsv = self.separator == "\t" and data_suffix(self.path) == ".tsv"
        width, line_end, warned = 0, "", False
        while True:
            self.line += len(self.taken)
            self.taken, self.chars, self.quotes = [], 0, 0
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if not (is_tsv and self.taken[0].count("\t") + 1 == width):
                    raise UserError(
                        f"{self.path}:{self.line}: a quoted cell does not end where it should ({error}). "
                        'Close it just before the separator, and write a quote inside it as "".'
                    ) from None
                cells = []
            if cells is None:
                return
            line_end = line_end or self.taken[-1][len(self.taken[-1].rstrip("\r\n")) :]
            if is_tsv and self.quotes and self._has_stray_quote(cells, width):
                if len(cells) == width and not warned:
                    warned = True
                    logger.warning(
                        f"{self.path}:{self.line}: a cell starts with a quote that closes on a later line, but each of "
                        "those lines is a whole row. They are read as separate rows, with the quotes as text. If they "
                        "are meant as one row, save the file as CSV or JSON Lines."
                    )
                self.put_back.extendleft(reversed(self.taken[1:]))
                del self.taken[1:]
                cells = [cell.strip() for cell in self.taken[0].split("\t")]
            else:
                cells = self._trimmed(cells, line_end)
            if _filled(cells) and not (self.line == 1 and cells[0].lower().startswith("sep=")):
                width = width or (len(cells) if len(cells) > 1 else 0)
                yield self.line, cells

    def _has_stray_quote(self, cells: list[str], width: int) -> bool:
        """Whether a quote in this TSV row is just text. pandas and Excel quote cells, but many programs do not."""
        if self.taken[0].count("\t") + 1 != width:
            return False
        # A line that starts with a tab is more likely indented code inside a quoted cell than a row.
        later = [text for text in self.taken[1:] if text.strip()]
        are_rows = all(text.count("\t") + 1 == width and not text.startswith("\t") for text in later)
        return len(cells) != width or (bool(later) and are_rows)

    def _trimmed(self, cells: list[str], line_end: str) -> list[str]:
        """The `csv` module does not say which cells were quoted, so this follows them through the row's text."""
        if not self.quotes:
            return [cell.strip() for cell in cells]
        text, position, trimmed = "".join(self.taken), 0, []
        for cell in cells:
            while text.startswith(" ", position):
                position += 1
            quoted = text.startswith('"', position)
            position += len(cell) + 1 + (cell.count('"') + 2 if quoted else 0)
            # In a file whose rows end in CRLF, a CRLF inside a cell is a plain line break too.
            trimmed.append(cell.replace(line_end or "\n", "\n") if quoted else cell.strip())
        return trimmed

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        text = self.put_back.popleft() if self.put_back else self.file.readline(MAX_RECORD_CHARS + 1)
        if not text:
            raise StopIteration
        self.taken.append(text)
        self.chars, self.quotes = self.chars + len(text), self.quotes + text.count('"')
        if self.chars > MAX_RECORD_CHARS:
            raise UserError(
                f"{self.path}:{self.line}: the row is over the limit of {MAX_RECORD_CHARS:,} characters. "
                "Look for a quote that is never closed."
            )
        # The strict reader rejects spaces between the quote that closes a row's last cell and the line end.
        if self.quotes % 2 == 0 and (bare := text.rstrip(" \r\n")).endswith('"'):
            return bare + "\n"
        return text


def _separator(sample: str, expected: Collection[str]) -> str | None:
    """The separator that gives the most rows as many cells as the header has. None means a single column.

    `csv.Sniffer` is no use here: it counts characters, and so takes the commas in a column of prose for separators.
    """
    if sample[:4].lower() == "sep=" and sample[4:5] in set(_SEPARATORS):  # Excel's own way to name it.
        return sample[4]
    fits = {}
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        rows = [cells for cells in reader if any(cell.strip(_SEPARATORS + " ") for cell in cells)]
        if len(rows) > 1 and _filled(rows[0]) == 1 and _is_header(rows[0], rows[1], expected):
            header: int | None = 0  # One named column beside unnamed ones.
        else:
            header = next((index for index, cells in enumerate(rows) if _filled(cells) > 1), None)
        if header is None:
            continue
        names, body = rows[header], rows[header + 1 :]
        alike = sum(len(cells) == len(names) for cells in body) / max(len(body), 1)
        # A first row of one cell is either a title or the header of a single column. It counts as a title only if
        # the rows below it clearly form a table, with short column names.
        if header == 0 or (alike > 0.75 and all(len(name.split()) <= 4 for name in names)):
            fits[separator] = (alike, -header, len(names))
    return max(fits, key=lambda separator: fits[separator], default=None)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
